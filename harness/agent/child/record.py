"""The file in which a process notes what happens to it and to its children. start.py begins it.

A note is a line with `MARK` and then a Python tuple: its kind, its time, and its fields. Between
the notes are the stacks that faulthandler writes. node/child_records.py reads the files.
"""

import faulthandler
import os

# Tests patch `os`, `open` and `time`, so hold the originals.
from os import access, close, getpid, getppid, kill, read, readlink, stat, write
from os import open as open_file
from time import sleep

from . import start
from .start import APPEND, OWN_STACK_SIGNAL, folder_of, has_channel, inode_of, line_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_MAX_ANCESTORS = 16
_SHELLS = ("/sh", "/dash", "/bash", "/zsh")
_DUMP_POLLS = 50
_DUMP_POLL_SECONDS = 0.002

_endings: "list[Callable[[bool], None]]" = []
os.register_at_fork(after_in_child=_endings.clear)


def begin_as_test(process_index: int) -> None:
    """Begin the record of a process that has a channel, and so reports its own failures."""
    start.own_index = process_index
    if start.is_child:
        # It was forked to run a test, as under --forked.
        note("is_test")
    start.is_child = False


def dump_crashes_before(install_handlers: "Callable[[], None]") -> None:
    """Keep a crash's stack though a library sets its own handlers. Those run after ours."""
    descriptor, inode = start.dump
    faulthandler.disable()
    install_handlers()
    if inode_of(descriptor) == inode:
        faulthandler.enable(descriptor)


def is_child() -> bool:
    return start.is_child


def process_index() -> "int | None":
    return start.own_index


def note(kind: str, *fields: object) -> None:
    """Append a note. Whatever goes wrong with that is no business of the test's."""
    if start.own_index is None:
        return
    try:
        descriptor = open_file(_path_of(getpid()), APPEND, 0o600)
        try:
            write(descriptor, line_of(kind, *fields))
        finally:
            close(descriptor)
    except OSError:
        return


def at_end(callback: "Callable[[bool], None]") -> None:
    """Call a function as this child ends, even by `os._exit`. It is told whether all went well."""
    _endings.append(callback)


def end(is_well: bool) -> None:
    while _endings:
        try:
            _endings.pop()(is_well)
        except Exception:
            continue
    note("ended")


def ancestry(process_index: int) -> "tuple[list[int], bool]":
    """List the parent and its own, up to the nearest child that is watched, or below the test.

    Also say whether the parent is a shell.
    """
    ancestors: list[int] = []
    pid = getppid()
    while pid > 1 and len(ancestors) < _MAX_ANCESTORS and not has_channel(process_index, pid):
        ancestors.append(pid)
        if access(_path_of(pid), os.F_OK):
            break
        pid = int(_field(_status(pid), b"PPid"))
    return ancestors, bool(ancestors) and _is_shell(ancestors[0])


def catches(pid: int, signal: int) -> bool:
    """Say whether a process has a handler. After an `exec` the signal would kill it."""
    return bool(int(_field(_live_status(pid), b"SigCgt"), 16) >> (signal - 1) & 1)


def program_of(pid: int) -> str:
    """The kernel keeps a process's name until it is reaped."""
    return _field(b"\n" + _status(pid), b"Name").decode(errors="replace")


def is_alive(pid: int) -> bool:
    return bool(_live_status(pid))


def _live_status(pid: int) -> bytes:
    status = _status(pid)
    return b"" if b"\nState:\tZ" in status else status


def _status(pid: int) -> bytes:
    try:
        descriptor = open_file(f"/proc/{pid}/status", os.O_RDONLY)
        try:
            return read(descriptor, 1 << 16)
        finally:
            close(descriptor)
    except OSError:
        return b""


def _field(status: bytes, name: bytes) -> bytes:
    return status.partition(b"\n" + name + b":\t")[2].partition(b"\n")[0] or b"0"


def take_last_stack(pid: int) -> None:
    """Have a child that is about to be killed write where it is."""
    path = _path_of(pid)
    try:
        before = stat(path).st_size
        if not catches(pid, OWN_STACK_SIGNAL):
            return
        kill(pid, OWN_STACK_SIGNAL)
        size = before
        for _ in range(_DUMP_POLLS):
            previous = size
            sleep(_DUMP_POLL_SECONDS)
            size = stat(path).st_size
            if before < previous == size:
                return
    except OSError:
        return


def status_of(wait_status: int) -> int:
    """Return an exit code, or minus a signal."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def _is_shell(pid: int) -> bool:
    try:
        return readlink(f"/proc/{pid}/exe").endswith(_SHELLS)
    except OSError:
        return False


def _path_of(pid: int) -> str:
    return f"{folder_of(start.own_index or 0)}/{pid}"
