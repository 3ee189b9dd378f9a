"""harness init"""

import os
from pathlib import Path

import click

from harness.app.init import shipped_files
from harness.reports.console import Console
from harness.util.errors import ConfigError
from harness.util.files import replacing, write_tree
from harness.util.text import count_of


@click.command("init")
@click.argument("folder", default=".", type=click.Path(path_type=Path), metavar="[DIR]")
def command(folder: Path) -> None:
    """Copy the shipped matrix into a folder. Files that are there already are kept.

    \b
    Example:
      harness init ci && cd ci && harness run
    """
    console, files = Console(), shipped_files()
    new = {name: path for name, path in files.items() if not os.path.lexists(folder / name)}
    for parent in sorted({parent for name in new for parent in (folder / name).parents}):
        if os.path.lexists(parent) and not parent.is_dir():
            raise ConfigError(f"{parent}: is not a folder. Move it, or choose another folder.")
    for name, path in new.items():
        _copy(path, folder / name)
    for name, path in files.items():
        target = folder / name
        if name not in new and not (target.is_file() and target.read_bytes() == path.read_bytes()):
            console.line(("kept", "yellow"), f" {target}, which differs from the shipped one")
    console.line(f"Wrote {count_of(len(new), 'file')} into {folder.absolute()}. Next: harness run")


def _copy(source: Path, target: Path) -> None:
    try:
        # The next `init` would keep half a file, as the user's own.
        with replacing(target) as partial:
            write_tree({partial.name: source}, target.parent)
    except PermissionError as error:
        place = target if os.path.isdir(target.parent) else error.filename
        raise ConfigError(f"{place}: {error.strerror}. Choose another folder.") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from error
