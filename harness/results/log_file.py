"""Open a log as people keep them: plain, packed, or on standard input."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from harness.errors import ConfigError

_UNPACKERS: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# Read as text, these would hold no error, and pass for a healthy log.
_OTHER_FORMATS = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}


@contextmanager
def opened_log(log: Path) -> Iterator[BufferedIOBase]:
    try:
        with open(sys.stdin.fileno() if str(log) == "-" else log, "rb") as file:
            head = file.peek(8)
            for mark, name in _OTHER_FORMATS.items():
                if head.startswith(mark):
                    raise ConfigError(f"{log}: a {name} file. Unpack it first.")
            unpack = next((one for mark, one in _UNPACKERS.items() if head.startswith(mark)), None)
            yield unpack(file) if unpack else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise ConfigError(f"{log}: {error.strerror}. Give the path of a log file.") from error
        raise ConfigError(f"{log}: damaged ({error}). Unpack what is left of it first.") from error
