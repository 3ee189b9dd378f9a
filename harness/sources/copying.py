"""What a copy of a checkout leaves out, and what it only links to."""

import contextlib
import os
from pathlib import Path

from harness.util.files import is_junk

_MAX_COPIED_BYTES = 256 << 20
_MAX_COPIED_FILES = 5000


def link_surroundings(original: Path, home: Path, levels: int) -> Path:
    """Make the folders above the copy of `original`, and return the place for that copy.

    Each folder has links to all else that its original holds.
    """
    place = home
    upwards = [original, *original.parents[:-1]]
    for folder in reversed(upwards[:levels]):
        place.mkdir(parents=True)
        with contextlib.suppress(PermissionError):
            for neighbour in set(folder.parent.iterdir()) - {folder}:
                (place / neighbour.name).symlink_to(neighbour)
        place /= folder.name
    return place


def is_build_output(path: Path) -> bool:
    """Say whether a path is build output, a virtualenv or a cache, which a new checkout lacks."""
    is_of_setuptools = path.name == "build" and any(path.glob("bdist.*"))
    is_cache = is_junk(path) and path.name not in (".git", ".hg", ".svn")
    return is_of_setuptools or is_cache or path.suffix == ".egg-info"


def is_large(path: Path) -> bool:
    """Say whether a file or a folder is too large to copy."""
    if path.is_file():
        return path.stat().st_size > _MAX_COPIED_BYTES
    count = 0
    total = 0
    for parent, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).stat().st_size
                count += 1
            if count > _MAX_COPIED_FILES or total > _MAX_COPIED_BYTES:
                return True
    return False
