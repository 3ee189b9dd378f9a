"""Flags, numbers, sizes and commands, which may all arrive as interpolated strings."""

import re
import shlex

from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.util.text import parse_size, unquoted

_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "no", "n", "off"), False),
}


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
    # Compose takes 2g and 2GiB, but not 2Gi.
    if (count := parse_size(node.text)) is None or node.text[-1] in "iI":
        message = f"{quoted(node.text)} is not a size. Write it like 512m or 2gb."
        raise error_at(node.location, message)
    return count or None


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
