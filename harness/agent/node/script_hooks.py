"""Get our hooks into each Python that a script or a test starts, whatever it does to PYTHONPATH."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
import sysconfig
from pathlib import Path

from .. import layout
from ..child.start import SCRIPT_MARKER
from ..spec import AttemptSpec

# Python reads these files in the order of their names, and the others may extend its path.
_PTH_FILE = "zz-harness.pth"
_PYTHON = re.compile(r"python[\d.]*")


def site_folder() -> str:
    """Name the folder that has our sitecustomize.py, which PYTHONPATH gets into any Python."""
    return layout.in_root(layout.AGENT_FOLDER, "child", "site")


def prepare_hooks(spec: AttemptSpec) -> None:
    """Add a second way to load the hooks, for a script or a test that replaces PYTHONPATH."""
    if sys.dont_write_bytecode:
        _compile_hooks()
    if spec.script:
        Path(layout.in_root(layout.SCRATCH_FOLDER, SCRIPT_MARKER)).touch()
    if spec.setup_of is not None:
        return
    has_pth_file = spec.is_built and _add_pth_file()
    if spec.script and not has_pth_file:
        _add_shims()


def _compile_hooks() -> None:
    """Otherwise each child would compile them for itself."""
    import py_compile

    agent = Path(layout.in_root(layout.AGENT_FOLDER))
    for file in [agent / "__init__.py", agent / "importing.py", *agent.glob("child/**/*.py")]:
        with contextlib.suppress(OSError):
            py_compile.compile(str(file))


def mark_keeper(pid: int, process_index: int) -> None:
    """Leave the file that `find_keeper` looks for."""
    Path(layout.in_root(layout.SCRATCH_FOLDER, f"index-{pid}")).write_text(str(process_index))


def _add_pth_file() -> bool:
    """Add a .pth file, which even `python -I` reads. Return False if that cannot be done."""
    file = Path(sysconfig.get_path("purelib"), _PTH_FILE)
    source = Path(layout.in_root(layout.AGENT_FOLDER, "child", "keepers.py")).read_text()
    # The search is slow, and needless when our sitecustomize.py is about to be imported.
    is_needless = "sys.path[0].endswith('/harness_agent/child/site')"
    line = f"import sys; {is_needless} or exec({source!r}, {{'__name__': 'harness.pth'}})\n"
    try:
        if not _belongs_to_cell(file.parent):
            return False
        if not file.exists() or file.read_text() != line:
            # Other jobs share a virtualenv, and must not read half of the file.
            partial = file.with_name(f".harness-{os.urandom(6).hex()}")
            partial.write_text(line)
            partial.replace(file)
    except OSError:
        return False
    return True


def _belongs_to_cell(folder: Path) -> bool:
    """A volume, or a suite's own PATH, may lead to the user's Python even in a built cell."""
    if layout.in_root() == layout.CONTAINER_ROOT:
        return folder.stat().st_dev == os.stat("/").st_dev
    return os.environ.get("VIRTUAL_ENV") == sys.prefix


def _add_shims() -> None:
    """Make a folder for PATH, in which `python` puts our folder back on PYTHONPATH.

    All else in it and beside it is a link, for scripts that find files by `which python`.
    """
    real_folder = Path(sys.executable).parent
    shims = Path(layout.shim_folder())
    shims.mkdir(parents=True)
    for entry in real_folder.parent.iterdir():
        if entry.name != shims.name:
            (shims.parent / entry.name).symlink_to(entry)
    for entry in real_folder.iterdir():
        if _PYTHON.fullmatch(entry.name):
            (shims / entry.name).write_bytes(os.fsencode(_shim(entry)))
            (shims / entry.name).chmod(0o755)
        else:
            (shims / entry.name).symlink_to(entry)


def _shim(python: Path) -> str:
    hooks = shlex.quote(site_folder())
    return f"""\
#!/bin/sh
case $PYTHONPATH: in
{hooks}:*) ;;
*) export PYTHONPATH={hooks}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {shlex.quote(str(python))} "$@"
"""
