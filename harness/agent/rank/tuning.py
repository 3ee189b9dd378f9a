"""Spare a test process two of CPython's own costs. Neither changes what a test computes.

The `tricks` benchmark measures what each saves.
"""

from __future__ import annotations

import contextlib
import gc
from typing import Callable, Iterator

_IMPORT_THRESHOLD = 100_000
# Python rounds a block of its stack up to a power of two, so this leaves half a megabyte spare.
_FRAME_SLOTS = 1 << 16


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Run the garbage collector rarely within the block.

    Importing TensorFlow makes many lasting objects, and each full pass visits them all.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_IMPORT_THRESHOLD)
    try:
        yield
    finally:
        # What the tests' own imports chose stands.
        if gc.get_threshold()[0] == _IMPORT_THRESHOLD:
            gc.set_threshold(usual[0])


def on_a_roomy_stack(work: Callable[[], int]) -> int:
    """Call a function with one large block of Python's frame stack to itself.

    From 3.11, Python maps and unmaps memory whenever a call crosses a 16 KiB block of its stack.
    Under AutoGraph's recursion, that can be most of a process's page faults.
    """

    def call() -> int:
        return work()

    call.__code__ = call.__code__.replace(co_stacksize=_FRAME_SLOTS)
    return call()
