"""The cache of built cells: what stays out of its keys, and pruning it to a size."""

import os
from pathlib import Path

from harness.builders.protocol import Builder
from harness.util.cache import cache_root, is_in_use, locked, stamp_of
from harness.util.concurrency import Cancel
from harness.util.files import RUN_FOLDER_MARKER

_HISTORY = "harness-history.db"


def prune(builder: Builder, limit: int, cancel: Cancel) -> tuple[int, int]:
    """Return how many were removed, and the size of the rest. What a live run uses stays."""
    stored = sorted(builder.stored(), key=lambda one: stamp_of(one.entry).stat().st_mtime)
    removed, total = 0, sum(one.size for one in stored)
    for one in stored:
        stamp = stamp_of(one.entry)
        if total <= limit or is_in_use(stamp):
            continue
        with locked(one.entry, cancel):
            if stamp.exists() and not is_in_use(stamp):
                one.remove()
                stamp.unlink()
                removed, total = removed + 1, total - one.size
    return removed, total


def is_byproduct(path: Path) -> bool:
    """Tell git's and Python's bookkeeping, and the harness's own results, history and cache."""
    return (
        path.name in (".git", "__pycache__")
        or path.name.startswith(_HISTORY)
        or os.path.exists(path / RUN_FOLDER_MARKER)
        or path == cache_root(os.environ)
    )
