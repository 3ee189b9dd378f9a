"""Keep installers from reusing what they built from an older state of a folder."""

import contextlib
import stat
from pathlib import Path

from harness.runtimes.venv.package_tree import PACKAGING, counterpart, is_same


def outdate_cached_wheels(folder: Path) -> None:
    """uv keeps a folder's wheel until the ctime of a packaging file moves, so move only that."""
    for file in (folder / name for name in PACKAGING):
        with contextlib.suppress(OSError):
            file.chmod(stat.S_IMODE(file.stat().st_mode))


def remove_stale_copies(folder: Path) -> None:
    """setuptools packs all that is in build/lib, even a module that was deleted since."""
    # Without this trace of setuptools, build/ belongs to something else.
    if not any(folder.glob("build/bdist.*")):
        return
    for library in (*folder.glob("build/lib"), *folder.glob("build/lib.*")):
        for copy in [path for path in library.rglob("*") if path.is_file()]:
            name = copy.relative_to(library)
            original = counterpart(folder, name.as_posix())
            is_in_package = len(name.parts) > 1 and counterpart(folder, name.parts[0])
            is_copied = copy.suffix == ".py" or (is_in_package and copy.suffix != ".so")
            if is_copied and not (original and is_same(original, copy)):
                copy.unlink(missing_ok=True)
