"""What changed between a baseline and now, per cell."""

from collections.abc import Iterator

from harness.results.model import Results, Test
from harness.results.names import is_stand_in

KINDS = ("New failures", "Fixed", "Vanished", "Now skipped")


def compare(baseline: Results, now: Results) -> dict[str, dict[str, list[str]]]:
    """Map each cell to each kind of change, and that to its tests."""
    before, after = (
        {(job.cell, job.suite, test.id): test for job in results.jobs for test in job.tests}
        for results in (baseline, now)
    )
    ran = {(job.cell, job.suite) for job in now.jobs if job.ran}
    changes: dict[str, dict[str, list[str]]] = {}
    for key in {**after, **before}:
        cell, suite, test = key
        for kind in _kinds(before.get(key), after.get(key), (cell, suite) in ran):
            changes.setdefault(cell, {}).setdefault(kind, []).append(f"{suite}: {test}")
    return changes


def _kinds(before: Test | None, after: Test | None, job_ran: bool) -> Iterator[str]:
    was_red = before is not None and before.is_red
    if after is None:
        assert before
        yield "Fixed" if is_stand_in(before.id) and job_ran else "Vanished"
    elif after.is_red and not was_red:
        yield "New failures"
    elif after.verdict in ("passed", "flaky") and before and (was_red or before.verdict == "known"):
        yield "Fixed"
    elif after.verdict == "skipped" and before and before.verdict != "skipped":
        yield "Now skipped"
