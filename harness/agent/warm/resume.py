"""Run one of the agent's programs beside the fork servers: `warm.resume PROGRAM`.

It first makes the folder as good as new, and checks that an import would still load the same code.
If so, it reports `Alive`, waits for a byte on stdin, and becomes the program. Otherwise it ends.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import stat
from typing import Iterable, NamedTuple

from ..encoding import print_event
from ..layout import TESTS_FOLDER, in_root
from ..node.imports import complete_editables
from ..protocol import Alive
from ..spec import lies_in
from . import folder

_STATE_FILE = "warm-state.json"


class WarmState(NamedTuple):
    """What the preloader found when the imports were done."""

    fork_servers: list[int]
    # The size and time of each file that the imports read, and the names in each folder.
    signatures: dict[str, list[int] | list[str] | None]
    scratch_folders: list[str]
    # What was in the job's folder, beside the tests.
    kept: list[str]

    @classmethod
    def record(cls, fork_servers: list[int], imported: Iterable[str], scratch: list[str]) -> None:
        folder.keep_scratch(scratch)
        # The job's folder changes with every program, apart from the tests in it.
        signatures = {path: _signature(path) for path in imported if not _is_ours(path)}
        with open(in_root(_STATE_FILE), "w", encoding="utf-8") as file:
            kept = [entry.path for entry in os.scandir(in_root())]
            json.dump(cls(fork_servers, signatures, scratch, kept), file)

    @classmethod
    def load(cls) -> WarmState:
        with open(in_root(_STATE_FILE), encoding="utf-8") as file:
            return cls(*json.load(file))

    def is_fresh(self, changed: list[str]) -> bool:
        """`changed` names the tests' files that have been saved since the last program."""
        # A process that has died has no executable, even before it is reaped.
        if not all(os.path.exists(f"/proc/{pid}/exe") for pid in self.fork_servers):
            return False
        has_project_code = any(f.startswith(in_root(TESTS_FOLDER, "")) for f in self.signatures)
        # The project's modules may have read any of its data as they were imported.
        if has_project_code and not all(name.endswith(".py") for name in changed):
            return False
        return all(_signature(file) == known for file, known in self.signatures.items())


def main(arguments: list[str]) -> int:
    (program,) = arguments
    try:
        state = WarmState.load()
        changed = folder.renew(state.scratch_folders, state.kept)
        os.chdir(in_root(TESTS_FOLDER))
        complete_editables()
        os.chdir(in_root())
    except (OSError, ValueError):
        # The next preloader gets a new folder.
        return 0
    if not state.is_fresh(changed):
        return 0
    print_event(Alive())
    os.read(0, 1)
    importlib.invalidate_caches()
    status: int = importlib.import_module(f"..{program}", __package__).main([])
    return status


def _is_ours(path: str) -> bool:
    return lies_in(path, os.path.normpath(in_root())) and not lies_in(path, in_root(TESTS_FOLDER))


def _signature(path: str) -> list[int] | list[str] | None:
    with contextlib.suppress(OSError):
        facts = os.stat(path)
        if stat.S_ISDIR(facts.st_mode):
            return sorted(set(os.listdir(path)) - {"__pycache__"})
        return [facts.st_size, facts.st_mtime_ns]
    return None
