"""Find the fewest pins, variables or ranks that turn a passing test into a failing one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Literal

from harness.config.cell import Cell
from harness.diagnosis import cause_key
from harness.results.model import JobResult
from harness.results.names import BUILD, selector_of
from harness.results.outcomes import Test
from harness.results.parts import parts_of
from harness.results.verified import standing_comparisons, standing_evidence
from harness.sweep.ends import between, differences
from harness.util.errors import InfrastructureError
from harness.util.text import first_line

# How often a test runs again with the culprit and without it. One that fails half of the time
# either way gets through once in 256 times.
CONFIRMING_RUNS = 4

# Runs a suite in a cell, with the given tests or, given none, with those selected.
RunJob = Callable[[Cell, str, Sequence[str]], JobResult]


@dataclass(frozen=True)
class Trial:
    """A run of the good cell with the bad one's value for each name in `taken`.

    With --commits, `taken` holds the commit, from which the test may be absent.
    """

    taken: tuple[str, ...]
    outcome: Literal["fails", "passes", "inconclusive", "absent"]
    detail: str = ""
    # With --metric, the value of each of its runs.
    values: tuple[float, ...] = ()


@dataclass
class Bisection:
    """The answer. A bisector fills it in as it goes, and returns a copy at the end."""

    differing: list[str]
    culprits: list[str] = field(default_factory=list)
    suite: str | None = None
    test: str | None = None
    error: str | None = None
    trials: list[Trial] = field(default_factory=list)
    # Why there are no culprits, if there are none.
    problem: str | None = None
    # With --metric: its name, each end's values, and whether noise could account for their gap.
    metric: str | None = None
    good_values: list[float] = field(default_factory=list)
    bad_values: list[float] = field(default_factory=list)
    inconclusive: bool = False


class Bisector:
    """Made for one bisection. `bisect` finds a test that regressed, then runs the trials."""

    def __init__(
        self, good: Cell, bad: Cell, run_job: RunJob, on_trial: Callable[[Trial], None]
    ) -> None:
        self._good = good
        self._bad = bad
        self._run_job = run_job
        self._on_trial = on_trial
        self._found = Bisection(differences(good, bad))

    def bisect(self, suites: Sequence[str]) -> Bisection:
        found = self._found
        if not found.differing:
            return replace(found, problem="The two have the same pins and variables")
        regression = self._find_regression(suites)
        if regression is None:
            return replace(found, problem="No test fails at the bad end and passes at the good one")
        suite, failure = regression
        found.suite = suite
        found.test = failure.id
        found.error = failure.cause.error if failure.cause else None

        def fails(taken: tuple[str, ...]) -> bool:
            trial = self._try(taken, suite, failure)
            found.trials.append(trial)
            self._on_trial(trial)
            return trial.outcome == "fails"

        return culprits_of(found, self._good, self._bad, fails)

    def _find_regression(self, suites: Sequence[str]) -> tuple[str, Test] | None:
        reasons_not_run = []
        for suite in suites:
            job = self._run_job(self._bad, suite, ())
            failures = [test for test in job.tests if test.is_red]
            if failures:
                job = self._run_job(self._good, suite, _selectors_to_repeat(failures))
            for failure in failures:
                if passes(job, failure):
                    return suite, failure
            if job.status == "not-run" and job.reason:
                reasons_not_run.append(job.reason)
        if suites and len(reasons_not_run) == len(suites):
            raise InfrastructureError(f"The two ends cannot run here: {reasons_not_run[0]}.")
        return None

    def _try(self, taken: tuple[str, ...], suite: str, failure: Test) -> Trial:
        cell = between(self._good, self._bad, taken, f"trial-{len(self._found.trials) + 1}")
        job = self._run_job(cell, suite, _selectors_to_repeat([failure]))
        if fails_alike(job, failure):
            return Trial(taken, "fails")
        if passes(job, failure):
            return Trial(taken, "passes")
        return Trial(taken, "inconclusive", first_problem(job, "the test did not run"))


def _selectors_to_repeat(failures: Sequence[Test]) -> list[str]:
    """A failure that needs the tests before it would pass in every narrower trial."""
    if any(test.after for test in failures):
        return []
    return selectors_for([test.id for test in failures])


def selectors_for(tests: Sequence[str]) -> list[str]:
    """Select these tests. If any of them stands for the whole job, select all, with no selector."""
    selectors = []
    for test in tests:
        selector = selector_of(test)
        if selector is None:
            return []
        selectors.append(selector)
    return selectors


def first_problem(job: JobResult, default: str) -> str:
    """Return a job's first error, or else why it did not run."""
    message = next((test.message for test in job.tests if test.is_red), job.reason)
    return first_line(message or default)


