"""Follow the collectives of an attempt's processes, and report the first that differ."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Callable, Sequence

from .. import call_records as records
from .. import check_events, process_events, protocol
from ..check_events import CallsCompared, FlightRecord, Mismatched
from ..protocol import Event
from ..spec import AttemptSpec
from .call_groups import Caller, CallGroup, Ending, Made
from .callers import Held, Member, Process, World, Worlds
from .flight_records import mismatches_in

# A call that has not returned by then is compared without waiting for the error that it may raise.
_HOLD_SECONDS = 1
_RUN_AGAIN = "A plugin ran the test again, and the calls after its first failure were not compared"


@dataclass
class _Seen:
    """What has been seen of one test."""

    calls: Counter[tuple[World, int]] = field(default_factory=Counter)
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
        self._processes: dict[int, dict[int, Process]] = defaultdict(dict)
        self._worlds = Worlds()
        self._holding: dict[Process, None] = {}
        self._unpaired: dict[CallGroup, None] = {}
        self._is_review_due = False
        self._seen: dict[str | None, _Seen] = defaultdict(_Seen)
        # The process indexes that have had a failure in their last test.
        self._failed: set[int] = set()
        self._flight_records: list[FlightRecord] = []
        self._mismatched_tests: set[str | None] = set()
        # The processes whose last call differs from another's, each with when it made that.
        self._suspects: dict[Process, float] = {}

    def observe(self, event: Event, now: float) -> None:
        self._now = now
        if isinstance(event, protocol.Started):
            self._on_start(event)
        elif isinstance(event, check_events.Calls):
            self._on_calls(event)
        elif isinstance(event, FlightRecord):
            self._flight_records.append(event)
        elif isinstance(event, process_events.Halted):
            self._on_halt(event)
        elif isinstance(event, protocol.Finished):
            self._on_finish(event)
        elif isinstance(event, protocol.Ended):
            self._on_end()
        elif isinstance(event, protocol.Failed):
            self._on_failure(event.process_index)
        elif isinstance(event, protocol.Rerun):
            self._on_rerun(event.process_index)
        else:
            self._on_ending(event)

    def review(self, now: float) -> None:
        for process in list(self._holding):
            # A monitored barrier is there to raise an error when a rank does not come.
            may_raise = process.held[-1].made.call.name == "monitored_barrier"
            if now > process.heard_at + _HOLD_SECONDS and not may_raise:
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

    def _on_calls(self, event: check_events.Calls) -> None:
        # By line, what a repeat of its call adds to which list. Most calls are such repeats.
        repeats: dict[int, tuple[list[Held], Held]] = {}
        for number in event.order:
            if repeat := repeats.get(number):
                repeat[0].append(repeat[1])
                continue
            (index, pid), record = records.from_line(event.lines[number])
            process = self._processes[index].get(pid)
            if not isinstance(record, records.Call):
                repeats.clear()
                self._on_record(index, pid, record)
            elif process and self._on_call(process, record):
                repeats[number] = process.held, process.held[-1]
        for process in list(self._holding):
            self._release(process, kept=1)

    def _on_call(self, process: Process, call: records.Call) -> bool:
        """Say whether the call is now the last that is held."""
        process.heard_at = self._now
        member = process.members.get((call.library, call.group))
        if not member or process.has_failed:
            return False
        made = Made(call, self._tests.get(process.process_index), process.finished)
        if call.is_expected:
            member.expected = made
            return False
        process.held.append(Held(member, made))
        self._holding[process] = None
        return True

    def _on_record(self, index: int, pid: int, record: records.Record) -> None:
        process = self._processes[index].get(pid)
        if isinstance(record, records.Broken):
            self._seen[self._tests.get(index)].gap = f"a hook failed with {record.reason}"
        elif isinstance(record, records.Joined):
            self._join(index, pid, record)
        elif not process:
            return
        elif isinstance(record, records.Rested):
            self._on_rest(process, record)
        elif isinstance(record, records.Entered):
            self._enter(process, record)
        elif member := process.members.get((record.library, record.group)):
            process.heard_at = self._now
            if isinstance(record, records.Freed):
                del process.members[record.library, record.group]
            elif isinstance(record, records.Withdrawn):
                member.expected = None
            elif isinstance(record, records.Raised) and not process.has_failed:
                self._on_raise(process, member, record)

    def _join(self, index: int, pid: int, joined: records.Joined) -> None:
        process = self._processes[index].get(pid)
        if not process or process.due_exit:
            process = self._processes[index][pid] = Process(index, joined.is_child)
        self._release(process)
        process.worlds[joined.library] = self._worlds.join(joined), joined.rank

    def _on_rest(self, process: Process, rested: records.Rested) -> None:
        self._release(process)
        if not rested.is_exiting:
            process.is_done = rested.is_done
        elif process.is_child:
            process.due_exit = "done" if rested.is_done else "failed"

    def _enter(self, process: Process, entered: records.Entered) -> None:
        if entered.library not in process.worlds:
            return
        world, rank = process.worlds[entered.library]
        make = partial(CallGroup, entered.title, entered.size, self._on_mismatch, self._on_doubt)
        group = world.enter(entered.group, rank, process, make)
        process.members[entered.library, entered.group] = Member(world, rank, group)

    def _on_raise(self, process: Process, member: Member, raised: records.Raised) -> None:
        self._release(process, kept=1)
        if not process.held or process.held[0].member is not member:
            member.group.lose_track(self._tests.get(process.process_index))
            return
        made = process.held[0].made
        made = replace(made, raised="library" if raised.is_from_library else "argument")
        process.held[0] = Held(member, made)

    def _release(self, process: Process, kept: int = 0) -> None:
        """Give the held calls to their groups, but for the last `kept`."""
        count = len(process.held) - kept
        if count <= 0:
            return
        released = process.held[:count]
        del process.held[:count]
        if not kept:
            del self._holding[process]
        for (member, test), run in groupby(released, attrgetter("member", "made.test")):
            calls = [held.made for held in run]
            self._seen[test].calls[member.world, member.rank] += len(calls)
            member.group.add(member.rank, calls)
            self._unpaired[member.group] = None
        self._is_review_due = True

    def _release_all(self, process: Process) -> None:
        """The process will write no more, so it is in any call that native code was to make."""
        for member in process.members.values():
            if member.expected:
                process.held.append(Held(member, member.expected))
                self._holding[process] = None
                member.expected = None
        self._release(process)

    def _on_start(self, event: protocol.Started) -> None:
        index = event.process_index
        test = None if event.test == self._spec.script_name else event.test
        self._tests[index] = self._last_tests[index] = test
        self._failed.discard(index)
        for process in self._processes[index].values():
            process.is_done = False
            process.endings.pop(test, None)

    def _on_finish(self, event: protocol.Finished) -> None:
        index = event.process_index
        self._tests[index] = None
        has_failed = event.outcome == "failed" or event.xfailed
        self._settle_exits(index)
        for process in self._processes[index].values():
            self._release(process)
            process.finished += 1
            if process.has_failed or has_failed:
                process.endings[event.test] = "failed", process.finished
            elif not process.is_child:
                ending: Ending = "done" if process.is_done else "busy"
                process.endings[event.test] = ending, process.finished
            process.has_failed = False
        self._is_review_due = True

    def _on_failure(self, index: int) -> None:
        self._failed.add(index)
        for process in self._own_processes(index):
            self._release(process)
            process.has_failed = True

    def _on_rerun(self, index: int) -> None:
        """The test may yet pass, and must not then seem to have been compared to its end."""
        self._on_failure(index)
        if self._own_processes(index):
            self._on_doubt(self._tests.get(index), _RUN_AGAIN, is_gap=False)

    def _on_ending(self, event: Event) -> None:
        """Note what tells how a process is getting on."""
        if isinstance(event, process_events.Children):
            for child in event.children:
                process = self._processes[event.process_index].get(child.pid)
                # It may have caught an error, told its parent, and then exited with 0.
                if process and (child.status or (child.errors and process.due_exit)):
                    process.due_exit = "failed"
        elif isinstance(event, protocol.PythonEnded):
            if process := self._processes[event.process_index].get(event.pid):
                is_well = event.ending == "well" and not process.has_failed
                process.due_exit = "done" if is_well else "failed"
        elif isinstance(event, protocol.Exited):
            for process in self._own_processes(event.process_index):
                is_well = event.clean and not process.has_failed
                process.due_exit = process.due_exit or ("done" if is_well else "failed")
            self._settle_exits(event.process_index)

    def _own_processes(self, index: int) -> list[Process]:
        return [process for process in self._processes[index].values() if not process.is_child]

    def _settle_exits(self, index: int) -> None:
        """Call it when it is known how the processes that have begun to exit got on."""
        processes = self._processes[index]
        for pid, process in list(processes.items()):
            if process.due_exit:
                self._release_all(process)
                process.exit = process.due_exit
                del processes[pid]
                self._is_review_due = True

    def _on_halt(self, event: process_events.Halted) -> None:
        halted = [state.process_index for state in event.processes]
        for index in halted:
            self._settle_exits(index)
            for process in self._processes[index].values():
                self._release_all(process)
        self._review(is_final=not self._spec.workers)
        for group in list(self._unpaired):
            # The other workers go on with their tests.
            if all(caller.process_index in halted for caller in group.callers.values()):
                group.review(is_final=True)
        through = [state.process_index for state in event.processes if state.phase == "waiting"]
        # What a process calls or leaves out after a failure only follows from that.
        sound = [one for one in self._flight_records if one.process_index not in self._failed]
        for found in mismatches_in(sound, self._last_tests, through):
            self._on_mismatch(found)
        self._flight_records = []
        self._suspects = {}

    def _on_end(self) -> None:
        for index in list(self._processes):
            self._settle_exits(index)
            for process in self._processes[index].values():
                self._release_all(process)
        self._review(is_final=True)
        for test, seen in self._seen.items():
            ranks: set[int] = set()
            absent: set[int] = set()
            for world in {world for world, _ in seen.calls}:
                ranks |= world.ranks
                absent |= set(range(world.size)) - world.ranks
            most = max(seen.calls.values(), default=0)
            compared = CallsCompared(
                test, most, sorted(ranks), sorted(absent), seen.gap, seen.notice
            )
            self._publish(compared)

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
            assert isinstance(caller, Process)
            if not caller.held:
                self._suspects[caller] = caller.heard_at

    def _on_doubt(self, test: str | None, reason: str, is_gap: bool) -> None:
        if is_gap:
            self._seen[test].gap = reason
        else:
            self._seen[test].notice = reason
