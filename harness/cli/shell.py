"""harness shell"""

import sys

import click

from harness.app.shell import shell
from harness.cli import options
from harness.cli.options import names_of
from harness.plan.request import RunRequest
from harness.reports.console import Console


@click.command("shell")
@click.argument("cell", shell_complete=names_of("cells"))
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]")
@options.config_option
@click.option("--suite", metavar="NAME", help="Copy in this suite's tests, and set its `env`.")
@click.option("--sweep", metavar="NAME", help="The cell is one of this sweep's.")
@options.input_options
@options.out_option
@options.as_request
def command(request: RunRequest, cell: str, argv: tuple[str, ...], suite: str | None) -> int:
    """Open a shell in a cell, or run one command there. The cell is built if need be.

    \b
    Example:
      harness shell cpu-tf2.15 -- horovodrun --check-build
    """
    request = request.selecting(cells=(cell,), suites=(suite,) if suite else ())
    return shell(request, argv, Console(sys.stderr))
