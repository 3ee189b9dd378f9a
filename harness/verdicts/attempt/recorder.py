"""Fold the events of one attempt into runs."""

import itertools
from dataclasses import replace

from harness.agent import check_events, process_events, protocol
from harness.agent.spec import AttemptSpec
from harness.diagnosis import cause_of, diagnose_exit
from harness.results import names
from harness.results.outcomes import Outcome
from harness.util.text import Excerpt, first_line, printable
from harness.verdicts.attempt.departures import blame_departures
from harness.verdicts.attempt.families import Families
from harness.verdicts.attempt.halts import Halt
from harness.verdicts.attempt.mismatches import Mismatches
from harness.verdicts.attempt.process import Death, Fault, Process
from harness.verdicts.attempt.runs import AttemptRuns
from harness.verdicts.attempt.stalls import Stalls, faults_with_own_limits
from harness.verdicts.attempt.steps import StepRecorder
from harness.verdicts.job.judging import first_and_count
from harness.verdicts.job.rules import forbidden_line

LOST_NODE = "lost-node"

# Past this many faults in one run, the others are one fault that no [[expect]] names.
MAX_FAULTS = 200
TOO_MANY_FAULTS = f"More than {MAX_FAULTS} different faults"
_MISMATCH_ADVICE = "Make collection the same everywhere: no rank, clock or random test parameters."


