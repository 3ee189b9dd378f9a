"""harness shell"""

import os
import sys
from pathlib import Path

import click

from harness.app.build import Builder, build_and_tell, cells_for
from harness.app.session import session_for
from harness.app.shell import open_shell
from harness.cli import options
from harness.cli.options import names_of
from harness.cli.project import open_project
from harness.plan.jobs import make_plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.util.errors import ConfigError, ExitStatus


@click.command("shell")
@click.argument("cell", shell_complete=names_of("cells"))
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]")
@options.config_option
@click.option("--suite", metavar="NAME", help="Copy in this suite's tests, and set its `env`.")
@click.option("--sweep", metavar="NAME", help="The cell is one of this sweep's.")
@options.input_options
@options.out_option
def command(
    cell: str,
    argv: tuple[str, ...],
    config: Path | None,
    suite: str | None,
    sweep: str | None,
    inputs: options.Inputs,
    out: Path,
) -> int:
    """Open a shell in a cell, or run one command there. The cell is built if need be.

    \b
    Example:
      harness shell cpu-tf2.15 -- horovodrun --check-build
    """
    selection = Selection(cells=(cell,), suites=(suite,) if suite else (), sweep=sweep)
    plan = make_plan(open_project(config), selection)
    if len(plan.cells) > 1 or (suite and len(plan.grid) > 1):
        raise ConfigError("A shell is in one cell, with at most one suite. Give their full names.")
    with session_for(plan, inputs, Console(sys.stderr)) as session:
        cells = cells_for(plan, session, options.Controls(out))
        builder = Builder(plan, cells, out, check=False, push=False)
        outcome = build_and_tell(builder, session.console, plan.cells[0])
        if outcome != ExitStatus.OK:
            return outcome or ExitStatus.INFRASTRUCTURE
        job = plan.grid[0] if suite else None
        return open_shell(plan, cells, job, session.checkouts, argv, os.environ, session.cancel)
