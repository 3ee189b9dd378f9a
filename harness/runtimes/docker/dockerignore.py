"""The rules of .dockerignore. The SDK's matcher disregards case, so it hides files that count."""

import posixpath
import re
from dataclasses import dataclass

_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?[\w.-]+\]|.")
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class _Rule:
    is_exception: bool
    # Matches a name, and all below it.
    regex: re.Pattern[str]
    # The part before any wildcard.
    start: str


class Ignored:
    def __init__(self, text: str) -> None:
        lines = (line.strip() for line in text.split("\n") if not line.startswith("#"))
        self._rules = [_rule(line) for line in lines if line]

    def covers(self, name: str) -> bool:
        matching = [rule for rule in self._rules if rule.regex.fullmatch(name)]
        return bool(matching) and not matching[-1].is_exception

    def covers_all_below(self, name: str) -> bool:
        folder = f"{name}/"
        starts = (rule.start for rule in self._rules if rule.is_exception)
        return self.covers(name) and not any(
            start.startswith(folder) or folder.startswith(start) for start in starts
        )


def _rule(line: str) -> _Rule:
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    regex = "".join(map(_translate, _TOKEN.findall(pattern)))
    start = re.split(r"[*?\[\\]", pattern)[0]
    return _Rule(line.startswith("!"), re.compile(f"{regex}(/.*)?", re.DOTALL), start)


def _translate(token: str) -> str:
    if token.startswith("["):
        try:
            return re.compile(token).pattern
        except re.error:
            # Docker refuses the pattern itself, with its own message.
            return re.escape(token)
    return _WILDCARDS.get(token) or re.escape(token[-1])
