"""`harness init`: copy the shipped matrix into a folder."""

import os
from pathlib import Path

from harness.util.errors import ConfigError
from harness.util.files import files_under, replacing, write_tree

# pyproject.toml copies the same into the wheel.
_PARTS = (
    "harness.toml",
    "harness.schema.json",
    "docker-compose.test.yml",
    "docker",
    "tests/stack",
    "buildkite",
)


def copy_matrix(folder: Path) -> tuple[int, list[Path]]:
    """Copy the files that the folder lacks. Return their number, and the others that differ."""
    files = shipped_files()
    new = {name: path for name, path in files.items() if not os.path.lexists(folder / name)}
    for parent in sorted({parent for name in new for parent in (folder / name).parents}):
        if os.path.lexists(parent) and not parent.is_dir():
            raise ConfigError(f"{parent}: is not a folder. Move it, or choose another folder.")
    for name, path in new.items():
        _copy(path, folder / name)
    kept = {folder / name: path for name, path in files.items() if name not in new}
    same = [
        own for own, path in kept.items() if own.is_file() and own.read_bytes() == path.read_bytes()
    ]
    return len(new), [own for own in kept if own not in same]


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


def shipped_files() -> dict[str, Path]:
    """Find the matrix. In a wheel it is inside the package, and in a checkout beside it."""
    package = Path(__file__).parents[1]
    home = package / "matrix" if (package / "matrix").is_dir() else package.parent
    return files_under(home, [home / part for part in _PARTS])
