"""harness sweep"""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import click

from harness.app.run import execute
from harness.app.session import Session, rerun_prefix, session_for
from harness.cli import options
from harness.cli.options import names_of
from harness.cli.output import print_json, warn
from harness.cli.project import open_project
from harness.cli.prune import prune_and_tell
from harness.cli.refusals import RunningCommand
from harness.history.database import DEFAULT_HISTORY
from harness.history.durations import Durations
from harness.plan.jobs import Plan, make_plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.reports.wording import duration
from harness.results.exit_status import exit_status
from harness.results.model import RESULTS_FILE, Results, Sweep
from harness.results.store import load_results
from harness.sweep.compatibility import compatibility_of
from harness.sweep.preview import compose_block, cost_of, plan_sweep, refresh_token
from harness.util.errors import ConfigError, ExitStatus
from harness.util.text import count_of

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", text)):
        raise ValueError("write a time such as 90m or 6h")
    return float(found[1]) * _UNITS[found[2]]


@click.command("sweep", cls=RunningCommand)
@click.argument("name", shell_complete=names_of("sweeps"))
@options.config_option
@options.sweep_selection_options
@options.input_options
@options.control_options
@options.no_prune_option
@options.history_option
@options.fail_on_option
@click.option("--dry-run", is_flag=True, help="List the cells and the cost, and run nothing.")
@click.option("--compose", is_flag=True, help="Print the selected cells as Compose blocks.")
@click.option("--budget", type=_seconds, metavar="TIME", help="Start nothing after, say, 90m.")
@click.option("--resume", is_flag=True, help="Keep the jobs in --out whose inputs are unchanged.")
@options.json_option
def command(
    name: str,
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    controls: options.Controls,
    no_prune: bool,
    history: Path | None,
    fail_on: str,
    dry_run: bool,
    compose: bool,
    budget: float | None,
    resume: bool,
    as_json: bool,
) -> ExitStatus:
    """Run every combination of a sweep's axes, and say which work together.

    The history is harness-history.db, beside harness.toml, unless --history names another.

    \b
    Example:
      harness sweep tfra --no-prune --budget 2h
    """
    project = open_project(config)
    earlier = _unfinished(controls.out, name) if resume else None
    refresh = earlier.sweep.refresh if earlier and earlier.sweep else refresh_token()
    selection = replace(selection, sweep=name, refresh="" if compose else refresh)
    replaced = [package for package, _ in inputs.packages]
    plan, sweep = plan_sweep(make_plan(project, selection), replaced, prune=not no_prune)
    settings = project.settings.sweeps[name]
    if compose:
        warn(plan.unused_axes())
        base = next(cell for cell in project.cells if cell.name == settings.base)
        click.echo("\n".join(compose_block(cell, base) for cell in plan.cells), nl=False)
        return ExitStatus.OK
    with session_for(plan, inputs, Console(sys.stderr if as_json else None)) as session:
        if dry_run:
            _print_cost(plan, sweep, session, as_json)
            return ExitStatus.OK
        history = history or project.root / DEFAULT_HISTORY
        if budget is not None:
            session.cancel.set_budget(budget)
        rerun = (*rerun_prefix(config, inputs, session.runtime.name, selection), "--no-check")
        run_options = replace(session.run_options(controls), check=False, rerun=rerun)
        results = execute(plan, run_options, session, history=history, sweep=sweep, earlier=earlier)
        if settings.max_cache and not results.interrupted:
            prune_and_tell(session, settings.max_cache)
    if as_json:
        print_json(compatibility_of(results))
    return exit_status(results, fail_on == "new")


def _unfinished(out: Path, name: str) -> Results | None:
    if not (out / RESULTS_FILE).exists():
        return None
    earlier = load_results(out)
    if not earlier.sweep or earlier.sweep.name != name:
        raise ConfigError(f"{out}: holds no sweep named {name}. Drop --resume, or change --out.")
    return earlier


def _print_cost(plan: Plan, sweep: Sweep, session: Session, as_json: bool) -> None:
    cost = cost_of(plan, session.runtime, session.packages, Durations(os.environ))
    if as_json:
        print_json({"cells": sweep.cells, "cost": cost})
        return
    console, running = session.console, {job.cell.name for job in plan.jobs}
    for cell in sweep.cells:
        fate = ("run      ", "green") if cell.name in running else ("left out ", "dim")
        console.line(fate, cell.name)
        if cell.ruled_out:
            console.line((f"ruled out: {cell.ruled_out}", "dim"), indent=9)
    untimed = f", and {count_of(cost.untimed_jobs, 'job')} never timed" if cost.untimed_jobs else ""
    console.line(
        f"{len(running)} of {count_of(len(sweep.cells), 'cell')}: "
        f"{count_of(cost.builds, 'build')} ({cost.cached_builds} cached), "
        f"{count_of(cost.jobs, 'job')}, {duration(cost.seconds)} of tests{untimed}"
    )
