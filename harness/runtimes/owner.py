"""A mark on all that a harness starts, by which a later one knows it as left over.

The mark holds no state: it names a process, and that process is either alive or not.
"""

import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import psutil

from harness.cache import digest

OWNER_VARIABLE = "HARNESS_OWNER"

_MARK = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-(?P<start>\d+)")
_FOLDER_PREFIX = "harness-"
_KILL_PATIENCE_SECONDS = 2


@cache
def own_mark() -> str:
    return f"{_machine()}-{os.getpid()}-{_start_time(os.getpid())}"


def is_abandoned(mark: str) -> bool:
    """A mark from another machine or container is never ours to judge."""
    found = _MARK.match(mark)
    if not found or found["machine"] != _machine():
        return False
    return _start_time(int(found["pid"])) != found["start"]


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(
        prefix=f"{_FOLDER_PREFIX}{own_mark()}-", ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder).resolve()


def kill_marked(is_wanted: Callable[[str], bool]) -> int:
    """Kill the processes that carry a mark, whatever their parent or session is by now."""
    killed = set()
    deadline = time.monotonic() + _KILL_PATIENCE_SECONDS
    while (found := list(_marked(is_wanted))) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
                killed.add(process.pid)
        time.sleep(0.01)
    return len(killed)


def clear_host_leftovers() -> int:
    cleared = kill_marked(is_abandoned)
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        if is_abandoned(folder.name.removeprefix(_FOLDER_PREFIX)):
            shutil.rmtree(folder, ignore_errors=True)
            cleared += not folder.exists()
    return cleared


def _marked(is_wanted: Callable[[str], bool]) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            mark = process.environ().get(OWNER_VARIABLE)
            if mark and pid != os.getpid() and is_wanted(mark):
                yield process


@cache
def _machine() -> str:
    return digest(socket.gethostname(), os.readlink("/proc/self/ns/pid"), os.getuid())[:8]


def _start_time(pid: int) -> str | None:
    """Clock ticks since boot, which unlike psutil's wall time do not move with the clock."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19].decode()
