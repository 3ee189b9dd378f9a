"""`one-rank`: run the tests that trained once more, on one rank, and compare their first steps."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from harness.agent.spec import AttemptSpec, OutputSpec
from harness.execution.launching import Launches
from harness.execution.schedule import Launch
from harness.execution.specs import Specs
from harness.execution.warm_starts import SpoiltAttempt
from harness.junit.written import read_written
from harness.results.model import Attempt, Part
from harness.results.names import has_tests, script_of
from harness.results.outcomes import Run
from harness.results.training import Training
from harness.results.verification import ONE_RANK, Comparison
from harness.results.verified import awaited_in, trainings_by_test
from harness.sources.workload import Target
from harness.util.text import first_line
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.attempt.scripts import ScriptRecorder
from harness.verdicts.job.agreement import Pair, compare
from harness.verdicts.job.recorder import JobRecorder

_FAILURE_ADVICE = "Let the test run on any number of ranks, or turn the check off for this suite."


@dataclass(frozen=True)
class _Alone:
    """What one launch on one rank has shown, by test."""

    runs: Mapping[str, Sequence[Run]]
    trainings: Mapping[str, Sequence[Training]]


def compare_with_one_rank(specs: Specs, launches: Launches, job_recorder: JobRecorder) -> None:
    """Only the comparisons count. These launches give no test its result, and no metric or file."""
    part = job_recorder.fill_in(Part(0, "finished", verify=(ONE_RANK,)))
    awaited = awaited_in(part)
    trained = trainings_by_test(part.trainings)
    for target in _targets(specs, [test for test in trained if test in awaited]):
        pending = target.tests
        while pending:
            alone = _launch(specs, launches, job_recorder, replace(target, tests=pending))
            # After a crash, or if each test has its own launch, the others have yet to run.
            reached = [test for test in pending if test in alone.runs]
            settled = pending if target.script or not reached else reached
            for test in settled:
                job_recorder.comparisons.append(_comparison(test, trained[test], alone))
            pending = [test for test in pending if test not in settled]


def _targets(specs: Specs, tests: Sequence[str]) -> Iterator[Target]:
    by_file: dict[str, list[str]] = {}
    for test in tests:
        by_file.setdefault(script_of(test), []).append(test)
    if specs.job.suite.paths and specs.policy.isolation != "job":
        for file, its_tests in by_file.items():
            yield Target(file, [file], file, tests=its_tests, ranks=1)
        return
    for target in specs.workload.targets:
        its_tests = by_file.get(target.title, []) if target.script else list(tests)
        yield replace(target, tests=its_tests, ranks=1)


def _launch(specs: Specs, launches: Launches, job_recorder: JobRecorder, target: Target) -> _Alone:
    launches.context.check_not_stopped()
    number = len(job_recorder.attempts) + 1
    title = f"{target.title} on one rank"
    spec = _spec_of(specs, launches, target)
    began = time.monotonic()
    recorder = (ScriptRecorder if spec.script else AttemptRecorder)(number, spec)
    try:
        launches.attempt(number, title, "first", spec, recorder)
    except SpoiltAttempt:
        recorder = AttemptRecorder(number, spec)
        launches.attempt(number, title, "first", spec, recorder)
    finally:
        seconds = round(time.monotonic() - began, 3)
        job_recorder.attempts.append(Attempt(number, "first", title, seconds))
    if isinstance(recorder, ScriptRecorder):
        runs = recorder.conclude(read_written(recorder.files, spec, number)).runs
    else:
        runs = recorder.runs.by_test()
    return _Alone(runs, trainings_by_test(recorder.steps.trainings))


def _spec_of(specs: Specs, launches: Launches, target: Target) -> AttemptSpec:
    launch = Launch(target, "first", None if target.script else tuple(target.tests))
    spec = specs.of_launch(launch, launches.agent.node_names, pinned=None)
    return replace(
        spec,
        verify=["steps"],
        checks=["one-rank"],
        exit_first=False,
        pdb=False,
        output=OutputSpec(),
        artifacts=[],
    )


def _comparison(test: str, trained: Sequence[Training], alone: _Alone) -> Comparison:
    pair = Pair(ONE_RANK, test, "one rank")
    runs = alone.runs.get(test)
    # Whatever kept a test from running has a result of its own, such as its file.
    for run in runs or chain.from_iterable(alone.runs.values()):
        if run.is_failure:
            return pair.not_compared(f"it fails there: {first_line(run.message)}", _FAILURE_ADVICE)
    trainings = alone.trainings.get(test, [])
    if runs and runs[0].outcome == "skipped":
        return pair.not_compared(f"it is skipped there: {runs[0].message}", _FAILURE_ADVICE)
    # A script that has tests of its own has no result beside theirs.
    if not (runs or has_tests(test, alone.runs)):
        return pair.not_compared("it does not run there", _FAILURE_ADVICE)
    if any(training.world_size > 1 for training in trainings):
        return pair.not_compared("it starts several ranks of its own there", _FAILURE_ADVICE)
    return compare(pair, trained, trainings)
