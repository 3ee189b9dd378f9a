"""Type and print unquoted YAML scalars as Compose does, which is Go's way and not PyYAML's."""

import math
import re
from datetime import datetime
from decimal import Decimal

from harness.config.compose.node import Kind

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), (Kind.NULL, "")),
    **dict.fromkeys(("true", "True", "TRUE"), (Kind.BOOLEAN, "true")),
    **dict.fromkeys(("false", "False", "FALSE"), (Kind.BOOLEAN, "false")),
}
_INTEGER = re.compile(
    r"[-+]?(?:(?P<prefixed>0x[0-9a-f]+|0o[0-7]+|0b[01]+)|(?P<octal>0[0-7]*)|[1-9][0-9]{0,19})",
    re.IGNORECASE,
)
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_DATE = re.compile(
    r"(\d{4})-(\d\d?)-(\d\d?)"
    r"(?:(?P<separator>[Tt]| +)(\d\d?):(\d\d?):(\d\d?)(?:[.,](?P<fraction>\d+))?"
    r"(?P<zone>Z|[-+]\d\d:\d\d)?)?",
    re.ASCII,
)


def resolve_plain(written: str) -> tuple[Kind, str]:
    """Return an unquoted scalar's kind, and the text that a container would get."""
    if written in _WORDS:
        return _WORDS[written]
    if written[0] not in "+-.0123456789":
        return Kind.STRING, written
    if date := _date(written):
        return Kind.DATE, date
    digits = written.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if match["octal"] else 0)
        if -(2**63) <= number < 2**64:
            return Kind.INTEGER, str(number)
    # After a leading dot, Go allows an underscore only between two digits.
    stray_underscore = written[0] == "." and re.search(r"(?<!\d)_|_(?!\d)", written)
    if _FLOAT.fullmatch(digits) and not stray_underscore and math.isfinite(float(digits)):
        return Kind.FLOAT, _shortest(float(digits))
    return Kind.STRING, written


def _shortest(number: float) -> str:
    decimal = Decimal(repr(number)).normalize()
    exponent = decimal.adjusted()
    if -4 <= exponent < 6:
        return f"{decimal:f}"
    return f"{decimal.scaleb(-exponent):f}e{exponent:+03d}"


def _date(written: str) -> str | None:
    match = _DATE.fullmatch(written)
    # A time after `T` needs a zone, and a time after a space cannot have one.
    if not match or (match["separator"] in ("T", "t")) != bool(match["zone"]):
        return None
    year, month, day, hour, minute, second = (int(match[i] or 0) for i in (1, 2, 3, 5, 6, 7))
    try:
        moment = datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
    fraction = f".{(match['fraction'] or '')[:9]}".rstrip("0").rstrip(".")
    offset = (match["zone"] or "Z").replace("Z", "+0000").replace(":", "")
    zone = "+0000 UTC" if int(offset) == 0 else f"{offset} {offset}"
    return f"{moment}{fraction} {zone}"
