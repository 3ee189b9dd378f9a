"""Hooks for a Python script that runs as a test."""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import opcode
import os
import sys
import traceback
from functools import partial
from types import FrameType, TracebackType
from typing import Any, NoReturn

from ..layout import PARENT_SLOT_VARIABLE, SLOT_VARIABLE
from ..probes.probe import Probe, watch_worlds
from ..spec import AttemptSpec
from ..stacks import offer_stack
from ..wrappers import is_the_wrapper_s_own, note_child_world, watch_for_python_file
from .channel import Channel, UserInput
from .failures import describe


def install_hooks() -> None:
    if SLOT_VARIABLE in os.environ and is_the_wrapper_s_own(int(os.environ[SLOT_VARIABLE])):
        return
    # Only the first Python speaks for the rank. The failures of its children are its business.
    if own := os.environ.pop(SLOT_VARIABLE, None):
        os.environ[PARENT_SLOT_VARIABLE] = own
    if PARENT_SLOT_VARIABLE not in os.environ:
        return
    spec, slot = AttemptSpec.load(), int(os.environ[PARENT_SLOT_VARIABLE])
    channel = Channel(slot) if own else None
    watch_for_python_file(spec, slot)
    if spec.ranks:
        watch_worlds(slot, channel.send if channel else partial(note_child_world, slot))
    if channel:
        _report_failures(spec, channel)


def _report_failures(spec: AttemptSpec, channel: Channel) -> None:
    """Report a failure as it happens: the exit that follows may block in MPI_Finalize."""
    faulthandler.enable()
    offer_stack(channel.slot)
    print_exception, leave = sys.excepthook, sys.exit
    last_exit: list[tuple[object, list[tuple[FrameType, int]]]] = []

    def on_exception(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        details = "".join(traceback.format_exception(kind, error, frames))
        channel.send_failure(None, "script", describe(error), details, error)
        print_exception(kind, error, frames)
        if spec.pdb and frames and kind.__name__ not in ("BdbQuit", "KeyboardInterrupt"):
            importlib.import_module("pdb").post_mortem(frames)

    def on_exit_call(code: Any = None) -> NoReturn:
        callers = traceback.walk_stack(sys._getframe(1)) if code else ()
        last_exit[:] = [(code, [(frame, frame.f_lasti) for frame, _ in callers])]
        leave(code)

    def on_exit() -> None:
        code, callers = last_exit.pop() if last_exit else (None, [])
        if code and all(_was_unwound(*caller) for caller in callers):
            channel.send_failure(None, "script", f"SystemExit: {code}", "")
        Probe(spec, channel.slot, channel.send).conclude()

    if spec.pdb:
        sys.stdin = UserInput(channel)
    sys.excepthook = on_exception
    sys.exit = on_exit_call
    atexit.register(on_exit)


def _was_unwound(frame: FrameType, instruction: int) -> bool:
    """Say whether a finished frame let the exception from that instruction through.

    Python does not tell exit handlers its status. A frame that caught the exception went on to
    end elsewhere, and one that only cleaned up ended by raising it again.
    """
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = opcode.opname[operation]
    raises_again = name in ("RERAISE", "END_FINALLY") or (name, argument) == ("RAISE_VARARGS", 0)
    return frame.f_lasti == instruction or raises_again
