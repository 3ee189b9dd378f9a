"""Flags, numbers, sizes and commands, which may all arrive as interpolated strings."""

import re
import shlex

from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.util.text import unquoted

_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "no", "n", "off"), False),
}
_SIZE = re.compile(
    r"(?P<number>\d{1,20}(?:\.\d*)?|\.\d+)(?P<exponent>e\d\d?)? ?(?:(?P<unit>[kmgtp])(?:i?b)?|b)?",
    re.IGNORECASE | re.ASCII,
)


def is_off(node: Node) -> bool:
    return _FLAGS.get(node.text.lower()) is False


def flag(node: Node | None, default: bool) -> bool:
    if node is None:
        return default
    if node.text.lower() not in _FLAGS:
        raise error_at(node.location, f"{quoted(node.text)} is not a boolean. Write true or false.")
    return _FLAGS[node.text.lower()]


def integer(node: Node) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,19}", node.text):
        raise error_at(node.location, f"{quoted(node.text)} is not a whole number. Use digits.")
    return int(node.text)


def size(node: Node | None) -> int | None:
    """Return bytes. Units are powers of 1024, and 0 or -1 leaves the engine's default."""
    if node is None or node.text == "-1":
        return None
    if not (match := _SIZE.fullmatch(node.text)):
        message = f"{quoted(node.text)} is not a size. Write it like 512m or 2gb."
        raise error_at(node.location, message)
    power = "bkmgtp".index((match["unit"] or "b").lower())
    return int(float(match["number"] + (match["exponent"] or "")) * 1024**power) or None


def command(node: Node | None) -> tuple[str, ...] | None:
    if node is None or node.kind is Kind.NULL:
        return None
    if node.kind is Kind.LIST:
        return tuple(item.text for item in node.items)
    # Compose silently drops all that follows a shell operator.
    if stray := re.search(r"""[;&|<>'"\\]""", unquoted(node.text)):
        raise error_at(
            node.location,
            f"no shell reads this command, so it cannot hold a bare {stray[0]}. "
            'Write it as a list, such as [sh, -c, "..."].',
        )
    return tuple(shlex.split(node.text))
