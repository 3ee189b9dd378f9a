"""Which cells, suites and tests a command is about."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Selection:
    cells: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    ranks: int | None = None
    sweep: str | None = None
    # Floating pins are built afresh for each new value of this.
    refresh: str = ""

    def words(self) -> list[str]:
        """Return the options that make this selection."""
        given: dict[str, Sequence[object]] = {
            "--sweep": [self.sweep],
            "--refresh": [self.refresh],
            "--profile": self.profiles,
            "--cell": self.cells,
            "--suite": self.suites,
            "-k": [self.keyword],
            "--test": self.tests,
            "--ranks": [self.ranks],
        }
        return [w for flag, values in given.items() for v in values if v for w in (flag, str(v))]
