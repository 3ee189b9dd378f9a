"""Decide when processes may start a test, and when the attempt must give up on them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import protocol
from ..orders import AskBlocked, Halt
from ..process_events import HaltCause, Phase
from ..protocol import Event
from ..spec import AttemptSpec
from .deadlocks import DeadlockDetector, Parting
from .scripts import ScriptWatch

_MAX_EXIT_SECONDS = 60
# After one rank dies, the others get this long to show whether they die of the same cause.
_SETTLE_SECONDS = 0.5
# The events that show that a process is making progress.
_PROGRESS = (
    protocol.Launched,
    protocol.Collecting,
    protocol.Collected,
    protocol.Ready,
    protocol.Failed,
    protocol.Rerun,
    protocol.Finished,
    protocol.Exited,
)


@dataclass
class WatchedProcess:
    """The watchdog's record of one rank, one xdist worker, or the xdist controller."""

    index: int
    # The start of the current timeout: when the phase began, or the import of the latest file.
    since: float
    phase: Phase = "starting"
    next_test: str | None = None
    collected: list[str] | None = None
    # The collection that must be equal in all processes. For ranks it is sorted, because
    # parameters from a set may have another order in each.
    comparable_collection: list[str] | None = None
    # What has happened in the current test. Ranks are in step while theirs are equal.
    outcomes: list[str] = field(default_factory=list)
    # The start of the other ranks' grace.
    failed_at: float | None = None
    # The test goes on after its last failure, which was a subtest's or is followed by a rerun.
    continues_after_failure: bool = False
    died_at: float | None = None

    @property
    def is_importing(self) -> bool:
        """Say whether it has come to the barrier between the imports of two files."""
        return self.next_test == protocol.ORDER_BARRIER and self.collected is None

    def enter(self, phase: Phase, now: float) -> None:
        self.phase = phase
        self.since = now


