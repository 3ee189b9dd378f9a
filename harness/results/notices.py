"""What reports quote about a test, although it does not change the test's verdict."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Notice:
    """A process or thread of the test's own that died, or one of pytest's warnings."""

    kind: Literal["child", "thread", "warning"]
    # One line. It is equal wherever the same thing happened, so reports can group by it.
    message: str
    # A traceback or a stack, or all the lines of a warning that has several.
    details: str = ""
    # The innermost line of the copied files that it came through, if that is known.
    file: str | None = None
    line: int | None = None
    # How often it happened in this run.
    count: int = 1
