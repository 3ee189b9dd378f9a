"""Read the notes of the processes that tests have started, and report them as `Children`."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import signal
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Sequence

from ..child import record
from ..clock import monotonic
from ..encoding import from_dict
from ..protocol import Child, Children, Event, Exited, Failed, Finished, Frame, Raised
from ..stacks import TEST_RUNNER, frame_at, signal_together, threads_in, wait_until_written

# The words of a failure, or of its line, that say that it gave up waiting.
GAVE_UP = re.compile(r"(?i:time[ds]?[ _-]?out)|^Empty\b|is_alive|\bNone [=!]= 0|\b0 [=!]= None")

_SECONDS_BETWEEN_SWEEPS = 1
# Past this many, the records of children that ended well are dropped before their test ends.
_MAX_RECORDS = 10_000
_MAX_LISTED = 64
_MAX_STACKS = 64
_MAX_THREAD_ERRORS = 10
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}
# A process has this flag before it closes its pipes, which is how its parent may notice.
_PF_EXITING = 4
_CRASH_HEADING = "Fatal Python error: "


@dataclass
class _Record:
    """All that is known of one process. Its first note, or its parent's, makes it."""

    pid: int
    started: float
    name: str = ""
    ancestors: list[int] = field(default_factory=list)
    rank_variables: Sequence[str | None] = ()
    rank: int | None = None
    joined: list[float] = field(default_factory=list)
    errors: list[Raised] = field(default_factory=list)
    # The status that it meant to exit with, and where it said so.
    exit: tuple[int, list[Any]] | None = None
    # The latest of what faulthandler has written.
    dump: str = ""
    ended: float | None = None
    status: int | None = None
    reaped: float | None = None
    is_stopped: bool = False
    has_said_goodbye: bool = False
    is_test: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.errors or (self.status and not self.is_stopped))