class Watchdog:
    """Holds the barrier between tests and all the timeouts of one attempt.

    The coordinator makes one for each attempt, and gives it every event with `observe`. In each
    round of decisions it calls `release`, then `check`. It reports a halt that it has ordered with
    `note_halt`, and otherwise calls `ask_blocked`. It ends the attempt once `is_done` is true. An
    attempt without a halt ends with its launcher.

    The watchdog reads no clock: each call is given the time.
    """

    def __init__(self, spec: AttemptSpec, now: float) -> None:
        self._spec = spec
        self._test_processes = [WatchedProcess(index, now) for index in range(spec.test_processes)]
        self.processes = list(self._test_processes)
        # The xdist controller comes after its workers.
        self._controller_index = spec.workers
        if spec.workers:
            self.processes.append(WatchedProcess(spec.workers, now, "idle"))
        self._last_progress = now
        self._have_tests_begun = False
        # After a halt no test starts. Under xdist, the other workers finish their current test.
        self._has_halted = False
        self._is_out_of_step = False
        self._is_stuck_in_mismatch = False
        self._deadlock_detector = DeadlockDetector()
        self._script = ScriptWatch(spec) if spec.script else None

    def observe(self, event: Event, now: float) -> None:
        if self._script and self._script.observe(event, now):
            return
        if isinstance(event, protocol.LauncherStarted):
            # The time that services took to start does not count against the processes.
            self._last_progress = now
            for process in self.processes:
                process.since = now
        elif isinstance(event, protocol.Disconnected):
            if self._spec.script:
                # The Python process that failed has ended, and its wrapper may yet carry on.
                self.processes[event.process_index].failed_at = None
        elif isinstance(event, protocol.BlockedAnswer):
            self._deadlock_detector.observe(event, now)
        elif isinstance(event, _PROGRESS):
            self._last_progress = now
            self._advance(self.processes[event.process_index], event, now)

    def is_clean_exit(self, event: protocol.Exited) -> bool:
        process = self.processes[event.process_index]
        is_controller = process.index == self._controller_index
        may_exit = process.phase == "exiting" or bool(self._spec.script) or is_controller
        return event.status == 0 and may_exit and event.started

    def release(self, now: float) -> list[WatchedProcess]:
        """Return the processes that may leave the barrier, and record that they have left it."""
        if self._has_halted or any(process.died_at is not None for process in self.processes):
            return []
        if self._collections_differ() or self._stopped_by_exit_first():
            return []
        waiting = self._waiting()
        if self._spec.ranks and (len(waiting) < len(self._test_processes) or self._have_diverged()):
            return []
        # A rank with fewer files to import waits for the others' collections.
        waiting = [process for process in waiting if process.is_importing] or waiting
        for process in waiting:
            self._leave_barrier(process, now)
        self._deadlock_detector.reset()
        return waiting

    def common_test_order(self) -> list[str] | None:
        """Return rank 0's order of the tests, unless every rank has that already."""
        first = self._test_processes[0].collected
        if all(process.collected == first for process in self._test_processes):
            return None
        return first

    def check(self, now: float) -> Halt | None:
        """Return the order to give up on some processes, if there is a reason to."""
        return (
            self._check_deaths(now)
            or self._check_in_step()
            or self._check_grace(now)
            or self._check_deadlock()
            or self._check_timeouts(now)
        )

    def ask_blocked(self, now: float) -> AskBlocked | None:
        """Return the order, if one is due, that asks the ranks left behind if they can go on."""
        return self._deadlock_detector.next_round(self._parting(), now)

    def note_mismatch(self, is_stuck: bool) -> None:
        """Let ranks start no further test, since it would meet this one's collectives."""
        self._is_out_of_step = True
        self._is_stuck_in_mismatch = is_stuck and not self._spec.workers

    def note_halt(self, halt: Halt, now: float) -> None:
        self._has_halted = True
        for index, _ in halt.phases:
            self.processes[index].died_at = None
            self.processes[index].enter("exited", now)

    @property
    def is_done(self) -> bool:
        """Say whether there has been a halt, and no test is still running."""
        if not self._has_halted:
            return False
        return all(process.phase != "testing" for process in self._test_processes)

    def _leave_barrier(self, process: WatchedProcess, now: float) -> None:
        if process.next_test == protocol.ORDER_BARRIER and not process.is_importing:
            process.enter("idle", now)
            return
        process.outcomes = []
        process.failed_at = None
        process.continues_after_failure = False
        if process.is_importing:
            process.enter("starting", now)
            return
        self._have_tests_begun = True
        if process.next_test is None:
            process.enter("exiting", now)
        else:
            process.enter("testing", now)

    def _advance(self, process: WatchedProcess, event: Event, now: float) -> None:
        if isinstance(event, protocol.Launched) and self._spec.script:
            process.enter("testing", now)
        elif isinstance(event, protocol.Collecting):
            process.since = now
        elif isinstance(event, protocol.Collected):
            process.collected = event.tests
            process.comparable_collection = sorted(event.tests) if self._spec.ranks else event.tests
            process.enter("idle", now)
        elif isinstance(event, protocol.Ready):
            process.next_test = event.test
            process.enter("waiting", now)
        elif isinstance(event, protocol.Failed):
            process.outcomes.append(event.place)
            process.failed_at = process.failed_at or now
            process.continues_after_failure = event.phase == "subtest"
            self._cancel_grace_if_all_continue(process.outcomes)
        elif isinstance(event, protocol.Rerun):
            process.outcomes.append("rerun")
            process.continues_after_failure = True
            self._cancel_grace_if_all_continue(process.outcomes)
        elif isinstance(event, protocol.Finished):
            # A skip counts as a pass, since a test for one rank only skips on the others.
            outcome = "failed" if event.outcome == "failed" else "passed"
            process.outcomes.append(outcome)
            process.enter("idle", now)
        elif isinstance(event, protocol.Exited):
            process.died_at = None if event.clean else now
            process.enter("exited", now)

    def _cancel_grace_if_all_continue(self, outcomes: list[str]) -> None:
        """If all ranks go on after the same failure, none is left waiting for another."""
        for process in self._test_processes:
            if not process.continues_after_failure or process.outcomes != outcomes:
                return
        for process in self._test_processes:
            process.failed_at = None

    def _check_deaths(self, now: float) -> Halt | None:
        deaths = {
            process.index: process.died_at
            for process in self.processes
            if process.died_at is not None
        }
        if not deaths:
            return None
        if self._spec.workers and self._controller_index not in deaths:
            return _halt("crash", [self.processes[index] for index in deaths])
        is_any_busy = any(process.phase not in ("waiting", "exited") for process in self.processes)
        first = min(deaths.values())
        deadline = self._script.deadline_after(first) if self._script else first + _SETTLE_SECONDS
        if is_any_busy and now < deadline:
            return None
        return _halt("crash", self.processes)

    def _check_in_step(self) -> Halt | None:
        if self._has_halted:
            return None
        if self._collections_differ():
            return _halt("mismatch", self.processes)
        are_all_waiting = all(process.phase == "waiting" for process in self._test_processes)
        if self._spec.ranks and are_all_waiting and self._have_diverged():
            # A collective that one rank skipped would pair with the next test's.
            return _halt("diverged", self.processes)
        stopped = self._stopped_by_exit_first()
        if not stopped or (self._spec.ranks and not are_all_waiting):
            return None
        if self._spec.workers:
            return _halt("diverged", stopped)
        return _halt("diverged", self.processes)

    def _check_grace(self, now: float) -> Halt | None:
        failed_at = [
            process.failed_at for process in self.processes if process.failed_at is not None
        ]
        has_peers = (self._spec.ranks or 0) > 1
        last_progress = self._script.last_progress if self._script else 0
        is_past_grace = failed_at and now > max(min(failed_at), last_progress) + self._spec.grace
        if has_peers and (is_past_grace or (self._script and self._script.is_past_grace(now))):
            return _halt("blocked", self.processes, self._spec.grace)
        return None

    def _check_deadlock(self) -> Halt | None:
        if self._is_stuck_in_mismatch:
            detail = f"{self._spec.grace:g} s after a call that differs"
            return _halt("blocked", self.processes, detail=detail)
        parting = self._parting()
        if not parting or not self._deadlock_detector.is_deadlocked(parting):
            return None
        if all(process.failed_at is None for process in self.processes):
            phases = [(index, self.processes[index].phase) for index in parting.remaining]
            # A script's rank that has left is still there, in MPI_Finalize.
            phase: Phase = "idle" if self._script else "waiting"
            phases += [(index, phase) for index in self._deadlock_detector.awaited]
            return Halt("left", sorted(phases))
        detail = "in a collective that a failed rank will not join"
        return _halt("blocked", self.processes, detail=detail)

    def _check_timeouts(self, now: float) -> Halt | None:
        exit_timeout = min(self._spec.startup_timeout, _MAX_EXIT_SECONDS)
        timeouts: dict[Phase, float] = {
            "starting": self._spec.startup_timeout,
            "testing": self._spec.timeout,
        }
        # xdist keeps a worker that has run out of tests until the last worker has finished.
        if not self._spec.workers:
            timeouts["exiting"] = exit_timeout
        busy = [process for process in self.processes if process.phase in timeouts]
        for process in busy:
            timeout = timeouts[process.phase]
            since = process.since
            if self._script:
                if process.phase == "testing":
                    timeout = self._script.timeout_of(process.index)
                since = max(since, self._script.start_of_timeout(process.index))
            if now > since + timeout:
                if self._spec.workers and process.phase == "testing":
                    return _halt("timeout", [process], timeout)
                return _halt("timeout", self.processes, timeout)
        # No process is busy, so the launcher, xdist or a plugin is stuck.
        if not busy and now > self._last_progress + exit_timeout:
            return _halt("timeout", self.processes, exit_timeout)
        return None

    def _waiting(self) -> list[WatchedProcess]:
        return [process for process in self._test_processes if process.phase == "waiting"]

    def _stopped_by_exit_first(self) -> list[WatchedProcess]:
        """With -x, return the processes that have failed, and would now start another test."""
        if not self._spec.exit_first:
            return []
        failed = [process for process in self._waiting() if "failed" in process.outcomes]
        return [process for process in failed if process.next_test is not None]

    def _parting(self) -> Parting | None:
        """Return the ranks that are through with a test and those that are not, if both exist."""
        if not self._spec.ranks:
            return None
        if self._script:
            left = [self.processes[index] for index in sorted(self._script.left)]
        else:
            # Until its teardown is over, a rank may yet join a collective.
            left = self._waiting()
        if not 0 < len(left) < self._spec.ranks:
            return None
        has_failed = any(process.failed_at is not None for process in left)
        if not (has_failed or self._have_tests_begun or self._script):
            return None
        gone = frozenset(process.index for process in left)
        return Parting(gone, self._spec.ranks, has_failed, can_ask_all=not self._script)

    def _collections_differ(self) -> bool:
        if self._have_tests_begun:
            return False
        collections = [process.comparable_collection for process in self._test_processes]
        if None in collections:
            return False
        return any(collection != collections[0] for collection in collections)

    def _have_diverged(self) -> bool:
        if self._is_out_of_step:
            return True
        first = self._test_processes[0]
        for process in self._test_processes:
            if process.next_test != first.next_test:
                return True
            is_in_a_step = self._have_tests_begun or process.is_importing
            if is_in_a_step and process.outcomes != first.outcomes:
                return True
        return False


def _halt(
    cause: HaltCause, processes: list[WatchedProcess], seconds: float = 0, detail: str = ""
) -> Halt:
    phases = [(process.index, process.phase) for process in processes]
    return Halt(cause, phases, seconds, detail)
