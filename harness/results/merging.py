"""Merge the results of several runs, such as the steps of one CI build."""

from collections.abc import Sequence
from dataclasses import replace

from harness.results.ledger import status_of
from harness.results.model import CellResult, JobResult, Results
from harness.results.names import is_stand_in


def merge(runs: Sequence[Results]) -> Results:
    if len(runs) == 1:
        return runs[0]
    in_order = sorted(runs, key=lambda run: run.started)
    jobs: dict[str, JobResult] = {}
    cells: dict[str, CellResult] = {}
    for run in in_order:
        for cell in run.cells:
            cells[cell.name] = cell if cell.key else cells.get(cell.name, cell)
        for job in run.jobs:
            jobs[job.name] = _later(jobs[job.name], job) if job.name in jobs else job
    timed = [run for run in in_order if run.started]
    started = timed[0].started if timed else 0
    return Results(
        started,
        max((run.started + run.seconds - started for run in timed), default=0),
        ", ".join(sorted({run.runtime for run in runs if run.runtime})) or None,
        any(run.strict for run in runs),
        cells=tuple(cells.values()),
        jobs=tuple(jobs.values()),
        sweep=next((run.sweep for run in reversed(in_order) if run.sweep), None),
    )


def _later(earlier: JobResult, later: JobResult) -> JobResult:
    """The later result wins test by test, so that a partial rerun hides no failure."""
    if not earlier.ran:
        return earlier if later.status == "deselected" else later
    if not later.ran:
        return later if later.status in ("infrastructure", "unfinished") else earlier
    tests = {test.id: test for test in earlier.tests if not is_stand_in(test.id)}
    tests.update((test.id, test) for test in later.tests)
    return replace(later, tests=tuple(tests.values()), status=status_of(list(tests.values())))