class ChildWatcher:
    """Follows the children of one rank, worker or script.

    The node agent makes one for each before it launches, and calls `sweep` often. It shows it each
    of the process's events with `report_before`, and at a halt calls `take_stacks` and `report`. A
    child that outlives its test keeps only its name and its rank.
    """

    def __init__(self, process_index: int, has_ranks: bool, emit: Callable[[Event], None]) -> None:
        # What a child inherits from a rank is not its own rank.
        own_rank = str(process_index) if has_ranks else None
        self._own_variables = [own_rank] * len(record.RANK_VARIABLES)
        self._process_index = process_index
        self._emit = emit
        self._folder = record.folder_of(process_index)
        self._records: dict[int, _Record] = {}
        # How much of each file has been read.
        self._offsets: dict[int, int] = {}
        # The exceptions of the test's own threads.
        self._errors: list[Raised] = []
        self._last_started = 0.0
        self._unlisted = 0
        self._next_sweep = 0.0
        os.makedirs(self._folder)

    def sweep(self) -> None:
        """Keep a test with very many children from filling the disk, or our memory."""
        if monotonic() < self._next_sweep:
            return
        self._next_sweep = monotonic() + _SECONDS_BETWEEN_SWEEPS
        self._read()
        if len(self._records) > _MAX_RECORDS:
            kept = {one.pid for one in self._listed()}
            for pid, one in list(self._records.items()):
                if one.ended is not None and pid not in kept:
                    self._unlisted += one.has_failed
                    del self._records[pid]

    def report_before(self, event: Event) -> None:
        if isinstance(event, Failed) and GAVE_UP.search(f"{event.message}\n{event.origin}"):
            self.take_stacks(record.OWN_STACK_SIGNAL)
        if isinstance(event, (Failed, Finished, Exited)):
            self.report()
        if isinstance(event, Finished):
            self._forget()

    def take_stacks(self, stack_signal: int) -> None:
        self._read()
        running = [one for one in self._children() if one.ended is None]
        running.sort(key=lambda one: one.rank is None)
        pids = [one.pid for one in running if record.catches(one.pid, stack_signal)][:_MAX_STACKS]
        paths = [f"{self._folder}/{pid}" for pid in pids]
        for path in paths:
            # An earlier dump must not pass for the end of this one.
            with contextlib.suppress(OSError), open(path, "ab") as file:
                file.write(b"\n")
        signal_together(pids, stack_signal)
        wait_until_written(paths)

    def report(self) -> None:
        self._read()
        listed = self._listed()
        if not (listed or self._errors):
            return
        failed = sum(one.has_failed for one in self._children())
        unlisted = self._unlisted + failed - sum(one.has_failed for one in listed)
        children = [self._as_child(one) for one in listed]
        errors = list(self._errors)
        self._emit(Children(self._process_index, children, errors, self._last_started, unlisted))

    def _forget(self) -> None:
        self._errors = []
        self._unlisted = 0
        self._records = {pid: one for pid, one in self._records.items() if one.ended is None}
        for one in self._records.values():
            one.errors = []
            one.dump = ""

    def _children(self) -> list[_Record]:
        return [one for one in self._records.values() if not one.is_test]

    def _listed(self) -> list[_Record]:
        """Choose the latest children that may matter, each with its ancestors."""
        children = self._children()
        failed = [one for one in children if one.has_failed]
        others = [one for one in children if one.dump or one.rank is not None]
        # Of a crowd that has failed, the first may be the cause.
        chosen = [*failed[:1], *failed[-_MAX_LISTED:], *others[-_MAX_LISTED:]]
        pids = {one.pid for one in chosen}
        for one in chosen:
            pids.update(self._ancestors(one))
        return [one for one in children if one.pid in pids]

    def _ancestors(self, one: _Record) -> list[int]:
        """A child knows them only as far as the nearest that has a record."""
        ancestors: list[int] = []
        while one.ancestors and one.ancestors[-1] not in ancestors:
            ancestors += one.ancestors
            one = self._records.get(ancestors[-1], one)
        tests = {pid for pid in ancestors if pid in self._records and self._records[pid].is_test}
        return [pid for pid in ancestors if pid not in tests]

    def _as_child(self, one: _Record) -> Child:
        threads = threads_in(one.dump)
        if _CRASH_HEADING in one.dump:
            crashed = [block for block in one.dump.split("\n\n") if "Current thread" in block]
            threads = threads_in("".join(crashed)) or threads
        elif one.exit and one.exit[0] and one.ended is not None:
            threads = [_frames(one.exit[1])]
        return Child(
            one.pid,
            self._ancestors(one),
            one.name,
            one.started,
            one.ended,
            one.status,
            one.reaped,
            one.is_stopped,
            one.rank,
            rejoined=one.joined[-1] if len(one.joined) > 1 else None,
            errors=list(one.errors),
            threads=[without_parent(frames) for frames in threads],
        )

    # ---- Reading the files

    def _read(self) -> None:
        notes: list[tuple[float, int, tuple[Any, ...]]] = []
        for pid in map(int, filter(str.isdigit, os.listdir(self._folder))):
            with contextlib.suppress(OSError):
                notes += [(note[1], pid, note) for note in self._new_notes(pid)]
        notes.sort(key=lambda entry: entry[0])
        for at, pid, (kind, _, *fields) in notes:
            self._apply(pid, kind, at, fields)

    def _new_notes(self, pid: int) -> list[tuple[Any, ...]]:
        """Add notes of our own for a dump, and for the end of a process, whose file then goes."""
        # Look first, so that a process that is found dead has written all.
        is_alive, status = _state_of(pid)
        path = f"{self._folder}/{pid}"
        with open(path, "rb") as file:
            file.seek(self._offsets.get(pid, 0))
            text = file.read()
            written_at = monotonic() - (time.time() - os.fstat(file.fileno()).st_mtime)
        if is_alive:
            text = text[: text.rfind(b"\n") + 1]
        self._offsets[pid] = self._offsets.get(pid, 0) + len(text)
        notes, dump = _parsed(text.decode(errors="replace"))
        latest = max([written_at, *(note[1] for note in notes)])
        if dump:
            notes.append(("dump", latest, dump))
        if not is_alive:
            notes.append(("gone", monotonic(), status))
            os.unlink(path)
            del self._offsets[pid]
        return notes

    def _apply(self, pid: int, kind: str, at: float, fields: list[Any]) -> None:
        if kind == "event":
            self._emit(from_dict(json.loads(fields[0])))
        elif kind == "started":
            self._on_start(_Record(pid, at, *fields))
        elif kind == "reaped":
            self._on_reaped(pid, at, *fields)
        elif kind == "stopped":
            self._record_of(fields[0], pid, at).is_stopped = True
        elif self._is_child(pid):
            _update(self._records[pid], kind, at, fields)
        elif kind == "raised" and len(self._errors) < _MAX_THREAD_ERRORS:
            self._errors.append(_raised(at, *fields))

    def _is_child(self, pid: int) -> bool:
        return pid in self._records and not self._records[pid].is_test

    def _on_start(self, one: _Record) -> None:
        parent = self._records.get(one.ancestors[-1]) if one.ancestors else None
        inherited = parent.rank_variables if parent and parent.name else self._own_variables
        for value, parents in zip(one.rank_variables, inherited):
            if value and value != parents and value.isdecimal():
                one.rank = int(value)
                break
        # We may have read its parent's note first.
        earlier = self._records.pop(one.pid, None)
        if earlier and earlier.started > one.started:
            one.ended = one.reaped = earlier.reaped
            one.status = earlier.status
            one.is_stopped = earlier.is_stopped
        self._records[one.pid] = one
        if not parent:
            self._last_started = one.started

    def _on_reaped(self, parent: int, at: float, pid: int, status: int) -> None:
        if pid in self._records and self._records[pid].reaped is not None:
            # Its number has come round again.
            del self._records[pid]
        one = self._record_of(pid, parent, at)
        one.reaped = at
        if _CRASH_HEADING not in one.dump:
            one.status = status
        one.ended = one.ended or at

    def _record_of(self, pid: int, parent: int, at: float) -> _Record:
        """Only its parent tells of a program that is not a watched Python."""
        if pid not in self._records:
            ancestors = [parent] if self._is_child(parent) else []
            self._records[pid] = _Record(pid, at, ancestors=ancestors)
        return self._records[pid]


