"""The table of known messages, kept in signatures.toml."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

from harness.config.fields import Table
from harness.config.toml_file import read_table

Role = Literal[
    "cause", "exception", "symptom", "warning", "hint", "follow-on", "harmless", "success"
]


class Signature(Table):
    text: list[str] = []
    pattern: str | None = None
    unless: str | None = None
    context: str | None = None
    role: Role = "cause"
    category: str = "none"
    explains: list[str] = []
    advice: str | None = None
    deterministic: bool = False
    transient: bool = False

    def confirms(self, line: str, context: str) -> bool:
        """Check a line that holds one of our texts against the finer conditions."""
        return bool(
            (not self.pattern or re.search(self.pattern, line))
            and not (self.unless and re.search(self.unless, line))
            and (not self.context or re.search(self.context, context))
        )


class _Signatures(Table):
    advice: dict[str, str]
    signature: list[Signature]


@cache
def _table() -> _Signatures:
    return read_table(Path(__file__).with_suffix(".toml"), _Signatures)


@cache
def known_texts() -> list[tuple[str, Signature]]:
    return [(text, signature) for signature in _table().signature for text in signature.text]


def match(line: str, context: str = "") -> Signature | None:
    for text, signature in known_texts():
        if text in line and signature.confirms(line, context):
            return signature
    return None


def advice_for(category: str) -> str:
    return _table().advice.get(category, "The run's summary has the advice.")
