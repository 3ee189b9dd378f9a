"""For `report --against-plan`: what only the gathered results can say about the plan's jobs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.execution.holds import why_held
from harness.pins.conditions import resolved_in
from harness.plan.jobs import Job, Plan
from harness.plan.pairing import describe_resolved, settled
from harness.results.model import JobResult, Part, Results
from harness.results.setup import Setup
from harness.util.errors import Misconfigured, Unavailable
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import held_against


def judged_against(results: Results, plan: Plan, setup_of: Callable[[Job], Setup]) -> Results:
    """Hold results against the plan, and say why a job rightly or wrongly got no step."""
    found = {job.name: job for job in results.jobs}
    installed = {job.cell: job.loaded.packages for job in results.jobs if job.loaded.packages}
    grid = [_as_it_turned_out(plan, job, found.get(job.name), installed) for job in plan.grid]
    results = held_against(results, replace(plan, grid=tuple(grid)), setup_of)
    jobs = {job.name: job for job in results.jobs}
    expected = {job.name for job in plan.jobs}
    for job in sorted(grid, key=lambda job: plan.holds.stage_of(job.name)):
        result = jobs[job.name]
        if job.inapplicable or result.parts or (result.planned and result.planned.conflict):
            continue
        if job.name not in expected:
            jobs[job.name] = _not_run(result, _unforeseen(job))
        elif held := why_held(plan.holds.before(job.name), jobs, results.strict):
            jobs[job.name] = _not_run(result, held)
    return replace(results, jobs=tuple(jobs.values()))


def _as_it_turned_out(
    plan: Plan, job: Job, result: JobResult | None, installed: Mapping[str, Mapping[str, str]]
) -> Job:
    if not job.is_provisional:
        return job
    if result and (result.resolved or result.parts):
        resolved = result.resolved
    else:
        resolved = resolved_in(job.cell, installed.get(job.cell.name, {}))
    return settled(plan.project, job, resolved) if resolved else job


def _unforeseen(job: Job) -> Unavailable:
    return Misconfigured(
        f"it applies, since {describe_resolved(job.resolved)}. The plan expected a newer release, "
        "and gave it no step. Give that pin an upper bound"
    )


def _not_run(result: JobResult, why: Unavailable) -> JobResult:
    # With no time, it gives way to any run of the job that is merged with it later.
    part = Part(0, "not-run", str(why), tests=(), obstacle=why.obstacle)
    if planned := result.planned:
        setup = planned.setup or {}
        part = replace(part, keyword=planned.keyword, selected=planned.selected, setup=setup)
    return conclude(result, [part])
