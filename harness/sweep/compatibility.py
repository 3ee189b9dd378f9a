"""A sweep's answer: which combinations work, and what sets the others apart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal, NamedTuple

from harness.results.model import JobResult, Results, SweepCell
from harness.results.names import MISSING, is_check
from harness.results.outcomes import Cause, Test, Verdict, cause_key
from harness.results.parts import lacks_shards
from harness.results.verification import REFERENCE_CELL
from harness.sweep.figures import Cost, Figure, comparisons_of, costs_of

Outcome = Literal["works", "known", "differs", "fails", "not compared", "ruled out", "not run"]


@dataclass(frozen=True)
class Row:
    cell: str
    labels: dict[str, str]
    # With "known", all of the cell's failures are declared ones.
    # With "differs" it runs, but trains another model.
    outcome: Outcome
    detail: str = ""
    category: str | None = None
    # For a cell with failures, a test that failed of that cause.
    suite: str | None = None
    test: str | None = None
    # By the title of each metric.
    figures: dict[str, Figure] = field(default_factory=dict)


@dataclass(frozen=True)
class Compatibility:
    sweep: str
    axes: list[str]
    rows: list[Row]
    # The one axis, or else the one pair, whose values tell red from green.
    separating_axes: list[str]
    # Where a rule and the real result disagree.
    disagreements: list[str]
    # The unit of each metric, by its title, and what each pin costs.
    metrics: dict[str, str] = field(default_factory=dict)
    costs: list[Cost] = field(default_factory=list)


class _Failure(NamedTuple):
    suite: str
    test: Test
    cause: Cause


def compatibility_of(results: Results) -> Compatibility | None:
    # After a refusal, an earlier run's table would be taken for the refused run's.
    if results.sweep is None or results.refused:
        return None
    jobs: dict[str, list[JobResult]] = {}
    for job in results.jobs:
        jobs.setdefault(job.cell, []).append(job)
    cells = results.sweep.cells
    rows = [_row(cell, jobs.get(cell.name, [])) for cell in cells]
    axes = list(cells[0].labels) if cells else []
    disagreements = []
    for cell, row in zip(cells, rows, strict=True):
        if disagreement := _disagreement(cell, row, jobs.get(cell.name, [])):
            disagreements.append(disagreement)
    comparisons = comparisons_of(results)
    labels = {cell.name: cell.labels for cell in cells}
    figures: dict[str, dict[str, Figure]] = {}
    costs: list[Cost] = []
    for comparison in comparisons:
        costs += costs_of(comparison, labels)
        for figure in comparison.figures:
            figures.setdefault(figure.cell, {})[comparison.title] = figure
    green, red = _green_and_red(rows, jobs)
    return Compatibility(
        results.sweep.name,
        axes,
        [replace(row, figures=figures.get(row.cell, {})) for row in rows],
        _separating(axes, green, red),
        disagreements,
        {comparison.title: comparison.rule.unit for comparison in comparisons},
        costs,
    )


def _with_verdict(jobs: Sequence[JobResult], *verdicts: Verdict) -> list[_Failure]:
    failures = []
    for job in jobs:
        for test in job.tests:
            # A job that left no results says nothing about its cell.
            if job.ran and test.verdict in verdicts and test.id != MISSING:
                cause = test.cause or Cause("user-code", None, test.message, "")
                failures.append(_Failure(job.suite, test, cause))
    return failures


def _leading(failures: Sequence[_Failure]) -> _Failure:
    """Take the commonest cause, and prefer a test's own error to one that follows from it."""
    counts = Counter(cause_key(failure.cause) for failure in failures)

    def weight(failure: _Failure) -> tuple[bool, int]:
        is_derived = failure.cause.follow_on or failure.cause.category in ("harness", "metric")
        return not is_derived, counts[cause_key(failure.cause)]

    return max(failures, key=weight)


def _why_incomplete(job: JobResult) -> str | None:
    if not job.ran:
        return job.reason or f"{job.suite} did not finish"
    if lacks_shards(job):
        return f"some shards of {job.suite} left no results"
    return next((test.message for test in job.tests if test.id == MISSING), None)


