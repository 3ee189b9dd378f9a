"""Hooks for a Python script that runs as a test."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib
import os
import re
import sys
import traceback
from functools import partial
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

from ..child.hooks import watch_test
from ..child.keepers import arguments_of
from ..child.libraries import list_world
from ..child.start import hook_child
from ..importing import after_import
from ..layout import (
    PROCESS_INDEX_VARIABLE,
)
from ..private_apis import has_let_exception_through
from ..probes.probe import Probe, hook_worlds, watch_worlds
from ..protocol import PythonEnded, PythonEnding, PythonStarted, World
from ..spec import AttemptSpec
from ..stacks import offer_stack
from ..status_recorder import record_python_file
from ..unittest_commands import calls_unittest, starts_unittest
from ..verify import install_checks
from ..verify.endings import end_test
from ..wrappers import belongs_to_wrapper, has_stub
from .blocked_check import BlockedCheck
from .channel import Channel
from .failures import describe

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def install_hooks(process_index: int) -> None:
    """Hook a Python that no other Python has started. It may survive its children's failures."""
    if belongs_to_wrapper(process_index):
        return
    spec = AttemptSpec.load()
    record_script(process_index)
    del os.environ[PROCESS_INDEX_VARIABLE]
    watch_test(process_index)
    channel = Channel(process_index)
    _report_failures(spec, channel)
    if not spec.ranks and any(os.environ.get(name, "1") != "1" for name in _MPI_SIZES):
        # The command has an mpirun of its own, so this is one of several ranks below it.
        hook_child(process_index, os.path.basename(sys.argv[0]))
    if spec.script_name and spec.setup_of is None:
        _report_start(spec, channel)
        after_import("unittest", partial(_watch_unittest, spec, channel))
    install_checks(spec, process_index, channel)
    pid = os.getpid()

    blocked_check = BlockedCheck(process_index, spec)

    def report_world(world: World) -> None:
        if os.getpid() == pid:
            channel.send(world)
            # Not sooner, since a script may fork, or count its threads.
            blocked_check.start()
        else:
            list_world(world)

    if spec.ranks:
        watch_worlds(process_index, report_world)
    hook_worlds()


def record_script(process_index: int) -> None:
    """Behind a wrapper, have the status of a command that is a Python file recorded."""
    spec = AttemptSpec.load()
    if spec.script and not has_stub(process_index):
        record_python_file(process_index, spec.script[0], spec.folder)


def _report_start(spec: AttemptSpec, channel: Channel) -> None:
    program, *arguments = arguments_of(os.getpid())
    has_tests = False
    owes_tests = False
    # An argument may be too long for a path, or name a file that cannot be read or parsed.
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        has_tests = not spec.junit and starts_unittest(arguments, _as_python_file)
        owes_tests = has_tests and calls_unittest(_main_file(arguments).read_bytes())
    command = " ".join([os.path.basename(program), *arguments])
    channel.send(PythonStarted(channel.process_index, os.getpid(), command, has_tests, owes_tests))


def _main_file(arguments: list[str]) -> Path:
    """Name the file that this Python is about to run. Under -m, `sys.argv` lacks it as yet."""
    path = Path(sys.argv[0])
    if sys.argv[0] == "-m":
        module = re.sub(r"^-\w*?m", "", arguments[-len(sys.argv)])
        path = Path(*module.split("."))
        if not path.is_dir():
            return path.with_suffix(".py")
    return path / "__main__.py" if path.is_dir() else path


def _as_python_file(path: str) -> Path | None:
    return Path(path) if path.endswith(".py") else None


def _watch_unittest(spec: AttemptSpec, channel: Channel, _module: object) -> None:
    # Imported late: most scripts never need it.
    from .unittest_hooks import OnlyFailures, UnittestHooks

    UnittestHooks(
        spec.script_name or "", OnlyFailures(channel) if spec.junit else channel
    ).install()


def _report_end(channel: Channel, pid: int, ending: PythonEnding, failure: str) -> None:
    is_tolerated = False
    if ending != "well":
        # An ancestor may have just ended, or the script may have mocked `open`.
        with contextlib.suppress(Exception):
            # Imported late: only a script that fails needs it.
            from .ancestors import is_own_failure_tolerated

            is_tolerated = is_own_failure_tolerated()
    channel.send(PythonEnded(channel.process_index, pid, ending, failure, is_tolerated))


def _report_failures(spec: AttemptSpec, channel: Channel) -> None:
    """Report a failure as it happens: the exit that follows may block in MPI_Finalize."""
    faulthandler.enable()
    offer_stack(channel.process_index)
    plain_excepthook = sys.excepthook
    plain_exit = sys.exit
    plain_hard_exit = os._exit
    probe = Probe(spec.gpu_libraries, channel.process_index, channel.send)
    pid = os.getpid()
    # Python does not tell exit handlers its status. So keep the code of the last `sys.exit`, and
    # the frames that called it, each with its instruction. They show whether the exit was caught.
    exit_code: object = None
    exit_callers: list[tuple[FrameType, int]] = []
    ending: PythonEnding = "well"
    failure = ""

    def on_exception(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        nonlocal ending, failure
        ending = "exception"
        details = "".join(traceback.format_exception(kind, error, frames))
        failure = channel.send_failure(None, "script", describe(error), details, error)
        plain_excepthook(kind, error, frames)
        if spec.pdb and frames and kind.__name__ not in ("BdbQuit", "KeyboardInterrupt"):
            importlib.import_module("pdb").post_mortem(frames)

    def on_exit_call(code: Any = None) -> NoReturn:
        nonlocal exit_code, exit_callers
        callers = traceback.walk_stack(sys._getframe(1)) if code else ()
        exit_callers = [(frame, frame.f_lasti) for frame, _ in callers]
        exit_code = code
        plain_exit(code)

    def on_exit() -> None:
        nonlocal ending, failure
        if exit_code and all(has_let_exception_through(*caller) for caller in exit_callers):
            failure = channel.send_failure(None, "script", f"SystemExit: {exit_code}", "")
            ending = "status"
        _report_end(channel, pid, ending, failure)
        probe.finish()
        # The frames would keep the script's objects alive.
        exit_callers.clear()

    def on_hard_exit(status: int) -> NoReturn:
        # This skips the exit handlers, and is the last chance to say what was loaded.
        with contextlib.suppress(Exception):
            if os.getpid() == pid:
                end_test()
                _report_end(channel, pid, "status" if status else "well", failure)
                probe.update(urgent=True)
        plain_hard_exit(status)

    if spec.pdb:
        from ..debugger import UserInput

        sys.stdin = UserInput(channel.ask_for_line)
    sys.excepthook = on_exception
    sys.exit = on_exit_call
    os._exit = on_hard_exit
    atexit.register(on_exit)
