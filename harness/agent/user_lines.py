"""Find the line of the user's own code that led to a call."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Iterable

from .layout import TESTS_FOLDER, in_root

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|/harness_agent/|^<frozen ")
_TESTS = in_root(TESTS_FOLDER, "")


@lru_cache(maxsize=4096)
def user_file(path: str) -> str | None:
    """Return None for a library's file. One of the copied files gets its relative path."""
    if path.startswith(_TESTS):
        return os.path.normpath(path[len(_TESTS) :])
    return None if _LIBRARY.search(path) else path


def first_user_line(frames: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """Take files and lines from the innermost outwards. With only libraries', return the first."""
    innermost: tuple[str | None, int | None] = None, None
    for path, line in frames:
        if file := user_file(path):
            return file, line
        if innermost[0] is None:
            innermost = path, line
    return innermost
