"""All that a job's attempts have shown so far, and the verdicts that follow."""

from collections.abc import Iterable, Mapping, Sequence

from harness.plan import Job
from harness.results.expectations import apply_to_test, unmet_job_expectations
from harness.results.loaded import LoadedRecord
from harness.results.model import Attempt, Run, Status, Test
from harness.results.skips import bound_skips, require_a_test
from harness.results.verdicts import error_test, judge


class Ledger:
    def __init__(self, job: Job, loaded: LoadedRecord) -> None:
        self.loaded = loaded
        self.attempts: list[Attempt] = []
        self.deselected = 0
        self._job = job
        # In the order of collection. A test that has not run yet has no runs.
        self._runs: dict[str, list[Run]] = {}
        self._relaunched: set[str] = set()
        self._found: dict[str, Test] = {}

    def record(
        self, attempt: Attempt, collected: Iterable[str], runs: Mapping[str, Sequence[Run]]
    ) -> None:
        self.attempts.append(attempt)
        for test in collected:
            self._runs.setdefault(test, [])
        for test, its_runs in runs.items():
            if attempt.kind == "relaunch" and not self._runs.get(test):
                self._relaunched.add(test)
            self._runs.setdefault(test, []).extend(its_runs)

    def add_error(self, test: Test) -> None:
        self._runs.setdefault(test.id, [])
        self._found[test.id] = test

    def give_up_on(self, tests: Iterable[str], why: str, advice: str) -> None:
        for test in tests:
            if not self._runs.get(test):
                self.add_error(error_test(test, f"Never ran: {why}", advice))

    def worth_retrying(self, tests: Iterable[str]) -> list[str]:
        if self.loaded.differences:
            return []
        judged = (self._judge(test) for test in tests if self._runs.get(test))
        return [
            test.id
            for test in judged
            if test.is_red
            and not (test.cause and test.cause.deterministic)
            and apply_to_test(self._job, test).is_red
        ]

    def so_far(self) -> list[Test]:
        """The verdicts of a job that was cut short, less tests that some rank was still in."""
        ranks = self._job.suite.ranks or 1
        decided = [
            test
            for test, runs in self._runs.items()
            if len(runs) >= ranks or any(run.is_failure for run in runs)
        ]
        return [apply_to_test(self._job, self._judge(test)) for test in decided]

    def conclude(self) -> tuple[Status, list[Test]]:
        tests = [self._found.get(test) or self._judge(test) for test in self._runs]
        if not tests and self._job.is_narrowed and self.deselected:
            return "deselected", []
        tests = self.loaded.judge(require_a_test(bound_skips(self._job, tests)))
        tests = [apply_to_test(self._job, test) for test in tests]
        tests += unmet_job_expectations(self._job, tests)
        return status_of(tests), tests

    def _judge(self, test: str) -> Test:
        return judge(test, self._runs[test], self._job.suite.ranks, test in self._relaunched)


def status_of(tests: Sequence[Test]) -> Status:
    if any(test.is_red for test in tests):
        return "failed"
    return "known" if any(test.verdict == "known" for test in tests) else "passed"
