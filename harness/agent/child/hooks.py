"""Note how a test's processes and threads end. No hook changes a result, or what is printed."""

import atexit
import os
import sys
from os import listdir, waitid

from ..importing import after_import, find_spec
from . import record
from .keepers import parent_of
from .shells import shells_above
from .start import FRAMEWORKS, PARENT_INDEX_VARIABLE, folder_of, hook, hook_child, hook_parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

_SIGKILL = 9
# With SIGINT and SIGTERM.
_STOPS = (2, _SIGKILL, 15)
_MAX_CAUSES = 5
_MAX_DEPTH = 16
_MAX_FRAMES = 60
_MAX_LAST_STACKS = 64
_MAX_MESSAGE = 8_000
# A worker may log an exception for each batch.
_MAX_EXCEPTIONS = 1_000

_exceptions_left = _MAX_EXCEPTIONS
_has_failed = False
_has_watched_frameworks = False


def watch_test(process_index: int) -> None:
    """Watch the threads and the children of a process that has a channel."""
    os.environ[PARENT_INDEX_VARIABLE] = str(process_index)
    hook_parent()
    record.begin_as_test(process_index)


def after_fork() -> None:
    global _exceptions_left, _has_failed
    _exceptions_left = _MAX_EXCEPTIONS
    _has_failed = False
    if (process_index := record.process_index()) is not None:
        hook_child(process_index, "fork")


def on_import(name: str, *arguments: object) -> object:
    """Prepare for a module that is about to be imported, and return its spec."""
    if name in FRAMEWORKS:
        _watch_frameworks()
    else:
        watch_module(name)
    # That may have added import hooks for this very module, ahead of the one that has called us.
    return find_spec(name, *arguments)


def watch_module(name: str) -> None:
    watchers = {
        "threading": _watch_threads,
        "traceback": _watch_tracebacks,
        "multiprocessing.process": _watch_workers,
    }
    after_import(name, watchers[name])


def describe(error: BaseException) -> str:
    """Return an exception's type and message, then those of the exceptions behind it."""
    lines = [headline(error)]
    for _ in range(_MAX_CAUSES):
        cause = error.__cause__
        if not cause:
            cause = None if error.__suppress_context__ else error.__context__
        if cause is None:
            break
        lines.append(f"Caused by {headline(cause)}")
        error = cause
    return "\n".join(lines)


def headline(error: BaseException) -> str:
    try:
        text = str(error).strip()
    except Exception:
        text = "(its message cannot be printed)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


# ---- In every parent


def on_waitpid(plain: "Any", wanted: int, options: int) -> "tuple[int, int]":
    __tracebackhide__ = True
    is_noted = _note_before_reaping(wanted, options)
    pid, status = plain(wanted, options)
    if pid and not is_noted and (os.WIFSIGNALED(status) or os.WIFEXITED(status)):
        _note_reaped(pid, record.status_of(status), "")
    return pid, status


def _note_before_reaping(pid: int, options: int) -> bool:
    """A note afterwards lets other threads run, which find the child gone and its status unset."""
    try:
        if pid <= 0 or options not in (0, os.WNOHANG):
            return False
        ended = waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | options)
    except (ChildProcessError, TypeError):
        return False
    if ended:
        has_exited = ended.si_code == os.CLD_EXITED
        status = ended.si_status if has_exited else -ended.si_status
        _note_reaped(pid, status, record.program_of(pid) if status else "")
    return bool(ended)


def _note_reaped(pid: int, status: int, program: str) -> None:
    is_cleaning_up = sys.exc_info()[1] is not None
    record.note("reaped", pid, status, program, not is_cleaning_up)


def on_kill(plain: "Any", pid: int, signal: int) -> None:
    __tracebackhide__ = True
    if signal in _STOPS and pid == os.getpid():
        if record.is_child():
            record.note("exit", -int(signal), _frames_from(sys._getframe()))
    elif signal in _STOPS and isinstance(pid, int) and record.is_alive(abs(pid)):
        if signal == _SIGKILL and "Timeout" in type(sys.exc_info()[1]).__name__:
            # A parent that has given up waiting is about to destroy the evidence.
            _take_last_stacks(pid)
        record.note("stopped", abs(pid))
    plain(pid, signal)


def _take_last_stacks(top: int) -> None:
    """Take them below it too, since mpirun's ranks die with it."""
    record.take_last_stack(top)
    try:
        names = listdir(folder_of(record.process_index() or 0))
    except OSError:
        return
    below = [pid for pid in map(int, filter(str.isdigit, names)) if _is_below(pid, top)]
    for pid in below[:_MAX_LAST_STACKS]:
        record.take_last_stack(pid)


def _is_below(pid: int, top: int) -> bool:
    try:
        for _ in range(_MAX_DEPTH):
            pid = parent_of(pid)
            if pid == top:
                return True
    except Exception:
        # It has ended, or the test has mocked `open`.
        pass
    return False


def _watch_threads(threading: "Any") -> None:
    """Hook below `threading.excepthook`, which pytest replaces for each test."""
    hook(threading, "_make_invoke_excepthook", "on_new_thread")


