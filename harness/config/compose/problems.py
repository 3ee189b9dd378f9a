"""Errors, warnings and limits. Every message starts with a file and line."""

from harness.config.cell import Location
from harness.util.errors import ConfigError
from harness.util.text import printable, truncated

MAX_NESTING = 64
MAX_INCLUDES = 1_000
MAX_VALUES = 1_000_000
MAX_INTERPOLATED_CHARACTERS = 16 * 1024 * 1024


def error_at(location: Location, message: str) -> ConfigError:
    return ConfigError(printable(f"{location}: {message}"))


def quoted(text: str) -> str:
    """Show a user's text on one short line."""
    return repr(truncated(text, 120))


class Warnings:
    """Keeps each warning once, however many cells inherit its line."""

    def __init__(self) -> None:
        self._seen: set[tuple[Location, str]] = set()

    def add(self, location: Location, message: str) -> None:
        self._seen.add((location, message))

    def in_line_order(self) -> tuple[str, ...]:
        ordered = sorted(self._seen, key=lambda seen: (seen[0].file, seen[0].line, seen[1]))
        return tuple(printable(f"{location}: {message}") for location, message in ordered)
