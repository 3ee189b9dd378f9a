"""Read text files as people save them, and make foreign text safe to show."""

import codecs
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.errors import ConfigError

MAX_CONFIG_BYTES = 8 * 1024 * 1024

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_URL_CREDENTIALS = re.compile(r"://(?!git@)[^/\s]+@")
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def detect_encoding(head: bytes) -> str:
    """Name the codec of a file that starts with these bytes."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero in every other byte of ASCII text.
    even, odd = head[0:16:2], head[1:16:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8-sig"


def read_config_text(path: Path) -> str:
    """Return a configuration file's text with plain newlines."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: larger than {MAX_CONFIG_BYTES >> 20} MiB. Split the file.")
    try:
        text = content.decode(detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def odd_space_advice(text: str) -> str | None:
    """Text copied from a web page has spaces that only look like spaces."""
    if not (found := re.search(r"[^\S\x00-\x7f]", text)):
        return None
    line = text.count("\n", 0, found.start()) + 1
    return f"Replace the special space {found[0]!a} on line {line} with a plain one"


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


def count_of(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    if len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"ranks {numbers[0]}-{numbers[-1]}"
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


class LineSplitter:
    """Cuts a stream of bytes into lines, and a line that never ends into pieces."""

    def __init__(self, on_line: Callable[[str], None], max_line: int) -> None:
        self._on_line, self._max_line = on_line, max_line
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._pending += end
            self._emit()
        self._pending += rest
        if len(self._pending) > self._max_line:
            self._emit()

    def close(self) -> None:
        if self._pending:
            self._emit()

    def _emit(self) -> None:
        line = self._pending.decode(errors="backslashreplace")
        self._pending.clear()
        self._on_line(line)
