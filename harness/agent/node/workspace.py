"""Decide which copy of a package the tests get: the one beside them, or the cell's."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any, Container, Iterable, Iterator

from ..layout import TESTS_FOLDER, in_root

_PACKAGING_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# Tests run from the copy, and a build compiles or rewrites the others.
_NOT_COMPARED = re.compile(
    r"(^|/)(tests?/|test_|conftest\.py|_?version\.py)|_test\.py$|\.(so|pyc)$"
)


def unshadow_installed_packages() -> None:
    """Take the `__init__.py` files out of each copied package that the cell has installed.

    The copy is then only a folder of tests, and a real package always wins over a bare folder.
    """
    for marker in list(Path().glob("*/__init__.py")):
        if _installed_copy(marker.parent.name):
            for file in list(marker.parent.rglob("__init__.py")):
                if not any(map(_leads_elsewhere, file.parents)):
                    file.unlink()


def matching_paths(patterns: Iterable[str]) -> dict[str, bool]:
    """Map each file or filled folder that matches to whether it is a file."""
    top = Path(in_root(TESTS_FOLDER))
    named = ([top / one] if (top / one).exists() else sorted(top.glob(one)) for one in patterns)
    return {
        str(path.relative_to(top)): path.is_file()
        for found in named
        for path in found
        if "__pycache__" not in path.parts and (path.is_file() or any(path.glob("*")))
    }


def source_folder() -> str | None:
    """Return the folder of a src/ layout, if only the copy has the packages in it."""
    folder = Path("src")
    names = {path.parts[1].partition(".")[0] for path in folder.rglob("*.py")}
    if not names or "__init__" in names or any(map(_is_importable, names)):
        return None
    return os.path.abspath(folder)


def _is_importable(name: str) -> bool:
    if not name.isidentifier() or name in ("test", "tests", "__main__"):
        return False
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _leads_elsewhere(folder: Path) -> bool:
    """Say whether a folder is a volume, whose files are the user's own and no copy."""
    return folder.is_symlink() or os.path.ismount(folder)


def stale_packages(pinned: Container[str]) -> dict[str, str]:
    """Map each of the project's own packages to a file in which the installed copy differs.

    A package that the cell pins is meant to differ from the project's.
    """
    stale = {}
    for source in _sources():
        installed = _installed_copy(source.stem)
        differing = installed and next(_differing_files(source, installed), None)
        if differing:
            owners = _distributions_of(source.stem)
            has_packaging = any(Path(name).exists() for name in _PACKAGING_FILES)
            is_pinned = any(_canonical(name) in pinned for name in [source.stem, *owners])
            if (has_packaging or not owners) and not is_pinned:
                stale[source.stem] = str(differing)
    return stale


def _sources() -> Iterator[Path]:
    for pattern in ("*/__init__.py", "src/*/__init__.py", "python/*/__init__.py"):
        yield from (marker.parent for marker in Path().glob(pattern))
    yield from Path().glob("src/*.py")


def _installed_copy(name: str) -> Path | None:
    # Sloppy wheels install a package named `tests`.
    if not name.isidentifier() or name in ("test", "tests") or name in sys.modules:
        return None
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin and spec.has_location):
        return None
    origin = Path(spec.origin)
    found = origin.parent if spec.submodule_search_locations else origin
    standard = Path(sysconfig.get_path("stdlib"))
    is_standard = standard in (found.parent, found.parent.parent) and "-packages" not in str(found)
    return None if is_standard or Path.cwd() in origin.parents else found


def _differing_files(source: Path, installed: Path) -> Iterator[Path]:
    # The package's own loader can also read from a zipped egg.
    loader: Any = getattr(importlib.util.find_spec(source.stem), "loader", None)
    for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
        relative = file.relative_to(source)
        if file.is_file() and not _NOT_COMPARED.search(str(relative)):
            # A file that was not installed is not compared.
            with contextlib.suppress(OSError, AttributeError):
                if loader.get_data(str(installed / relative)) != file.read_bytes():
                    yield file


def _distributions_of(module: str) -> list[str]:
    from importlib.metadata import distributions

    line = re.compile(rf"^{module}(/|\.py,)", re.MULTILINE)
    return [
        one.metadata["Name"]
        for one in distributions()
        if line.search(one.read_text("RECORD") or "")
    ]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