def on_new_thread(make_invoker: "Any") -> "Callable[[Any], None]":
    invoke = make_invoker()

    def note_and_invoke(thread: "Any") -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            _note_exception("thread", error, str(thread.name))
        invoke(thread)

    return note_and_invoke


# ---- In a child


def _watch_frameworks() -> None:
    global _has_watched_frameworks
    if _has_watched_frameworks:
        return
    _has_watched_frameworks = True
    try:
        from . import libraries

        libraries.install(record.process_index() or 0)
    except Exception:
        # The child's own modules may hide those of the standard library that this needs.
        return


def on_uncaught(plain: "Any", kind: type, error: BaseException, frames: object) -> None:
    _note_exception("fatal", error)
    plain(kind, error, frames)


def on_exit(plain: "Any", *arguments: object) -> None:
    __tracebackhide__ = True
    if arguments and arguments[0] is not None:
        _note_exit(arguments[0])
    plain(*arguments)


def on_hard_exit(plain: "Any", status: int) -> None:
    _note_exit(status)
    record.end(is_well=not (status or _has_failed))
    plain(status)


@atexit.register
def _at_exit() -> None:
    if not record.is_child():
        return
    # The program may have replaced our excepthook.
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException) and not (_has_failed or "pytest" in sys.modules):
        _note_exception("fatal", error)
    record.end(is_well=not _has_failed)


def _note_exit(code: object) -> None:
    global _has_failed
    if not record.is_child():
        return
    status = int(code) % 256 if isinstance(code, int) else 1
    frames = _frames_from(sys._getframe()) if status else []
    handled = sys.exc_info()[1]
    if status and isinstance(handled, Exception):
        # PyTorch's workers catch an exception, pass on its text, and exit.
        _note_exception("fatal", handled)
    elif not isinstance(code, int):
        record.note("raised", "fatal", headline(SystemExit(code))[:_MAX_MESSAGE], frames, "")
    record.note("exit", status, frames)
    if status:
        _note_shells()
    _has_failed = bool(status)


def _note_shells() -> None:
    if not _has_failed and (shells := shells_above()):
        record.note("shells", shells)


def _watch_tracebacks(traceback: "Any") -> None:
    """A worker's exception reaches no excepthook. But whoever catches it puts it into words."""
    hook(traceback, "format_exception", "on_format")
    hook(traceback, "print_exception", "on_format")


def on_format(plain: "Any", *arguments: object, **keywords: object) -> object:
    for error in (*arguments, *keywords.values()):
        if isinstance(error, Exception):
            catcher = error.__traceback__.tb_frame.f_code if error.__traceback__ else None
            ends_worker = catcher is not None and catcher.co_name == "_bootstrap"
            _note_exception("fatal" if ends_worker else "caught", error)
    return plain(*arguments, **keywords)


def _watch_workers(process: "Any") -> None:
    plain_bootstrap = process.BaseProcess._bootstrap

    def bootstrap(worker: "Any", *arguments: object, **keywords: object) -> object:
        record.note("worker", *_name_and_rank(worker))
        if handling := sys.modules.get("torch.utils.data._utils.signal_handling"):
            _watch_loader_worker(handling)
        return plain_bootstrap(worker, *arguments, **keywords)

    process.BaseProcess._bootstrap = bootstrap


def _watch_loader_worker(handling: "Any") -> None:
    """A DataLoader's worker replaces faulthandler's handlers with some that write no stack."""
    if hasattr(handling, "_set_worker_signal_handlers"):
        hook(handling, "_set_worker_signal_handlers", "on_loader_worker")


def on_loader_worker(install_handlers: "Callable[[], None]") -> None:
    record.dump_crashes_before(install_handlers)


def _name_and_rank(worker: "Any") -> "tuple[str, int | None]":
    """Name a worker's function. Until it has joined a world, its arguments tell its rank."""
    try:
        function = worker._target
        code = function.__code__
        names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount]
        arguments = {**dict(zip(names, worker._args)), **worker._kwargs}
        rank = arguments.get("rank")
        if function.__module__ == "torch.multiprocessing.spawn":
            function = arguments["fn"]
            rank = arguments["i"]
        return str(function.__name__), rank if type(rank) is int else None
    except (AttributeError, KeyError):
        return type(worker).__name__, None


def _note_exception(kind: str, error: BaseException, thread: str = "") -> None:
    global _exceptions_left, _has_failed
    if kind != "thread" and not record.is_child():
        return
    if kind == "fatal":
        _note_shells()
        _has_failed = True
    elif _exceptions_left:
        _exceptions_left -= 1
    else:
        return
    frames = []
    entry = getattr(error, "__traceback__", None)
    while entry:
        frames.append(_place(entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    record.note("raised", kind, describe(error)[:_MAX_MESSAGE], frames[::-1][:_MAX_FRAMES], thread)


def _frames_from(frame: "FrameType | None") -> "list[tuple[str, int, str]]":
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _MAX_FRAMES:
        frames.append(_place(frame, frame.f_lineno))
        frame = frame.f_back
    return frames


def _place(frame: "FrameType", line: "int | None") -> "tuple[str, int, str]":
    return frame.f_code.co_filename, line or 0, frame.f_code.co_name
