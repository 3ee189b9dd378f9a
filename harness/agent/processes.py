"""Find and end everything that an attempt started."""

from __future__ import annotations

import contextlib
import os
import signal
import time

_PR_SET_CHILD_SUBREAPER = 36
_KILL_PATIENCE_SECONDS = 5


def adopt_orphans() -> None:
    """Keep daemons among our descendants, even when they leave their parent and session."""
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if fields:
                children.setdefault(int(fields[1]), []).append(int(name))
    family = [os.getpid()]
    for pid in family:
        family.extend(children.get(pid, ()))
    return family[1:]


def kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_PATIENCE_SECONDS
    while (alive := descendants()) and time.monotonic() < deadline:
        for pid in alive:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
