"""The connection from a keeper or a test process to its node agent.

Tests patch `os` and `socket`, so this holds their C originals from before any test is imported.
"""

from __future__ import annotations

import os
from _socket import AF_UNIX, socket, timeout
from _thread import RLock
from functools import lru_cache
from json import dumps, loads
from os import _exit, getpid
from typing import Sequence

from ..encoding import to_dict
from ..layout import PROCESS_INDEX_VARIABLE, SOCKET_VARIABLE, TESTS_FOLDER, in_root
from ..protocol import Event, Failed, Prompt, Ready, Stage
from .failures import captured_output, errors_in, origin_of, place_of
from .mpi_progress import loaded_mpi, make_progress

MESSAGE_LIMIT = 8_000
DETAILS_LIMIT = 48_000
_MPI_PROGRESS_SECONDS = 0.02


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def _tidy(text: str, limit: int) -> str:
    """Shorten a text, and make its paths relative: the folder is gone when anyone reads it."""
    return shorten(text.replace(in_root(TESTS_FOLDER, ""), ""), limit)


class Channel:
    """Sends events to the node agent, which replies to each with one byte.

    A process opens one as it starts, and never closes it: the node agent takes a hang-up for the
    process's end. Any thread may send. If the node agent is gone, the process exits at once.
    """

    def __init__(self, process_index: int) -> None:
        self.process_index = process_index
        self._pid = getpid()
        self._lock = RLock()
        self._unanswered = 0
        self._held = ""
        self._socket = socket(AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect("\0" + os.environ[SOCKET_VARIABLE])
        # A hang-up has to mean that the process ended, not that Python is shutting down.
        os.dup(self._socket.fileno())

    def send(self, event: Event, wait: bool = True) -> None:
        """Report an event, and wait until the node agent has passed it on.

        So nothing that follows from an event, on any rank, can be recorded before it. Without
        `wait`, the next event waits for this one too.
        """
        # A test's forked child inherits the socket, but does not speak for the rank.
        if getpid() != self._pid:
            return
        with self._lock:
            self.hold(event)
            self._socket.sendall(self._held.encode())
            self._held = ""
            while wait and self._unanswered:
                replies = self._receive(self._unanswered)
                self._unanswered -= len(replies)

    def hold(self, event: Event) -> None:
        """Keep an event back until the next one is sent, so that the node agent wakes only once."""
        with self._lock:
            self._held += dumps(to_dict(event)) + "\n"
            self._unanswered += 1

    def ask_for_line(self) -> str:
        """Wait for a line from the user."""
        if getpid() != self._pid:
            return ""
        with self._lock:
            self.send(Prompt(self.process_index))
            reply = b""
            while not reply.endswith(b"\n"):
                reply += self._receive(1 << 16)
        return str(loads(reply))

    def wait_at_barrier(self, next_test: str | None) -> None:
        """Wait until the coordinator lets this process start the test, or with None exit."""
        # A forked child that has found its way back into pytest ends here.
        if getpid() != self._pid:
            _exit(1)
        mpi = loaded_mpi()
        with self._lock:
            self.send(Ready(self.process_index, next_test), wait=mpi is None)
            while self._unanswered:
                self._take_replies_within(_MPI_PROGRESS_SECONDS)
                if self._unanswered:
                    make_progress(mpi)

    def send_failure(
        self,
        test: str | None,
        phase: Stage,
        message: str,
        details: str,
        error: BaseException | None = None,
        errors: Sequence[str] = (),
    ) -> str:
        """Return the message as sent. Give `errors` where the exception itself is not at hand."""
        if error is not None:
            errors = errors_in(error)
            details += captured_output(error)
        failed = Failed(
            self.process_index,
            test,
            phase,
            _tidy(message, MESSAGE_LIMIT),
            _tidy(details, DETAILS_LIMIT),
            place=place_of(error) if error else "",
            errors=[_tidy(text, MESSAGE_LIMIT) for text in errors],
        )
        if error and (origin := origin_of(error)):
            source = origin.source[:MESSAGE_LIMIT]
            failed = failed._replace(origin=source, file=origin.file, line=origin.line)
        self.send(failed)
        return failed.message

    def _take_replies_within(self, seconds: float) -> None:
        self._socket.settimeout(seconds)
        try:
            self._unanswered -= len(self._receive(self._unanswered))
        except timeout:
            pass
        finally:
            self._socket.settimeout(None)

    def _receive(self, size: int) -> bytes:
        data = self._socket.recv(size)
        if not data:
            _exit(1)
        return data


@lru_cache(maxsize=None)
def own_channel() -> Channel:
    """Return this test process's channel. The first call opens it."""
    return Channel(int(os.environ[PROCESS_INDEX_VARIABLE]))
