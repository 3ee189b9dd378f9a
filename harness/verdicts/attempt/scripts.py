"""Fold the events of a script's attempt into runs: its own, and those of the tests that it ran."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from harness.agent import protocol
from harness.agent.spec import AttemptSpec
from harness.diagnosis import cause_of, diagnose_exception
from harness.results import names
from harness.results.outcomes import Run
from harness.util.text import printable
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.pythons import Pythons
from harness.verdicts.attempt.recorder import LOST_NODE, AttemptRecorder
from harness.verdicts.attempt.tolerated import ToleratedErrors
from harness.verdicts.job.rules import missing_lines

_SYSTEM_EXIT = re.compile(r"SystemExit: (.*)", re.DOTALL)
_STATUSES = set(range(1, protocol.FIRST_SIGNAL_STATUS))
# unittest's from Python 3.12.
_NO_TESTS_STATUS = 5
_NEVER_STARTED = "It ended without starting unittest, which another rank ran"
_NO_TESTS_ADVICE = (
    "Check the command's patterns and folders, that unittest finds tests there, and that nothing "
    "exits before them. If the command rightly runs none, give the suite a `must_print`."
)
_REST_ADVICE = (
    "Fix the failure, or make each run of unittest the last command of its own variant. Or put "
    "`|| rc=1` after each run and after nothing else, and end the script with `exit $rc`."
)
_UNFINISHED = "The test's process ended before the test did, and the command exited with code 0"
_LEFT_BEHIND_ADVICE = (
    "Another rank had ended with failed tests. See where this one is, or raise the suite's `grace`."
)
_OUT_OF_STEP_ADVICE = (
    "Fix the earlier failure first. A rank that fails a test leaves out its remaining collectives, "
    "and the ranks are then out of step."
)
_UNFINISHED_ADVICE = "Find where the test exits or is killed. Read its last output."

_OF_A_PYTHON = (
    protocol.PythonStarted,
    protocol.PythonEnded,
    protocol.LoadingTests,
    protocol.TestsFound,
    protocol.Finished,
)

_Ending = tuple[Process, Fault]


@dataclass
class WrittenFile:
    """A file that a glob of the suite's `junit` matched."""

    glob: str
    name: str
    owner: int | None
    problem: str
    content: bytearray


@dataclass(frozen=True)
class Written:
    """What an attempt's JUnit files hold."""

    runs: dict[str, list[Run]] = field(default_factory=dict)
    # One for each file that is missing or does not count.
    problems: list[Run] = field(default_factory=list)


@dataclass(frozen=True)
class ScriptRuns:
    """All that one attempt of a script has shown."""

    # By test. Under the script's own name is what happened outside its tests.
    runs: dict[str, list[Run]]
    # It ran unittest, or is to write JUnit files.
    has_runner: bool = False
    # The tests that were due, and that some process did not get to the end of.
    unreached: tuple[str, ...] = ()
    # The tests in which it crashed, hung or exited, or at whose failure it stopped.
    fatal: tuple[str, ...] = ()


