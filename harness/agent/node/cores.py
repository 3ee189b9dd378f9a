"""Notice a process that may not use all of its node's cores."""

from __future__ import annotations

import os
from typing import Callable

from ..protocol import Bound, Event, Launched, Probed


class CoreWatcher:
    """One serves an attempt. A process that has never been bound gets no event."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._reported: dict[int, list[int]] = {}

    def observe(self, event: Event, pid: int) -> None:
        # A keeper shows what the scheduler or the launcher did. A test process also shows what a
        # wrapper or a library did.
        if not isinstance(event, (Launched, Probed)):
            return
        try:
            cores = sorted(os.sched_getaffinity(pid))
        except OSError:
            return
        earlier = self._reported.get(event.process_index)
        is_bound = len(cores) < (os.cpu_count() or 0)
        if cores != earlier and (is_bound or earlier):
            self._reported[event.process_index] = cores
            self._emit(Bound(event.process_index, cores))
