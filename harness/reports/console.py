"""Write to a terminal or a CI log. Foreign text can neither steer it nor pass for our own."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from harness.util.masking import mask, masked
from harness.util.text import printable

if TYPE_CHECKING:
    from harness.ci.provider import CiProvider

Span = str | tuple[str, str]

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


class Console:
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    @property
    def stream(self) -> TextIO:
        return self._stream or sys.stdout

    @property
    def is_terminal(self) -> bool:
        return self.stream.isatty() and os.environ.get("TERM") != "dumb"

    @property
    def has_groups(self) -> bool:
        return _ci_provider() is not None

    def group(self, title: str, expanded: bool = False) -> None:
        """In a CI job, start a foldable part of the log."""
        if provider := _ci_provider():
            self.line(provider.group(title, expanded))

    def line(self, *spans: Span, indent: int = 0) -> None:
        """Print spans as one line. A span is text, or text and its style."""
        coloured = self.is_terminal and not os.environ.get("NO_COLOR")
        # Only our own text starts a line, so nothing can open a group in a CI log.
        margin = "\n" + " " * indent + "| "
        parts = [(span, "") if isinstance(span, str) else span for span in spans]
        texts = [(mask(printable(text)).replace("\n", margin), style) for text, style in parts]
        text = "".join(_paint(text, style) if coloured else text for text, style in texts)
        # A closed pipe or a full disk under our own output must not lose the run.
        with contextlib.suppress(OSError):
            self.stream.write((" " * indent + text).rstrip() + "\n")
            self.stream.flush()


def print_json(content: object) -> None:
    """Print what --json asks for. It has stdout to itself."""
    print(json.dumps(masked(content), indent=2, default=vars), flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        Console(sys.stderr).line(("warning: ", "yellow"), warning)


def columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Pad each cell to its column's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[text.ljust(width) for text, width in zip(row, widths, strict=True)] for row in rows]


def _ci_provider() -> "CiProvider | None":
    # Imported late: it loads the whole configuration, which `report` and `diagnose` do not need.
    from harness.ci.provider import running_provider

    return running_provider(os.environ)


def _paint(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if style else text
