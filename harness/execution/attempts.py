"""Carry out a job's launches, as `schedule.py` decides them."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from harness.agent.spec import AttemptSpec, file_of, is_selected
from harness.backends.protocol import NodeLost
from harness.execution.context import Context
from harness.execution.coverage import combine_coverage, judge_coverage
from harness.execution.launching import Launches
from harness.execution.metrics import Meter
from harness.execution.one_rank import compare_with_one_rank
from harness.execution.order import counted_in
from harness.execution.schedule import (
    Launch,
    LaunchReport,
    Policy,
    Schedule,
    advanced,
    next_launch,
    schedule_of,
)
from harness.execution.specs import Specs
from harness.execution.survey import needs_survey, only_lists, take_survey
from harness.execution.warm_starts import SpoiltAttempt
from harness.junit.written import read_written
from harness.plan.jobs import Job
from harness.plan.shards import file_seconds
from harness.results.model import Attempt
from harness.results.names import SETUP
from harness.sources.workload import Workload, with_generated
from harness.util.errors import InfrastructureError
from harness.verdicts.attempt.recorder import LOST_NODE, AttemptRecorder
from harness.verdicts.attempt.scripts import ScriptRecorder
from harness.verdicts.job.judging import judge
from harness.verdicts.job.recorder import JobRecorder
from harness.verdicts.job.scripts import ScriptResults

_Value = TypeVar("_Value")


class Attempts:
    """Runs one job in its allocation: the `setup`, each launch, and then the coverage floor.

    All that it finds goes into the `JobRecorder`. After a lost node it goes on in a new allocation.
    """

    def __init__(
        self,
        job: Job,
        workload: Workload,
        launches: Launches,
        job_recorder: JobRecorder,
        meter: Meter,
        workers: int | None,
        pinned: list[str] | None,
    ) -> None:
        """`AttemptSpec` describes the last two arguments."""
        self._job = job
        self._launches = launches
        self._context = launches.context
        self._job_recorder = job_recorder
        self._meter = meter
        self._script_results = ScriptResults(job, job_recorder)
        policy = _policy_of(job, workload, self._context)
        self._specs = Specs(job, self._context, workload, policy, workers)
        self._pinned = pinned
        # One look at the cell's packages serves the whole allocation.
        self._has_seen_packages = False
        self._losses = 0
        self._is_set_up = False
        self._listed_targets: set[str] = set()

    def run(self) -> None:
        if self._job.suite.setup and not self._repeat_on_node_loss(self._set_up):
            return
        self._launch_all()
        if only_lists(self._job):
            return
        # A command that is not Python, or that leaves by `os._exit`, tells us nothing.
        if self._job_recorder.attempts:
            self._repeat_on_node_loss(self._launches.probe)
        if self._job_recorder.has_run_a_test:
            self._judge_coverage()
        if "one-rank" in self._job.checks and self._job.suite.ranks != 1:
            self._repeat_on_node_loss(
                lambda: compare_with_one_rank(self._specs, self._launches, self._job_recorder)
            )

    def _launch_all(self) -> None:
        targets = self._specs.workload.targets
        settled: set[str] = set()
        if needs_survey(self._job, targets):
            settled = self._repeat_on_node_loss(self._survey)
        repeat = self._context.request.repeat
        if not repeat or only_lists(self._job):
            self._follow(schedule_of(self._specs.policy, targets, settled))
            return
        for repetition in range(repeat):
            self._specs = replace(self._specs, repetition=repetition)
            is_finished = False
            try:
                self._follow(schedule_of(self._specs.policy, targets, settled))
                is_finished = True
            finally:
                self._job_recorder.end_repetition(is_finished, self._meter.end_repetition())
            if repetition + 1 < repeat and (warm_starts := self._launches.agent.warm_starts):
                # They have the last repetition's hash seed.
                warm_starts.end_fork_servers()

    def _follow(self, schedule: Schedule) -> None:
        self._script_results = ScriptResults(self._job, self._job_recorder)
        try:
            while launch := next_launch(schedule):
                schedule = advanced(schedule, self._attempt(launch))
                if schedule.has_failed:
                    self._context.note_failure()
        finally:
            self._record_what_never_ran(schedule)

    def _survey(self) -> set[str]:
        """Return the files and folders that need no launch, and record what they hold."""
        launches = self._launches
        job_recorder = self._job_recorder
        launches.on_progress("collecting")
        survey = take_survey(launches.agent, launches.logs, self._specs.of_survey(self._nodes))
        settled = survey.settled(runs_tests=not only_lists(self._job))
        left_out = [name for name in survey.left_out if is_selected(name, settled)]
        job_recorder.deselected += len(left_out)
        job_recorder.left_out.update(dict.fromkeys(left_out))
        if listed := [name for name in survey.tests if is_selected(name, settled)]:
            job_recorder.record(Attempt(0, "first", self._job.suite_name, 0, None), listed, {})
        return settled

    def _record_what_never_ran(self, schedule: Schedule) -> None:
        job_recorder = self._job_recorder
        self._script_results.close()
        for abandoned in schedule.abandoned:
            job_recorder.give_up_on(abandoned.tests, abandoned.why, abandoned.advice)
        if job_recorder.has_run_a_test and not schedule.has_failed:
            for error in job_recorder.orders.unmatched_after():
                job_recorder.add_error(error)
        job_recorder.deselected += len(schedule.left_out)
        job_recorder.left_out.update(dict.fromkeys(schedule.left_out))
        job_recorder.is_listed &= schedule.is_listed

    def _attempt(self, launch: Launch) -> LaunchReport:
        self._context.check_not_stopped()
        number = len(self._job_recorder.attempts) + 1
        title = launch.target.title
        spec = self._specs.of_launch(launch, self._nodes, self._packages_to_look_at())
        began = time.monotonic()
        recorder = (ScriptRecorder if spec.script else AttemptRecorder)(number, spec)
        loss = None
        try:
            try:
                self._launches.attempt(number, title, launch.kind, spec, recorder)
            except SpoiltAttempt:
                recorder = AttemptRecorder(number, spec)
                self._launches.attempt(number, title, launch.kind, spec, recorder)
        except NodeLost as error:
            loss = error
        finally:
            seconds = round(time.monotonic() - began, 3)
            attempt = Attempt(
                number, launch.kind, recorder.file or title, seconds, recorder.halted_by
            )
            if isinstance(recorder, ScriptRecorder):
                report = self._record_script(spec, recorder, attempt)
            else:
                report = self._record(launch, recorder, attempt)
            self._keep_records(recorder, report)
        if loss:
            self._reallocate(loss)
        return self._with_verdicts(launch, report)

    def _keep_records(self, recorder: AttemptRecorder, report: LaunchReport) -> None:
        """Keep what else is known of each test, unless its runs did not count."""
        job_recorder = self._job_recorder
        dropped = set(report.unproved)
        if not isinstance(recorder, ScriptRecorder):
            dropped.update(recorder.runs.by_test().keys() - set(report.judged))
        trainings = recorder.steps.trainings
        evidence = recorder.steps.evidence + recorder.mismatches.evidence
        job_recorder.trainings += [one for one in trainings if one.test not in dropped]
        job_recorder.evidence += [one for one in evidence if one.test not in dropped]
        for test in recorder.neighbours.keys() - dropped:
            job_recorder.neighbours[test] = recorder.neighbours[test]

    def _record_script(
        self, spec: AttemptSpec, recorder: ScriptRecorder, attempt: Attempt
    ) -> LaunchReport:
        shown = recorder.conclude(read_written(recorder.files, spec, attempt.number))
        has_ended = recorder.ended or recorder.halted_by is not None
        judged = self._script_results.record(attempt, shown, has_ended)
        has_lost_a_node = recorder.halted_by == LOST_NODE
        return LaunchReport((attempt.target,), judged, has_lost_a_node=has_lost_a_node)

    def _record(self, launch: Launch, recorder: AttemptRecorder, attempt: Attempt) -> LaunchReport:
        job_recorder = self._job_recorder
        target = launch.target
        collected: tuple[str, ...] | None = None
        disputed = self._disputed_files(recorder)
        if recorder.collected and not disputed:
            collected = tuple(chain.from_iterable(recorder.collected.values()))
        counted = counted_in(recorder, collected, launch, self._job, job_recorder.orders)
        collected = counted.collected
        job_recorder.record(attempt, collected or (), counted.runs, target.ranks)
        job_recorder.printed |= recorder.printed
        # A later launch of the same target also leaves out the tests that are done.
        is_listed = recorder.collected and not disputed
        if is_listed and not target.ranks and attempt.target not in self._listed_targets:
            self._listed_targets.add(attempt.target)
            job_recorder.deselected += recorder.deselected + len(recorder.left_out)
            job_recorder.left_out.update(recorder.left_out)
        return LaunchReport(
            # A listing owes its tests no result.
            () if collected and only_lists(self._job) else collected,
            (*counted.runs, *sorted(counted.unproved)),
            has_failure=any(runs[0].is_failure for runs in recorder.runs.by_test().values()),
            unproved=counted.unproved,
            has_lost_a_node=recorder.halted_by == LOST_NODE,
            file=recorder.file,
            deferred=tuple(recorder.deferred),
            other_ranks=recorder.other_ranks,
            left_out=tuple(recorder.left_out),
            disputed=disputed,
        )

    def _disputed_files(self, recorder: AttemptRecorder) -> tuple[str, ...]:
        """Name the files in which the ranks of one launch for all files found different tests."""
        suite = self._job.suite
        is_shared = suite.ranks and suite.launches_for_each == "job"
        if recorder.halted_by != "mismatch" or not is_shared:
            return ()
        collections = [set(tests) for tests in recorder.collected.values()]
        tests = set.union(*collections) - set.intersection(*collections)
        return tuple(sorted({file_of(test) for test in tests}))

    def _with_verdicts(self, launch: Launch, report: LaunchReport) -> LaunchReport:
        red = frozenset(self._job_recorder.red_among(report.judged))
        retryable = frozenset(self._job_recorder.worth_retrying(red))
        if launch.target.script and retryable:
            # A script can only run again whole.
            retryable = frozenset([launch.target.title])
        orders = self._job_recorder.orders
        in_order = orders.of(report.unproved | orders.passed_alone(retryable))
        report = replace(report, red=red, retryable=retryable, orders=in_order)
        if not self._job.metrics:
            return report
        passed = (test for test in report.judged if test not in red)
        measurements = self._meter.read(self._job_recorder.with_properties(passed))
        if not measurements:
            return report
        hardware = self._repeat_on_node_loss(self._launches.hardware)
        processes = launch.target.ranks or self._job.suite.ranks or self._specs.workers or 1
        outside, unsure = self._meter.judge(measurements, hardware, processes)
        # An earlier test may have spoilt a value, too.
        in_order |= orders.of(outside | self._meter.suspects)
        report = replace(report, red=red | outside, retryable=retryable | outside)
        return replace(report, unsure=unsure, orders=in_order)

    def _repeat_on_node_loss(self, work: Callable[[], _Value]) -> _Value:
        while True:
            try:
                return work()
            except NodeLost as loss:
                self._reallocate(loss)

    def _reallocate(self, loss: NodeLost) -> None:
        """Take a new allocation, and repeat the `setup` there. Raise if `retries` are used up."""
        if self._losses >= self._job.suite.retries:
            raise loss
        self._losses += 1
        self._has_seen_packages = False
        self._launches.reallocate(loss)
        if self._is_set_up:
            self._is_set_up = False
            if not self._repeat_on_node_loss(self._set_up):
                raise InfrastructureError(f"{loss}. On the new allocation, the `setup` failed")

    def _set_up(self) -> bool:
        spec = self._specs.of_setup(self._nodes, self._packages_to_look_at())
        recorder = AttemptRecorder(0, spec)
        self._launches.attempt(0, SETUP, "first", spec, recorder)
        test = judge(SETUP, recorder.runs.by_test()[SETUP], None, names_nodes=spec.is_across_nodes)
        if test.is_red:
            self._job_recorder.add_error(replace(test, verdict="error"))
            self._job_recorder.is_listed = False
        workload = with_generated(self._specs.workload, self._job, recorder.listed)
        self._specs = replace(self._specs, workload=workload)
        self._job_recorder.left_out.update(dict.fromkeys(workload.left_out))
        self._is_set_up = not test.is_red
        return self._is_set_up

    def _judge_coverage(self) -> None:
        number = len(self._job_recorder.attempts) + 1
        printed = self._repeat_on_node_loss(lambda: combine_coverage(self._launches, number))
        judge_coverage(self._job, self._job_recorder, self._launches.outputs, printed)

    @property
    def _nodes(self) -> list[str]:
        return self._launches.agent.node_names

    def _packages_to_look_at(self) -> list[str] | None:
        if self._has_seen_packages:
            return None
        self._has_seen_packages = True
        return self._pinned


def _policy_of(job: Job, workload: Workload, context: Context) -> Policy:
    # Shards that deal out their tests in turn have to meet the files in the same order.
    is_dealing = job.shard and not job.shard.starts
    return Policy(
        # Under --repeat any failure is red.
        retries=0 if context.request.repeat else job.suite.retries,
        max_relaunches=job.suite.max_relaunches,
        exit_first=context.request.exit_first,
        isolation=job.suite.launches_for_each,
        tests=job.tests,
        shard=job.shard,
        files=workload.files,
        file_seconds={} if is_dealing else file_seconds(job.times),
        first=context.watch.failures.get(job.name, ()) if context.watch else (),
    )
