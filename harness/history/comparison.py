"""How a test has changed since an earlier result: a baseline, or the history's last night."""

from dataclasses import dataclass
from typing import Literal

from harness.results.counts import Counts
from harness.results.model import Results
from harness.results.names import is_synthetic

Kind = Literal["new", "still", "fixed", "vanished", "skipped"]

# `report --json` has these as keys. A test that is still failing is no change from a baseline.
TITLES: dict[Kind | None, str] = {
    "new": "New failures",
    "fixed": "Fixed",
    "vanished": "Vanished",
    "skipped": "Now skipped",
}
RED = ("failed", "error")


@dataclass(frozen=True)
class Baseline:
    counts: Counts
    # Maps each cell to the title of each kind of change, and that to its tests.
    changes: dict[str, dict[str, list[str]]]


def kind_of_change(before: str | None, now: str | None) -> Kind | None:
    """Compare two verdicts of one test. None stands for a test that is not there."""
    if now is None:
        return "vanished"
    if now in RED:
        return "still" if before in RED else "new"
    if now in ("passed", "flaky") and before in (*RED, "known"):
        return "fixed"
    return "skipped" if now == "skipped" and before not in (None, "skipped") else None


def compare(baseline: Results, now: Results) -> dict[str, dict[str, list[str]]]:
    before, after = (
        {(job.cell, job.suite, test.id): test.verdict for job in one.jobs for test in job.tests}
        for one in (baseline, now)
    )
    ran = {(job.cell, job.suite) for job in now.jobs if job.ran}
    changes: dict[str, dict[str, list[str]]] = {}
    for key in {**after, **before}:
        cell, suite, test = key
        # A test such as (exit) is there only while it fails.
        is_cured = is_synthetic(test) and (cell, suite) in ran
        kind = kind_of_change(before.get(key), after.get(key, "passed" if is_cured else None))
        if title := TITLES.get(kind):
            changes.setdefault(cell, {}).setdefault(title, []).append(f"{suite}: {test}")
    return changes
