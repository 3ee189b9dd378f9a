"""Follow the tests that a script runs itself. No barrier keeps its ranks in step."""

from __future__ import annotations

from .. import protocol
from ..spec import AttemptSpec

_END_OF_START_UP = (protocol.TestsFound, protocol.PythonEnded, protocol.Exited)


class ScriptWatch:
    """Knows which test each rank is in, and so who may be waiting for a rank that has failed.

    The watchdog has one, and gives it every event of a script with `observe`.
    """

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec
        # When a rank last began or finished a test. One that does so waits for nobody.
        self.last_progress = 0.0
        # The ranks whose Python has ended after it had started a library, and those that have one.
        self.left: set[int] = set()
        self._with_world: set[int] = set()
        # By process index: the test that it is in, and since when.
        self._running: dict[int, tuple[str, float]] = {}
        # By test: when it first failed, and on which processes it has.
        self._failures: dict[str, tuple[float, set[int]]] = {}
        # By process index: the time limit of one that is on its way to unittest's first test.
        self._starting: dict[int, float] = {}
        self._has_runner = bool(spec.junit)
        self._has_crashed = False

    def observe(self, event: protocol.Event, now: float) -> bool:
        """Return whether the event is about one of the script's tests."""
        self._follow_start_up(event, now)
        self._follow_worlds(event)
        if isinstance(event, protocol.Started) and event.test:
            if event.test != self._spec.script_name:
                self._running[event.process_index] = event.test, now
                self._has_runner = True
                self.last_progress = now
        elif isinstance(event, protocol.Failed) and event.test:
            # After a subtest's failure the test goes on.
            if event.phase != "subtest":
                self._note_failure(event.process_index, event.test, now)
        elif isinstance(event, protocol.Finished):
            self._running.pop(event.process_index, None)
            self.last_progress = now
            if event.outcome == "failed":
                self._note_failure(event.process_index, event.test, now)
        else:
            if isinstance(event, protocol.Exited):
                was_in_a_test = self._running.pop(event.process_index, None) is not None
                is_a_code = event.status in range(protocol.FIRST_SIGNAL_STATUS)
                self._has_crashed |= was_in_a_test or not is_a_code
            return False
        return True

    def is_past_grace(self, now: float) -> bool:
        """Say whether a rank is still in a test, long after another has failed it."""
        for index, (test, since) in self._running.items():
            if test in self._failures:
                failed_at, failed = self._failures[test]
                if index not in failed and now > max(failed_at, since) + self._spec.grace:
                    return True
        return False

    def start_of_timeout(self, process_index: int) -> float:
        """Each test has the whole timeout. A rank that is in none may wait for those that are."""
        _, since = self._running.get(process_index, ("", self.last_progress))
        return since

    def timeout_of(self, process_index: int) -> float:
        """A rank that is in no test may be waiting for one that is starting."""
        if process_index in self._running:
            return self._spec.timeout
        if process_index in self._starting:
            return self._starting[process_index]
        return max([self._spec.timeout, *self._starting.values()])

    def deadline_after(self, death: float) -> float:
        """Return the time until which the other ranks may go on after one has ended badly."""
        if self._has_runner and not self._has_crashed:
            # Its status may only say that a test failed, and the others have results to give.
            return max(death, self.last_progress) + self._spec.grace
        # A script's exception reaches us before its exit, which may come after a peer's.
        return death + self._spec.grace / 5

    def _follow_start_up(self, event: protocol.Event, now: float) -> None:
        spec = self._spec
        if isinstance(event, protocol.PythonStarted) and event.starts_unittest:
            # Only its text says so, and so it gets no less time than any other script.
            self._starting[event.process_index] = max(spec.startup_timeout, spec.timeout)
        elif isinstance(event, protocol.LoadingTests) and event.has_begun:
            self._starting[event.process_index] = spec.startup_timeout
            self.last_progress = now
        elif isinstance(event, protocol.LoadingTests):
            # A driver may go on to run the tests in other processes.
            self._starting[event.process_index] = max(spec.startup_timeout, spec.timeout)
            self.last_progress = now
        elif isinstance(event, _END_OF_START_UP) and event.process_index in self._starting:
            del self._starting[event.process_index]
            self.last_progress = now

    def _follow_worlds(self, event: protocol.Event) -> None:
        if isinstance(event, protocol.PythonStarted):
            self._with_world.discard(event.process_index)
            self.left.discard(event.process_index)
        elif isinstance(event, protocol.World):
            self._with_world.add(event.process_index)
        elif isinstance(event, protocol.PythonEnded) and event.process_index in self._with_world:
            self.left.add(event.process_index)

    def _note_failure(self, process_index: int, test: str, now: float) -> None:
        _, failed = self._failures.setdefault(test, (now, set()))
        failed.add(process_index)
