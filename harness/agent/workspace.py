"""Make sure that tests import the cell's libraries, not the sources copied in beside them."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path


def unshadow_installed_packages() -> None:
    """Take the `__init__.py` files out of each copied package that the cell has installed.

    The copy is then only a folder of tests, and a real package always wins over a bare folder.
    """
    for marker in list(Path().glob("*/__init__.py")):
        if _is_installed(marker.parent.name):
            for file in list(marker.parent.rglob("__init__.py")):
                file.unlink()


def _is_installed(name: str) -> bool:
    # Python itself has a package named `test`, and sloppy wheels install one named `tests`.
    if not name.isidentifier() or name in ("test", "tests") or name in sys.modules:
        return False
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and Path.cwd() not in Path(spec.origin).parents)
