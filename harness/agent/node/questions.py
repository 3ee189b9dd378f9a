"""Ask a node's ranks whether they are blocked, and add what can be seen only from outside."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection, NamedTuple

from ..child.record import catches
from ..child.start import OWN_STACK_SIGNAL
from ..clock import monotonic
from ..layout import asked_stack_file, question_pipe
from ..orders import AskBlocked
from ..protocol import BlockedAnswer, Event, World
from ..stacks import FRAME, TEST_RUNNER
from . import processes

# A rank that is still at work in a collective has no more data than memory, and gets through it at
# least this fast. CPU time is the measure, so that a busy machine changes nothing.
_BYTES_PER_CPU_SECOND = 100e6
_LEAST_CPU_SECONDS = 0.3
_BYTES_OF_PROGRESS = 1 << 20
# A rank that has used this much CPU time without answering holds the GIL.
_SILENT_CPU_SECONDS = 0.1
_SILENT_SECONDS = 0.2
_DUMP_SECONDS = 0.05
# In its first call of one of these, mpi4py duplicates the communicator, and holds the GIL.
_HOLDING_THE_GIL = re.compile(r"(all)?reduce|(ex)?scan")
# Their `reduce` may hold it too.
_OTHER_REDUCERS = ("functools", "numpy", "np")
_QUICK_CALL = re.compile(r"Get_rank|Get_size|assert\w+|approx|print|bool|int|float|len|abs|round")


class _Usage(NamedTuple):
    cpu_seconds: float
    resident_bytes: int
    # Read and written, as over a network.
    moved_bytes: int
    is_running: bool


@dataclass
class _Rank:
    pid: int
    has_mpi: bool = False
    # The round that it has yet to answer, and when to look at its stack instead.
    round: int | None = None
    look_at: float = 0
    has_been_signalled: bool = False
    is_silent: bool = False
    # Its usage when it was first asked after its last answer, and when it was last seen to work.
    silent_since: _Usage | None = None
    blocked_since: _Usage | None = None


class Questions:
    """The node agent has one. It calls `ask` for each order, and `poll` often.

    It gives every event of a process to `observe`, and emits what that returns.
    """

    def __init__(self, local_processes: Collection[int], emit: Callable[[Event], None]) -> None:
        self._local_processes = local_processes
        self._emit = emit
        # Only those that have started a library can be in one of its collectives.
        self._ranks: dict[int, _Rank] = {}

    def ask(self, order: AskBlocked) -> None:
        left = set(order.left)
        for index in set(order.processes).intersection(self._local_processes):
            # A rank that is not Python does not listen.
            with contextlib.suppress(OSError):
                pipe = os.open(question_pipe(index), os.O_WRONLY | os.O_NONBLOCK)
                with open(pipe, "wb") as questions:
                    questions.write(b"%d\n" % (-order.round if index in left else order.round))
                rank = self._ranks.get(index)
                if rank and rank.has_mpi and index not in left:
                    rank.silent_since = rank.silent_since or _usage_of(rank.pid)
                    rank.round = order.round
                    rank.look_at = monotonic() + _SILENT_SECONDS
                    rank.has_been_signalled = False

    def observe(self, event: Event, pid: int) -> Event:
        if isinstance(event, World):
            known = self._ranks.get(event.process_index)
            has_mpi = event.library == "MPI" or bool(known and known.pid == pid and known.has_mpi)
            self._ranks[event.process_index] = _Rank(pid, has_mpi)
        elif isinstance(event, BlockedAnswer) and (rank := self._ranks.get(event.process_index)):
            rank.round = None
            rank.silent_since = None
            rank.is_silent = False
            if not event.is_blocked:
                rank.blocked_since = None
                return event
            with contextlib.suppress(OSError):
                return event._replace(is_overdue=_is_overdue(rank))
        return event

    def poll(self) -> None:
        """Answer for each rank that cannot."""
        for index, rank in self._ranks.items():
            if rank.round is None or monotonic() < rank.look_at:
                continue
            try:
                self._look_at(index, rank, rank.round)
            except OSError:
                rank.round = None

    def _look_at(self, index: int, rank: _Rank, asked_in: int) -> None:
        stack_file = Path(asked_stack_file(index))
        if not rank.has_been_signalled:
            usage = _usage_of(rank.pid)
            assert rank.silent_since
            has_spun = usage.cpu_seconds > rank.silent_since.cpu_seconds + _SILENT_CPU_SECONDS
            # A signal would cut a sleep short.
            if has_spun and usage.is_running and catches(rank.pid, OWN_STACK_SIGNAL):
                os.truncate(stack_file, 0)
                os.kill(rank.pid, OWN_STACK_SIGNAL)
                rank.has_been_signalled = True
            rank.look_at = monotonic() + _DUMP_SECONDS
            return
        rank.round = None
        is_blocked = is_at_a_first_reduce(stack_file.read_text("utf-8", "replace"))
        # Before this silence it may have been blocked in another call, or another test.
        if not (is_blocked and rank.is_silent):
            rank.blocked_since = None
        rank.is_silent = True
        # The stack does not name the communicator, which may have members that were spawned.
        is_overdue = is_blocked and _is_overdue(rank) and not self._has_other_mpi_processes()
        self._emit(BlockedAnswer(index, asked_in, is_blocked, is_overdue=is_overdue))

    def _has_other_mpi_processes(self) -> bool:
        for pid in set(processes.descendants()) - {rank.pid for rank in self._ranks.values()}:
            with contextlib.suppress(OSError):
                if b"/mpi4py/" in Path(f"/proc/{pid}/maps").read_bytes():
                    return True
        return False


def is_at_a_first_reduce(dump: str) -> bool:
    """Say whether a stack ends at a line on which only such a call of mpi4py can take long."""
    frames = [frame for frame in FRAME.findall(dump) if not TEST_RUNNER.search(frame[0])]
    if not frames:
        return False
    file, line, _ = frames[0]
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    reduces = False
    for node in ast.walk(tree):
        if not (isinstance(node, ast.expr) and node.lineno <= int(line) <= (node.end_lineno or 0)):
            continue
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Pow, ast.MatMult)):
            return False
        if not isinstance(node, ast.Call):
            continue
        if _may_be_a_reduce(node.func):
            reduces = True
        elif not _QUICK_CALL.fullmatch(getattr(node.func, "attr", getattr(node.func, "id", ""))):
            return False
    return reduces


def _may_be_a_reduce(callee: ast.expr) -> bool:
    if not isinstance(callee, ast.Attribute) or not _HOLDING_THE_GIL.fullmatch(callee.attr):
        return False
    owner = callee.value
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    return getattr(owner, "id", "") not in _OTHER_REDUCERS


def _is_overdue(rank: _Rank) -> bool:
    now = _usage_of(rank.pid)
    before = rank.blocked_since or now
    change = abs(now.resident_bytes - before.resident_bytes) + now.moved_bytes - before.moved_bytes
    if change > _BYTES_OF_PROGRESS:
        before = now
    rank.blocked_since = before
    allowed = _LEAST_CPU_SECONDS + now.resident_bytes / _BYTES_PER_CPU_SECOND
    return now.cpu_seconds - before.cpu_seconds > allowed


def _usage_of(pid: int) -> _Usage:
    # After the program's name, these start with the third field that proc(5) lists.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    resident_bytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    moved_bytes = 0
    # Some kernels keep no such counts.
    with contextlib.suppress(OSError):
        counts = re.findall(rb"[rw]char: (\d+)", Path(f"/proc/{pid}/io").read_bytes())
        moved_bytes = sum(map(int, counts))
    return _Usage(cpu_seconds, resident_bytes, moved_bytes, is_running=fields[0] == b"R")
