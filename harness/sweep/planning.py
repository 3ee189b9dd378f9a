"""What a sweep runs, what it leaves out, and what that will cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from harness.compat.check import Checker
from harness.plan import Plan
from harness.results.model import Results, Sweep, SweepCell
from harness.runtimes.packages import Package, packages_for
from harness.runtimes.protocol import Runtime
from harness.schedule.durations import Durations
from harness.text import hide_credentials


@dataclass(frozen=True)
class Cost:
    jobs: int
    builds: int
    cached_builds: int
    # Of the jobs that have been timed before, one after another.
    seconds: float
    untimed_jobs: int


def plan_sweep(plan: Plan, replaced: Sequence[str], prune: bool) -> tuple[Plan, Sweep]:
    checker = Checker(plan.project)
    against = {
        cell.name: " ".join(f"{e.message} [{e.rule}]" for e in checker.errors(cell, replaced))
        or None
        for cell in plan.cells
    }
    cells = (SweepCell(name, plan.project.labels[name], why) for name, why in against.items())
    grid = (
        replace(job, inapplicable="ruled out by `check`")
        if prune and against[job.cell.name]
        else job
        for job in plan.grid
    )
    sweep = Sweep(plan.selection.sweep or "", tuple(cells), plan.selection.refresh)
    return replace(plan, grid=tuple(grid)), sweep


def still_valid(earlier: Results, plan: Plan, packages: Sequence[Package]) -> Results:
    """Drop the results of cells whose definition has changed since."""
    now = {cell.name: cell for cell in plan.cells}

    def same(recorded: Mapping[str, str], current: Mapping[str, str]) -> bool:
        return recorded.keys() == current.keys() and all(
            "****" in value or value == hide_credentials(current[name])
            for name, value in recorded.items()
        )

    unchanged = {
        was.name
        for was in earlier.cells
        if (cell := now.get(was.name))
        and same(was.args, cell.args)
        and same(was.environment, cell.environment)
        and was.packages
        == {p.name: p.digest for p in packages_for(cell, packages, plan.project.cells)}
    }
    return replace(
        earlier,
        cells=tuple(cell for cell in earlier.cells if cell.name in unchanged),
        jobs=tuple(job for job in earlier.jobs if job.cell in unchanged),
    )


def cost_of(
    plan: Plan, runtime: Runtime, packages: Sequence[Package], durations: Durations
) -> Cost:
    cells = {job.cell.name: job.cell for job in plan.jobs}.values()
    builds = dict(
        runtime.look_up(cell, packages_for(cell, packages, plan.project.cells))
        for cell in cells
        if not runtime.obstacle(cell, isolated=False)
    )
    times = [durations.expected(job) for job in plan.jobs]
    total = sum(filter(None, times))
    return Cost(len(times), len(builds), sum(builds.values()), total, times.count(None))


def refresh_token() -> str:
    return datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%f")[:-3]
