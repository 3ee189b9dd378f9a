"""The jobs as a table of cells and suites, less the rows and columns in which nothing ran."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.reports.figures import list_some
from harness.reports.wording import STATUS_WORDS, tally
from harness.results.model import JobResult, Results, Status
from harness.results.outcomes import Test
from harness.util.text import count_of

_MAX_NAMED = 10
_MAX_REASONS = 4


@dataclass(frozen=True)
class IdleCells:
    """The cells that ran nothing, for one reason. A line stands for their rows."""

    status: Status
    reason: str
    cells: list[str]

    @property
    def title(self) -> str:
        return f"{STATUS_WORDS[self.status]} in {count_of(len(self.cells), 'cell')}"

    @property
    def names(self) -> str:
        return list_some(self.cells, _MAX_NAMED)


@dataclass(frozen=True)
class Grid:
    suites: list[str]
    rows: dict[str, list[JobResult | None]]
    # Why jobs in the rows did not run, each reason once. Its number is its position, from 1.
    notes: list[str]
    idle: list[IdleCells]
    # A sentence on the suites that apply to no cell, if there are any.
    inapplicable: str | None

    def label(self, job: JobResult | None) -> str:
        if job is None:
            return ""
        word = STATUS_WORDS[job.status]
        if job.reason in self.notes:
            return f"{word} [{self.notes.index(job.reason) + 1}]"
        if job.reason:
            return word
        label = f"{word} {_short_tally(job.tests)}".rstrip()
        return f"{label}, reused" if job.reused_from else label


def grid_of(results: Results) -> Grid:
    jobs_by_cell: dict[str, list[JobResult]] = {}
    for job in results.jobs:
        jobs_by_cell.setdefault(job.cell, []).append(job)
    idle: dict[tuple[Status, str], IdleCells] = {}
    busy: dict[str, dict[str, JobResult]] = {}
    for cell, jobs in jobs_by_cell.items():
        if why := _why_idle(jobs):
            idle.setdefault(why, IdleCells(*why, [])).cells.append(cell)
        else:
            busy[cell] = {job.suite: job for job in jobs}

    in_busy_cells = [job for job in results.jobs if job.cell in busy]
    applying = {job.suite for job in _applicable(in_busy_cells)}
    shown = [job for job in in_busy_cells if job.suite in applying]
    suites = list(dict.fromkeys(job.suite for job in shown))
    rows = {cell: list(map(by_suite.get, suites)) for cell, by_suite in busy.items()}
    notes = list(dict.fromkeys(job.reason for job in shown if job.reason))
    return Grid(suites, rows, notes, list(idle.values()), _describe_inapplicable(results.jobs))


def _applicable(jobs: Sequence[JobResult]) -> list[JobResult]:
    return [job for job in jobs if job.status != "not-applicable"]


def _why_idle(jobs: Sequence[JobResult]) -> tuple[Status, str] | None:
    """Return the status and the reason that all of a cell's jobs share, if none was started."""
    due = _applicable(jobs)
    if not due:
        return "not-applicable", _reasons_of(jobs)
    first = due[0]
    is_shared = all((job.status, job.reason) == (first.status, first.reason) for job in due)
    has_started = any(job.tests or job.attempts for job in due)
    if first.reason and is_shared and not has_started:
        return first.status, first.reason
    return None


def _describe_inapplicable(jobs: Sequence[JobResult]) -> str | None:
    applying = {job.suite for job in _applicable(jobs)}
    # A cell to which no suite applies has a line of its own, with the same reasons.
    cells = {job.cell for job in _applicable(jobs)}
    unused = [job for job in jobs if job.suite not in applying and job.cell in cells]
    if not unused:
        return None
    suites = count_of(len({job.suite for job in unused}), "suite")
    return f"{suites} n/a in every cell: {_reasons_of(unused)}"


def _reasons_of(jobs: Sequence[JobResult]) -> str:
    reasons = list(dict.fromkeys(job.reason for job in jobs if job.reason))
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = ["..."]
    return "; ".join(reasons)


def _short_tally(tests: Sequence[Test]) -> str:
    """Count what explains a job's status. Skipped tests count only if there are no others."""
    ran = [test for test in tests if test.verdict != "skipped"]
    red = sum(test.is_red for test in ran)
    known = sum(test.verdict == "known" for test in ran)
    if failed := red or known:
        return f"{failed} of {len(ran)} failed"
    return tally(ran or tests)
