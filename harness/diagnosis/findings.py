"""What a log line tells, and which of many is the root."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.diagnosis.signatures import Role, Signature, advice_for
from harness.results.model import Cause
from harness.util.text import first_line, hide_credentials, printable

MAX_ERROR_LENGTH = 500
LEAD = "harness: cause ["
_STATEMENT = re.compile(rf"{re.escape(LEAD)}([a-z-]+)](?: rank (\d+))?: (.*)")


@dataclass
class Finding:
    rank: int | None
    text: str
    signature: Signature
    role: Role
    # The rank that it points at, where that is not the one that printed it.
    blames: int | None = None
    # Its process went on to succeed.
    excused: bool = False

    def as_cause(self, rank: int | None, category: str | None = None) -> Cause:
        signature = self.signature
        return Cause(
            category or signature.category,
            rank,
            first_line(hide_credentials(printable(self.text)), MAX_ERROR_LENGTH),
            signature.advice or advice_for(category or signature.category),
            self.role == "follow-on",
            signature.deterministic,
            signature.transient,
        )


def is_failed_build(findings: Sequence[Finding]) -> bool:
    return any(one.signature.category == "build" and one.role == "follow-on" for one in findings)


def choose_root(findings: Sequence[Finding]) -> Finding | None:
    """Take the first real failure, then look for what explains it."""
    live = [finding for finding in findings if not finding.excused]
    failures = _with_role(live, "cause", "exception", "symptom")
    if is_failed_build(live):
        # A build's probes for optional frameworks print tracebacks on the way.
        failures = _with_role(failures, "cause") or failures[::-1]
    weak = _with_role(live, "warning")
    if follow_ons := _with_role(live, "follow-on"):
        weak += [*_with_role(findings, "cause", "exception"), *follow_ons]
    root = next(iter(failures + weak), None)
    if root is None or root.role in ("cause", "exception"):
        return root
    return _explanation(root, live) or root


def _explanation(symptom: Finding, findings: Sequence[Finding]) -> Finding | None:
    category = symptom.signature.category
    explaining = [
        finding
        for finding in _with_role(findings, "cause") + _with_role(findings, "hint")
        if category in (finding.signature.category, *finding.signature.explains)
        or (finding.role == "cause" and finding.signature.category == "out-of-memory")
    ]
    # When one cause shows in several libraries, lack of memory is the one behind the others.
    explaining.sort(key=lambda finding: finding.signature.category != "out-of-memory")
    if symptom.role == "symptom" and category == "crash" and symptom.rank is not None:
        explaining = [finding for finding in explaining if finding.rank in (symptom.rank, None)]
    return next(iter(explaining), None)


def _with_role(findings: Sequence[Finding], *roles: Role) -> list[Finding]:
    return [finding for finding in findings if finding.role in roles]


def stated(cause: Cause) -> str:
    rank = "" if cause.rank is None else f" rank {cause.rank}"
    return f"{LEAD}{cause.category}]{rank}: {cause.error}"


def read_statement(line: str) -> Cause | None:
    if not (found := _STATEMENT.match(line)):
        return None
    return Cause(found[1], int(found[2]) if found[2] else None, found[3], advice_for(found[1]))