def fails_alike(job: JobResult, failure: Test) -> bool:
    for test in job.tests:
        if test.id == failure.id and test.is_red and test.cause and failure.cause:
            if test.cause.category == failure.cause.category == "divergence":
                # Its figures, and the names of its weights, change with the pins.
                return True
            return cause_key(test.cause) == cause_key(failure.cause)
    return False


def culprits_of(
    found: Bisection, good: Cell, bad: Cell, fails: Callable[[tuple[str, ...]], bool]
) -> Bisection:
    """Narrow the differences down, given a function that runs one trial."""
    # Trials have the good end's image and container, which may be what matters.
    all_taken = between(good, bad, found.differing, bad.name)
    if _recipe(all_taken) != _recipe(bad) and not fails(tuple(found.differing)):
        return replace(found, problem="The cause is in the Dockerfile or container, not in a pin")
    return replace(found, culprits=list(minimize(found.differing, fails)))


def passes(job: JobResult, failure: Test) -> bool:
    """Say whether a job is free of a failure.

    A failed build, import or exit has no counterpart in a job that lacks that fault.
    """
    verdicts = {test.id: test.verdict for test in job.tests}
    if not _was_checked(job, failure):
        return False
    if failure.id in verdicts or not job.ran:
        return verdicts.get(failure.id) in ("passed", "flaky")
    is_of_one_test = selector_of(failure.id) == failure.id and "::" in failure.id
    return failure.id == BUILD or (not is_of_one_test and "passed" in verdicts.values())


def _was_checked(job: JobResult, failure: Test) -> bool:
    """A check that saw nothing, or could not compare, has not shown that a divergence is gone."""
    if not (failure.cause and failure.cause.category == "divergence"):
        return True
    if any(run.is_failure for run in failure.runs):
        evidence = standing_evidence(parts_of(job))
        return any(one.test == failure.id and one.check == "replicas" for one in evidence)
    comparisons = standing_comparisons(parts_of(job))
    return {one.outcome for one in comparisons if one.test == failure.id} == {"agrees"}


def _recipe(cell: Cell) -> object:
    return cell.build, cell.image, cell.container, cell.gpu


def minimize(changes: Sequence[str], fails: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Return a subset of the changes that fails, from which no change can be dropped.

    All the changes together are known to fail. A lone culprit takes two trials per halving.
    """
    try_once = cache(fails)

    def first_failing(subsets: list[tuple[str, ...]]) -> tuple[str, ...] | None:
        for subset in subsets:
            if try_once(subset):
                return subset
        return None

    suspects = tuple(changes)
    parts = 2
    while len(suspects) > 1:
        bounds = [len(suspects) * number // parts for number in range(parts + 1)]
        spans = list(pairwise(bounds))
        alone = [suspects[start:end] for start, end in spans]
        without = [suspects[:start] + suspects[end:] for start, end in spans]
        if smaller := first_failing(alone):
            suspects = smaller
            parts = 2
        elif smaller := first_failing(without):
            suspects = smaller
            parts = max(parts - 1, 2)
        elif parts < len(suspects):
            parts = min(2 * parts, len(suspects))
        else:
            break
    return suspects
