"""The orders that the coordinator gives to node agents. protocol.py has the events."""

from __future__ import annotations

from json import dumps, loads
from typing import Any, NamedTuple, Sequence, Union, get_args

from .process_events import HaltCause, Phase


class Release(NamedTuple):
    """Let these processes leave the barrier, each for its test."""

    tests: list[tuple[int, str | None]]
    # At the ORDER_BARRIER: rank 0's order of the tests, if the ranks differ in that.
    sequence: list[str] | None = None


class Dismiss(NamedTuple):
    """Let a keeper end. Until then, the launcher does not know that its rank has exited."""

    process_index: int


class Halt(NamedTuple):
    """Take these processes' stacks, ignore them from then on, and answer with `Halted`."""

    cause: HaltCause
    phases: list[tuple[int, Phase]]
    seconds: float = 0
    detail: str = ""


class AskBlocked(NamedTuple):
    """Ask these ranks whether they are blocked. Each answers with `BlockedAnswer`, if it can."""

    processes: list[int]
    round: int
    # Those of them that have left the test.
    left: Sequence[int] = ()


class End(NamedTuple):
    """End the attempt, and answer with `Ended`."""


class Answer(NamedTuple):
    """Give the user's line to the process that has the prompt. It is empty at the end of input."""

    line: str


# These are given only across nodes.


class Launch(NamedTuple):
    """Every node has arrived, so start the launcher. The lists have one entry for each node."""

    addresses: list[str]
    interfaces: list[str]
    # A free port on the first node.
    port: int


class RunRemote(NamedTuple):
    """Run a launcher's shell command here, as sshd would, and answer with `RemoteEnded`."""

    call: str
    command: str


class EndCall(NamedTuple):
    """Let the launcher's remote shell end with this status."""

    call: str
    status: int


class Ping(NamedTuple):
    """Answer with `Alive` now."""


Order = Union[Release, Dismiss, Halt, AskBlocked, End, Answer, Launch, RunRemote, EndCall, Ping]

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Order)}


def order_to_line(order: Order) -> str:
    return f"{dumps([type(order).__name__, *order])}\n"


def order_from_line(line: bytes) -> Order:
    name, *fields = loads(line)
    order: Order = _KINDS[name](*fields)
    return order
