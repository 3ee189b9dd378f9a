"""harness sweep"""

import re
import sys

import click

from harness.app import sweep as sweeps
from harness.app.forecast import print_submissions
from harness.app.planning import sweep_of
from harness.cli import options
from harness.cli.options import names_of
from harness.plan.jobs import Plan
from harness.plan.request import RunRequest
from harness.reports.console import Console, print_json
from harness.reports.wording import duration
from harness.results.obligations import exit_status
from harness.sweep.compatibility import compatibility_of
from harness.sweep.preview import Cost
from harness.util.errors import ExitStatus
from harness.util.text import count_of

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", text)):
        raise ValueError("write a time such as 90m or 6h")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2]]


@click.command("sweep")
@click.argument("sweep", metavar="NAME", shell_complete=names_of("sweeps"))
@options.config_option
@options.sweep_selection_options
@options.input_options
@options.backend_option
@options.control_options
@options.no_prune_option
@options.reuse_options
@options.history_option
@options.fail_on_option
@click.option("--dry-run", is_flag=True, help="List the cells and the cost, and run nothing.")
@click.option("--compose", is_flag=True, help="Print the selected cells as Compose blocks.")
@click.option(
    "--budget",
    type=_seconds,
    metavar="TIME",
    help="Start no build or job after this long, such as 90m or 6h.",
)
@click.option(
    "--resume",
    is_flag=True,
    help="Continue the sweep in --out. Keep each finished job whose inputs are unchanged.",
)
@options.json_option
@options.as_request
def sweep_command(
    request: RunRequest,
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
    console = Console(sys.stderr if as_json else None)
    if compose:
        click.echo(sweeps.as_compose(request), nl=False)
        return ExitStatus.OK
    if dry_run:
        plan, cost = sweeps.dry_run(request, console)
        status = ExitStatus.OK
        if request.cluster:
            status = print_submissions(plan, request, console)
        _print_cost(console, plan, cost, as_json)
        return status
    results = sweeps.sweep(request, console, budget, resume)
    if as_json:
        print_json(compatibility_of(results))
    return exit_status(results)


def _print_cost(console: Console, plan: Plan, cost: Cost, as_json: bool) -> None:
    sweep = sweep_of(plan)
    if as_json:
        print_json({"cells": sweep.cells, "cost": cost})
        return
    running = {job.cell.name for job in plan.jobs}
    for cell in sweep.cells:
        if cell.name in running:
            console.line(("run      ", "green"), cell.name)
        else:
            console.line(("left out ", "dim"), cell.name)
        if cell.ruled_out:
            console.line((f"ruled out: {cell.ruled_out}", "dim"), indent=9)
    untimed = ""
    if cost.untimed_jobs:
        untimed = f", and {count_of(cost.untimed_jobs, 'job')} never timed"
    console.line(
        f"{len(running)} of {count_of(len(sweep.cells), 'cell')}: "
        f"{count_of(cost.builds, 'build')} ({cost.cached_builds} cached), "
        f"{count_of(cost.jobs, 'job')}, {duration(cost.seconds)} of tests{untimed}"
    )
