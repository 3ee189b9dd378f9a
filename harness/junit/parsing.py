"""Parse one outside JUnit file, safely."""

import codecs
import contextlib
import os
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers import expat

from harness.util.files import detect_encoding

_MAX_BYTES = 1 << 30
_MALFORMED = "is cut short, or is not XML"


class Unreadable(Exception):
    """The message says what is wrong with the file."""


class _PrologEnded(Exception):
    pass


def parse_junit(path: str) -> Element:
    try:
        if os.path.getsize(path) > _MAX_BYTES:
            raise Unreadable(f"is larger than {_MAX_BYTES >> 30} GiB")
        with open(path, "rb", buffering=0) as file:
            content = file.readall()
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from error
    try:
        root = fromstring(_without_entities(content))
    except (ParseError, expat.ExpatError, UnicodeError) as error:
        fault = "is not UTF-8 or UTF-16 text" if _is_misencoded(content) else _MALFORMED
        raise Unreadable(f"{fault} ({error})") from error
    except (ValueError, LookupError) as error:
        raise Unreadable(f"declares an encoding that is not supported ({error})") from error
    if root.tag not in ("testsuites", "testsuite"):
        raise Unreadable(f"is not JUnit: it starts with <{root.tag[:40]}>")
    return root


def _is_misencoded(content: bytes) -> bool:
    """A character that is only cut short at the end does not count."""
    try:
        codecs.getincrementaldecoder(detect_encoding(content))().decode(content)
    except UnicodeError:
        return True
    return False


def _without_entities(content: bytes) -> bytes | str:
    document: bytes | str = content
    if content[:1] != b"<" or b"\0" in content[:4]:
        # A shell may have saved it as UTF-16, whatever encoding it declares.
        encoding = detect_encoding(content)
        is_utf8 = encoding == "utf-8-sig"
        document = content.removeprefix(b"\xef\xbb\xbf") if is_utf8 else content.decode(encoding)
        document = document.lstrip()
    if not document:
        raise Unreadable("is empty")
    if isinstance(document, str) or b"<!ENTITY" in document:
        _reject_entities(document)
    return document


def _reject_entities(document: bytes | str) -> None:
    def on_entity(*_: object) -> None:
        raise Unreadable("declares XML entities, which are never expanded")

    def on_root(*_: object) -> None:
        raise _PrologEnded

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = on_entity, on_root
    with contextlib.suppress(_PrologEnded):
        parser.Parse(document, True)
