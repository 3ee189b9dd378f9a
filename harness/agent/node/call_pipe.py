"""Pass on the collectives that a node's processes write into their one pipe."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections import defaultdict
from itertools import count
from typing import Callable

from ..check_events import Calls
from ..layout import calls_pipe
from ..protocol import Event

# Python names this constant only from 3.10.
_SET_PIPE_SIZE = 1031
_PIPE_BYTES = 1 << 20
_BUSY_BYTES = 1 << 15


class CallPipe:
    """The node agent makes one before the launch. Without `is_wanted` it does nothing.

    It calls `send` before each other event, so that calls count for the test that made them, and
    otherwise now and then: to wake for each call would slow the ranks down.
    """

    def __init__(self, is_wanted: bool, emit: Callable[[Event], None]) -> None:
        # Calls come so quickly that ranks would wait for room, unless `send` is called soon.
        self.is_busy = False
        self._emit = emit
        self._is_wanted = is_wanted
        if not is_wanted:
            return
        os.mkfifo(calls_pipe())
        # Opened for writing too, so that it never reads as ended.
        self._pipe = os.open(calls_pipe(), os.O_RDWR | os.O_NONBLOCK)
        # A user's pipes have a quota. With a small one, a quick rank only waits for us more often.
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._pipe, _SET_PIPE_SIZE, _PIPE_BYTES)

    def send(self) -> None:
        if not self._is_wanted:
            return
        try:
            # Each line was written whole, and this empties the pipe, so none is cut.
            written = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            self.is_busy = False
            return
        self.is_busy = len(written) > _BUSY_BYTES
        numbers: dict[bytes, int] = defaultdict(count().__next__)
        order = list(map(numbers.__getitem__, written[:-1].split(b"\n")))
        self._emit(Calls([line.decode() for line in numbers], order))
