"""Foreign text as Markdown that shows it as it is."""

import html
import re
from collections.abc import Sequence

from harness.text import printable

# An underscore inside a word means nothing, so test names stay readable.
_ACTIVE = re.compile(r"[\\`*\[\]<|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")
_SAFE_IN_BACKTICKS = re.compile(r"[^`|<&\n]+")


def text(foreign: str) -> str:
    """Character references work in tables, in HTML and in plain Markdown alike."""
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", " ".join(printable(foreign).split()))


def code(foreign: str) -> str:
    shown = printable(foreign)
    return f"`{shown}`" if _SAFE_IN_BACKTICKS.fullmatch(shown) else f"<code>{text(shown)}</code>"


def block(title: str, foreign: str) -> str:
    # On one line, because a blank line would end the HTML and start Markdown again.
    body = html.escape(printable(foreign).strip("\n")).replace("\n", "&#10;")
    return f"<details><summary>{text(title)}</summary><pre>{body}</pre></details>"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The cells are Markdown already."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
