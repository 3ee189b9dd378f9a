"""Write to a terminal or a CI log, with secrets masked and control codes and CI marks escaped."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TextIO

from harness.ci.logs import Annotation, defused_json, running_log
from harness.util.masking import mask, masked
from harness.util.text import printable

Span = str | tuple[str, str]

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}
_MIN_WIDTH = 40
_MAX_HANGING = 5


class Console:
    """Holds only its stream, by default the current stdout. It needs no closing."""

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
        return running_log(os.environ) is not None

    @property
    def width(self) -> int:
        return max(shutil.get_terminal_size().columns, _MIN_WIDTH)

    @property
    def wraps(self) -> bool:
        """A file or a CI log keeps each sentence on one line, where a search can find it."""
        return self.is_terminal and not self.has_groups

    def group(self, title: str, expanded: bool = False) -> None:
        """In a CI job, start a part of the log that lasts until the next one."""
        if log := running_log(os.environ):
            self._write(log.section(log.defused(_clean(title)), expanded))

    @contextlib.contextmanager
    def folded(self, title: str) -> Iterator[None]:
        """In a CI job, hide the block's lines behind a title. Follow it with a `group`."""
        log = running_log(os.environ)
        if log is None:
            yield
            return
        before, after = log.fold(log.defused(_clean(title)))
        self._write(before)
        try:
            yield
        finally:
            self._write(after)

    def annotate(self, annotation: Annotation) -> None:
        """In a CI job, show a message outside the log, if the CI system can."""
        if log := running_log(os.environ):
            title = _clean(annotation.title)
            message = _clean(annotation.message)
            self._write(log.annotation(replace(annotation, title=title, message=message)))

    def line(self, *spans: Span, indent: int = 0) -> None:
        """Print spans as one line. A span is any text, or text and its style."""
        coloured = self.is_terminal and not os.environ.get("NO_COLOR")
        margin = "\n" + " " * indent + "| "
        line = " " * indent
        for span in spans:
            text, style = (span, "") if isinstance(span, str) else span
            text = _clean(text).replace("\n", margin)
            if coloured and style:
                text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
            line += text
        # Escape CI marks last, since one can be made of two spans, or by dropping a colour code.
        self._write([_defused(line.rstrip())])

    def paragraph(self, text: str, style: str = "", indent: int = 0, lead: str = "") -> None:
        """Print prose, which a terminal would otherwise break in the middle of a word."""
        if self.wraps and "\n" not in text:
            self.wrapped(lead + text, style, indent, hanging=min(len(lead) or 2, _MAX_HANGING))
        else:
            self.line((lead + text, style), indent=indent)

    def wrapped(self, text: str, style: str = "", indent: int = 0, hanging: int = 0) -> None:
        # Mask first, since a secret that is split between lines is no longer recognised.
        lines = textwrap.wrap(
            _clean(text),
            self.width - indent,
            subsequent_indent=" " * hanging,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in lines:
            self.line((line, style), indent=indent)

    def prompt(self, text: str) -> None:
        """Print text with no line end, for the user to type after it."""
        self._write([_defused(_clean(text))], end="")

    def _write(self, lines: Sequence[str], end: str = "\n") -> None:
        # A closed pipe or a full disk under our own output must not lose the run.
        with contextlib.suppress(OSError):
            self.stream.write("".join(line + end for line in lines))
            self.stream.flush()


def print_json(content: object) -> None:
    """Print what --json asks for. It has stdout to itself."""
    text = json.dumps(masked(content), indent=2, default=vars)
    print(defused_json(text), flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        Console(sys.stderr).line(("warning: ", "yellow"), warning)


def columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Pad each cell to its column's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = []
    for row in rows:
        padded.append([text.ljust(width) for text, width in zip(row, widths, strict=True)])
    return padded


def _clean(text: str) -> str:
    return mask(printable(text))


def _defused(text: str) -> str:
    log = running_log(os.environ)
    return log.defused(text) if log else text
