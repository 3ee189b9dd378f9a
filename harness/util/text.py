"""Make foreign text safe to show, and put numbers into words."""

import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_URL_CREDENTIALS = re.compile(r"://(?!git@)[^/\s]+@")
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Drop colour codes and spell out whatever a terminal would obey or XML would reject."""
    plain = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], plain)


def unquoted(command: str) -> str:
    """Blank out what quotes and backslashes protect, to leave what a shell would act on."""
    return _QUOTED.sub(".", command)


def hide_credentials(text: str) -> str:
    return _URL_CREDENTIALS.sub("://****@", text)


def first_line(text: str, limit: int = 300) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def line_at(text: str, position: int) -> int:
    """Return the number, from 1, of the line that holds this position."""
    return text.count("\n", 0, position) + 1


def count_of(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    if len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"ranks {numbers[0]}-{numbers[-1]}"
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
