"""harness prune"""

import click

from harness.app.build import prune
from harness.cli import options
from harness.config.fields import as_bytes
from harness.plan.request import RunRequest
from harness.reports.console import Console


@click.command("prune")
@options.config_option
@options.runtime_option
@click.option("--max-size", type=as_bytes, required=True, metavar="SIZE", help="Such as 100GB.")
@options.as_request
def command(request: RunRequest, max_size: int) -> None:
    """Remove the harness's own longest-unused images or virtualenvs, down to a size.

    \b
    Example:
      harness prune --runtime docker --max-size 100GB
    """
    prune(request, max_size, Console())
