"""harness init"""

from pathlib import Path

import click

from harness.app.init import copy_matrix
from harness.reports.console import Console
from harness.util.text import count_of


@click.command("init")
@click.argument("folder", default=".", type=click.Path(path_type=Path), metavar="[DIR]")
def command(folder: Path) -> None:
    """Copy the shipped matrix into a folder. Files that are there already are kept.

    \b
    Example:
      harness init ci && cd ci && harness run
    """
    console = Console()
    written, differing = copy_matrix(folder)
    for target in differing:
        console.line(("kept", "yellow"), f" {target}, which differs from the shipped one")
    console.line(f"Wrote {count_of(written, 'file')} into {folder.absolute()}. Next: harness run")
