"""Take the Python that is on PATH as the cell, and build nothing."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from harness.builders.packages import Package
from harness.builders.protocol import STACK_VARIABLE, BuildRequest, Prepared, Stored
from harness.config.cell import Cell
from harness.util.cache import digest
from harness.util.errors import Unavailable

# These belong to our caller's own pytest. PYTEST_ADDOPTS could leave tests out, unrecorded.
_OF_OUR_CALLER = re.compile(r"PYTEST_(XDIST_(WORKER|TESTRUNUID).*|CURRENT_TEST|VERSION|ADDOPTS)")
# Not every variable counts as an input, since some differ in each shell or batch job.
_HOST_SETTING = re.compile(r"PATH|LD_LIBRARY_PATH|LD_PRELOAD|((PY)?TORCH|GLOO|MPIR_CVAR|UCX)_.*")
_ANSWER_SECONDS = 120
# Prints what is importable. An install or an upgrade changes a name or a time in this list.
_LIST_PACKAGES = """
import os, sys
if sys.version_info < (3, 8):
    sys.exit("it is Python %d.%d, and a cell needs 3.8 or later" % sys.version_info[:2])
print(sys.version)
for folder in filter(os.path.isdir, sys.path):
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name != "__pycache__" and os.path.exists(path):
            is_dated = name.endswith("-info") or os.path.isfile(path)
            print(ascii(path), is_dated and os.path.getmtime(path))
"""


class HostBuilder:
    runtime = "host"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = {k: v for k, v in environ.items() if not _OF_OUR_CALLER.fullmatch(k)}
        # Tests run in another folder, where `.venv/bin` would mean nothing.
        folders = self._environ.get("PATH", os.defpath).split(os.pathsep)
        path = self._environ["PATH"] = os.pathsep.join(map(os.path.abspath, folders))
        self.python = shutil.which("python", path=path) or shutil.which("python3", path=path)

    def obstacle(self, cell: Cell) -> str | None:
        return self._listing[1]

    def key(self, cell: Cell, packages: Sequence[Package]) -> str:
        return digest("host", dict(cell.args))

    def is_built(self, cell: Cell, packages: Sequence[Package]) -> bool:
        return True

    def prepare(self, request: BuildRequest) -> Prepared:
        listing, problem = self._listing
        if problem:
            raise Unavailable(problem)
        settings = {
            name: value
            for name, value in self._environ.items()
            if _HOST_SETTING.fullmatch(name) or STACK_VARIABLE.fullmatch(name)
        }
        key, python = self.key(request.cell, ()), str(self.python)
        return Prepared(request.cell, key, python, True, digest(python, listing, settings))

    def stored(self) -> Iterator[Stored]:
        return iter(())

    def environment(self, _prepared: Prepared, variables: Mapping[str, str]) -> dict[str, str]:
        return {**self._environ, **variables}

    @cached_property
    def _listing(self) -> tuple[str, str | None]:
        """Return what the Python has installed, and why it cannot be used, if it cannot."""
        if not self.python:
            return "", "there is no python or python3 on PATH"
        argv = [self.python, "-c", _LIST_PACKAGES]
        try:
            done = subprocess.run(
                argv, env=self._environ, capture_output=True, timeout=_ANSWER_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            why = getattr(error, "strerror", None) or "it did not answer"
        else:
            if not done.returncode:
                return done.stdout.decode(errors="replace"), None
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            why = last or f"it exited with code {done.returncode}"
        return "", f"{self.python} cannot be used: {why}"