def _update(one: _Record, kind: str, at: float, fields: list[Any]) -> None:  # noqa: C901
    if kind == "is_test":
        one.is_test = True
    elif kind == "worker":
        one.name = fields[0]
        one.rank = fields[1]
    elif kind == "joined":
        one.rank = fields[0]
        one.joined = [*one.joined[-1:], at]
    elif kind == "raised":
        _add_error(one, _raised(at, *fields))
    elif kind == "exit":
        # A forked worker exits twice, and the first is its own.
        if not one.exit or one.exit[0] != fields[0]:
            one.exit = (fields[0], fields[1])
    elif kind == "ended":
        one.has_said_goodbye = True
    elif kind == "dump":
        _add_dump(one, at, fields[0])
    elif kind == "gone":
        one.ended = one.ended or at
        if one.status is None:
            one.status = _likely_status(one) if fields[0] is None else fields[0]


def _add_error(one: _Record, error: Raised) -> None:
    """Keep the first that is fatal, the latest that was caught, and those of a few threads."""
    alike = [other for other in one.errors if other.kind == error.kind]
    if error.kind == "caught":
        one.errors = [other for other in one.errors if other.kind != "caught"] + [error]
    elif len(alike) < (1 if error.kind == "fatal" else _MAX_THREAD_ERRORS):
        one.errors.append(error)


def _add_dump(one: _Record, at: float, text: str) -> None:
    _, heading, crash = text.partition(_CRASH_HEADING)
    if heading:
        one.dump = heading + crash
        one.ended = min(at, one.ended or at)
        # Its parent may notice before it has finished dying, and stop it.
        one.status = _crash_status(crash)
    elif text.startswith(("Stack", "Thread", "Current")) and _CRASH_HEADING not in one.dump:
        one.dump = "".join(text.rpartition("Stack (most recent")[1:])
    else:
        one.dump += text


def _crash_status(words: str) -> int:
    """Python aborts at any fatal error that is not a signal."""
    return -next((_CRASHES[name] for name in _CRASHES if words.startswith(name)), signal.SIGABRT)


def _likely_status(one: _Record) -> int | None:
    """Infer the status of a child whose parent is not watched, such as mpirun."""
    if one.exit:
        return one.exit[0]
    if any(error.kind == "fatal" for error in one.errors):
        return 1
    return 0 if one.has_said_goodbye else None


def _parsed(text: str) -> tuple[list[tuple[Any, ...]], str]:
    """Separate the notes from what faulthandler wrote."""
    notes = []
    lines = []
    for line in text.splitlines(keepends=True):
        if not line.startswith(record.MARK):
            lines.append(line)
            continue
        # A full disk may have cut it short.
        with contextlib.suppress(SyntaxError, ValueError):
            notes.append(ast.literal_eval(line[len(record.MARK) :]))
    return notes, "".join(lines).lstrip("\n")


def _state_of(pid: int) -> tuple[bool, int | None]:
    """Say whether a process is alive, and give its status if that has yet to be reaped."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # After the program's name, the 7th field has its flags, and the last its status.
            fields = file.read().rpartition(b")")[2].split()
        if not int(fields[6]) & _PF_EXITING:
            return True, None
    except (OSError, IndexError):
        return False, None
    return False, record.status_of(int(fields[-1])) or None


def _raised(at: float, kind: Any, message: str, frames: list[Any], thread: str) -> Raised:
    return Raised(kind, at, message, without_parent(_frames(frames)), thread)


def _frames(places: Iterable[Any]) -> list[Frame]:
    return [frame_at(*place) for place in places if not TEST_RUNNER.search(place[0])]


def without_parent(frames: Sequence[Frame]) -> list[Frame]:
    """A forked worker's stack goes on into the code that started it."""
    for number, frame in enumerate(frames):
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py"):
            return list(frames[:number])
    return list(frames)
