"""Open a log as people keep them: plain, packed, or on standard input."""

import importlib
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from types import ModuleType

from harness.errors import ConfigError

_UNPACKERS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
# Read as text, these would hold no error, and pass for a healthy log.
_OTHER_FORMATS = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}


@contextmanager
def opened_log(log: Path) -> Iterator[BufferedIOBase]:
    unpacker = None
    try:
        with open(sys.stdin.fileno() if str(log) == "-" else log, "rb") as file:
            unpacker = _unpacker_of(log, file.peek(8))
            yield unpacker.open(file) if unpacker else file
    except (OSError, EOFError, zlib.error, getattr(unpacker, "LZMAError", OSError)) as error:
        if isinstance(error, OSError) and error.strerror:
            raise ConfigError(f"{log}: {error.strerror}. Give the path of a log file.") from error
        raise ConfigError(f"{log}: damaged ({error}). Unpack what is left of it first.") from error


def _unpacker_of(log: Path, head: bytes) -> ModuleType | None:
    """Imported only when needed, since a Python built from source often lacks bz2 or lzma."""
    for mark, name in _OTHER_FORMATS.items():
        if head.startswith(mark):
            raise ConfigError(f"{log}: a {name} file. Unpack it first.")
    module = next((name for mark, name in _UNPACKERS.items() if head.startswith(mark)), None)
    try:
        return importlib.import_module(module) if module else None
    except ImportError as error:
        raise ConfigError(f"{log}: this Python has no {module}. Unpack it first.") from error
