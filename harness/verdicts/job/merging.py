"""Merge the results of several runs, such as the steps of one CI build."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from harness.config.private import shown_args
from harness.pins.check import Checker
from harness.pins.pinned import describe_stack
from harness.plan.jobs import Job, Plan
from harness.plan.request import RunRequest, Selection
from harness.results.model import CellResult, JobResult, Planned, Results
from harness.results.parts import make_a_whole, parts_of
from harness.results.setup import Setup
from harness.util.masking import masked
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.judging import wrong_pins
from harness.verdicts.job.references import with_references
from harness.verdicts.job.shards import with_all_shards

_T = TypeVar("_T")


def merge(runs: Sequence[Results]) -> Results:
    """Merge runs, and require every shard of each job that has some."""
    if len(runs) == 1:
        return replace(runs[0], jobs=with_references(map(requiring_all_shards, runs[0].jobs)))
    in_order = sorted(runs, key=lambda run: run.started)
    by_name: dict[str, list[JobResult]] = {}
    for run in in_order:
        for job in (*_not_repeated(run), *run.jobs):
            by_name.setdefault(job.name, []).append(job)
    jobs = with_references(requiring_all_shards(join(results)) for results in by_name.values())
    timed = [run for run in in_order if run.started]
    started = timed[0].started if timed else 0
    return Results(
        started,
        seconds=max((run.started + run.seconds - started for run in timed), default=0),
        runtime=_runtimes(runs),
        strict=any(run.strict for run in runs),
        refused=_first(run.refused for run in in_order),
        cells=_merged_cells(in_order),
        jobs=jobs,
        request=_request_to_repeat(in_order, jobs),
        sweep=_first(run.sweep for run in reversed(in_order)),
    )


def _first(values: Iterable[_T | None]) -> _T | None:
    """Return the first value that is set."""
    for value in values:
        if value:
            return value
    return None


def _runtimes(runs: Sequence[Results]) -> str | None:
    """List each runtime once. A report that was merged earlier may have such a list already."""
    runtimes = set()
    for run in runs:
        if run.runtime:
            runtimes.update(run.runtime.split(", "))
    return ", ".join(sorted(runtimes)) or None


def _merged_cells(runs: Sequence[Results]) -> tuple[CellResult, ...]:
    """Keep each cell's last record with a build, or else its first."""
    cells: dict[str, CellResult] = {}
    for run in runs:
        for cell in run.cells:
            if cell.key or cell.name not in cells:
                cells[cell.name] = cell
    return tuple(cells.values())


def _request_to_repeat(runs: Sequence[Results], jobs: Sequence[JobResult]) -> RunRequest | None:
    """Give `--failed` the options of the last run that had a failure which still stands."""
    standing = _red_tests(jobs)
    with_request = [run for run in runs if run.request]
    failed = [run for run in with_request if standing & _red_tests(run.jobs)]
    request = _first(run.request for run in reversed(failed or with_request))
    return RunRequest().repeating(request) if request else None


def _red_tests(jobs: Sequence[JobResult]) -> set[tuple[str, str]]:
    red: set[tuple[str, str]] = set()
    for job in jobs:
        red.update((job.name, test.id) for test in job.tests if test.is_red)
    return red


def requiring_all_shards(job: JobResult) -> JobResult:
    """Note that no more shards of a job will come, so that an absent one makes it red."""
    if not any(part.shard for part in job.parts):
        return job
    return conclude(replace(job, owes_all_shards=True), parts_of(job))


def _not_repeated(run: Results) -> list[JobResult]:
    """Return the earlier failures that a run of `--failed` is red for."""
    if run.terms.is_partial_rerun:
        return []
    return [job for job in run.earlier_jobs if job.name in run.not_repeated]


def join(jobs: Sequence[JobResult]) -> JobResult:
    """Conclude one job from all its results. Its times and rules are those of the last."""
    last = max(reversed(jobs), key=lambda job: (bool(job.tests or job.log), job.started or 0))
    planned = _first(job.planned for job in reversed(jobs))
    parts = []
    for job in jobs:
        parts += parts_of(job)
    merged = conclude(replace(last, planned=planned), parts)
    merged = with_all_shards(merged, jobs)
    # A reader who follows the link wants the log and the command that show the failure.
    shown = _last_with_a_standing_failure(jobs, merged) or last
    reused_from = None
    # A narrower run beside a reused job leaves the rest of its tests reused.
    if last.reused_from or not make_a_whole(last.parts):
        reused_from = _first(job.reused_from for job in reversed(jobs))
    return replace(
        merged,
        reused_from=reused_from,
        slowest=_first(job.slowest for job in reversed(jobs)),
        log=shown.log or last.log,
        rerun=shown.rerun or last.rerun,
    )


def _last_with_a_standing_failure(jobs: Sequence[JobResult], merged: JobResult) -> JobResult | None:
    red = {test.id: test for test in merged.tests if test.is_red}
    for job in reversed(jobs):
        if any(red.get(test.id) == test for test in job.tests):
            return job
    return None


def held_against(results: Results, plan: Plan, setup_of: Callable[[Job], Setup]) -> Results:
    """Hold gathered results against the plan, so that a job that left nothing is red."""
    checker = Checker(plan.project)
    found = {job.name: job for job in results.jobs}
    jobs = []
    for job in plan.grid:
        result = found.pop(job.name, None)
        if job.inapplicable:
            jobs.append(result or _inapplicable(job))
            continue
        planned = Planned(job.keyword, job.tests, setup_of(job))
        result = result or JobResult(job.cell.name, job.suite_name, "failed")
        if not result.parts:
            errors = checker.errors(job.cell)
            if errors:
                planned = replace(planned, conflict=wrong_pins(errors))
        result = replace(result, planned=masked(planned))
        jobs.append(conclude(result, parts_of(result)))
    unplanned = list(found.values())
    held = replace(
        results,
        jobs=tuple(jobs + unplanned),
        cells=_cells_with_planned(results, plan),
        unserved=unserved_selectors(plan.selection, jobs),
    )
    return masked(held)


def _cells_with_planned(results: Results, plan: Plan) -> tuple[CellResult, ...]:
    cells = {}
    for planned in plan.cells:
        cells[planned.name] = CellResult(
            planned.name,
            planned.gpu,
            planned.experimental,
            shown_args(planned),
            stack=describe_stack(planned),
        )
    for cell in results.cells:
        if cell.name in cells:
            # The plan says which cells may fail today.
            cell = replace(cell, experimental=cells[cell.name].experimental)
        cells[cell.name] = cell
    return tuple(cells.values())


def unserved_selectors(selection: Selection, jobs: list[JobResult]) -> tuple[str, ...]:
    """Name each --cell and --suite for which no job was even tried."""
    served = [job for job in jobs if job.status not in ("not-run", "not-applicable")]
    return selection.unserved([(job.cell, job.suite) for job in served])


def _inapplicable(job: Job) -> JobResult:
    return JobResult(job.cell.name, job.suite_name, "not-applicable", job.inapplicable)