class ScriptRecorder(AttemptRecorder):
    """Records an attempt of a suite's `command`.

    No barrier keeps the ranks in step, and several Pythons may report for one rank. So each event
    counts for the test that it names. How a process ended is judged only by `conclude`, which is
    called once, after the attempt, when it is known whether failed tests explain it.
    """

    def __init__(self, number: int, spec: AttemptSpec) -> None:
        super().__init__(number, spec)
        self.files: list[WrittenFile] = []
        # By node, the file that it is in the middle of sending.
        self._arriving: dict[int, bytearray] = defaultdict(bytearray)
        # The tests that each process was to run, once it has started unittest.
        self._due: dict[int, dict[str, None]] = {}
        # By process index and test: how many are running, and their faults so far.
        self._running: Counter[tuple[int, str]] = Counter()
        self._faults: dict[tuple[int, str], list[Fault]] = {}
        # By process index: its failed tests, and the failures in them.
        self._failed_tests: Counter[int] = Counter()
        self._failures: Counter[int] = Counter()
        self._first_failed: str | None = None
        # The faults that ended the processes, which wait for `conclude`.
        self._endings: list[_Ending] = []
        self._fatal: dict[str, None] = {}
        self._pythons = [Pythons() for _ in self._processes]
        self._tolerated = ToleratedErrors(self._processes)
        # By process index and test, which several Pythons may have: the runs that are still owed,
        # and why any of the others skipped.
        self._owed: Counter[tuple[int, str]] = Counter()
        self._skips: dict[tuple[int, str], dict[str, None]] = {}
        self._passed: set[tuple[int, str]] = set()
        self._failed_aside: list[protocol.FailedAside] = []

    def feed(self, stamped: protocol.Stamped) -> None:
        super().feed(stamped)
        event = stamped.event
        self._tolerated.observe(event)
        if isinstance(event, _OF_A_PYTHON):
            self._pythons[event.process_index].observe(event)
        if isinstance(event, protocol.TestsFound):
            self._due.setdefault(event.process_index, {}).update(dict.fromkeys(event.tests))
            self._owed.update((event.process_index, test) for test in event.tests)
        elif isinstance(event, protocol.FailedAside):
            self._failed_aside.append(event)
        elif isinstance(event, protocol.JunitPiece):
            self._arriving[stamped.node] += base64.b64decode(event.content)
            if event.is_last:
                content = self._arriving.pop(stamped.node)
                file = WrittenFile(event.glob, event.name, event.owner, event.problem, content)
                self.files.append(file)

    def conclude(self, written: Written) -> ScriptRuns:
        if self.halted_by == LOST_NODE:
            return ScriptRuns({}, has_runner=True)
        self._add_failures_missing_from(written)
        without_tests = self._runs_without_tests()
        explained = self._explained_statuses(written)
        if without_tests and self._due:
            explained.add(_NO_TESTS_STATUS)
        is_cut_short = self._judge_endings(explained) or not self.ended
        if not is_cut_short:
            self._require_lines()
        self._judge_checks()
        self._add_measurements()
        for test in self.runs.by_test():
            self.runs.settle(test)
        runs = {**written.runs, **self.runs.by_test()}
        if without_tests and not is_cut_short:
            runs[names.in_script(self._start_up, names.NO_TESTS)] = without_tests
        # A command that was cut short has not written its files, and that is no second fault.
        if written.problems and not is_cut_short:
            runs[names.in_script(self._start_up, names.JUNIT)] = written.problems
        unreached = tuple(self._unreached())
        for test in unreached:
            runs.pop(test, None)
        if unreached and self._first_failed and not self._fatal:
            self._fatal[self._first_failed] = None
        if doubts := self._doubts(runs):
            runs[names.in_script(self._start_up, names.REST)] = doubts
        has_runner = bool(self._due or self._spec.junit or (without_tests and not is_cut_short))
        return ScriptRuns(runs, has_runner, unreached, tuple(self._fatal))

    def _on_start(self, event: protocol.Started) -> None:
        super()._on_start(event)
        if event.test and event.test != self._start_up:
            key = event.process_index, event.test
            self._due.setdefault(event.process_index, {})[event.test] = None
            self._running[key] += 1
            self._processes[event.process_index].faults = self._faults.setdefault(key, [])

    def _on_failure(self, event: protocol.Failed) -> None:
        process = self._processes[event.process_index]
        of_subject = process.faults
        if event.test:
            self._failures[process.index] += event.phase != "early"
            self._first_failed = self._first_failed or event.test
            process.faults = self._faults.setdefault((process.index, event.test), [])
        super()._on_failure(event)
        process.faults = of_subject

    def _on_finish(self, event: protocol.Finished) -> None:
        process = self._processes[event.process_index]
        key = process.index, event.test
        if event.outcome == "failed":
            self._failed_tests[process.index] += 1
            self.runs.add_failed(event.test, process, self._faults[key], event.duration)
        else:
            self.runs.add_finished(process, self._with_earlier_runs(event))
        self._owed[key] -= 1
        self._running[key] -= 1
        if self._running[key] <= 0:
            del self._running[key]
            self._faults.pop(key, None)

    def _with_earlier_runs(self, event: protocol.Finished) -> protocol.Finished:
        """Keep the skips of all the Pythons that have one test, so that `skips` judges them."""
        key = event.process_index, event.test
        if event.outcome == "passed":
            self._passed.add(key)
        reasons = self._skips.get(key, {}) | dict.fromkeys(event.skipped_subtests)
        is_first = not self.runs.has_run(event.test, event.process_index)
        if event.outcome == "skipped":
            reasons[event.reason] = None
        if reasons:
            self._skips[key] = reasons
        if is_first:
            return event
        if key in self._passed:
            event = event._replace(outcome="passed", reason="", xfailed=False)
        return event._replace(skipped_subtests=list(reasons))

    def _on_measurement(self, event: protocol.Measured) -> None:
        """The numbers are the script's, whichever test printed them."""
        numbers = self._measured.setdefault((self._start_up, event.process_index), [])
        numbers += [(event.name, value) for value in event.values]

    def _on_exit(self, event: protocol.Exited) -> None:
        process = self._processes[event.process_index]
        for index, test in list(self._running):
            if event.clean and index == process.index:
                cause = cause_of("crash", _UNFINISHED, _UNFINISHED_ADVICE)
                faults = [*self._faults[index, test], Fault(_UNFINISHED, cause, next(self._order))]
                self.runs.add_failed(test, process, faults, self._now - process.since)
                self._fatal[test] = None
        super()._on_exit(event)

    def _on_end(self) -> None:
        self.ended = True

    def _charge(self, process: Process, fault: Fault) -> None:
        self._endings.append((process, fault))

    def _add_failures_missing_from(self, written: Written) -> None:
        """Fail each test that unittest saw fail, unless a JUnit file has that failure."""
        failures = []
        for test, runs in written.runs.items():
            failures += [(test, run) for run in runs if run.is_failure]
        for event in self._failed_aside:
            process = self._processes[event.process_index]
            if not any(_is_same_failure(event, test, run) for test, run in failures):
                message = printable(event.message)
                cause = diagnose_exception(message, event.details, "")
                fault = Fault(message, cause, next(self._order), event.details)
                self.runs.add_failed(event.test, process, [fault], 0)

    def _runs_without_tests(self) -> list[Run]:
        """Make an error for each process that was to run tests with unittest, and had none."""
        runs = []
        for process, pythons in zip(self._processes, self._pythons, strict=True):
            message = pythons.why_no_tests()
            if self._due and process.index not in self._due:
                message = message or _NEVER_STARTED
            # `must_print` and `junit` are the suite's own proof that it ran.
            if process.finished and not (self._spec.output.must_print or self._spec.junit):
                output = f"{process.earlier_output}{process.output}"
                message = message or pythons.why_unproved(output)
            if message:
                runs.append(self._error(process, message, _NO_TESTS_ADVICE))
        return runs

    def _doubts(self, runs: dict[str, list[Run]]) -> list[Run]:
        """Make an error for each process whose failed tests may hide a fault, or tests not run."""
        if self.runs.has_any_failure(self._start_up):
            return []
        first = next(iter(self._fatal), self._first_failed)
        if first not in runs:
            return []
        doubts = []
        for process, pythons in zip(self._processes, self._pythons, strict=True):
            if process.exit_order is not None:
                continue
            doubt = None
            if not process.finished and not pythons.ends_with_its_tests:
                doubt = "it is unknown what it had yet to run"
            elif process.finished and self._failures[process.index]:
                doubt = pythons.doubt()
            if doubt:
                message = f"The command ended badly after {first} failed, and {doubt}"
                doubts.append(self._error(process, message, _REST_ADVICE))
        return doubts

    def _error(self, process: Process, message: str, advice: str) -> Run:
        cause = replace(cause_of("harness", message, advice), rank=process.rank)
        run = Run(self.runs.attempt, process.rank, "error", message=message, cause=cause)
        return replace(run, node=process.node)

    def _explained_statuses(self, written: Written) -> set[int]:
        """Return the statuses with which a runner has said only that its tests failed.

        They count for every rank, as a driver may have all exit alike when one has a failure.
        """
        failed_ranks: set[int | None] = set()
        for runs in written.runs.values():
            failed_ranks.update(run.rank for run in runs if run.is_failure)
        statuses = set()
        for process in self._processes:
            status = _status_of(process)
            if process.rank in failed_ranks or None in failed_ranks:
                # Each tool has its own, such as CTest's 8.
                statuses.update({status} & _STATUSES)
            elif self._failures[process.index]:
                statuses.update({status} & self._unittest_statuses(process))
        return {status for status in statuses if status}

    def _unittest_statuses(self, process: Process) -> set[int]:
        if self._pythons[process.index].sets_its_own_status:
            # `_doubts` says whether something else may be behind it.
            return _STATUSES
        return {1, self._failed_tests[process.index], self._failures[process.index]}

    def _judge_endings(self, explained: set[int]) -> bool:
        """Record how the processes ended. Return whether any had a fault in that."""
        endings = []
        for process, fault in self._endings:
            if process.subject == self._start_up and _status_of(process) in explained:
                process.faults = [one for one in process.faults if not _is_an_exit(one)]
                if process.death and not process.faults:
                    self.runs.add_clean(process.subject, process, "passed", "")
                    process.finished = True
                    continue
            elif process.death and self._has_outlived_its_runner(process):
                process.faults = [one for one in process.faults if not _is_an_exit(one)]
            endings.append((process, fault))
        for process, _ in endings:
            self._tolerated.set_aside(process)
        for process, fault in self._telling(endings):
            super()._charge(process, fault)
            self._fatal[process.subject] = None
        return bool(endings)

    def _has_outlived_its_runner(self, process: Process) -> bool:
        """Say whether the exit that followed its failed tests is not the one that it ended with."""
        return bool(self._failures[process.index]) and not process.exit_follows_from_exception

    def _telling(self, endings: list[_Ending]) -> list[_Ending]:
        """Leave out the ranks that were only stopped, elsewhere than where the fault was."""
        at_fault = set()
        for process, fault in endings:
            if fault.cause or process.faults or self.runs.has_any_failure(process.subject):
                at_fault.add(process.subject)
        if at_fault:
            return [(process, fault) for process, fault in endings if process.subject in at_fault]
        if self._first_failed and any(map(self._has_left_tests_out, self._processes)):
            # A runner that stops at a failure has taken the other ranks with it.
            return []
        in_tests = [ending for ending in endings if ending[0].subject != self._start_up]
        return [(process, self._as_waiting(fault)) for process, fault in in_tests or endings]

    def _has_left_tests_out(self, process: Process) -> bool:
        """Say whether its runner has returned before the last of its tests."""
        due = self._due.get(process.index, ())
        is_between_runs = process.subject == self._start_up
        return is_between_runs and not all(self.runs.has_run(test, process.index) for test in due)

    def _as_waiting(self, fault: Fault) -> Fault:
        """Give a cause to a rank that was left behind by one that had run all its tests."""
        if not self._first_failed:
            return replace(fault, cause=cause_of("stall", fault.message, _LEFT_BEHIND_ADVICE))
        message = f"{fault.message}. The first test to fail was {self._first_failed}"
        cause = cause_of("stall", message, _OUT_OF_STEP_ADVICE)
        return replace(fault, message=message, cause=cause)

    def _require_lines(self) -> None:
        """Fail a script that ran to its end without printing what it must. No rank is to blame."""
        name = self._start_up
        patterns = self._spec.output.must_print
        missing = [pattern for pattern in patterns if pattern not in self.printed]
        if missing and not self.runs.has_any_failure(name):
            nobody = Process(-1, None, "The script", name)
            self.runs.add_failed(name, nobody, [missing_lines(missing, next(self._order))], 0)

    def _unreached(self) -> Iterator[str]:
        """A rank that was cut short before it found any test may have been about to find all."""
        owing: dict[str, set[int]] = defaultdict(set)
        for index, tests in self._due.items():
            for test in tests:
                owing[test].add(index)
        unknown = {process.index for process in self._processes if not process.finished}
        unknown -= self._due.keys()
        for test, indexes in owing.items():
            is_whole = all(self.runs.has_run(test, index) for index in indexes | unknown)
            is_whole &= all(self._owed[index, test] <= 0 for index in indexes)
            if not (is_whole or self.runs.has_any_failure(test)):
                yield test


def _is_same_failure(event: protocol.FailedAside, test: str, run: Run) -> bool:
    """Each tool names a test in its own way, and CTest has only what the test printed."""
    class_and_method = event.test.split("::")[1:][-2:]
    if all(part in test for part in class_and_method):
        return True
    error = event.message.partition("\n")[0].partition(" in the subtest ")[0]
    return error in f"{run.message}\n{run.details}\n{run.output}"


def _is_an_exit(fault: Fault) -> bool:
    return fault.ends_the_script and _SYSTEM_EXIT.fullmatch(fault.message) is not None


def _status_of(process: Process) -> int | None:
    """Return the status with which a process exited, or was on its way to."""
    if process.death:
        return process.death.status
    for fault in filter(_is_an_exit, process.faults):
        code = fault.message.partition(": ")[2]
        return int(code) if code.isdecimal() else 1
    return None
