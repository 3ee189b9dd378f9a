"""Read a process's output as fast as it comes, and pass on a bounded part of it."""

from __future__ import annotations

import codecs
import os
from typing import Callable

HEAD_BYTES = 1 << 20
TAIL_BYTES = 1 << 18
_READ_BYTES = 1 << 16
# Enough to empty a pipe, yet a process that never stops printing cannot hold us.
_READS_PER_DRAIN = 32


class BoundedOutput:
    """Passes on the start of each section at once, and its end when the section closes."""

    def __init__(self, descriptor: int, emit: Callable[[str], None]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._emit = emit
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._seen = 0
        self._tail = bytearray()

    def drain(self) -> None:
        for _ in range(_READS_PER_DRAIN):
            try:
                chunk = os.read(self.descriptor, _READ_BYTES)
            except BlockingIOError:
                return
            if not chunk:
                return
            self._take(chunk)

    def close_section(self) -> None:
        self.drain()
        if self._tail:
            tail = bytes(self._tail[-TAIL_BYTES:])
            if left_out := self._seen - HEAD_BYTES - len(tail):
                self._emit(f"\n[{left_out} bytes of output left out]\n")
            self._emit(self._decoder.decode(tail))
        self._seen = 0
        self._tail.clear()

    def _take(self, chunk: bytes) -> None:
        room = max(0, HEAD_BYTES - self._seen)
        self._seen += len(chunk)
        if room:
            self._emit(self._decoder.decode(chunk[:room]))
        self._tail += chunk[room:]
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[:-TAIL_BYTES]
