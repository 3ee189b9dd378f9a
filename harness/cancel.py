"""Stopping work that is under way."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.05


class Cancelled(Exception):
    pass


class Cancel:
    """A flag that a signal handler may set, and that everything which waits looks at."""

    def __init__(self) -> None:
        self.requested = False
        self.signal_name: str | None = None

    def request(self, signal_name: str | None = None) -> None:
        self.signal_name = self.signal_name or signal_name
        self.requested = True

    def check(self) -> None:
        if self.requested:
            raise Cancelled

    @contextmanager
    def holding(self, semaphore: threading.Semaphore) -> Iterator[None]:
        while not semaphore.acquire(timeout=POLL_SECONDS):
            self.check()
        try:
            self.check()
            yield
        finally:
            semaphore.release()
