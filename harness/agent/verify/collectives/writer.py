"""Write a process's calls into the node's pipe."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from _thread import get_ident
from os import getpid, write
from os import open as open_file
from sys import _getframe, exc_info
from traceback import walk_stack
from types import FrameType
from typing import Any, Callable, Literal, Optional, Tuple

from ...call_records import Broken, Call, Joined, Record, Rested, to_line
from ...child.record import at_end
from ...layout import calls_pipe
from ...rank.blocked_check import has_thread_at_work
from ...user_lines import first_user_line, user_file

# The name, operator, type, length and root of a call.
Signature = Tuple[Optional[str], Optional[str], Optional[str], Optional[int], Optional[int]]

_MAX_CACHED_LINES = 4096
# A pipe keeps a write of up to 4,096 bytes in one piece, and JSON may take six for a character.
_MAX_TEXT = 300


class Writer:
    """Each Python has one, from its start to its exit. A forked child goes on with its parent's.

    A call is written before it is made, so that a crash or a hang in it loses nothing.
    """

    def __init__(self, process_index: int, is_child: bool) -> None:
        self.process_index = process_index
        # Each is called before the process rests, to write what native code has done.
        self.flushes: list[Callable[[], None]] = []
        self._rank_pid = None if is_child else getpid()
        # It is open once this process has started a library.
        self._pipe: int | None = None
        self._main_thread = threading.main_thread().ident
        # Each line keeps its code alive, so that no other gets the id that is in its key.
        self._lines: dict[object, tuple[bytes, object]] = {}
        self._is_broken = False
        os.register_at_fork(after_in_child=self._after_fork)

    def join(self, library: str, world: str, rank: int, size: int) -> None:
        is_child = getpid() != self._rank_pid
        if self._pipe is None:
            self._pipe = open_file(calls_pipe(), os.O_WRONLY)
            if is_child:
                at_end(self._end)
            else:
                # The coordinator knows from its events whether it ends well.
                atexit.register(self._end, True)
        self.write(Joined(library, world, rank, size, is_child))

    def write(self, record: Record) -> None:
        if self._pipe is not None:
            write(self._pipe, to_line(self.process_index, getpid(), record))

    def write_call(
        self,
        library: str,
        group: str,
        signature: Signature,
        caller: FrameType | None,
        native: Literal["", "expected", "made"] = "",
    ) -> None:
        """Give `native` for a call that native code is expected to make, or has made.

        For a repeated call, this calls no Python function and works out no line number.
        """
        if self._pipe is None:
            return
        frame = caller
        while frame and not user_file((code := frame.f_code).co_filename):
            frame = frame.f_back
        if not frame:
            frame = caller or _getframe()
            code = frame.f_code
        handled = None if native else exc_info()[0]
        is_in_thread = native or get_ident() != self._main_thread
        key = group, signature, id(code), frame.f_lasti, handled, is_in_thread
        cached = self._lines.get(key)
        if not cached:
            if len(self._lines) > _MAX_CACHED_LINES:
                self._lines.clear()
            handling = handled.__name__[:_MAX_TEXT] if handled else ""
            place = _line_of(frame) if caller else (None, None)
            call = Call(library, group, *signature, *place)
            call = call._replace(
                handling=handling, is_expected=native == "expected", is_in_thread=bool(is_in_thread)
            )
            cached = self._lines[key] = to_line(self.process_index, getpid(), call), code
        write(self._pipe, cached[0])

    def guarded(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run a part of a hook. Its failure is the check's, and must not become the test's."""
        try:
            function(*arguments)
        except Exception as error:
            self.note_failure(error)

    def note_failure(self, error: Exception) -> None:
        if self._is_broken:
            return
        self._is_broken = True
        with contextlib.suppress(OSError):
            pipe = open_file(calls_pipe(), os.O_WRONLY)
            broken = Broken(f"{type(error).__name__}: {error}"[:_MAX_TEXT])
            write(pipe, to_line(self.process_index, getpid(), broken))
            os.close(pipe)

    def end_test(self) -> None:
        if self._pipe is not None:
            self.guarded(self._rest, not has_thread_at_work(), False)

    def _end(self, is_well: bool) -> None:
        self.guarded(self._rest, is_well, True)

    def _rest(self, is_done: bool, is_exiting: bool) -> None:
        for flush in self.flushes:
            flush()
        self.write(Rested(is_done, is_exiting))

    def _after_fork(self) -> None:
        """A child that was forked after a library started is none of its ranks."""
        self._pipe = None
        self._lines = {}


def place_of(caller: FrameType | None) -> str:
    frames = walk_stack(caller) if caller else ()
    file, line = first_user_line((frame.f_code.co_filename, line) for frame, line in frames)
    return f"{file}:{line}"[-_MAX_TEXT:]


def _line_of(frame: FrameType) -> tuple[str, int]:
    path = frame.f_code.co_filename
    return (user_file(path) or path)[-_MAX_TEXT:], frame.f_lineno
