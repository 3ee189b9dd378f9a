"""`harness sweep`: run every combination of a sweep's axes, or only say what that would take."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.app.build import prune_cache
from harness.app.context import open_context
from harness.app.planning import plan_for, plan_sweep, sweep_of
from harness.app.run import execute
from harness.config.project import Project
from harness.history.database import DEFAULT_HISTORY
from harness.plan.jobs import Plan
from harness.plan.request import RunRequest
from harness.plan.sweeps import refresh_token
from harness.reports.console import Console, warn
from harness.results.model import RESULTS_FILE, Results, Sweep
from harness.results.store import load_results
from harness.sweep.preview import Cost, compose_block, cost_of
from harness.util.errors import ConfigError
from harness.verdicts.job.references import with_references


def sweep(request: RunRequest, console: Console, budget: float | None, resume: bool) -> Results:
    name = request.selection.sweep or ""
    earlier = _earlier_sweep(request.out, name) if resume else None
    if earlier and earlier.sweep:
        request = request.selecting(refresh=earlier.sweep.refresh)
    else:
        request = request.selecting(refresh=refresh_token())
    plan = plan_sweep(plan_for(request), request)
    history = request.history or plan.project.root / DEFAULT_HISTORY
    record = sweep_of(plan)
    request = replace(request, no_check=request.no_prune, history=history)
    with open_context(plan, request, console) as context:
        if budget is not None:
            context = replace(context, last_start=time.monotonic() + budget)
        amend = partial(_as_sweep, record=record, earlier=earlier, project=plan.project)
        results = execute(plan, context, console, amend, resuming=earlier)
        limit = plan.project.settings.sweeps[name].max_cache
        if limit and not results.interrupted:
            prune_cache(context, limit, console)
    return results


def _as_sweep(now: Results, record: Sweep, earlier: Results | None, project: Project) -> Results:
    """A resumed sweep keeps the jobs that --cell or --suite has left out this time."""
    if not (earlier and earlier.sweep):
        return replace(now, sweep=record)
    selected = {job.name for job in now.jobs}
    cells = {cell.name for cell in project.cells}
    kept_jobs = []
    for job in earlier.jobs:
        still_exists = job.cell in cells and job.suite in project.settings.suites
        if still_exists and job.name not in selected:
            kept_jobs.append(job)
    kept_names = {job.cell for job in kept_jobs} - {cell.name for cell in now.cells}
    kept_cells = tuple(cell for cell in earlier.cells if cell.name in kept_names)
    kept_sweep_cells = tuple(cell for cell in earlier.sweep.cells if cell.name in kept_names)
    return replace(
        now,
        jobs=with_references([*now.jobs, *kept_jobs]),
        cells=now.cells + kept_cells,
        sweep=replace(record, cells=record.cells + kept_sweep_cells),
    )


def dry_run(request: RunRequest, console: Console) -> tuple[Plan, Cost]:
    request = request.selecting(refresh=refresh_token())
    plan = plan_sweep(plan_for(request), request)
    with open_context(plan, request, console, is_dry=True) as context:
        return plan, cost_of(plan, context)


def as_compose(request: RunRequest) -> str:
    """Return the sweep's selected cells as services to paste into the Compose file."""
    plan = plan_for(request)
    warn(plan.unused_axes())
    matrix = plan.project.matrix
    assert matrix
    base_name = matrix.settings.sweeps[request.selection.sweep or ""].base
    base = next(cell for cell in matrix.cells if cell.name == base_name)
    cells = [cell for cell in plan.cells if cell.name in plan.project.labels]
    return "\n".join(compose_block(cell, base) for cell in cells)


def _earlier_sweep(out: Path, name: str) -> Results | None:
    if not (out / RESULTS_FILE).exists():
        return None
    earlier = load_results(out)
    if not earlier.sweep or earlier.sweep.name != name:
        raise ConfigError(f"{out}: holds no sweep named {name}. Drop --resume, or change --out.")
    return earlier
