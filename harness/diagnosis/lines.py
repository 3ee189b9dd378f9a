"""The shapes of single lines: exceptions, traceback frames and log records."""

import re

from harness.diagnosis.findings import Finding
from harness.diagnosis.signatures import Signature, match

# Texts without which a line is none of the shapes that start something.
LEADS = ("Error", "Exception", "Traceback", "Interrupt", "___", "E  ", "terminate called", ": F ")

EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w.]*\.)?(?P<type>(?:[A-Z_]\w*)?(?:Error|Exception)|KeyboardInterrupt)"
    r"(?: \(see above for traceback\))?(?:(?P<colon>:)(?P<message>.*))?"
)
# After a traceback's frames, any name is an exception's.
ANY_EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w.<>]*\.)?(?P<type>[A-Z_a-z]\w*)(?:(?P<colon>:)(?P<message>(?: .*)?))?"
)
FRAME = re.compile(r'\s*File "(?P<file>[^"]*)", line \d+|(?P<short>\S+\.py):\d+: in ')
# The real message is further down.
WRAPPER = re.compile(
    r"Graph execution error|in (?:user|converted) code:|Exception encountered when calling"
    r"|root error\(s\) found|^\s*Traceback \(most recent|^\s*$"
)
FILLER = re.compile(
    r"Detected at node|Node: '|\[\[|<stack traces unavailable>|[\^~]+$|\S+\.py:\d+ \S+ *\*{0,2}$"
    r"|Errors may have originated|Original stack trace|Caused by op|\.\.\.$|\[elided"
)
SOURCE_CODE = re.compile(
    r""">\s|\s*(?:raise |assert |with |except\b|self\.assert|print\(|# |\+ )"""
)

_LOG_RECORD = re.compile(
    r"\[?(?:\d{4}-\d\d-\d\d [\d:. ]+?: )?(?P<level>[IWEF]) \S+:\d+\] "
    r"|(?P<glog>[IWEF])\d{4} [\d:.]+ +\d+ \S+:\d+\] "
)
_MILD = re.compile(r"\s*(?:\[?(?:WARNING|INFO|DEBUG|W)\]?[: ]|[Ww]arning:|\S+:\d+: \w*Warning: )")
_UNKNOWN_EXCEPTION = Signature(role="exception", category="user-code")
_UNKNOWN_FATAL = Signature(category="crash")


def exception_finding(rank: int | None, text: str, context: str) -> Finding:
    signature = match(text, context)
    if signature is None or signature.role in ("harmless", "success"):
        signature = _UNKNOWN_EXCEPTION
    # What may be harmless in a log is not once it has been raised.
    return Finding(rank, text, signature, "cause" if signature.role == "hint" else signature.role)


def native_finding(rank: int | None, text: str) -> Finding:
    """Make a finding from the line with which native code ended its process."""
    finding = exception_finding(rank, text, "")
    return Finding(rank, text, _UNKNOWN_FATAL, "cause") if finding.role == "exception" else finding


def line_finding(rank: int | None, line: str) -> Finding | None:
    record = _LOG_RECORD.search(line)
    level = record and (record["level"] or record["glog"])
    text = (line[record.end() :] if record else line).strip()
    if level == "F":
        return native_finding(rank, text)
    signature = match(line)
    if signature is None or signature.role == "harmless":
        return None
    is_mild = level in ("I", "W") or _MILD.match(line)
    if is_mild and signature.role in ("symptom", "follow-on", "success"):
        return None
    role = "hint" if is_mild and signature.role == "cause" else signature.role
    return Finding(rank, text, signature, role)