def _worst_outcome(failures: Sequence[_Failure]) -> tuple[Outcome, list[_Failure]]:
    """Return the outcome of a cell with these failures, and those that give it."""
    by_outcome: dict[Outcome, list[_Failure]] = {"fails": [], "differs": [], "not compared": []}
    for failure in failures:
        if failure.cause.category == "divergence":
            by_outcome["differs"].append(failure)
        elif is_check(failure.test.id):
            by_outcome["not compared"].append(failure)
        else:
            by_outcome["fails"].append(failure)
    return next((outcome, found) for outcome, found in by_outcome.items() if found)


def _row(cell: SweepCell, jobs: Sequence[JobResult]) -> Row:
    due = [job for job in jobs if job.status not in ("not-applicable", "deselected")]
    if failures := _with_verdict(due, "failed", "error"):
        outcome, telling = _worst_outcome(failures)
        suite, test, cause = _leading(telling)
        detail = cause.error or test.message
        return Row(cell.name, cell.labels, outcome, detail, cause.category, suite, test.id)
    for job in due:
        if reason := _why_incomplete(job):
            return Row(cell.name, cell.labels, "not run", reason)
    if known := _with_verdict(due, "known"):
        suite, test, cause = _leading(known)
        detail = test.known_because or test.message
        return Row(cell.name, cell.labels, "known", detail, cause.category, suite, test.id)
    for job in due:
        for check in job.checks:
            if (check.name, check.state) == (REFERENCE_CELL, "waived"):
                return Row(cell.name, cell.labels, "not compared", check.remark)
    if due:
        return Row(cell.name, cell.labels, "works")
    if cell.ruled_out:
        return Row(cell.name, cell.labels, "ruled out", cell.ruled_out)
    reason = next((job.reason for job in jobs if job.reason), "it was not selected")
    return Row(cell.name, cell.labels, "not run", reason)


def _disagreement(cell: SweepCell, row: Row, jobs: Sequence[JobResult]) -> str | None:
    if cell.ruled_out and row.outcome == "works":
        return f"{cell.name} works in these suites, though a rule is against it: {cell.ruled_out}"
    failures = _with_verdict(jobs, "failed", "error")
    mismatches = [failure for failure in failures if failure.cause.deterministic]
    if mismatches and not cell.ruled_out:
        error = _leading(mismatches).cause.error
        return f"{cell.name} fails on a version mismatch that no rule foresees: {error}"
    return None


def _green_and_red(
    rows: Sequence[Row], jobs: Mapping[str, Sequence[JobResult]]
) -> tuple[list[Row], list[Row]]:
    """Known failures are the red ones only if there are no others."""
    works = [row for row in rows if row.outcome == "works"]
    known = [row for row in rows if row.outcome == "known"]
    red = [row for row in rows if row.outcome in ("fails", "differs")]
    if not red:
        return works, known
    failed = {(row.suite, row.test) for row in red}
    cleared = [row for row in known if _is_free_of(jobs[row.cell], failed)]
    return works + cleared, red


def _is_free_of(jobs: Sequence[JobResult], failed: set[tuple[str | None, str | None]]) -> bool:
    """Say whether a cell surely lacks these failures. A known failure may have hidden them."""
    suites = {suite for suite, _ in failed}
    for job in jobs:
        known = {(job.suite, test.id) for test in job.tests if test.verdict == "known"}
        has_passed = any(test.verdict in ("passed", "flaky") for test in job.tests)
        if known & failed or (known and job.suite in suites and not has_passed):
            return False
    return True


def _separating(axes: Sequence[str], green: Sequence[Row], red: Sequence[Row]) -> list[str]:
    if not (green and red):
        return []
    for size in (1, 2):
        found = [
            chosen
            for chosen in combinations(axes, size)
            if _values(green, chosen).isdisjoint(_values(red, chosen))
        ]
        if found:
            return list(found[0]) if len(found) == 1 else []
    return []


def _values(rows: Sequence[Row], axes: Sequence[str]) -> set[tuple[str, ...]]:
    values = set()
    for row in rows:
        values.add(tuple(row.labels[axis] for axis in axes))
    return values
