"""The start and the end of an output of any size."""

from harness.util.masking import mask
from harness.util.text import printable

_HEAD, _TAIL = 64_000, 192_000


class Excerpt:
    def __init__(self) -> None:
        self._head = self._tail = ""
        self._length = 0

    def add(self, text: str) -> None:
        room = max(0, _HEAD - len(self._head))
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-_TAIL:]
        self._length += len(text)

    def __str__(self) -> str:
        is_cut = self._length > len(self._head) + len(self._tail)
        return self._head + ("\n[output left out]\n" if is_cut else "") + self._tail


def abridged(text: str, limit: int) -> str:
    """Keep a little of the start and more of the end, as printable text."""
    # Masked first: the cut could leave a part of a secret.
    text = mask(printable(text))
    if len(text) <= limit:
        return text
    return f"{text[: limit // 4]}\n[left out; the log has more]\n{text[-limit * 3 // 4 :]}"
