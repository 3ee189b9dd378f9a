"""Find the fewest earlier tests behind which a test fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.agent.spec import file_of
from harness.plan.order import RunOrder, by_test
from harness.results.model import JobResult
from harness.results.outcomes import Test
from harness.sweep.bisection import (
    CONFIRMING_RUNS,
    Bisection,
    Trial,
    fails_alike,
    first_problem,
    minimize,
    passes,
)

# Runs a test alone in one process, behind these tests and with these other files imported.
RunBehind = Callable[[Test, Sequence[str], Sequence[str]], JobResult]
# Gets each trial, and whether it took files that were only imported.
OnTrial = Callable[[Trial, bool], None]
# Runs the failed test behind these tests, with these other files imported.
_Try = Callable[[Sequence[str], Sequence[str]], Trial]

_FLAKY = "The same trial had two outcomes, so it is flaky. `run --repeat N` gives its rate"


@dataclass
class EarlierTests(Bisection):
    """`differing` has the tests that ran before the failed one, and `culprits` those it needs."""

    cell: str | None = None
    # The culprits are files, whose import is enough.
    are_imports: bool = False


def suspects_in(job: JobResult) -> list[tuple[Test, RunOrder]]:
    """Return the red tests that had a test or an import before them, the likeliest first."""
    orders: dict[str, RunOrder] = {}
    for part in job.parts:
        orders.update(by_test(part.orders))
    suspects = []
    for test in job.tests:
        order = orders.get(test.id)
        if test.is_red and order and (order.before(test.id) or len(order.files) > 1):
            suspects.append((test, order))
    return sorted(suspects, key=lambda suspect: not suspect[0].passes_alone)


def find_earlier_tests(job: JobResult, run_behind: RunBehind, on_trial: OnTrial) -> EarlierTests:
    """Take the first of a job's failures that passes alone, and narrow down what it needs."""
    found = EarlierTests([], cell=job.cell, suite=job.suite)

    def try_behind(test: Test, tests: Sequence[str], files: Sequence[str]) -> Trial:
        ran = run_behind(test, tests, files)
        taken = tuple(tests or files)
        if fails_alike(ran, test) or _fails_on_that_line(ran, test):
            trial = Trial(taken, "fails")
        elif passes(ran, test):
            trial = Trial(taken, "passes")
        else:
            trial = Trial(taken, "inconclusive", first_problem(ran, "the test did not run"))
        found.trials.append(trial)
        on_trial(trial, bool(files) and not tests)
        return trial

    red = [test for test in job.tests if test.is_red]
    found.problem = f"Nothing ran before {red[0].id} in its process"
    for test, order in suspects_in(job):
        found.test = test.id
        found.error = test.cause.error if test.cause else None
        alone = try_behind(test, (), ())
        if alone.outcome == "passes":
            return _narrowed(found, test, order, partial(try_behind, test))
        found.problem = "It fails alone too, so no earlier test is the cause"
        if alone.outcome == "inconclusive":
            found.problem = f"Alone it neither passes nor fails so ({alone.detail})"
    return found


def _fails_on_that_line(job: JobResult, failure: Test) -> bool:
    """An assertion may quote the state that was left, which differs from trial to trial."""
    origin = failure.cause and failure.cause.origin
    causes = [test.cause for test in job.tests if test.id == failure.id and test.is_red]
    return bool(origin) and any(cause and cause.origin == origin for cause in causes)


def _narrowed(found: EarlierTests, test: Test, order: RunOrder, try_behind: _Try) -> EarlierTests:
    before = order.before(test.id)
    files = [file for file in order.files if file != file_of(test.id)]
    last = try_behind((), files) if files else None
    are_imports = last is not None and last.outcome == "fails"
    if last is None or (before and not are_imports):
        last = try_behind(before, files)
    suspects = files if are_imports else list(before)
    found = replace(found, differing=suspects, are_imports=are_imports, problem=None)
    if last.outcome == "passes":
        problem = "It now passes behind the same tests too, so it is flaky or has been fixed"
        return replace(found, problem=problem)
    if last.outcome == "inconclusive":
        problem = f"Behind the same tests it now neither passes nor fails so ({last.detail})"
        return replace(found, problem=problem)

    def outcome_with(some: Sequence[str]) -> str:
        trial = try_behind((), some) if are_imports else try_behind(some, files)
        return trial.outcome

    culprits = minimize(suspects, lambda some: outcome_with(some) == "fails")
    # A test that fails by chance would lead the halving to any test at all.
    for _ in range(CONFIRMING_RUNS):
        if outcome_with(culprits) != "fails" or try_behind((), ()).outcome != "passes":
            return replace(found, problem=_FLAKY)
    return replace(found, culprits=list(culprits))
