"""Keep MPI's messages moving while a rank waits at the barrier.

MPI may return from a send before the message has left, and send the rest only during later calls.
A rank that made none would leave the receiver waiting in a test that is correct.
"""

from __future__ import annotations

import sys
from importlib.machinery import ExtensionFileLoader
from typing import Any

# A call may move as little as one fragment of a message.
_CALLS = 100
# The largest tag that every MPI allows. A probe that finds a message makes no progress.
_UNUSED_TAG = 32767


def loaded_mpi() -> Any:
    """Return mpi4py's module if the tests have loaded it, and not a mock in its place."""
    module = sys.modules.get("mpi4py.MPI")
    is_real = isinstance(getattr(module, "__loader__", None), ExtensionFileLoader)
    return module if is_real else None


def make_progress(mpi: Any) -> None:
    """Call into MPI, if this thread may, without sending or receiving anything new."""
    try:
        if not mpi.Is_initialized() or mpi.Is_finalized():
            return
        level = mpi.Query_thread()
        is_the_only_caller = level <= mpi.THREAD_FUNNELED and mpi.Is_thread_main()
        if level == mpi.THREAD_MULTIPLE or is_the_only_caller:
            for _ in range(_CALLS):
                # On COMM_SELF, MPICH would make no progress.
                mpi.COMM_WORLD.Iprobe(tag=_UNUSED_TAG)
    except Exception:
        # A peer has died, or a test has patched the module. Neither is this rank's failure.
        return
