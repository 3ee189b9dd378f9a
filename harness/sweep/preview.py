"""A sweep before it runs: what it will cost, and its cells as Compose services."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

import yaml

from harness.builders.packages import Package, packages_for
from harness.builders.protocol import Runtime
from harness.config.cell import Cell
from harness.history.durations import Durations
from harness.pins.check import Checker
from harness.plan.jobs import Plan
from harness.results.model import Sweep, SweepCell
from harness.util.masking import masked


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
    return replace(plan, grid=tuple(grid)), masked(sweep)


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


def compose_block(cell: Cell, base: Cell) -> str:
    service: dict[str, object] = {"extends": base.name}
    if args := _changed(cell.args, base.args):
        service["build"] = {"args": args}
    if environment := _changed(cell.environment, base.environment):
        service["environment"] = environment
    lines = yaml.safe_dump({cell.name: service}, sort_keys=False, width=1 << 20).splitlines()
    if cell.ranks:
        lines.insert(0, f"# Compose cannot set the ranks. Run this cell with --ranks {cell.ranks}.")
    return "".join(f"  {line}\n" for line in lines)


def _changed(values: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.replace("$", "$$") for name, value in values.items() if base.get(name) != value
    }
