"""A test process's line to the supervisor.

Tests patch `os` and `socket`, so this holds their C originals from before any test is imported.
"""

from __future__ import annotations

import os
from _socket import AF_UNIX, socket
from _thread import RLock
from functools import lru_cache
from json import dumps
from os import _exit, getpid

from ..layout import SLOT_VARIABLE, SOCKET_VARIABLE, TESTS_FOLDER, in_root

MESSAGE_LIMIT = 8_000
DETAILS_LIMIT = 48_000


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


class Channel:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self._owner, self._turn = getpid(), RLock()
        self._socket = socket(AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect("\0" + os.environ[SOCKET_VARIABLE])
        # A hang-up has to mean that the process ended, not that Python is shutting down.
        os.dup(self._socket.fileno())

    def send(self, kind: str, **fields: object) -> None:
        """Report an event, and wait until the supervisor has passed it on.

        So nothing that follows from an event, on any rank, can be recorded before it.
        """
        # A test's forked child inherits the socket, but does not speak for the rank.
        if getpid() == self._owner:
            line = dumps({"kind": kind, "slot": self.slot, **fields}) + "\n"
            with self._turn:
                self._socket.sendall(line.encode())
                if not self._socket.recv(1):
                    _exit(1)

    def wait_at_barrier(self, next_test: str | None) -> None:
        """A forked child that has found its way back into pytest ends here."""
        if getpid() != self._owner:
            _exit(1)
        self.send("ready", test=next_test)

    def send_failure(
        self, test: str | None, phase: str, message: str, details: str, place: str
    ) -> None:
        # The folder is gone by the time anyone reads this.
        message, details = (
            text.replace(in_root(TESTS_FOLDER, ""), "") for text in (message, details)
        )
        self.send(
            "failure",
            test=test,
            phase=phase,
            message=shorten(message, MESSAGE_LIMIT),
            details=shorten(details, DETAILS_LIMIT),
            place=place,
        )


@lru_cache(maxsize=None)
def own_channel() -> Channel:
    return Channel(int(os.environ[SLOT_VARIABLE]))
