"""One result for each test, and its rate of failure, from the repetitions of --repeat."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain

from harness.plan.order import RunOrder, by_test, joined
from harness.results.model import Rules
from harness.results.outcomes import Test, cause_key
from harness.verdicts.job.judging import faults_in
from harness.verdicts.job.rules import is_red_by

_MAX_CAUSES = 10


class Repeats:
    """Lasts as long as a job's recorder, which calls `add` as each repetition ends.

    Of each test it keeps the gravest result, so its size does not grow with the repetitions.
    """

    def __init__(self, rules: Rules) -> None:
        # The patterns of `must_print` that every repetition has printed.
        self.printed: set[str] | None = None
        self._rules = rules
        self._tests: dict[str, Test] = {}
        self._runs: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._orders: dict[str, RunOrder] = {}

    @property
    def tests(self) -> list[Test]:
        return [replace(test, rate=self._rate_of(name)) for name, test in self._tests.items()]

    @property
    def attempts(self) -> set[int]:
        """Return the numbers of the attempts whose runs are kept."""
        runs = chain.from_iterable(test.runs for test in self._tests.values())
        return {run.attempt for run in runs}

    @property
    def orders(self) -> tuple[RunOrder, ...]:
        causes = {test: order.failures[test] for test, order in self._orders.items()}
        return joined(self._orders, causes)

    def add(
        self,
        tests: Iterable[Test],
        orders: Iterable[RunOrder],
        with_red_metric: Collection[str],
        printed: set[str],
    ) -> None:
        self.printed = printed if self.printed is None else self.printed & printed
        # A test's first order with a failure is the one to keep.
        for name, order in by_test(orders).items():
            if not self._failures[name]:
                self._orders[name] = order
        for test in tests:
            is_red = is_red_by(self._rules, test)
            self._runs[test.id] += is_red or test.verdict != "skipped"
            self._failures[test.id] += is_red or test.id in with_red_metric
            kept = self._tests.setdefault(test.id, test)
            if self._gravity(test) > self._gravity(kept):
                self._tests[test.id] = test
            elif is_red and _has_another_cause(test, kept):
                self._tests[test.id] = replace(kept, runs=kept.runs + test.runs)

    def _rate_of(self, test: str) -> tuple[int, int] | None:
        """A repetition that skipped it is no run."""
        return (self._failures[test], self._runs[test]) if self._runs[test] else None

    def _gravity(self, test: Test) -> tuple[bool, bool, bool]:
        return is_red_by(self._rules, test), test.is_red, test.verdict != "skipped"


def _has_another_cause(test: Test, kept: Test) -> bool:
    known = _causes(kept)
    return len(known) < _MAX_CAUSES and not _causes(test) <= known


def _causes(test: Test) -> set[tuple[str, str]]:
    return {cause_key(cause) for _, cause in faults_in(test) if cause}
