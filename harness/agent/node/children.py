"""Follow the processes that tests have started, and report them as `Children`."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, Callable, Iterable, Sequence

from ..child import record
from ..child.start import ALL_STACKS_SIGNAL, OWN_STACK_SIGNAL, RANK_VARIABLES, folder_of
from ..clock import monotonic
from ..encoding import from_dict
from ..process_events import Children, Frame, Raised
from ..protocol import Event, Exited, Failed, Finished
from ..stacks import signal_together, wait_until_written
from .child_records import MAX_THREAD_ERRORS, ChildRecord, Note, NoteFiles, raised
from .guards import expects_a_failure_before, guard_of

# The words of a failure, or of its line, that say that it gave up waiting.
GAVE_UP = re.compile(
    r"^[\w.]*(Timeout\w*|Empty)\b|^Failed: Timeout|[Tt]imed out|is_alive|None [=!]= 0|0 [=!]= None"
    # This is the status of the program `timeout`.
    r"|exit status 124\b|\b124 [=!]= 0|poll\(\) is None"
)

_SECONDS_BETWEEN_SWEEPS = 1
# Past this many, the records of children that ended well are dropped before their test ends.
_MAX_RECORDS = 10_000
_MAX_LISTED = 64
_MAX_STACKS = 64


class ChildWatcher:
    """Follows the children of one rank, worker or script.

    The node agent makes one for each before it launches, and calls `sweep` often. It shows it each
    of the process's events with `report_before`, and at a halt calls `report_at_halt`. A
    child that outlives its test keeps only its name and its rank.
    """

    def __init__(self, process_index: int, has_ranks: bool, emit: Callable[[Event], None]) -> None:
        # What a child inherits from a rank is not its own rank.
        own_rank = str(process_index) if has_ranks else None
        self._own_variables = [own_rank] * len(RANK_VARIABLES)
        self._process_index = process_index
        self._emit = emit
        self._folder = folder_of(process_index)
        self._files = NoteFiles(self._folder)
        self._records: dict[int, ChildRecord] = {}
        # The exceptions of the test's own threads.
        self._errors: list[Raised] = []
        # Those that failed in an earlier test, and that their parent has yet to reap.
        self._unreaped: set[int] = set()
        self._last_started = 0.0
        self._unlisted = 0
        self._has_expected_a_failure = False
        self._next_sweep = 0.0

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
        if isinstance(event, Failed):
            self._report_before_failure(event)
        elif isinstance(event, Exited) and event.status:
            # A time limit of the test's own may have ended it.
            self._report_with_stacks(OWN_STACK_SIGNAL)
        elif isinstance(event, (Finished, Exited)):
            self._read()
            self._report()
        if isinstance(event, Finished):
            self._forget()

    def name_of(self, pid: int) -> str | None:
        """Name a worker or a fork, whose command line is its parent's or says nothing."""
        self._read()
        one = self._records.get(pid)
        if one and one.is_worker:
            return f"a worker of multiprocessing ({one.name})"
        # It loses our handler with an `exec`.
        if one and one.name == "fork" and record.catches(pid, OWN_STACK_SIGNAL):
            return "a fork of its parent"
        return None

    def report_at_halt(self, threads: Sequence[Sequence[Frame]]) -> None:
        """`threads` are those of the process itself."""
        if threads and self._children():
            own = [frame for frame in threads[0] if not frame.file.startswith(("/", "<"))]
            checks = (expects_a_failure_before(frame.file, frame.line) for frame in own[:1])
            self._has_expected_a_failure = any(checks)
        self._report_with_stacks(ALL_STACKS_SIGNAL)

    def _report_with_stacks(self, stack_signal: int, guard: str = "") -> None:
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
        # The signal ends a native sleep. What the children then go on to do is not their fault.
        notes = self._files.new_notes()
        self._apply_all(note for note in notes if note.kind == "dump")
        self._report(guard)
        self._apply_all(note for note in notes if note.kind != "dump")

    def _report_before_failure(self, event: Failed) -> None:
        self._read()
        if not (self._children() or self._errors):
            return
        guard = ""
        if event.file and event.line:
            guard = guard_of(event.file, event.line)
            self._has_expected_a_failure = expects_a_failure_before(event.file, event.line)
        if any(map(GAVE_UP.search, (event.message, event.origin, guard))):
            self._report_with_stacks(OWN_STACK_SIGNAL, guard)
        else:
            self._report(guard)

    def _report(self, guard: str = "") -> None:
        listed = self._listed()
        if not (listed or self._errors):
            return
        failed = sum(one.has_failed for one in self._children())
        unlisted = self._unlisted + failed - sum(one.has_failed for one in listed)
        parents = {pid for one in listed for pid in one.ancestors}
        children = [one.as_child(self._ancestors(one), one.pid in parents) for one in listed]
        errors = list(self._errors)
        times = (self._last_started, monotonic())
        event = Children(self._process_index, children, errors, *times, unlisted, guard)
        self._emit(event._replace(has_expected_a_failure=self._has_expected_a_failure))

    def _forget(self) -> None:
        self._errors = []
        self._unlisted = 0
        self._has_expected_a_failure = False
        for pid, one in self._records.items():
            if one.is_over and one.has_failed and one.reaped is None:
                self._unreaped.add(pid)
        self._records = {pid: one for pid, one in self._records.items() if not one.is_over}
        for one in self._records.values():
            one.is_older = True
            one.errors = []
            one.dump = ""

    def _children(self) -> list[ChildRecord]:
        return [one for one in self._records.values() if not one.is_test]

    def _listed(self) -> list[ChildRecord]:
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

    def _ancestors(self, one: ChildRecord) -> list[int]:
        """A child knows them only as far as the nearest that has a record."""
        ancestors: list[int] = []
        while one.ancestors and one.ancestors[-1] not in ancestors:
            ancestors += one.ancestors
            one = self._records.get(ancestors[-1], one)
        tests = {pid for pid in ancestors if pid in self._records and self._records[pid].is_test}
        return [pid for pid in ancestors if pid not in tests]

    def _read(self) -> None:
        self._apply_all(self._files.new_notes())

    def _apply_all(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._apply(*note)

    def _apply(self, at: float, pid: int, kind: str, fields: Sequence[Any]) -> None:
        if kind == "event":
            self._emit(from_dict(json.loads(fields[0])))
        elif kind == "started":
            self._on_start(ChildRecord(pid, at, *fields))
        elif kind == "reaped":
            self._on_reaped(pid, at, *fields)
        elif kind == "stopped":
            self._record_of(fields[0], pid, at).is_stopped = True
        elif self._is_child(pid):
            self._records[pid].apply(kind, at, fields)
        elif kind == "raised" and fields[0] == "thread" and len(self._errors) < MAX_THREAD_ERRORS:
            self._errors.append(raised(at, *fields))

    def _is_child(self, pid: int) -> bool:
        return pid in self._records and not self._records[pid].is_test

    def _on_start(self, one: ChildRecord) -> None:
        parent = self._records.get(one.ancestors[-1]) if one.ancestors else None
        inherited = parent.rank_variables if parent and parent.name else self._own_variables
        for value, parents in zip(one.rank_variables, inherited):
            if value and value != parents and value.isdecimal():
                one.rank = int(value)
                break
        self._unreaped.discard(one.pid)
        # We may have read its parent's note first.
        earlier = self._records.pop(one.pid, None)
        if earlier and earlier.started > one.started:
            one.ended = earlier.reaped
            one.reaped = earlier.reaped
            one.was_awaited = earlier.was_awaited
            one.status = earlier.status
            one.is_stopped = earlier.is_stopped
        self._records[one.pid] = one
        if not parent:
            self._last_started = one.started

    def _on_reaped(self, parent: int, at: float, pid: int, *fields: Any) -> None:
        if pid in self._unreaped:
            self._unreaped.remove(pid)
            return
        earlier = self._records[pid].reaped if pid in self._records else None
        # Two threads may note one end. Later than that, the number has come round again.
        if earlier is not None and at > earlier + _SECONDS_BETWEEN_SWEEPS:
            del self._records[pid]
        self._record_of(pid, parent, at).apply("reaped", at, fields)

    def _record_of(self, pid: int, parent: int, at: float) -> ChildRecord:
        """Only its parent tells of a program that is not a watched Python."""
        if pid not in self._records:
            ancestors = [parent] if self._is_child(parent) else []
            self._records[pid] = ChildRecord(pid, at, ancestors=ancestors)
        return self._records[pid]
