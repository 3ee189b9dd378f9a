"""Which runs count, when a test runs again with or without the tests that ran before it.

A failure may need an earlier test: one that leaves state behind, or that sets up a fixture whose
teardown fails. So only a pass behind the same tests makes a failure good. A replay shows that: it
runs those tests again, in their order and in one process.
"""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.agent.spec import is_selected
from harness.plan.order import RunOrder, by_test, files_of, joined
from harness.results.model import Rules
from harness.results.names import NO_TESTS
from harness.results.outcomes import Run, Test, cause_key
from harness.util.cache import digest
from harness.util.text import count_of
from harness.verdicts.job.judging import error_test, has_silent_fault, judge
from harness.verdicts.job.metrics import measurement_of, with_numbers
from harness.verdicts.job.rules import apply_to_test

# If it is not known that a test needs its earlier tests, its rerun command has only cheap ones.
_CHEAP_SECONDS = 10
_FEW_SELECTORS = 3
_MAX_SELECTORS = 20
_AFTER_ADVICE = "Check the id. If files are isolated, as under ranks, name one of the same file."
_OUT_OF_BOUNDS = "out of bounds"


@dataclass(frozen=True)
class Shown:
    """What one launch was for, and what ran in it."""

    runs: Mapping[str, Sequence[Run]]
    # One for each process. Ranks are in step, and so share one.
    orders: Sequence[RunOrder]
    # If earlier tests ran too, the tests that it was for.
    only: Sequence[str] | None = None
    is_alone: bool = False
    is_replay: bool = False


