"""Have Horovod warn of a stall before the tests' own time limit, as it does before ours.

Horovod reads the variable in `hvd.init()`, so a marker comes too late for a call at import.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterable

import pytest

from ..launchers import STALL_WARNING_VARIABLE, stall_warning_seconds


class StallWarning:
    """A plugin that is made before any conftest.py is read, and lasts for the session."""

    def __init__(self, config: pytest.Config, suite_timeout: float) -> None:
        # A value that the user has set stays.
        self._seconds = stall_warning_seconds(suite_timeout)
        limits = [getattr(config.known_args_namespace, "timeout", None)]
        limits.append(os.environ.get("PYTEST_TIMEOUT"))
        for name in ("timeout", "faulthandler_timeout"):
            # Without its plugin, pytest does not know the name.
            with contextlib.suppress(ValueError, TypeError):
                limits.append(config.getini(name))
        self._shorten(limits)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        marks = filter(None, (item.get_closest_marker("timeout") for item in items))
        self._shorten(mark.args[0] if mark.args else mark.kwargs.get("timeout") for mark in marks)

    def _shorten(self, limits: Iterable[object]) -> None:
        if os.environ.get(STALL_WARNING_VARIABLE) != str(self._seconds):
            return
        for limit in limits:
            with contextlib.suppress(ValueError, OverflowError):
                seconds = float(str(limit))
                if seconds > 0:
                    self._seconds = min(self._seconds, stall_warning_seconds(seconds))
        os.environ[STALL_WARNING_VARIABLE] = str(self._seconds)
