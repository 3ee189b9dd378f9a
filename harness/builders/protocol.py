"""What a runtime does: prepare a cell, and run one command in it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from harness.builders.packages import Package
from harness.config.cell import Cell
from harness.util.processes import OnOutput


class BuildError(Exception):
    """A cell's build failed. Its log has the cause."""


@dataclass(frozen=True)
class Prepared:
    cell: Cell
    # A hash of all that went into it.
    key: str
    # The image's tag, or the virtualenv's folder.
    location: str
    cached: bool
    # What was really built. One key gives another when, say, a base image was replaced.
    identity: str


@dataclass(frozen=True)
class BuildRequest:
    cell: Cell
    packages: Sequence[Package]
    # Entered only when there is something to build. It waits for a turn, and gives the log.
    turn: Callable[[], AbstractContextManager[OnOutput]]


@dataclass(frozen=True)
class Command:
    """Runs in a new folder that holds `files`. Its stdin closes if the harness dies."""

    argv: Sequence[str]
    files: Mapping[str, Path | bytes] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    isolated: bool = False
    max_silence: float | None = None


@dataclass(frozen=True)
class Exit:
    status: int
    out_of_memory: bool = False


@dataclass(frozen=True)
class Stored:
    """An image or a virtualenv that we made."""

    # Its name in the cache, beside which its lock and its date of last use are kept.
    entry: Path
    size: int
    remove: Callable[[], None]


class Runtime(Protocol):
    name: str

    def obstacle(self, cell: Cell, isolated: bool) -> str | None:
        """Say why this runtime cannot run the cell, if that is known without trying."""

    def look_up(self, cell: Cell, packages: Sequence[Package]) -> tuple[str, bool]:
        """Return the cell's key, and whether it is built."""

    def stored(self) -> Iterator[Stored]: ...

    def prepare(self, request: BuildRequest) -> Prepared: ...

    def run(self, prepared: Prepared, command: Command, on_output: OnOutput) -> Exit:
        """Stream stdout and stderr together, and leave nothing behind."""

    def interact(self, prepared: Prepared, command: Command) -> int:
        """Run with the user's own stdin and stdout."""

    def clear_leftovers(self) -> int:
        """Remove what killed harnesses left, and count it."""


@runtime_checkable
class Publisher(Protocol):
    """A runtime that can share what it built through a registry."""

    def is_published(self, cell: Cell, packages: Sequence[Package]) -> bool: ...

    def publish(self, prepared: Prepared) -> None: ...
