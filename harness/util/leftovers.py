"""Mark all that a harness starts, so that a later one can clear what was left over.

The mark holds no state: it names a process, and that process is either alive or not.
"""

import contextlib
import os
import re
import secrets
import socket
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import psutil

from harness.agent.layout import OWNER_VARIABLE
from harness.util.cache import digest
from harness.util.files import remove_tree

# The label that has the mark, on containers, images, networks and Kubernetes Jobs.
OWNER_LABEL = "harness.owner"

_MARK = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-(?P<start>\d+)")
_FOLDER_PREFIX = "harness-"
_SHORT_NAME = re.compile(r"h[a-z0-9]{5}")
_KILL_TIMEOUT_SECONDS = 2


@cache
def own_mark() -> str:
    return f"{_machine()}-{os.getpid()}-{_start_time(os.getpid())}"


def is_abandoned(mark: str) -> bool:
    """Say whether a mark's harness is dead.

    One on another machine or container never counts as dead.
    """
    found = _MARK.match(mark)
    if not found or found["machine"] != _machine():
        return False
    return _start_time(int(found["pid"])) != found["start"]


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f"{_FOLDER_PREFIX}{own_mark()}-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder).resolve()


@contextlib.contextmanager
def short_folder() -> Iterator[Path]:
    """Make a private folder whose path leaves room for a Unix socket's 107 bytes.

    Its name is too short for the mark, so a link beside it carries that.
    """
    folder = _make_short_folder()
    link = folder.with_name(f"{_FOLDER_PREFIX}{own_mark()}-{folder.name}")
    try:
        link.symlink_to(folder.name)
        yield folder
    finally:
        remove_tree(folder)
        link.unlink(missing_ok=True)


def kill_marked(is_wanted: Callable[[str], bool]) -> int:
    """Kill the processes that carry a mark, whatever their parent or session is by now."""
    killed = set()
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    found = list(_marked(is_wanted))
    while found and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
                killed.add(process.pid)
        time.sleep(0.01)
        found = list(_marked(is_wanted))
    return len(killed)


def clear_host_leftovers(other_parent: Path | None = None) -> int:
    """Remove the processes and folders of harnesses that are dead. Return how many there were."""
    cleared = kill_marked(is_abandoned)
    pattern = f"{_FOLDER_PREFIX}*"
    folders = list(Path(tempfile.gettempdir()).glob(pattern))
    if other_parent:
        folders += [folder for folder in other_parent.glob(pattern) if folder not in folders]
    for folder in folders:
        if not is_abandoned(folder.name.removeprefix(_FOLDER_PREFIX)):
            continue
        if folder.is_symlink():
            _remove_short_folder(folder)
        else:
            remove_tree(folder)
        if not os.path.lexists(folder):
            cleared += 1
    return cleared


def _make_short_folder() -> Path:
    while True:
        letters = (secrets.choice(string.ascii_lowercase + string.digits) for _ in range(5))
        folder = Path(tempfile.gettempdir(), f"h{''.join(letters)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
            return folder


def _remove_short_folder(link: Path) -> None:
    """Remove the folder that a link points to.

    Anyone can leave a link here, so follow only one that we could have made.
    """
    with contextlib.suppress(OSError):
        name = os.readlink(link)
        if _is_ours(link):
            folder = link.parent / name
            if _SHORT_NAME.fullmatch(name) and _is_ours(folder):
                remove_tree(folder)
            link.unlink()


def _is_ours(path: Path) -> bool:
    return os.path.lexists(path) and path.lstat().st_uid == os.getuid()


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
    """Return a process's start in ticks since boot, which do not move when the clock is set."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    is_zombie = fields[0] == b"Z"
    return None if is_zombie else fields[19].decode()
