"""Begin a Python's record as it starts, and hook it. A hook loads hooks.py when first needed.

Each function here costs every child time, even one that never calls it. record.py has the rest.
"""

import faulthandler
import sys
from _signal import SIG_DFL, SIGRTMIN, SIGTERM, getsignal  # type: ignore[import-not-found]

# Tests patch `os`, `open` and `time`, so hold the originals. To hold `os` itself, or anything that
# is written in it, would keep it alive and so slow down Python's exit.
from os import (
    F_OK,
    O_APPEND,
    O_CREAT,
    O_WRONLY,
    access,
    close,
    dup2,
    fstat,
    getpid,
    getppid,
    sysconf,
    write,
)
from os import open as open_file
from time import CLOCK_MONOTONIC, clock_gettime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These are in layout.py too, which is slow to import.
PROCESS_INDEX_VARIABLE = "HARNESS_AGENT_PROCESS_INDEX"
PARENT_INDEX_VARIABLE = "HARNESS_AGENT_PARENT_INDEX"
SCRATCH = __file__.rsplit("/", 4)[0] + "/scratch"
# The node agent leaves a file of this name in the scratch folder, if the attempt runs a script.
SCRIPT_MARKER = "script"
FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras", "horovod", "mpi4py", "petsc4py")
# Launchers give these to a rank. A process that only inherits one has the same as its parent.
RANK_VARIABLES = ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
MARK = "@ "
APPEND = O_WRONLY | O_CREAT | O_APPEND
# To dump other threads while they run may crash a process. So that is only for a last look.
ALL_STACKS_SIGNAL: int = SIGRTMIN + 8
OWN_STACK_SIGNAL: int = SIGRTMIN + 9

_AGENT = __name__.rsplit(".", 2)[0]
_FOLDER = __file__.rpartition("/")[0]
_GOOD_EXITS = ("()", "(0,)", "(None,)")
# A child may close all its descriptors, and must not then get faulthandler's number for a file.
_HIGH_DESCRIPTOR = 1000
_SPARE_DESCRIPTORS = 8

# That of the test which this process belongs to. A launcher belongs to none.
own_index: "int | None" = None
is_child = False
# The descriptor that faulthandler writes to, and the inode that it had then.
dump = (-1, 0)

_has_started = False
_loaded_hooks: "Any" = None
_hooked: "set[tuple[int, str]]" = set()
# The modules whose import hooks.py has yet to hear of.
_awaited: "set[str]" = set()


def start(keepers_index: "int | None" = None) -> None:
    """Our sitecustomize.py and our .pth file may both call this. Only the first call counts.

    The .pth file gives the process index of the keeper above it, in case the variables are gone.
    """
    global _has_started
    if _has_started:
        return
    _has_started = True
    hook_parent()
    if parents_index := _variable(PARENT_INDEX_VARIABLE):
        _start_as_child(int(parents_index))
    elif given_index := _variable(PROCESS_INDEX_VARIABLE):
        if _is_in_scratch(SCRIPT_MARKER):
            _load("rank.scripts").install_hooks(int(given_index))
    elif keepers_index is not None:
        _start_as_child(keepers_index)
    # A launcher has no keeper. A test may itself run the harness, whose keepers are not ours.
    elif (keeper := _load("child.keepers").find_keeper()) and __file__.startswith(keeper[0]):
        _start_as_child(keeper[1])


def hook_parent() -> None:
    """Do so early, since `subprocess` keeps the `waitpid` that it finds."""
    import os

    if hook(os, "waitpid", "on_waitpid"):
        hook(os, "kill", "on_kill")
        hook(os, "killpg", "on_kill")
        os.register_at_fork(before=_hooks, after_in_child=_after_fork)
        finder: Any = _Finder()
        sys.meta_path.insert(0, finder)
        _await("threading")


def hook_child(process_index: int, name: str) -> bool:
    """Begin a child's record, after a fork or at its start. Return whether that could be done."""
    try:
        _begin_record(process_index, name)
    except (OSError, RuntimeError, ImportError):
        # It runs as another user, has no descriptor to spare, or has outlived the attempt.
        return False
    if hook(sys, "exit", "on_exit"):
        hook(sys.modules["os"], "_exit", "on_hard_exit")
        # Some libraries warn, or hold back their own hook, unless these two are the same.
        was_default = sys.excepthook is sys.__excepthook__
        hook(sys, "excepthook", "on_uncaught")
        if was_default:
            sys.__excepthook__ = sys.excepthook
        _await("traceback", "multiprocessing.process")
    return True


def hook(module: "Any", name: str, handler: str) -> bool:
    """Have a function of hooks.py called in place of a module's. Return False if one is already."""
    if (id(module), name) in _hooked:
        return False
    _hooked.add((id(module), name))
    setattr(module, name, _Hooked(module, name, handler))
    return True


def folder_of(process_index: int) -> str:
    return f"{SCRATCH}/children-{process_index}"


def line_of(kind: str, *fields: object) -> bytes:
    return f"\n{MARK}{(kind, clock_gettime(CLOCK_MONOTONIC), *fields)!a}\n".encode()