class AttemptRecorder:
    """Turns the events of one attempt into runs.

    One is made for each attempt, and is given each event in order with `feed`. The attempt ends
    with an `Ended` event, or else with a call of `lose_node` or `lose_agent`. The caller then reads
    `runs` and the other public attributes.
    """

    def __init__(self, number: int, spec: AttemptSpec) -> None:
        self.runs = AttemptRuns(number)
        self.mismatches = Mismatches(shares_ranks=bool(spec.script and spec.ranks))
        self.steps = StepRecorder(number, judges_replicas="replicas" in spec.checks)
        self.collected: dict[int, list[str]] = {}
        self.deselected = 0
        # The files and folders that pytest went into, and the tests that each process began.
        # Ranks are in step, and so share one entry.
        self.imported: dict[str, None] = {}
        self.begun: dict[int, dict[str, None]] = {}
        # What was running on its nodes when each test failed.
        self.neighbours: dict[str, list[process_events.Neighbour]] = {}
        # The one test file of an attempt under ranks, and the others that pytest came across.
        self.file = spec.pytest.only_file
        self.deferred: dict[str, None] = {}
        # The tests that ask for another number of ranks than this attempt has.
        self.other_ranks: dict[str, int] = {}
        # The patterns that a line has matched, and each process's summary from pytest's plugins.
        self.printed: set[str] = set()
        self.summaries: dict[int, str] = {}
        self.left_out: dict[str, None] = {}
        # After a `setup`, what the suite's `paths` match, and whether each is a file.
        self.listed: dict[str, bool] = {}
        self.halted_by: str | None = None
        self.ended = False
        self._spec = spec
        self._now = 0.0
        self._processes: list[Process] = []
        for node, indexes in zip(spec.nodes, spec.processes_by_node(), strict=True):
            self._processes += [self._new_process(index, node or None) for index in indexes]
        # The test that each process began last. Ranks are in step, and so share one entry.
        self._last_tests: dict[int, str] = {}
        self._settled: str | None = None
        self._launcher_output = Excerpt()
        self._order = itertools.count()
        self._stalls = Stalls()
        self._families = Families(is_script=bool(spec.script))
        # The numbers that `measure` found in each test's output, on each process.
        self._measured: dict[tuple[str, int], list[tuple[str, str]]] = {}

    @property
    def _exit(self) -> str:
        return names.exit_of(self.file)

    @property
    def _start_up(self) -> str:
        return self._spec.script_name or self.file or names.START_UP

    @property
    def _outside_tests(self) -> str:
        return self._exit if self._last_tests and not self._spec.script else self._start_up

    def feed(self, stamped: protocol.Stamped) -> None:  # noqa: C901 (one case for each event)
        self._now = stamped.time
        event = stamped.event
        match event:
            case protocol.Output():
                self._on_output(event)
            case protocol.Printed():
                self._on_match(event)
            case protocol.Measured():
                self._on_measurement(event)
            case check_events.Mismatched() | check_events.CallsCompared():
                self.mismatches.observe(event, self._outside_tests)
            case check_events.TrainingStarted() | check_events.Stepped() | check_events.StepsLost():
                self.steps.observe(event, self._processes[event.process_index].subject)
            case protocol.Summarising():
                self._on_summary(event)
            case protocol.PathsListed():
                # A file that only one node has is then missed on the others, which is red.
                self.listed |= event.paths
            case protocol.Launched():
                self._processes[event.process_index].launched = True
            case protocol.Collecting() | protocol.SkippedFile() | protocol.Collected():
                self._on_collection(event)
            case protocol.Started():
                self._on_start(event)
            case protocol.Failed():
                self._on_failure(event)
            case protocol.Finished():
                self._on_finish(event)
            case process_events.Children() | protocol.Warned():
                self._families.observe(event, self._processes[event.process_index])
            case protocol.SessionFailed():
                self._processes[event.process_index].session_failure = event.status, event.reason
            case protocol.Exited():
                self._on_exit(event)
            case process_events.Neighbours():
                known = self.neighbours.setdefault(self._processes[event.process_index].subject, [])
                known += map(process_events.Neighbour._make, event.processes)
            case process_events.Halted():
                self._on_halt(event)
            case protocol.Ended():
                self._on_end()
            case (
                # These are for the coordinator or a script's recorder, or are about the job's
                # environment or files.
                protocol.Ready()
                | protocol.TestsFound()
                | protocol.PythonStarted()
                | protocol.PythonEnded()
                | protocol.LoadingTests()
                | protocol.FailedAside()
                | protocol.JunitPiece()
                | protocol.Rerun()
                | protocol.BlockedAnswer()
                | check_events.Calls()
                | check_events.FlightRecord()
                | protocol.Cold()
                | protocol.Bound()
                | protocol.Disconnected()
                | protocol.LauncherStarted()
                | protocol.LauncherEnded()
                | protocol.Probed()
                | protocol.World()
                | protocol.Stale()
                | protocol.Prompt()
                | protocol.Resumed()
                | protocol.CoverageStarted()
                | protocol.CoverageTotal()
                | protocol.DurationsAsked()
                | protocol.FilePiece()
                | protocol.ArtifactsSent()
                | protocol.NodeReady()
                | protocol.Alive()
                | protocol.AddressLost()
                | protocol.RemoteCall()
                | protocol.RemoteEnded()
            ):
                pass
            case _:
                protocol.unhandled(event)

    def lose_node(self) -> None:
        """Forget what a lost node may have spoilt, so that no test fails for it.

        The last test is forgotten even if it had finished. A later attempt then runs it, and so
        checks the exit too.
        """
        self.halted_by = LOST_NODE
        spoilt = {*self._last_tests.values(), self._exit, self._start_up}
        self.steps.forget(spoilt)
        self._judge_checks()
        self.runs.keep_only(lambda test: bool(self._last_tests) and test not in spoilt)

    def lose_agent(self, how: str, out_of_memory: bool, node: int = 0) -> None:
        """Fail what was running when a node's agent died. Nobody can tell which was at fault."""
        message = f"The cell's processes were lost: {how}"
        output = str(self._launcher_output)
        on_node = [self._processes[index] for index in self._spec.processes_by_node()[node]]
        started = [process for process in on_node if process.launched]
        if out_of_memory:
            cause = cause_of("out-of-memory", f"{message}, killed for lack of memory")
        elif started:
            cause = diagnose_exit(message, output, "crash")
        else:
            cause = diagnose_exit(message, output, "launcher")
        self.halted_by = "crash"
        unfinished = [process for process in started if not process.finished]
        for process in unfinished or on_node[:1]:
            self._charge(process, Fault(message, cause, next(self._order), output, "error"))
        self._record_session_failures()
        self._judge_checks()

    def _new_process(self, index: int, node: str | None) -> Process:
        if self._spec.ranks:
            return Process(index, index, f"Rank {index}", self._start_up, node)
        if not self._spec.workers:
            title = "The process"
        elif index == self._spec.workers:
            title = "The xdist controller"
        else:
            title = "The xdist worker"
        return Process(index, None, title, self._start_up, node)

    def _on_output(self, event: protocol.Output) -> None:
        if event.process_index is None:
            self._launcher_output.add(event.text)
            return
        process = self._processes[event.process_index]
        process.output.add(event.text)
        self._stalls.read(process, event.text, self._now)
        process.closing_output.add(event.text)
        if process.summary:
            process.summary.add(event.text)

    def _on_measurement(self, event: protocol.Measured) -> None:
        test = self._processes[event.process_index].subject
        numbers = self._measured.setdefault((test, event.process_index), [])
        numbers += [(event.name, value) for value in event.values]

    def _on_match(self, event: protocol.Printed) -> None:
        process = self._processes[event.process_index]
        self.printed.add(event.pattern)
        if event.pattern in self._spec.output.must_not_print:
            fault = forbidden_line(event.line, next(self._order))
            self.runs.add_failed(process.subject, process, [fault], self._now - process.since)

    def _on_summary(self, event: protocol.Summarising) -> None:
        process = self._processes[event.process_index]
        if text := str(process.summary or "").strip("\n"):
            self.summaries[event.process_index] = text
        process.summary = Excerpt() if event.has_begun else None

    def _on_collection(
        self, event: protocol.Collecting | protocol.SkippedFile | protocol.Collected
    ) -> None:
        process = self._processes[event.process_index]
        if isinstance(event, protocol.Collecting):
            self.file = self.file or event.file
            self.imported[event.test] = None
            process.subject = self._start_up if event.test in ("", ".") else event.test
        elif isinstance(event, protocol.SkippedFile):
            self.runs.add_clean(event.test, process, "skipped", event.reason)
        else:
            self.collected[event.process_index] = event.tests
            self.deselected = event.deselected
            self.other_ranks.update(event.other_ranks)
            self.deferred.update(dict.fromkeys(event.deferred))
            self.left_out.update(dict.fromkeys(event.left_out))
            process.subject = self._start_up

    def _on_start(self, event: protocol.Started) -> None:
        process = self._processes[event.process_index]
        # Under ranks, settle each test only once: none leaves the barrier until all are there.
        if process.subject != self._settled or not self._spec.ranks:
            self.runs.settle(process.subject)
        self._settled = process.subject
        if event.test:
            index = 0 if self._spec.ranks else event.process_index
            self._last_tests[index] = event.test
            self.begun.setdefault(index, {})[event.test] = None
        process.launched = True
        self._families.forget(process)
        process.begin(event.test or self._exit, self._now)
        if self._spec.workers:
            self._processes[-1].subject = self._exit

    def _on_failure(self, event: protocol.Failed) -> None:
        process = self._processes[event.process_index]
        phase = event.phase
        fault = self._families.explain(self._fault_of(event, process), event, process)
        fault = self._stalls.explain(fault, process, self._now)
        if phase == "collect":
            subject = event.test if event.test and event.test != "." else names.START_UP
            self.runs.add_failed(subject, process, [fault], 0)
        elif phase == "internal":
            self.runs.add_failed(self._exit, process, [fault], 0)
        elif phase == "call" and process.faults and process.faults[-1].provisional:
            process.faults[-1] = replace(fault, order=process.faults[-1].order)
        elif len(process.faults) > MAX_FAULTS:
            return
        elif len(process.faults) == MAX_FAULTS:
            process.faults.append(
                Fault(TOO_MANY_FAULTS, cause_of("harness", TOO_MANY_FAULTS), fault.order)
            )
        elif phase == "early" or not any(map(fault.repeats, process.faults)):
            process.faults.append(fault)

    def _fault_of(self, event: protocol.Failed, process: Process) -> Fault:
        message = printable(event.message)
        cause = process.diagnose(message, event.details)
        outcome: Outcome = "error" if event.phase in ("collect", "setup", "internal") else "failed"
        errors = tuple(map(printable, event.errors))
        return Fault(
            message,
            replace(cause, origin=first_line(event.origin)),
            next(self._order),
            event.details,
            outcome,
            provisional=event.phase == "early",
            ends_the_script=event.phase == "script",
            file=event.file,
            line=event.line,
            errors=errors or (message,),
        )

    def _on_finish(self, event: protocol.Finished) -> None:
        process = self._processes[event.process_index]
        process.finished = True
        process.closing_output = Excerpt()
        if event.outcome == "failed":
            self.runs.add_failed(event.test, process, process.faults, event.duration)
        else:
            process.faults = []
            self.runs.add_finished(process, event)
        if event.properties:
            self.runs.add_properties(event.test, event.process_index, event.properties)

    def _on_exit(self, event: protocol.Exited) -> None:
        process = self._processes[event.process_index]
        if not event.clean:
            order = next(self._order)
            process.death = Death(
                event.status, event.by_launcher, event.out_of_memory, event.started, order
            )
        elif self._spec.script:
            process.finished = True
            process.faults = []
            process.exit_order = next(self._order)
            seconds = self._now - process.since
            self.runs.add_clean(process.subject, process, "passed", "", seconds)

    def _on_halt(self, event: process_events.Halted) -> None:
        self.halted_by = self.halted_by or event.cause
        if event.cause == "mismatch":
            self._explain_mismatch()
            return
        states = event.processes or [process_events.ProcessState(0, "starting", [])]
        halt = Halt(
            event.cause,
            [self._processes[state.process_index] for state in states],
            {state.process_index: state.phase for state in states},
            {state.process_index: state.threads for state in states},
            event.seconds,
            event.detail,
            str(self._launcher_output),
            {state.process_index: state.native for state in states},
        )
        halt = self._stalls.with_warning(halt, self._now)
        for index, fault in faults_with_own_limits(halt, self._now).items():
            process = self._processes[index]
            self._charge(process, self._families.explain_halt(fault, halt, process))

    def _on_end(self) -> None:
        self.ended = True
        self._record_session_failures()
        self._judge_checks()
        self._add_measurements()
        for subject in {process.subject for process in self._processes}:
            self.runs.settle(subject)

    def _judge_checks(self) -> None:
        self.steps.conclude(self.runs, self._processes, self._order)
        self.mismatches.conclude(self.runs, self._processes)
        if self._spec.ranks:
            blame_departures(self.runs, self._processes, has_barrier=not self._spec.script)

    def _add_measurements(self) -> None:
        for (test, process_index), numbers in self._measured.items():
            if self.runs.has_run(test, process_index):
                self.runs.add_properties(test, process_index, numbers)

    def _record_session_failures(self) -> None:
        """Record why pytest failed the run. It is done last, since a plugin prints that last."""
        for process in self._processes:
            if process.session_failure:
                status, reason = process.session_failure
                fault = process.fault_of_session_failure(status, reason, next(self._order))
                subject = self._exit if self.collected else self._start_up
                self.runs.add_failed(subject, process, [fault], 0)

    def _charge(self, process: Process, fault: Fault) -> None:
        """Fail what a process was doing, with the faults that it has reported and this one."""
        adds_nothing = not fault.cause and not process.faults
        if adds_nothing and self.runs.has_failed(process.subject, process.index):
            return
        faults = list(process.faults)
        if not process.exit_follows_from_exception:
            faults.append(fault)
        self.runs.add_failed(process.subject, process, faults, self._now - process.since)

    def _explain_mismatch(self) -> None:
        """Show how the collections differ, unless a failed import already explains it."""
        for runs in self.runs.by_test().values():
            if any(run.is_failure for run in runs):
                return
        first = self.collected[0]
        differing = [index for index, tests in self.collected.items() if tests != first]
        # Prefer one with other tests. Only workers have to agree in their order too.
        index = min(differing, key=lambda index: sorted(self.collected[index]) == sorted(first))
        kind = "rank" if self._spec.ranks else "worker"
        difference = _describe_difference(kind, first, index, self.collected[index])
        message = f"The {kind}s collected different tests: {difference}"
        fault = Fault(message, cause_of("user-code", message, _MISMATCH_ADVICE), 0, "", "error")
        self.runs.add_failed(self._start_up, self._processes[index], [fault], 0)


def _describe_difference(kind: str, first: list[str], index: int, tests: list[str]) -> str:
    """Compare the tests of rank or worker 0 with those of another."""
    differences = []
    if only_first := _without(first, tests):
        differences.append(f"only {kind} 0 has {first_and_count(only_first)}")
    if only_other := _without(tests, first):
        differences.append(f"only {kind} {index} has {first_and_count(only_other)}")
    return "; ".join(differences) or f"{kind} {index} has them in another order"


def _without(tests: list[str], others: list[str]) -> list[str]:
    excluded = set(others)
    return [test for test in tests if test not in excluded]
