"""Name patterns. Only * and ? are special, since test ids are full of brackets."""

import re
from functools import cache


def matches(name: str, pattern: str) -> bool:
    return _compile(pattern).fullmatch(name) is not None


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    pieces = (re.escape(piece).replace(r"\?", ".") for piece in re.split(r"\*+", pattern))
    return re.compile(".*".join(pieces), re.DOTALL)
