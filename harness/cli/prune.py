"""harness prune"""

from pathlib import Path

import click

from harness.app.session import Session, session_for
from harness.builders.cache import prune
from harness.cli import options
from harness.cli.project import open_project
from harness.config.fields import as_bytes
from harness.plan.jobs import Plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.util.text import count_of


@click.command("prune")
@options.config_option
@options.runtime_option
@click.option("--max-size", type=as_bytes, required=True, metavar="SIZE", help="Such as 100GB.")
def command(config: Path | None, runtime: str, max_size: int) -> None:
    """Remove the harness's own longest-unused images or virtualenvs, down to a size.

    \b
    Example:
      harness prune --runtime docker --max-size 100GB
    """
    nothing = Plan(open_project(config), Selection(), (), ())
    with session_for(nothing, options.Inputs(runtime), Console()) as session:
        prune_and_tell(session, max_size)


def prune_and_tell(session: Session, limit: int) -> None:
    removed, left = prune(session.runtime, limit, session.cancel)
    session.console.line(
        f"pruned {count_of(removed, 'cell')}; the rest take {left / 2**30:.1f} GiB"
    )
