"""harness fetch-history"""

import os

import click

from harness.ci.buildkite_history import fetch_history
from harness.reports.console import Console


@click.command("fetch-history", hidden=True)
@click.argument("sweep")
def command(sweep: str) -> None:
    """In a Buildkite job, download a sweep's history from the last build that kept one.

    \b
    Example:
      harness fetch-history tfra
    """
    Console().line(fetch_history(sweep, os.environ))
