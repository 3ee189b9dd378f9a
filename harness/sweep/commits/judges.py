"""Say whether a commit is like the good end or the bad one, by a test or by a metric."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from harness.results.model import JobResult
from harness.results.names import NO_TESTS, PINS, selector_of
from harness.results.outcomes import Test
from harness.sweep.bisection import (
    CONFIRMING_RUNS,
    Bisection,
    Trial,
    first_problem,
    passes,
    selectors_for,
)
from harness.sweep.commits.git import Commit
from harness.sweep.commits.likeness import LIKENESSES
from harness.sweep.meter import Meter
from harness.util.errors import InfrastructureError
from harness.util.text import count_of, first_line

# How many of a job's failures get a run of their own at the good end.
_MAX_TESTS_TRIED = 3
NO_FAILURE = "No test fails at the bad end. If one fails only sometimes, add --repeat 20"


@dataclass
class CommitBisection(Bisection):
    """`culprits` are full hashes. With `inconclusive`, `problem` says what is in doubt."""

    repository: str = ""
    good: str = ""
    bad: str = ""
    cell: str | None = None
    # What each of `culprits` is.
    commits: list[Commit] = field(default_factory=list)
    # What the runs of the culprit and its parent showed.
    evidence: str | None = None
    # What shows that its break lasts to the bad end.
    still_the_cause: str | None = None
    # The user's versions of these tracked files stood in for every commit's.
    edits: list[str] = field(default_factory=list)
    # The test passes by itself at the bad end, so each commit ran the tests before it too.
    needs_earlier_tests: bool = False
    # The job's other tests that pass at the good end and fail at the bad one.
    other_tests: list[str] = field(default_factory=list)


class Runner(Protocol):
    def run(self, commit: str, job: str, tests: Sequence[str]) -> JobResult:
        """Run these tests of a job or, given none, those selected."""

    def run_borrowing(
        self, commit: str, job: str, tests: Sequence[str], test: str
    ) -> JobResult | None:
        """Run them with the bad end's file of one test, unless that would change nothing."""


class Judge(Protocol):
    """Made for one bisection, whose `found` it fills in. `compare_ends` comes first."""

    def compare_ends(self, jobs: Sequence[str]) -> str | None:
        """Choose what to follow. Return why there is nothing, if so."""

    def try_at(self, commit: str) -> Trial: ...

    def confirm(self, culprit: str, parent: str) -> str | None:
        """Run both again. Return why the culprit is in doubt, if it is."""


