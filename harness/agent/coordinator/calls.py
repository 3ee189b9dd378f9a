"""Follow the collectives of an attempt's processes, and report the first that differ."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Callable, Sequence

from .. import call_records as records
from .. import protocol
from ..protocol import CallsCompared, Event, FlightRecord, Mismatched
from ..spec import AttemptSpec
from .call_groups import Caller, CallGroup, Ending, Made
from .flight_records import mismatches_in

# A call that has not returned by then is compared without waiting for the error that it may raise.
_HOLD_SECONDS = 1


@dataclass(eq=False)
class _World:
    size: int
    ranks: set[int] = field(default_factory=set)
    groups: dict[str, CallGroup] = field(default_factory=dict)


@dataclass(eq=False)
class _Process(Caller):
    # By library: its world, and its rank there.
    worlds: dict[str, tuple[_World, int]] = field(default_factory=dict)
    # Its last call, which is held back since it may yet raise an error or be withdrawn.
    held: tuple[CallGroup, int, Made] | None = None
    heard_at: float = 0
    # It has said that it is through with its test, and has no thread at work.
    is_done: bool = False
    # How it has begun to exit. Its last clean-up may yet make calls.
    due_exit: Ending | None = None
    # What it calls after a failure only follows from that.
    has_failed: bool = False


@dataclass
class _Seen:
    """What has been seen of one test."""

    calls: Counter[tuple[_World, int]] = field(default_factory=Counter)
    gap: str = ""
    notice: str = ""


class CallWatch:
    """The coordinator has one for its attempt, and gives it every event before it passes that on.

    It calls `review` before it lets any test start. What is found goes to `publish`: each mismatch
    as soon as it is certain, and at the end what was compared in each test.
    """

    def __init__(self, spec: AttemptSpec, publish: Callable[[Event], None]) -> None:
        # The ranks' next calls would meet those that were left over.
        self.is_out_of_step = False
        self._spec = spec
        self._publish = publish
        self._now = 0.0
        # By process index: its current test, the last that it began, and its processes by pid.
        self._tests: dict[int, str | None] = {}
        self._last_tests: dict[int, str | None] = {}
        self._processes: dict[int, dict[int, _Process]] = defaultdict(dict)
        # By library, name and size: the worlds that some rank has yet to join, from the earliest.
        self._forming: dict[object, list[_World]] = defaultdict(list)
        self._holding: set[_Process] = set()
        self._unpaired: dict[CallGroup, None] = {}
        self._is_review_due = False
        self._seen: dict[str | None, _Seen] = defaultdict(_Seen)
        self._flight_records: list[FlightRecord] = []
        self._mismatched_tests: set[str | None] = set()
        # The processes whose last call differs from another's, each with when it made that.
        self._suspects: dict[_Process, float] = {}

    def observe(self, event: Event, now: float) -> None:
        self._now = now
        if isinstance(event, protocol.Started):
            self._on_start(event)
        elif isinstance(event, protocol.Calls):
            self._on_calls(event)
        elif isinstance(event, FlightRecord):
            self._flight_records.append(event)
        elif isinstance(event, protocol.Halted):
            self._on_halt(event)
        elif isinstance(event, protocol.Finished):
            self._on_finish(event)
        elif isinstance(event, protocol.Ended):
            self._on_end()
        elif self._processes:
            self._on_ending(event)

    def review(self, now: float) -> None:
        for process in list(self._holding):
            assert process.held
            call = process.held[2].call
            # A monitored barrier is there to raise an error when a rank does not come.
            may_change = call.is_expected or call.name == "monitored_barrier"
            if now > process.heard_at + _HOLD_SECONDS and not may_change:
                self._release(process)
        if self._is_review_due:
            self._review(is_final=False)

    def is_stuck(self, now: float) -> bool:
        """Say whether a process has been in a call that differs for the whole grace."""
        for process, heard_at in list(self._suspects.items()):
            if process.heard_at != heard_at or process.is_done or process.due_exit:
                del self._suspects[process]
            elif now > heard_at + self._spec.grace:
                return True
        return False

    def _on_calls(self, event: protocol.Calls) -> None:
        parsed = [records.from_line(line) for line in event.lines]
        for number in event.order:
            (index, pid), record = parsed[number]
            process = self._processes[index].get(pid)
            if isinstance(record, records.Broken):
                self._seen[self._tests.get(index)].gap = f"a hook failed with {record.reason}"
            elif isinstance(record, records.Joined):
                self._join(index, pid, record)
            elif not process:
                continue
            elif isinstance(record, records.Rested):
                self._on_rest(process, record)
            else:
                process.heard_at = self._now
                self._on_record(process, record)

    def _join(self, index: int, pid: int, joined: records.Joined) -> None:
        process = self._processes[index].get(pid)
        if not process or process.due_exit:
            process = self._processes[index][pid] = _Process(index, joined.is_child)
        self._release(process)
        # Tests often make one world after another under the same name.
        forming = self._forming[joined.library, joined.world, joined.size]
        world = next((one for one in forming if joined.rank not in one.ranks), None)
        if not world:
            world = _World(joined.size)
            forming.append(world)
        world.ranks.add(joined.rank)
        if len(world.ranks) == world.size:
            forming.remove(world)
        process.worlds[joined.library] = world, joined.rank

    def _on_rest(self, process: _Process, rested: records.Rested) -> None:
        self._release(process)
        if not rested.is_exiting:
            process.is_done = rested.is_done
        elif process.is_child:
            process.due_exit = "done" if rested.is_done else "failed"

    def _on_record(self, process: _Process, record: records.OfGroup) -> None:
        world, rank = process.worlds[record.library]
        if isinstance(record, records.Entered) and record.group not in world.groups:
            group = CallGroup(record.title, record.size, self._on_mismatch, self._on_doubt)
            world.groups[record.group] = group
        group = world.groups[record.group]
        test = self._tests.get(process.process_index)
        if isinstance(record, records.Entered):
            group.callers[rank] = process
        elif isinstance(record, records.Freed):
            group.freed += 1
            if group.freed == group.size:
                del world.groups[record.group]
        elif isinstance(record, records.Call):
            self._seen[test].calls[world, rank] += not record.is_expected
            self._release(process)
            if not process.has_failed:
                process.held = group, rank, Made(record, test, process.finished)
                self._holding.add(process)
        elif not process.has_failed:
            self._amend(process, group, record)

    def _amend(
        self, process: _Process, group: CallGroup, record: records.Withdrawn | records.Raised
    ) -> None:
        if not process.held or process.held[0] is not group:
            group.lose_track(self._tests.get(process.process_index))
        elif isinstance(record, records.Withdrawn):
            process.held = None
            self._holding.remove(process)
        else:
            _, rank, made = process.held
            made = made._replace(raised="library" if record.is_from_library else "argument")
            process.held = group, rank, made

    def _release(self, process: _Process) -> None:
        if not process.held:
            return
        group, rank, made = process.held
        process.held = None
        self._holding.remove(process)
        group.add(rank, made)
        self._unpaired[group] = None
        self._is_review_due = True

    def _on_start(self, event: protocol.Started) -> None:
        index = event.process_index
        test = None if event.test == self._spec.script_name else event.test
        self._tests[index] = self._last_tests[index] = test
        for process in self._processes.get(index, {}).values():
            process.is_done = False
            process.endings.pop(test, None)
            # Only a script's ranks can be in different tests.
            if not self._spec.script:
                process.endings.clear()

    def _on_finish(self, event: protocol.Finished) -> None:
        index = event.process_index
        self._tests[index] = None
        if index not in self._processes:
            return
        has_failed = event.outcome == "failed" or event.xfailed
        self._settle_exits(index)
        for process in self._processes[index].values():
            self._release(process)
            process.finished += 1
            if process.has_failed or has_failed:
                process.endings[event.test] = "failed", process.finished
            elif not process.is_child and process.is_done:
                process.endings[event.test] = "done", process.finished
            process.has_failed = False
        self._is_review_due = True

    def _on_ending(self, event: Event) -> None:
        """Note what tells how a process is getting on."""
        if isinstance(event, protocol.Children):
            for child in event.children:
                process = self._processes[event.process_index].get(child.pid)
                # It may have caught an error, told its parent, and then exited with 0.
                if process and (child.status or (child.errors and process.due_exit)):
                    process.due_exit = "failed"
        elif isinstance(event, (protocol.Failed, protocol.Rerun)):
            for process in self._own_processes(event.process_index):
                self._release(process)
                process.has_failed = True
        elif isinstance(event, protocol.PythonEnded):
            if process := self._processes[event.process_index].get(event.pid):
                is_well = event.ending == "well" and not process.has_failed
                process.due_exit = "done" if is_well else "failed"
        elif isinstance(event, protocol.Exited):
            for process in self._own_processes(event.process_index):
                is_well = event.clean and not process.has_failed
                process.due_exit = process.due_exit or ("done" if is_well else "failed")
            self._settle_exits(event.process_index)

    def _own_processes(self, index: int) -> list[_Process]:
        return [process for process in self._processes[index].values() if not process.is_child]

    def _settle_exits(self, index: int) -> None:
        """Call it when it is known how the processes that have begun to exit got on."""
        processes = self._processes[index]
        for pid, process in list(processes.items()):
            if process.due_exit:
                self._release(process)
                process.exit = process.due_exit
                del processes[pid]
                self._is_review_due = True

    def _on_halt(self, event: protocol.Halted) -> None:
        halted = [state.process_index for state in event.processes]
        for index in halted:
            self._settle_exits(index)
            for process in self._processes[index].values():
                self._release(process)
        self._review(is_final=not self._spec.workers)
        for group in list(self._unpaired):
            # The other workers go on with their tests.
            if all(caller.process_index in halted for caller in group.callers.values()):
                group.review(is_final=True)
        through = [state.process_index for state in event.processes if state.phase == "waiting"]
        for found in mismatches_in(self._flight_records, self._last_tests, through):
            self._on_mismatch(found)
        self._flight_records = []
        self._suspects = {}

    def _on_end(self) -> None:
        for index in list(self._processes):
            self._settle_exits(index)
        for process in list(self._holding):
            self._release(process)
        self._review(is_final=True)
        for test, seen in self._seen.items():
            ranks: set[int] = set()
            absent: set[int] = set()
            for world in {world for world, _ in seen.calls}:
                ranks |= world.ranks
                absent |= set(range(world.size)) - world.ranks
            most = max(seen.calls.values(), default=0)
            compared = CallsCompared(test, most, sorted(ranks), sorted(absent), "", "")
            self._publish(compared._replace(gap=seen.gap, notice=seen.notice))

    def _review(self, is_final: bool) -> None:
        self._is_review_due = False
        for group in list(self._unpaired):
            group.review(is_final)
            if not group.has_unpaired_calls:
                del self._unpaired[group]

    def _on_mismatch(self, found: Mismatched, waiting: Sequence[Caller] = ()) -> None:
        # What else differs in the test follows from the first.
        if found.test in self._mismatched_tests:
            return
        self._publish(found)
        if found.counts == "if failed":
            return
        self._mismatched_tests.add(found.test)
        self.is_out_of_step = True
        for caller in waiting:
            assert isinstance(caller, _Process)
            if not caller.held:
                self._suspects[caller] = caller.heard_at

    def _on_doubt(self, test: str | None, reason: str, is_gap: bool) -> None:
        if is_gap:
            self._seen[test].gap = reason
        else:
            self._seen[test].notice = reason
