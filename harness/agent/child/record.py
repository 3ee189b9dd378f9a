"""The file in which a process notes what happens to it and to its children.

A note is a line with `MARK` and then a Python tuple: its kind, its time, and its fields. Between
the notes are the stacks that faulthandler writes. node/child_records.py reads the files.
"""

import faulthandler
import os
from _signal import SIG_DFL, SIGRTMIN, SIGTERM, getsignal  # type: ignore[import-not-found]

# Tests patch `os`, `open` and `time`, so hold the originals.
from os import access, close, dup2, fstat, getpid, getppid, kill, read, readlink, stat, write
from os import open as open_file
from time import CLOCK_MONOTONIC, clock_gettime, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

MARK = "@ "
# To dump other threads while they run may crash a process. So that is only for a last look.
ALL_STACKS_SIGNAL: int = SIGRTMIN + 8
OWN_STACK_SIGNAL: int = SIGRTMIN + 9
# Launchers give these to a rank. A process that only inherits one has the same as its parent.
RANK_VARIABLES = ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

SCRATCH = os.path.join(__file__.rsplit(os.sep, 4)[0], "scratch")
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
# A child may close all its descriptors, and must not then get faulthandler's number for a file.
_LOWEST_DESCRIPTOR = 63
_MAX_ANCESTORS = 16
_SHELLS = ("/sh", "/dash", "/bash", "/zsh")
_DUMP_POLLS = 50
_DUMP_POLL_SECONDS = 0.002

# Empty in a process that belongs to no test, such as a launcher.
_folder = ""
_process_index = 0
_is_child = False
# The descriptor that faulthandler writes to, and the inode that it had then.
_dump = (-1, 0)
_endings: "list[Callable[[bool], None]]" = []


def folder_of(process_index: int) -> str:
    return f"{SCRATCH}/children-{process_index}"


def begin_as_test(process_index: int) -> None:
    """Begin the record of a process that has a channel, and so reports its own failures."""
    global _folder, _process_index, _is_child
    _folder = folder_of(process_index)
    _process_index = process_index
    if _is_child:
        # It was forked to run a test, as under --forked.
        note("is_test")
    _is_child = False


def begin_as_child(process_index: int, name: str) -> None:
    global _folder, _process_index, _is_child
    _folder = folder_of(process_index)
    _process_index = process_index
    _is_child = True
    _endings.clear()
    descriptor = _open_dump_file()
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor)
    faulthandler.register(ALL_STACKS_SIGNAL, descriptor, all_threads=True)
    faulthandler.register(OWN_STACK_SIGNAL, descriptor, all_threads=False)
    if getsignal(SIGTERM) == SIG_DFL:
        # A parent or a launcher may end a hang before we do. The signal then has its usual effect.
        faulthandler.register(SIGTERM, descriptor, all_threads=False, chain=True)
    ranks = [os.environ.get(variable) for variable in RANK_VARIABLES]
    ancestors = _ancestors()
    is_under_shell = bool(ancestors) and _is_shell(ancestors[0])
    write(descriptor, _line("started", name, ancestors, ranks, is_under_shell))


def dump_crashes_before(install_handlers: "Callable[[], None]") -> None:
    """Keep a crash's stack though a library sets its own handlers. Those run after ours."""
    descriptor, inode = _dump
    faulthandler.disable()
    install_handlers()
    if _inode_of(descriptor) == inode:
        faulthandler.enable(descriptor)


def is_child() -> bool:
    return _is_child


def process_index() -> "int | None":
    return _process_index if _folder else None


def note(kind: str, *fields: object) -> None:
    """Append a note. Whatever goes wrong with that is no business of the test's."""
    if not _folder:
        return
    try:
        descriptor = open_file(f"{_folder}/{getpid()}", _APPEND, 0o600)
        try:
            write(descriptor, _line(kind, *fields))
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


def catches(pid: int, signal: int) -> bool:
    """Say whether a process has a handler. After an `exec` the signal would kill it."""
    return bool(int(_field(_live_status(pid), b"SigCgt"), 16) >> (signal - 1) & 1)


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
    path = f"{_folder}/{pid}"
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


def _line(kind: str, *fields: object) -> bytes:
    return f"\n{MARK}{(kind, clock_gettime(CLOCK_MONOTONIC), *fields)!a}\n".encode()


def _open_dump_file() -> int:
    """After a fork, take over the parent's number, so that a crash is written to the right file."""
    global _dump
    opened = open_file(f"{_folder}/{getpid()}", _APPEND, 0o600)
    number, inode = _dump
    if _inode_of(number) != inode:
        number = max(_LOWEST_DESCRIPTOR, opened + 1)
        while _inode_of(number) is not None:
            number += 1
    try:
        dup2(opened, number, inheritable=False)
    finally:
        close(opened)
    _dump = (number, fstat(number).st_ino)
    return number


def _inode_of(descriptor: int) -> "int | None":
    try:
        return fstat(descriptor).st_ino
    except OSError:
        return None


def _is_shell(pid: int) -> bool:
    try:
        return readlink(f"/proc/{pid}/exe").endswith(_SHELLS)
    except OSError:
        return False


def _ancestors() -> "list[int]":
    """List the parent and its own, up to the nearest child that is watched, or below the test."""
    ancestors: list[int] = []
    pid = getppid()
    while pid > 1 and len(ancestors) < _MAX_ANCESTORS:
        # A process with a channel offers its stack there.
        if access(f"{SCRATCH}/stack-{_process_index}-{pid}", os.F_OK):
            break
        ancestors.append(pid)
        if access(f"{_folder}/{pid}", os.F_OK):
            break
        pid = int(_field(_status(pid), b"PPid"))
    return ancestors
