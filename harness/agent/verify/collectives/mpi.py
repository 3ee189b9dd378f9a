"""Hooks on the methods of mpi4py's communicators."""

from __future__ import annotations

import functools
import os
from collections import Counter
from dataclasses import dataclass, field
from hashlib import blake2b
from sys import _getframe
from types import FrameType
from typing import Any, Callable

from ...call_records import Entered, Freed, Raised
from ...private_apis import drop_own_frame, replace_method
from ...probes.frameworks import followed_by
from ...rank.collectives import world_ranks
from .mpi_arguments import COLLECTIVES, Arguments, Members
from .writer import Writer, place_of

_LIBRARY = "mpi4py"
_COPYING = ("Clone", "Dup", "Dup_with_info", "Idup", "Idup_with_info")
_CONSTRUCTORS = (
    *_COPYING,
    *("Create", "Create_group", "Split", "Split_type", "Create_intercomm", "Merge", "Sub"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
)
_DESTRUCTORS = ("Free", "Disconnect")


@dataclass
class _Communicator:
    key: str
    members: Members
    # How many communicators have been made from it, by their members.
    made: Counter[str] = field(default_factory=Counter)


class MpiHooks:
    """`install` is called once, with `mpi4py.MPI`. The hooks stay until the process ends.

    Ranks have to agree on which communicator is which without talking. So each is known by the one
    that it was made from, its members, and how many such came before it. One that native
    code made, or that has members outside COMM_WORLD, is not followed.
    """

    def __init__(self, writer: Writer, job_ranks: int | None) -> None:
        self._writer = writer
        self._job_ranks = job_ranks
        self._by_handle: dict[int, _Communicator] = {}
        # The two sides of an intercommunicator make it from different communicators.
        self._intercommunicators: Counter[str] = Counter()

    def install(self, mpi: Any) -> None:
        # Documentation builds and tests put a mock in its place.
        if not isinstance(getattr(mpi, "Comm", None), type):
            return
        self._mpi = mpi
        self._handle_of = mpi._handleof
        self._arguments = Arguments(mpi)
        for kind in (mpi.Comm, mpi.Intracomm, mpi.Intercomm, mpi.Topocomm, mpi.Cartcomm):
            for name, method in list(vars(kind).items()):
                if name in _DESTRUCTORS:
                    replace_method(kind, name, self._freeing(method))
                elif name in COLLECTIVES or name in _CONSTRUCTORS:
                    replace_method(kind, name, self._recording(name, method))
        if mpi.Is_initialized():
            self._join()
        else:
            mpi.Init = followed_by(mpi.Init, self._join)
            mpi.Init_thread = followed_by(mpi.Init_thread, self._join)

    def _join(self, *_: object, **__: object) -> None:
        mpi = self._mpi
        if mpi.Comm.Get_parent() != mpi.COMM_NULL:
            return
        size = mpi.COMM_WORLD.Get_size()
        self._rank = mpi.COMM_WORLD.Get_rank()
        # Open MPI names each launch. Any other than the job's own belongs to one process's test.
        launch = os.environ.get("PMIX_NAMESPACE", "")
        owner = "" if size == self._job_ranks else self._writer.process_index
        self._writer.join(_LIBRARY, f"{launch} {owner}", self._rank, size)
        members = Members(self._rank, list(range(size)), None)
        self._enter(mpi.COMM_WORLD, _Communicator("world", members), "COMM_WORLD")

    def _recording(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        is_constructor = name in _CONSTRUCTORS
        # Only the new group's members call Create_group.
        is_collective = name != "Create_group"
        read = self._arguments.reader(name)
        writer = self._writer

        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            known = None
            if is_collective and arguments and isinstance(arguments[0], self._mpi.Comm):
                known = self._by_handle.get(self._handle_of(arguments[0]))
            if known:
                try:
                    signature = read(arguments, keywords, known.members)
                    writer.write_call(_LIBRARY, known.key, signature, _getframe().f_back)
                except Exception as error:
                    writer.note_failure(error)
            try:
                result = method(*arguments, **keywords)
            except BaseException as error:
                if known:
                    raised = Raised(_LIBRARY, known.key, isinstance(error, self._mpi.Exception))
                    writer.guarded(writer.write, raised)
                drop_own_frame(error)
                raise
            if is_constructor:
                writer.guarded(self._follow, name, arguments, keywords, result, _getframe().f_back)
            return result

        return call

    def _follow(
        self, name: str, arguments: Any, keywords: Any, result: Any, caller: FrameType | None
    ) -> None:
        made = result[0] if isinstance(result, tuple) else result
        if made == self._mpi.COMM_NULL:
            return
        # Native code may have freed an earlier one that had this handle.
        self._by_handle.pop(self._handle_of(made), None)
        parent = self._by_handle.get(self._handle_of(arguments[0]))
        if name == "Create_intercomm" and self._by_handle:
            origin, counts = "", self._intercommunicators
        elif parent:
            origin, counts = parent.key, parent.made
        else:
            return
        # The result of Idup may not be used yet.
        members = parent.members if parent and name in _COPYING else self._members_of(made)
        if not members:
            return
        # Threads tell their calls apart by the tag.
        tag_at = {"Create_group": 2, "Create_intercomm": 4}.get(name, len(arguments))
        tag = arguments[tag_at] if tag_at < len(arguments) else keywords.get("tag", 0)
        sides = _digest(sorted([members.local, members.remote or []]), int(tag))
        counts[sides] += 1
        known = _Communicator(_digest(origin, sides, counts[sides]), members)
        self._enter(made, known, f"the communicator made at {place_of(caller)}")

    def _members_of(self, made: Any) -> Members | None:
        local = world_ranks(self._mpi, made.Get_group())
        if not made.Is_inter():
            return Members(self._rank, local, None) if local else None
        remote = world_ranks(self._mpi, made.Get_remote_group())
        return Members(self._rank, local, remote) if local and remote else None

    def _enter(self, communicator: Any, known: _Communicator, title: str) -> None:
        self._by_handle[self._handle_of(communicator)] = known
        size = len(known.members.local) + len(known.members.remote or ())
        self._writer.write(Entered(_LIBRARY, known.key, title, size))

    def _freeing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if arguments and isinstance(arguments[0], self._mpi.Comm):
                self._writer.guarded(self._forget, arguments[0])
            try:
                return method(*arguments, **keywords)
            except BaseException as error:
                drop_own_frame(error)
                raise

        return call

    def _forget(self, communicator: Any) -> None:
        # To free COMM_WORLD is an error, which leaves it as it was.
        if communicator == self._mpi.COMM_WORLD:
            return
        if known := self._by_handle.pop(self._handle_of(communicator), None):
            self._writer.write(Freed(_LIBRARY, known.key))


def _digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()
