"""A thread that answers when the coordinator asks whether this rank is blocked.

A blocked rank spins, so its CPU time does not tell. Nor does its stack: a loop of quick collectives
shows the same one each time. So the thread checks that the main thread has run no Python at all.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
from _thread import start_new_thread
from os import read
from traceback import walk_stack
from typing import Any

from ..child.start import OWN_STACK_SIGNAL
from ..flight_recorder import group_key, read_groups
from ..layout import asked_stack_file, question_pipe
from ..protocol import BlockedAnswer
from ..spec import AttemptSpec
from .channel import Channel

# The shortest of PyTorch's default timeouts, which is NCCL's.
_DEFAULT_TIMEOUT_SECONDS = 600
# The innermost frames of threads that sleep until the main thread gives them work.
_IDLE = (
    "/concurrent/futures/thread.py _worker",
    "/multiprocessing/queues.py _feed",
    "/tqdm/_monitor.py run",
)
_OURS = ("/rank/blocked_check.py", "/rank/channel.py", "/harness_agent/flight_recorder.py")


class BlockedCheck:
    """Each rank has one, which is started once. It lasts until the exit.

    Its thread sleeps on a pipe. Each question is the number of a round, which is negative if this
    rank has left the test, and gets one answer.
    """

    def __init__(self, process_index: int, spec: AttemptSpec) -> None:
        self._process_index = process_index
        self._spec = spec
        self._has_started = False
        self._has_run_python = True
        self._callback: Any = None

    def start(self) -> None:
        if self._has_started or (self._spec.ranks or 0) < 2:
            return
        self._has_started = True
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        stack_file = os.open(asked_stack_file(self._process_index), flags)
        # The node agent asks in this way if the main thread holds the GIL.
        faulthandler.register(OWN_STACK_SIGNAL, stack_file, all_threads=False)
        pipe = os.open(question_pipe(self._process_index), os.O_RDWR)
        # At the barrier, the main thread holds the process's own channel.
        channel = Channel(self._process_index)
        # `threading` does not list such a thread, so a test's check for leaked ones passes.
        start_new_thread(self._answer_all, (pipe, channel))

    def _answer_all(self, pipe: int, channel: Channel) -> None:
        with contextlib.suppress(OSError, ValueError):
            while questions := read(pipe, 4096).split():
                latest = int(questions[-1])
                answer = BlockedAnswer(self._process_index, abs(latest), is_blocked=False)
                with contextlib.suppress(Exception):
                    answer = self._having_left(answer) if latest < 0 else self._remaining(answer)
                channel.send(answer)

    def _having_left(self, answer: BlockedAnswer) -> BlockedAnswer:
        calls = {}
        for name, group in read_groups(with_lines=False).items():
            if group.last_number is not None:
                calls[group_key(name, group.ranks)] = group.last_number
        return answer._replace(is_blocked=not has_thread_at_work(), calls=calls)

    def _remaining(self, answer: BlockedAnswer) -> BlockedAnswer:
        """Say whether the main thread has been in one collective since the last question."""
        # Imported late, since most ranks are never asked.
        from .collectives import members_awaited

        ranks = self._spec.ranks or 0
        was_still = not self._has_run_python
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        members = members_awaited(frame, ranks)
        if members is None:
            return answer
        if not was_still:
            self._watch_for_python()
            return answer
        calls = self._calls_awaited()
        return answer._replace(
            # The main thread may go on while its frames are being read.
            is_blocked=not self._has_run_python,
            members=None if len(members) == ranks else list(members),
            calls=calls,
        )

    def _calls_awaited(self) -> dict[str, int]:
        longest_wait = min(self._spec.timeout, _DEFAULT_TIMEOUT_SECONDS)
        calls: dict[str, int] = {}
        for name, group in read_groups(with_lines=False).items():
            for entry in group.entries:
                # A test may be waiting for PyTorch's own timeout, and expect that error.
                if not entry.is_finished and entry.timeout >= longest_wait:
                    calls.setdefault(group_key(name, group.ranks), entry.number)
        return calls

    def _watch_for_python(self) -> None:
        import ctypes

        if self._callback is None:
            callback_type = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
            self._callback = callback_type(self._on_pending_call)
        self._has_run_python = False
        # Python makes this call in the main thread, as soon as that runs any Python code.
        if ctypes.pythonapi.Py_AddPendingCall(self._callback, None):
            self._has_run_python = True

    def _on_pending_call(self, _argument: object) -> int:
        self._has_run_python = True
        return 0


def has_thread_at_work() -> bool:
    """Say whether a thread beside the main one could make a call, as far as its stack tells."""
    for thread, innermost in sys._current_frames().items():
        outside = (
            frame
            for frame, _ in walk_stack(innermost)
            if frame.f_code.co_filename != threading.__file__
        )
        code = next(outside, innermost).f_code
        is_idle = f"{code.co_filename} {code.co_name}".endswith(_IDLE)
        if not (
            thread == threading.main_thread().ident or is_idle or code.co_filename.endswith(_OURS)
        ):
            return True
    return False
