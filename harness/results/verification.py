"""The records of a suite's `verify` and `reference_cell` in results.json."""

from dataclasses import dataclass
from typing import Literal

from harness.results.training import Step

# The checks that compare two runs. The others compare the ranks of one.
ONE_RANK = "one-rank"
REFERENCE_CELL = "reference_cell"
CHECKS = ("replicas", "collectives", ONE_RANK, REFERENCE_CELL)
# A failure of one of these kinds is real even if it does not happen again.
SILENT_FAULTS = ("divergence", "mismatch")


@dataclass(frozen=True)
class Evidence:
    """What `replicas` or `collectives` saw of one test, in one attempt."""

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


@dataclass(frozen=True)
class Comparison:
    """How one test's first steps compare with those of another run."""

    check: str
    test: str
    # The other run: "one rank", or the name of a cell.
    other: str
    outcome: Literal["agrees", "differs", "not-compared"]
    remark: str
    advice: str = ""
    parted_at: int | None = None
    # If it agrees: the largest relative differences in the gradient norm and in the weights.
    gradient_error: float = 0
    weight_error: float = 0
    # One rank's first steps in each run, for the plot.
    steps: tuple[Step, ...] = ()
    other_steps: tuple[Step, ...] = ()
