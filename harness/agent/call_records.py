"""The lines in which a process tells of its collectives. Each is a list in JSON.

    process --line--> one pipe for the node --`Calls`--> coordinator --`Mismatched`--> harness

The coordinator drops each call once all ranks have made it, so nothing grows with a run.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import NamedTuple, Union, get_args

OF_DDP = -1


class Joined(NamedTuple):
    """The process has started a library, and left that library's previous world."""

    library: str
    world: str
    rank: int
    size: int
    # A test has started it, so it is not one of the processes that report the test.
    is_child: bool


class Entered(NamedTuple):
    """The process has become a member of a communicator or a process group."""

    library: str
    # Equal in all its members, and unique in their world.
    group: str
    title: str
    size: int


class Freed(NamedTuple):
    library: str
    group: str


class Call(NamedTuple):
    """The process is about to make a call. A field that is None matches any other."""

    library: str
    group: str
    name: str | None
    op: str | None = None
    dtype: str | None = None
    # The number of elements. That of DDP's buckets is not known, and is OF_DDP.
    length: int | None = None
    root: int | None = None
    file: str | None = None
    line: int | None = None
    # The exception that was being handled.
    handling: str = ""
    # Native code is expected to make it. `Withdrawn` may follow.
    is_expected: bool = False
    # A thread beside the main one may have made it.
    is_in_thread: bool = False


class Withdrawn(NamedTuple):
    """The call that was expected is so no more. Those that native code has made follow."""

    library: str
    group: str


class Raised(NamedTuple):
    """The latest call has raised an error, so the others may or may not have met it."""

    library: str
    group: str
    is_from_library: bool


class Rested(NamedTuple):
    """The process is through with a test, or is about to exit."""

    # It has no error to show for it, and no thread that could yet make a call.
    is_done: bool
    is_exiting: bool


class Broken(NamedTuple):
    """A hook has failed, so the record is incomplete."""

    reason: str


Record = Union[Joined, Entered, Freed, Call, Withdrawn, Raised, Rested, Broken]

_KINDS = {kind.__name__: kind for kind in get_args(Record)}
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def to_line(process_index: int, pid: int, record: Record) -> bytes:
    return f"{_to_json([process_index, pid, type(record).__name__, *record])}\n".encode()


@lru_cache(maxsize=4096)
def from_line(line: str) -> tuple[tuple[int, int], Record]:
    """Return the writer's process index and pid, and its record."""
    process_index, pid, kind, *fields = json.loads(line)
    return (process_index, pid), _KINDS[kind](*fields)
