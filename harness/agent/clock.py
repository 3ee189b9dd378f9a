"""A clock for timeouts, which leaves out the time in which its owner was not watching."""

from __future__ import annotations

from time import monotonic

# Its owner reads it many times a second, unless it is stopped, starved or blocked on its output.
_LONGEST_STEP_SECONDS = 0.5


class WatchClock:
    def __init__(self) -> None:
        self._watched, self._last_read = 0.0, monotonic()

    def now(self) -> float:
        previous, self._last_read = self._last_read, monotonic()
        self._watched += min(self._last_read - previous, _LONGEST_STEP_SECONDS)
        return self._watched