class Orders:
    """Where each test of a job first ran or failed, and what it has shown elsewhere.

    A job's recorder has one. Each launch's runs go through `sift` before they are recorded. When
    the job ends, `explained` adds to each red test, and `to_store` gives what `--failed` needs.
    """

    def __init__(
        self, rules: Rules, earlier: Sequence[RunOrder] = (), after: Sequence[str] = ()
    ) -> None:
        """`earlier` has the failures of the last run. `after` is each --after."""
        self._rules = rules
        self._earlier = earlier
        self._orders = by_test(earlier)
        # The tests that have to pass in their order, each with its first cause.
        self._owing = {test: order.failures[test] for test, order in self._orders.items()}
        # A failure of one of these leaves a replay as the first run was.
        self._failed_at_first = set(self._orders)
        self._replayed: set[str] = set()
        self._after = tuple(after)
        # Each --after that has selected no test so far.
        self._unmatched = list(after)
        # Other orders in which a test has failed for its first cause.
        self._failed_too: dict[str, RunOrder] = {}
        self._passed_alone: set[str] = set()
        # The tests that have failed a second time in their order.
        self._failed_in_order: set[str] = set()
        # Of the runs that counted.
        self._causes: dict[str, set[str]] = {}
        self._seconds: dict[str, float] = {}

    @property
    def replayed(self) -> tuple[str, ...]:
        """Name the last run's failures that have passed in their order."""
        return tuple(test for test in by_test(self._earlier) if test in self._replayed)

    def afresh(self) -> "Orders":
        """Return those for the next repetition of --repeat."""
        orders = Orders(self._rules, self._earlier, self._after)
        orders._replayed = self._replayed
        return orders

    def sift(self, shown: Shown) -> tuple[dict[str, Sequence[Run]], set[str]]:
        """Return the runs that count, and the tests whose runs proved nothing."""
        ran_in: dict[str, RunOrder] = {}
        for of_process in shown.orders:
            ran_in.update(dict.fromkeys(of_process.tests, of_process))
        self._unmatched = [name for name in self._unmatched if not _selects_any(name, ran_in)]
        counted = {}
        unproved = set()
        # An earlier test that fails anew may not get as far as the state that it used to leave.
        is_intact = True
        for test, runs in shown.runs.items():
            order = ran_in.get(test)
            has_failed = runs[0].is_failure
            if not is_selected(test, shown.only):
                fault = None if self._is_declared(test, runs) else self._fault_in(test, runs)
                has_failed &= fault is not None
                counts = fault is not None and fault not in self._causes.get(test, ())
            elif order and test in self._owing:
                is_in_order = is_intact if shown.is_replay else self._is_as_before(test, order)
                counts = self._settle(test, runs, order, is_in_order)
                if not counts:
                    unproved.add(test)
                if not (counts or shown.is_replay) and runs[0].outcome == "passed":
                    self._passed_alone.add(test)
            else:
                # An import or an exit may fail only because the other files are left out.
                counts = order is not None or not shown.is_alone
                if has_failed and test not in self._seconds:
                    self._failed_at_first.add(test)
            is_intact &= not has_failed or test in self._failed_at_first
            if counts:
                counted[test] = runs
                self._note(test, runs, order)
        return counted, unproved

    def unmatched_after(self) -> list[Test]:
        """A pass with a misspelt --after would seem to show a fix."""
        if not self._unmatched:
            return []
        message = f"--after {self._unmatched[0]} names no test that ran before a --test"
        return [replace(error_test(NO_TESTS, message, _AFTER_ADVICE), after=self._after)]

    def of(self, tests: Iterable[str]) -> dict[str, RunOrder]:
        return {test: self._orders[test] for test in tests if test in self._orders}

    def passed_alone(self, tests: Iterable[str]) -> set[str]:
        return self._passed_alone.intersection(tests)

    def to_store(self, tests: Iterable[str]) -> tuple[RunOrder, ...]:
        orders = {test: self._shortest(test) for test in self.of(tests)}
        return joined(orders, {test: self._owing.get(test, "") for test in orders})

    def explained(self, test: Test, needs_a_leftover: bool) -> Test:
        """Give a red test what its rerun command needs, and say so if it passes alone."""
        if not (test.is_red and test.runs and test.id in self._orders):
            return test
        order = self._shortest(test.id)
        before = order.before(test.id)
        if test.id in self._passed_alone and test.id in self._failed_in_order:
            notes = (_passes_alone(test.id, before), *test.notes)
            test = replace(test, passes_alone=True, notes=notes)
        if self._after and test.id not in self._failed_too:
            return replace(test, after=self._typed_before(test.id, order))
        if test.passes_alone or (before and needs_a_leftover):
            return replace(test, after=selectors_before(test.id, order))
        if before and self._are_cheap(before) and (order.scope or len(before) <= _FEW_SELECTORS):
            return replace(test, after=selectors_before(test.id, order))
        return test

    def _typed_before(self, test: str, order: RunOrder) -> tuple[str, ...]:
        """Keep each --after that ran by then, unless a --test ran before the test too."""
        before = order.before(test)
        if all(is_selected(earlier, self._after) for earlier in before):
            return tuple(name for name in self._after if _selects_any(name, (*before, test)))
        return selectors_before(test, order)

    def _settle(self, test: str, runs: Sequence[Run], order: RunOrder, is_in_order: bool) -> bool:
        """Take in a new run of a test that has failed, and say whether it counts."""
        is_first_result = test not in self._seconds
        if not runs[0].is_failure:
            if is_in_order and runs[0].outcome == "passed":
                del self._owing[test]
                self._replayed.add(test)
            return is_in_order or (is_first_result and self._fault_in(test, runs) is not None)
        if is_in_order:
            self._failed_in_order.add(test)
            return True
        if _cause_of(runs) == self._owing[test]:
            self._failed_too[test] = order
            return True
        if has_silent_fault(runs):
            return True
        # It may only lack what the earlier tests set up. Under `--failed`, the code has changed.
        return is_first_result and not self._is_declared(test, runs)

    def _fault_in(self, test: str, runs: Sequence[Run]) -> str | None:
        """Return a key for the cause of a failure, or for a value that is out of its bounds."""
        if runs[0].is_failure:
            return _cause_of(runs)
        rules = self._rules.metrics
        for rule in rules if any(run.properties for run in runs) else ():
            numbered = tuple(with_numbers(run, rules) for run in runs)
            measurement = measurement_of(Test(test, "passed", runs=numbered), rule, 0)
            if measurement and not all(map(rule.is_within_bounds, measurement.values)):
                return _OUT_OF_BOUNDS
        return None

    def _is_declared(self, test: str, runs: Sequence[Run]) -> bool:
        """Say whether the runs are a failure that an [[expect]] covers."""
        return runs[0].is_failure and not apply_to_test(self._rules, judge(test, runs, None)).is_red

    def _note(self, test: str, runs: Sequence[Run], order: RunOrder | None) -> None:
        self._seconds.setdefault(test, max(run.seconds for run in runs))
        if fault := self._fault_in(test, runs):
            self._causes.setdefault(test, set()).add(fault)
        if order is None:
            return
        self._orders.setdefault(test, order)
        if runs[0].is_failure and test not in self._owing:
            self._orders[test] = order
            self._owing[test] = _cause_of(runs)

    def _is_as_before(self, test: str, order: RunOrder) -> bool:
        first = self._orders[test]
        return order.files == first.files and order.before(test) == first.before(test)

    def _shortest(self, test: str) -> RunOrder:
        first = self._orders[test]
        other = self._failed_too.get(test, first)
        if test in self._passed_alone or len(other.before(test)) > len(first.before(test)):
            return first
        return other

    def _are_cheap(self, tests: Sequence[str]) -> bool:
        """Say whether these tests have all passed, and quickly."""
        if any(test in self._causes or test not in self._seconds for test in tests):
            return False
        return sum(self._seconds[test] for test in tests) <= _CHEAP_SECONDS


def selectors_before(test: str, order: RunOrder) -> tuple[str, ...]:
    """Return each --after that puts a test where it was. Too many tests give way to their files."""
    before = order.before(test)
    if order.scope:
        return (order.scope,)
    files = tuple(files_of(before))
    for selectors in (before, files):
        if 0 < len(selectors) <= _MAX_SELECTORS:
            return selectors
    return (common_path(order.files),)


def common_path(files: Sequence[str]) -> str:
    return (os.path.commonpath(files) if files else "") or os.curdir


def _selects_any(name: str, tests: Iterable[str]) -> bool:
    return any(is_selected(test, [name]) for test in tests)


def _passes_alone(test: str, before: Sequence[str]) -> str:
    if not before:
        return "It passes alone, and fails when the suite's other test files are imported too."
    if len(before) == 1:
        return f"It passes alone, and fails behind the earlier test {before[0]}."
    return (
        f"It passes alone, and fails behind the {count_of(len(before), 'earlier test')} of its "
        f"process. To find which, run: harness bisect {shlex.quote(test)}"
    )


def _cause_of(runs: Sequence[Run]) -> str:
    lead = runs[0]
    return digest(cause_key(lead.cause) if lead.cause else lead.message)
