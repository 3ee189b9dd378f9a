"""The records of a suite's `verify` and `reference_cell` in results.json."""

from dataclasses import dataclass

# A failure of one of these kinds is real even if it does not happen again.
SILENT_FAULTS = ("divergence", "mismatch")


@dataclass(frozen=True)
class Evidence:
    """What one check saw of one test, in one attempt."""

    check: str
    test: str
    # The most steps or calls that a rank recorded.
    count: int
    # The ranks that have a record, and the others of their world.
    ranks: tuple[int, ...]
    absent: tuple[int, ...] = ()
    # Why a record is lost or incomplete, if one is.
    gap: str = ""
    # What weakens the check without failing it.
    notice: str = ""
