"""Keep our images or virtualenvs within a size, by removing the longest unused."""

from harness.cache import is_in_use, locked, stamp_of
from harness.cancel import Cancel
from harness.runtimes.protocol import Runtime


def prune(runtime: Runtime, limit: int, cancel: Cancel) -> tuple[int, int]:
    """Return how many were removed, and the size of the rest. What a live run uses stays."""
    stored = sorted(runtime.stored(), key=lambda one: stamp_of(one.entry).stat().st_mtime)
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
