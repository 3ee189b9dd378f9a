"""Cut a stream of bytes into lines."""

from collections.abc import Callable


class LineSplitter:
    """A line that never ends is passed on in pieces."""

    def __init__(self, on_line: Callable[[str], None], max_line: int) -> None:
        self._on_line, self._max_line = on_line, max_line
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._pending += end
            self._emit()
        self._pending += rest
        if len(self._pending) > self._max_line:
            self._emit()

    def close(self) -> None:
        if self._pending:
            self._emit()

    def _emit(self) -> None:
        line = self._pending.decode(errors="backslashreplace")
        self._pending.clear()
        self._on_line(line)
