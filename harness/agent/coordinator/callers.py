"""The processes that record their calls, and the worlds and groups that they are members of.

A name may be used again before every rank has left its last bearer. So a rank gets the earliest
world or group of that name which it has not yet been in.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from ..call_records import Joined
from .call_groups import Caller, CallGroup, Ending, Made


@dataclass(eq=False)
class World:
    size: int
    ranks: set[int] = field(default_factory=set)
    # By name, the groups that some member has yet to enter, from the earliest.
    forming: dict[str, list[CallGroup]] = field(default_factory=dict)

    def enter(
        self, name: str, rank: int, caller: Caller, make: Callable[[], CallGroup]
    ) -> CallGroup:
        forming = self.forming.pop(name, [])
        group = next((one for one in forming if rank not in one.callers), None)
        if not group:
            group = make()
            forming.append(group)
        group.callers[rank] = caller
        if unfilled := [one for one in forming if len(one.callers) < one.size]:
            self.forming[name] = unfilled
        return group


class Worlds:
    """An attempt has one. It keeps each world until all its ranks have joined."""

    def __init__(self) -> None:
        self._forming: dict[object, list[World]] = {}

    def join(self, joined: Joined) -> World:
        name = joined.library, joined.world, joined.size
        forming = self._forming.pop(name, [])
        world = next((one for one in forming if joined.rank not in one.ranks), None)
        if not world:
            world = World(joined.size)
            forming.append(world)
        world.ranks.add(joined.rank)
        if unfilled := [one for one in forming if len(one.ranks) < one.size]:
            self._forming[name] = unfilled
        return world


@dataclass(eq=False)
class Member:
    """A process as a member of one group."""

    world: World
    rank: int
    group: CallGroup
    # It counts only if the process never gets to withdraw it.
    expected: Made | None = None


class Held(NamedTuple):
    member: Member
    made: Made


@dataclass(eq=False)
class Process(Caller):
    """One is made as a process starts a library, and is dropped when its exit is known."""

    # By library: its world, and its rank there.
    worlds: dict[str, tuple[World, int]] = field(default_factory=dict)
    # By library and group.
    members: dict[tuple[str, str], Member] = field(default_factory=dict)
    # The calls that its groups have yet to get. The last is held back, since it may raise an error.
    held: list[Held] = field(default_factory=list)
    heard_at: float = 0
    # It has said that it is through with its test, and has no thread at work.
    is_done: bool = False
    # How it has begun to exit. Its last clean-up may yet make calls.
    due_exit: Ending | None = None
    # What it calls after a failure only follows from that.
    has_failed: bool = False
