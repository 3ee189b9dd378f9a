"""harness build"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from harness.cli import options
from harness.cli.session import Session, session_for
from harness.compat.check import Checker
from harness.config.cell import Cell
from harness.errors import ExitStatus
from harness.execution.cells import Cells, FailedBuild
from harness.execution.folder import build_log
from harness.plan import Plan, Selection, expectations_of, make_plan
from harness.reports.console import Console
from harness.results.verdicts import wrong_pins
from harness.runtimes.protocol import Unavailable
from harness.schedule.machine import inspect_machine

_MAX_THREADS = 32


@click.command("build")
@options.config_option
@options.selection_options
@options.input_options
@options.jobs_option
@options.out_option
@options.strict_option
@options.no_check_option
def command(
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    jobs: int | None,
    out: Path,
    strict: bool,
    no_check: bool,
) -> ExitStatus:
    """Build cells without running tests. A GPU cell builds without a GPU.

    \b
    Example:
      harness build --cell 'gpu-cuda12.3-*'
    """
    plan = make_plan(options.open_project(config), selection)
    needed = {job.cell.name for job in plan.jobs}
    wanted = [cell for cell in plan.cells if cell.name in needed or not selection.suites]
    with session_for(plan, inputs, Console()) as session:
        cells = cells_of(plan, session, out, jobs)
        sound = wanted if no_check else _with_sound_pins(plan, session.console, cells, wanted)
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            outcomes = list(threads.map(partial(build_cell, plan, session, cells, out), sound))
    outcomes += [ExitStatus.RED] * (len(wanted) - len(sound))
    worst = max(filter(None, outcomes), default=ExitStatus.OK)
    is_short = None in outcomes if strict or selection.cells else ExitStatus.OK not in outcomes
    return worst or (ExitStatus.INFRASTRUCTURE if is_short else ExitStatus.OK)


def _with_sound_pins(plan: Plan, console: Console, cells: Cells, wanted: list[Cell]) -> list[Cell]:
    checker, sound = Checker(plan.project), []
    for cell in wanted:
        if errors := checker.errors(cell, [package.name for package in cells.packages_of(cell)]):
            console.line(("FAIL", "red"), f" {cell.name}: {wrong_pins(errors).message}")
        else:
            sound.append(cell)
    return sound


def cells_of(plan: Plan, session: Session, out: Path, jobs: int | None = None) -> Cells:
    return Cells(
        session.runtime,
        plan.project.cells,
        session.packages,
        out,
        inspect_machine(os.environ).builds_at_once(jobs),
        os.environ,
        session.cancel,
        lambda text: session.console.line((text, "dim")),
    )


def build_cell(
    plan: Plan, session: Session, cells: Cells, out: Path, cell: Cell
) -> ExitStatus | None:
    """Return None for a cell that cannot be built here."""
    console = session.console
    declared = [one for one in expectations_of(plan.project, cell) if one.build]
    try:
        if obstacle := session.runtime.obstacle(cell, isolated=False):
            raise Unavailable(obstacle)
        prepared = cells.prepared(cell)
    except Unavailable as reason:
        console.line(("NOT BUILT", "yellow"), f" {cell.name}: {reason}")
        return None
    except FailedBuild as failure:
        for known in declared:
            if any(message in failure.log_tail for message in known.message):
                console.line(("KNOWN", "green"), f" {cell.name}: {known.reason}")
                return ExitStatus.OK
        account = (
            f"{failure.cause.error}\n{failure.cause.advice}\nlog: {out / build_log(cell.name)}"
        )
        console.line(("FAIL", "red"), f" {cell.name}: {account}")
        return ExitStatus.INFRASTRUCTURE if failure.cause.transient else ExitStatus.RED
    if declared:
        console.line(("FAIL", "red"), f" {cell.name} built, but should not: {declared[0].reason}")
        return ExitStatus.RED
    cached = " (cached)" if prepared.cached else ""
    console.line(("READY", "green"), f" {cell.name}: {prepared.location}{cached}")
    return ExitStatus.OK
