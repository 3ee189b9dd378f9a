"""A cause as one line of a job's log, and back."""

import re

from harness.results.diagnosis.signatures import advice_for
from harness.results.model import Cause

LEAD = "harness: cause ["
_STATEMENT = re.compile(rf"{re.escape(LEAD)}([a-z-]+)](?: rank (\d+))?: (.*)")


def stated(cause: Cause) -> str:
    rank = "" if cause.rank is None else f" rank {cause.rank}"
    return f"{LEAD}{cause.category}]{rank}: {cause.error}"


def read_statement(line: str) -> Cause | None:
    if not (found := _STATEMENT.match(line)):
        return None
    return Cause(found[1], int(found[2]) if found[2] else None, found[3], advice_for(found[1]))
