"""Import a suite's `preload`, and note all that the import depended on."""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import os
import random
import re
import sys
import tempfile
import warnings
from types import SimpleNamespace
from typing import Any, Container, Iterator

from ..layout import TESTS_FOLDER, in_root
from ..node.processes import descendants
from ..probes.probe import hook_worlds
from ..rank.failures import describe
from ..rank.preloaded import Preloaded, file_of
from .folder import listing

# What is read here changes by itself.
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_MPI_LIBRARY = re.compile(r"libmpi(ch)?[.-]")
HARMLESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")

# Every test process needs these. The plugin itself reads the attempt's spec as it is imported.
_AGENT_MODULES = (
    "pytest",
    "..rank.runner",
    "..rank.collection",
    "..rank.reporter",
    "..rank.exit_status",
)


def open_files() -> dict[int, str]:
    files = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return files


def mapped_files() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}


def fork_hazard(our_files: Container[int]) -> str | None:
    """Say what the import did that makes a fork unsafe, if anything."""
    left_open = [path for number, path in open_files().items() if number not in our_files]
    if any(path.startswith(("/dev/nvidia", "/dev/dxg")) for path in left_open):
        return "started CUDA"
    if _has_started_mpi():
        return "started MPI"
    if descendants():
        return "started a process"
    # OpenBLAS ends its threads at a fork, and starts them again when it needs them.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        return "started a thread"
    shared = [path for path in left_open if path not in HARMLESS_FILES]
    if shared:
        return f"left {shared[0]} open"
    return "made shared memory or a lock between processes" if _has_shared_memory() else None


def _has_shared_memory() -> bool:
    with open("/proc/self/maps", "rb") as maps:
        return any(re.fullmatch(rb".w.s", line.split()[1]) for line in maps)


def _has_started_mpi() -> bool:
    for path in mapped_files():
        if not _MPI_LIBRARY.match(os.path.basename(path)):
            continue
        import ctypes

        flag = ctypes.c_int()
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
        if flag.value:
            return True
    return False


class UnsafeError(Exception):
    """Says why the job has to start cold."""


def preload(names: list[str], is_watched: bool) -> Preloaded:
    preloaded = Preloaded(dict(os.environ), bool(names), list_files=listing if names else set)
    with _capturing(preloaded), _noting_variables(preloaded), _noting_seeds(
        preloaded
    ), _noting_levels(preloaded):
        for name in _AGENT_MODULES:
            _import(name)
        # Before any module can take its own reference to a function that starts a world.
        hook_worlds()
        modules = set(sys.modules)
        files = open_files()
        tests = preloaded.list_files()
        handlers = logging.root.handlers[:]
        for name in names:
            with _noting_absences(preloaded), _noting_files(
                preloaded, is_watched
            ), _noting_warnings(preloaded):
                _import(name)
            if preloaded.has_read_all:
                raise UnsafeError(
                    f"importing {name} read all variables, and each process has its own"
                )
            if hazard := fork_hazard(files):
                raise UnsafeError(f"importing {name} {hazard}")
            if logging.root.handlers != handlers:
                # Under pytest's own handlers, basicConfig does nothing.
                raise UnsafeError(f"importing {name} set up the root logger")
            if written := tests ^ listing():
                file = os.path.relpath(min(written)[0], in_root(TESTS_FOLDER))
                raise UnsafeError(f"importing {name} wrote {file} among the tests' files")
    preloaded.after = dict(os.environ)
    preloaded.path = sys.path[:]
    for name in sys.modules.keys() - modules:
        if source := file_of(sys.modules[name]):
            preloaded.modules[name] = source
    # The collector writes to each object that it looks at, which would copy every page.
    gc.freeze()
    return preloaded


def _import(name: str) -> None:
    try:
        importlib.import_module(name, __package__)
    except (Exception, SystemExit) as error:
        raise UnsafeError(f"importing {name} raised {describe(error)}") from error


@contextlib.contextmanager
def _capturing(preloaded: Preloaded) -> Iterator[None]:
    """Keep what the import prints, which each rank would have printed."""
    with tempfile.TemporaryFile() as output:
        earlier = {number: os.dup(number) for number in (1, 2)}
        for number in earlier:
            os.dup2(output.fileno(), number)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for number, copy in earlier.items():
                os.dup2(copy, number)
                os.close(copy)
        output.seek(0)
        preloaded.output = output.read()


@contextlib.contextmanager
def _noting_variables(preloaded: Preloaded) -> Iterator[None]:
    cls: Any = type(os.environ)
    get = cls.__getitem__
    iterate = cls.__iter__

    def getting(environment: Any, name: str) -> Any:
        preloaded.read.add(os.fsdecode(name))
        return get(environment, name)

    def iterating(environment: Any) -> Any:
        preloaded.has_read_all = True
        return iterate(environment)

    cls.__getitem__ = getting
    cls.__iter__ = iterating
    try:
        yield
    finally:
        cls.__getitem__ = get
        cls.__iter__ = iterate


@contextlib.contextmanager
def _noting_absences(preloaded: Preloaded) -> Iterator[None]:
    """The last finder is asked only for the modules that no other has found."""
    finder: Any = SimpleNamespace(find_spec=lambda name, *_: preloaded.absent.add(name))
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


@contextlib.contextmanager
def _noting_files(preloaded: Preloaded, is_watched: bool) -> Iterator[None]:
    """An audit hook stays for good, and slows the tests a little. Only --watch needs this one."""
    is_noting = True

    def note(event: str, details: tuple[Any, ...]) -> None:
        if not is_noting or event not in ("open", "os.listdir", "os.scandir"):
            return
        # The import system's own reads are many, and the modules' files stand for them.
        if sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            return
        given = "." if details[0] is None else details[0]
        if isinstance(given, (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(given))
            if not path.startswith(_NOT_FILES) and "__pycache__" not in path:
                preloaded.opened.add(path)

    if is_watched:
        sys.addaudithook(note)
    try:
        yield
    finally:
        is_noting = False


@contextlib.contextmanager
def _noting_warnings(preloaded: Preloaded) -> Iterator[None]:
    """As under pytest, the filters that the import sets do not outlast it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    preloaded.warned += caught


@contextlib.contextmanager
def _noting_levels(preloaded: Preloaded) -> Iterator[None]:
    cls: Any = logging.Logger
    is_enabled = cls.isEnabledFor

    def asking(logger: logging.Logger, level: int) -> bool:
        answer = bool(is_enabled(logger, level))
        if not answer:
            preloaded.unlogged.add((logger, level))
        return answer

    cls.isEnabledFor = asking
    try:
        yield
    finally:
        cls.isEnabledFor = is_enabled


@contextlib.contextmanager
def _noting_seeds(preloaded: Preloaded) -> Iterator[None]:
    """Python seeds `random` afresh at a fork, even if a module has chosen its seed."""
    seed = random.seed

    def seeding(a: Any = None, version: int = 2) -> None:
        seed(a, version)
        preloaded.random_state = None if a is None else random.getstate()

    random.seed = seeding
    try:
        yield
    finally:
        random.seed = seed
    # The import may have drawn numbers since.
    if preloaded.random_state:
        preloaded.random_state = random.getstate()
