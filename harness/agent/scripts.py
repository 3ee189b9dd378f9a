"""Hooks for a Python script that runs as a test."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
import traceback
from types import TracebackType
from typing import Any, NoReturn

from .channel import Channel
from .exceptions import describe, place_of
from .layout import SLOT_VARIABLE
from .probe import Probe
from .spec import AttemptSpec
from .stacks import offer_stack


def install_hooks() -> None:
    """Report a failure as it happens: the exit that follows may block in MPI_Finalize."""
    # Taking the variable away leaves the script's own child processes unhooked.
    slot = os.environ.pop(SLOT_VARIABLE, None)
    if slot is None:
        return
    faulthandler.enable()
    offer_stack(int(slot))
    channel = Channel(int(slot))
    print_exception, leave = sys.excepthook, sys.exit
    exit_codes: list[object] = [None]

    def on_exception(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        details = "".join(traceback.format_exception(kind, error, frames))
        channel.send_failure(None, "script", describe(error), details, place_of(error))
        print_exception(kind, error, frames)

    def on_exit_call(code: Any = None) -> NoReturn:
        exit_codes.append(code)
        leave(code)

    def on_exit() -> None:
        if exit_codes[-1]:
            channel.send_failure(None, "script", f"SystemExit: {exit_codes[-1]}", "", "")
        Probe(AttemptSpec.load(), channel.send).conclude()

    sys.excepthook = on_exception
    sys.exit = on_exit_call
    atexit.register(on_exit)