class FailureJudge:
    """A `Judge` that follows one failure of the bad end."""

    def __init__(self, found: CommitBisection, runner: Runner) -> None:
        self._found = found
        self._runner = runner
        self._job = ""
        self._failure = Test("", "failed")
        self._selectors: list[str] = []
        self._likeness = LIKENESSES[0]
        # Set if the good end lacks the test and cannot pass it: what it made of the borrowed one.
        self._before_the_test: str | None = None
        # The commits that are known to lack the test.
        self._lacking: set[str] = set()

    def compare_ends(self, jobs: Sequence[str]) -> str | None:
        problems = []
        not_run = []
        for name in jobs:
            job = self._runner.run(self._found.bad, name, ())
            failures = [test for test in job.tests if test.is_red and test.id != NO_TESTS]
            if failures:
                problem = self._choose_among(name, failures)
                if problem is None:
                    return None
                problems.append(problem)
            elif job.status in ("not-run", "infrastructure"):
                not_run.append(job.reason)
            elif not any(test.verdict in ("passed", "flaky") for test in job.tests):
                problems.append("No selected test ran at the bad end")
        if len(not_run) == len(jobs):
            raise InfrastructureError(f"The bad end cannot run here: {not_run[0]}.")
        if problems:
            return problems[0]
        return NO_FAILURE

    def _choose_among(self, name: str, failures: Sequence[Test]) -> str | None:
        """Prefer a test that passes at the good end to one that is not there yet."""
        found = self._found
        selectors = selectors_for([test.id for test in failures])
        good = self._runner.run(found.good, name, selectors)
        if good.status == "infrastructure":
            raise InfrastructureError(f"The good end cannot run here: {good.reason}.")
        regressed = [test for test in failures if passes(good, test)]
        unseen = [test for test in failures if _is_unseen(good, test)]
        for failure in (regressed or unseen or failures[:1])[:_MAX_TESTS_TRIED]:
            self._follow(name, failure)
            at_good = self._try_good_end()
            if at_good.outcome in ("passes", "absent"):
                found.other_tests = [test.id for test in regressed if test is not failure]
                return self._repeat_failure()
        if at_good.outcome == "fails":
            return "It fails at the good end too. Give an older commit as GOOD"
        return f"The good end cannot be tested ({at_good.detail}). Give another commit as GOOD"

    def _follow(self, job: str, failure: Test) -> None:
        self._job = job
        self._failure = failure
        self._selectors = selectors_for([failure.id])
        self._before_the_test = None
        self._lacking = set()
        self._found.suite = job
        self._found.test = failure.id
        self._found.error = failure.cause.error if failure.cause else None

    def _try_good_end(self) -> Trial:
        good = self._found.good
        trial, is_absent = self._run(good)
        if is_absent and trial.outcome != "passes":
            self._before_the_test = trial.outcome
            return Trial((good,), "absent")
        return trial

    def _repeat_failure(self) -> str | None:
        """A test that fails only behind other tests is run with them."""
        if self._fails_again():
            return None
        if self._selectors:
            self._selectors = []
            if self._fails_again():
                self._found.needs_earlier_tests = True
                if self._try_good_end().outcome in ("passes", "absent"):
                    return None
                return "Beside the other tests, it does not pass at the good end either"
        return _flaky("the bad end")

    def _fails_again(self) -> bool:
        """Also learn how much of the failure stays the same from run to run."""
        job = self._runner.run(self._found.bad, self._job, self._selectors)
        for likeness in LIKENESSES:
            self._likeness = likeness
            if self._judge(self._found.bad, job).outcome == "fails":
                return True
        self._likeness = LIKENESSES[0]
        return False

    def try_at(self, commit: str) -> Trial:
        trial, is_absent = self._run(commit)
        is_as_at_good_end = trial.outcome in ("inconclusive", self._before_the_test)
        if is_absent and self._before_the_test and is_as_at_good_end:
            return Trial((commit,), "absent", "the test is not there yet")
        return trial

    def _run(self, commit: str) -> tuple[Trial, bool]:
        """Also say whether the commit lacks the test. It then gets the bad end's."""
        if commit not in self._lacking:
            job = self._runner.run(commit, self._job, self._selectors)
            if not _is_absent(job, self._failure):
                return self._judge(commit, job), False
            self._lacking.add(commit)
        borrowing = self._runner.run_borrowing(commit, self._job, self._selectors, self._failure.id)
        if borrowing is None:
            return Trial((commit,), "inconclusive", "it has no such test"), True
        return self._judge(commit, borrowing, "with the bad end's test"), True

    def _judge(self, commit: str, job: JobResult, detail: str = "") -> Trial:
        # Other code than the commit's may have run.
        for test in job.tests:
            if test.id == PINS != self._failure.id and test.is_red:
                return Trial((commit,), "inconclusive", first_line(test.message))
        if self._likeness(job, self._failure):
            return Trial((commit,), "fails", detail)
        if passes(job, self._failure):
            return Trial((commit,), "passes", detail)
        return Trial((commit,), "inconclusive", first_problem(job, "the test did not run"))

    def confirm(self, culprit: str, parent: str) -> str | None:
        for commit, expected in ((culprit, "fails"), (parent, "passes")):
            for _ in range(CONFIRMING_RUNS):
                if self.try_at(commit).outcome != expected:
                    return _flaky(commit[:12])
        runs = count_of(CONFIRMING_RUNS + 1, "run")
        self._found.evidence = (
            f"The test failed all {runs} with it, and passed all {runs} without it"
        )
        return None


def _flaky(place: str) -> str:
    return (
        f"The test is flaky: its runs at {place} disagree. With --repeat 20, a commit is bad if "
        "any of 20 runs fails"
    )


def _is_unseen(job: JobResult, failure: Test) -> bool:
    return all(test.id != failure.id for test in job.tests)


def _is_absent(job: JobResult, failure: Test) -> bool:
    """Say whether a job had nothing in its way, and still did not find the test."""
    has_obstacle = any(test.is_red and test.id != NO_TESTS for test in job.tests)
    has_looked = job.ran or job.status == "deselected"
    is_named = selector_of(failure.id) is not None
    is_lacking = _is_unseen(job, failure) and not passes(job, failure)
    return is_named and has_looked and is_lacking and not has_obstacle


class MetricJudge:
    """A `Judge` that follows a metric."""

    def __init__(self, found: CommitBisection, runner: Runner) -> None:
        self._found = found
        self._meter = Meter(found, found.good, found.bad, runner.run)

    def compare_ends(self, jobs: Sequence[str]) -> str | None:
        return self._meter.compare_ends(jobs)

    def try_at(self, commit: str) -> Trial:
        return self._meter.try_at(commit, (commit,))

    def confirm(self, culprit: str, parent: str) -> str | None:
        is_the_step, figures = self._meter.step_between(parent, culprit)
        if is_the_step:
            self._found.evidence = figures
            return None
        return f"No one commit makes most of the change. It is halfway at {culprit[:12]}: {figures}"
