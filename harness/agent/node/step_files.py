"""Pass on the events of training, which a process and its descendants append to one file."""

from __future__ import annotations

import json
import os
from typing import Callable, Iterable

from ..check_events import StepsLost
from ..encoding import from_dict
from ..layout import steps_file
from ..protocol import Event


class StepFiles:
    """Follows each process's file, from before the launch until the attempt ends.

    The node agent calls `send` before each other event of a process, so that steps count for the
    test that made them, and once more at the end.
    """

    def __init__(self, processes: Iterable[int], emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._offsets = dict.fromkeys(processes, 0)
        for process_index in self._offsets:
            open(steps_file(process_index), "xb").close()

    def send(self, process_index: int) -> None:
        offset = self._offsets.get(process_index)
        if offset is None:
            return
        try:
            if os.path.getsize(steps_file(process_index)) == offset:
                return
            with open(steps_file(process_index), "rb") as file:
                file.seek(offset)
                # A last line with no end is still being written.
                while (line := file.readline()).endswith(b"\n"):
                    self._offsets[process_index] += len(line)
                    self._emit(from_dict(json.loads(line)))
        except (OSError, ValueError) as error:
            del self._offsets[process_index]
            self._emit(StepsLost(process_index, f"its file could not be read: {error}"))

    def send_all(self) -> None:
        for process_index in list(self._offsets):
            self.send(process_index)
