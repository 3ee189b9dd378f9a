"""What the recorders have left to do when a test ends."""

from __future__ import annotations

from typing import Callable

after_each_test: list[Callable[[], None]] = []


def end_test() -> None:
    """Complete the records. Call it before a test's result is sent, and before `os._exit`."""
    for function in after_each_test:
        function()
