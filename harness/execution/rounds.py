"""How far a target has got, and the rounds in which its tests run again.

A failed test is retried alone first, which is quick. If it passes so, a replay runs it behind the
tests that it first ran behind. One replay serves all the tests of one process.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.plan.order import RunOrder, joined
from harness.sources.workload import Target
from harness.verdicts.job.baselines import MAX_VALUES

# A relaunch runs the tests that remain after a fault. A retry runs tests again, because they failed
# or a metric needs another value.
Kind = Literal["first", "relaunch", "retry"]

# Up to this many failed tests are each retried in a launch of their own. More share one.
_MAX_ALONE = 3
# A replay proves nothing if an earlier test fails in it, which may be by chance.
_MAX_REPLAYS = 2


@dataclass(frozen=True)
class Round:
    kind: Kind
    only: tuple[str, ...] | None
    # The tests that it still owes a result, as far as they are known.
    pending: tuple[str, ...] = ()
    done: frozenset[str] = frozenset()
    is_alone: bool = False
    order: RunOrder | None = None


@dataclass(frozen=True)
class Progress:
    """How far one target has got."""

    target: Target
    dealt: int
    first: Round | None
    # A retry or a new measurement that is under way. With -x it interrupts the first round.
    again: Round | None = None
    queued: tuple[Round, ...] = ()
    fatal_imports: tuple[str, ...] = ()
    is_collected: bool = False
    # Its tests, in their order.
    due: tuple[str, ...] = ()
    red: frozenset[str] = frozenset()
    retryable: frozenset[str] = frozenset()
    unsure: frozenset[str] = frozenset()
    unproved: frozenset[str] = frozenset()
    orders: Mapping[str, RunOrder] = field(default_factory=dict)
    retried: Counter[str] = field(default_factory=Counter)
    # How often in a row each test's run has not counted.
    in_vain: Counter[str] = field(default_factory=Counter)
    measured_again: Counter[str] = field(default_factory=Counter)

    @property
    def current_round(self) -> Round:
        current = self.again or self.first
        assert current
        return current


def to_retry(progress: Progress, retries: int) -> list[str]:
    retryable = _in_their_order(progress, progress.retryable - progress.unproved)
    return [test for test in retryable if progress.retried[test] < retries]


def beyond_replay(progress: Progress) -> tuple[str, ...]:
    unproved = _in_their_order(progress, progress.unproved)
    return tuple(test for test in unproved if progress.in_vain[test] >= _MAX_REPLAYS)


def with_retries(progress: Progress, failed: Sequence[str]) -> Progress:
    """Queue the retries that are alone, or else the replays, which then serve the most tests."""
    if alone := [test for test in failed if test not in progress.orders]:
        groups = [[test] for test in alone] if len(alone) <= _MAX_ALONE else [alone]
        rounds = tuple(Round("retry", tuple(tests), is_alone=True) for tests in groups)
        return replace(progress, queued=rounds, retried=progress.retried + Counter(alone))
    unproved = _in_their_order(progress, progress.unproved)
    return replace(
        progress,
        queued=_replays(progress, [*failed, *unproved]),
        retried=progress.retried + Counter(failed),
        in_vain=progress.in_vain + Counter(unproved),
    )


def with_measurements(progress: Progress) -> Progress:
    unsure = _in_their_order(progress, progress.unsure - progress.red)
    tests = [test for test in unsure if progress.measured_again[test] < MAX_VALUES - 1]
    rounds = _replays(progress, [test for test in tests if test in progress.orders])
    if together := tuple(test for test in tests if test not in progress.orders):
        rounds += (Round("retry", together),)
    return replace(progress, queued=rounds, measured_again=progress.measured_again + Counter(tests))


def _replays(progress: Progress, tests: Sequence[str]) -> tuple[Round, ...]:
    orders = joined(progress.orders, dict.fromkeys(tests, ""))
    return tuple(Round("retry", tuple(order.failures), order=order) for order in orders)


def _in_their_order(progress: Progress, tests: Collection[str]) -> list[str]:
    return [test for test in progress.due if test in tests]
