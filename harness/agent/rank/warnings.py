"""Report the warnings that pytest records, which it would list in a summary of its own."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Generator

import pytest

from ..layout import TESTS_FOLDER, in_root
from ..protocol import Warned
from .channel import Channel, shorten

_MAX_PER_TEST = 10
_MAX_PER_PROCESS = 2000
_MESSAGE_LIMIT = 2000
# The node agent reports a thread's exception, with any version or setting of pytest.
_REPORTED_ELSEWHERE = "PytestUnhandledThreadExceptionWarning"


class Warnings:
    """A pytest plugin for one session, in each rank or xdist worker.

    It counts the warnings as they come, and sends them as a test ends. So those of the start-up
    and the collection go with the first test. plugin.py registers it before the `Reporter`, whose
    `Finished` then comes later.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._counts: Counter[tuple[str, str, int]] = Counter()
        self._room = _MAX_PER_PROCESS

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        category = warning_message.category.__name__
        if category == _REPORTED_ELSEWHERE:
            return
        message = shorten(f"{category}: {warning_message.message}", _MESSAGE_LIMIT)
        file = warning_message.filename.replace(in_root(TESTS_FOLDER, ""), "", 1)
        key = (message, file, warning_message.lineno or 0)
        if key in self._counts or len(self._counts) < min(_MAX_PER_TEST, self._room):
            self._counts[key] += 1

    # pytest's own wrapper, which records a test's warnings, is older and so further in.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, None]:
        yield
        if not item.config.getoption("disable_warnings"):
            for key, times in self._counts.items():
                self._channel.hold(Warned(self._channel.process_index, *key, times))
        self._room -= len(self._counts)
        self._counts.clear()
