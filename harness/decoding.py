"""Read text files as people save them."""

import codecs
import re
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


def detect_encoding(head: bytes) -> str:
    """Name the codec of a file that starts with these bytes."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # All our formats start with an ASCII character, which in UTF-16 has a zero beside it.
    if len(head) > 1 and head.count(0, 0, 2) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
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
