"""Tell a slip in a build arg's or variable's name from another name."""

from collections.abc import Iterable
from difflib import SequenceMatcher

# Shorter names are one letter apart by design: A and B, MODE and MODEL.
_MIN_LENGTH = 5
_MIN_LIKENESS = 0.8


def mistyped(name: str, known: Iterable[str]) -> str | None:
    """Find the known name that differs only in case, or by one slip of the keyboard."""
    return next((one for one in sorted(known) if _is_slip(name.upper(), one.upper())), None)


def misremembered(name: str, known: Iterable[str]) -> str | None:
    """Find the known name that is much like this one, or has all its words and more."""
    words = set(name.upper().split("_"))
    likeness = {one: SequenceMatcher(None, name.upper(), one.upper()).ratio() for one in known}
    close = (
        one
        for one in sorted(likeness)
        if likeness[one] >= _MIN_LIKENESS or words <= set(one.upper().split("_"))
    )
    return max(close, key=likeness.__getitem__, default=None)


def _is_slip(one: str, other: str) -> bool:
    if min(len(one), len(other)) < _MIN_LENGTH:
        return one == other
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return max(len(one), len(other)) <= 1 or (len(one) == 2 and one == other[::-1])