def inode_of(descriptor: int) -> "int | None":
    try:
        return fstat(descriptor).st_ino
    except OSError:
        return None


def has_channel(process_index: int, pid: int) -> bool:
    """Such a process offers its stack in the scratch folder."""
    return _is_in_scratch(f"stack-{process_index}-{pid}")


class _Hooked:
    """Stands in for a module's function. Like a built-in one, it pickles and becomes no method."""

    def __init__(self, module: "Any", name: str, handler: str) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__module__ = module.__name__
        self.__name__ = name
        self.__qualname__ = name
        self.__doc__ = self.__wrapped__.__doc__
        self._handler = handler

    def __call__(self, *arguments: object, **keywords: object) -> "Any":
        __tracebackhide__ = True
        # Many short programs end with `sys.exit(0)`, which is not worth the load.
        is_exit = self._handler == "on_exit"
        is_needless = is_exit and not _loaded_hooks and repr(arguments) in _GOOD_EXITS
        try:
            if not is_needless and (hooks := _hooks()):
                return getattr(hooks, self._handler)(self.__wrapped__, *arguments, **keywords)
            return self.__wrapped__(*arguments, **keywords)
        except BaseException as error:
            _drop_our_frames(error)
            raise

    def __reduce__(self) -> str:
        return self.__name__


class _Finder:
    """An import hook that tells hooks.py of each awaited module, before Python looks for it."""

    def find_spec(self, name: str, *arguments: object) -> "Any":
        if name not in _awaited:
            return None
        _awaited.discard(name)
        hooks = _hooks()
        return hooks and hooks.on_import(name, *arguments)


def _drop_our_frames(error: BaseException) -> None:
    """Before Python 3.11, a bare `raise` puts the outermost of them back."""
    outermost = error.__traceback__
    entry = outermost
    while entry and entry.tb_frame.f_code.co_filename.startswith(_FOLDER):
        entry = entry.tb_next
    if outermost:
        outermost.tb_next = entry
    error.__traceback__ = entry


def _start_as_child(process_index: int) -> None:
    # A suite's wrapper may start the script as its child.
    if _is_in_scratch(f"statuses-{process_index}") and _is_in_scratch(SCRIPT_MARKER):
        _load("rank.scripts").record_script(process_index)
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    is_file = program not in ("", "-", "-c", "-m")
    name = program.rpartition("/")[2] if is_file else f"python {program}".strip()
    if hook_child(process_index, name):
        _awaited.update(FRAMEWORKS)


def _begin_record(process_index: int, name: str) -> None:
    global own_index, is_child
    own_index = process_index
    is_child = True
    descriptor = _open_dump_file(f"{folder_of(process_index)}/{getpid()}")
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor)
    faulthandler.register(ALL_STACKS_SIGNAL, descriptor, all_threads=True)
    faulthandler.register(OWN_STACK_SIGNAL, descriptor, all_threads=False)
    if getsignal(SIGTERM) == SIG_DFL:
        # A parent or a launcher may end a hang before we do. The signal then has its usual effect.
        faulthandler.register(SIGTERM, descriptor, all_threads=False, chain=True)
    ranks = [*map(_variable, RANK_VARIABLES)]
    ancestors: list[int] = []
    is_under_shell = False
    if not has_channel(process_index, getppid()):
        ancestors, is_under_shell = _load("child.record").ancestry(process_index)
    write(descriptor, line_of("started", name, ancestors, ranks, is_under_shell))


def _open_dump_file(path: str) -> int:
    """After a fork, take over the parent's number, so that a crash is written to the right file."""
    global dump
    opened = open_file(path, APPEND, 0o600)
    number, inode = dump
    if inode_of(number) != inode:
        highest = sysconf("SC_OPEN_MAX") - _SPARE_DESCRIPTORS
        number = max(min(_HIGH_DESCRIPTOR, highest), opened + 1)
        while inode_of(number) is not None:
            number += 1
    try:
        dup2(opened, number, inheritable=False)
    finally:
        close(opened)
    dump = (number, fstat(number).st_ino)
    return number


def _await(*names: str) -> None:
    for name in names:
        if name not in sys.modules:
            _awaited.add(name)
        elif hooks := _hooks():
            hooks.watch_module(name)


def _after_fork() -> None:
    if hooks := _hooks():
        hooks.after_fork()


def _hooks() -> "Any":
    """Return None if the module cannot be loaded, as when memory or descriptors have run out."""
    global _loaded_hooks
    try:
        _loaded_hooks = _loaded_hooks or _load("child.hooks")
    except Exception:
        return None
    return _loaded_hooks


def _load(name: str) -> "Any":
    if _AGENT not in sys.modules:
        home = __file__.rsplit("/", 3)[0]
        sys.path.insert(0, home)
        try:
            __import__(_AGENT)
        finally:
            sys.path.remove(home)
    __import__(f"{_AGENT}.{name}")
    return sys.modules[f"{_AGENT}.{name}"]


def _variable(name: str) -> "str | None":
    import os

    return os.environ.get(name)


def _is_in_scratch(name: str) -> bool:
    return access(f"{SCRATCH}/{name}", F_OK)
