"""Tell which end of a bisection a cell or a commit is like, by a number that is noisy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Generic, TypeVar

from harness.results.metrics import MetricRule, change, figure, worsening
from harness.results.model import JobResult
from harness.sweep.bisection import (
    Bisection,
    Trial,
    first_problem,
    selectors_for,
)
from harness.util.errors import InfrastructureError
from harness.util.text import count_of

_MIN_END_ROUNDS = 3
_MAX_END_ROUNDS = 10
_MIN_TRIAL_ROUNDS = 2
_MAX_TRIAL_ROUNDS = 8
# Student's t that chance exceeds once in 1,000, for each number of degrees of freedom.
_CRITICAL_T = {4: 7.17, 6: 5.21, 8: 4.50, 10: 4.14, 12: 3.93, 14: 3.79}
# How many standard errors a trial has to be from halfway between the ends.
_MIN_STANDARD_ERRORS = 3
# A machine's speed wanders, so a trial is held against the ends' latest values.
_RECENT_VALUES = 7
# Rounding errors are no difference.
_EPSILON = 1e-12

# What is measured: a cell, or a commit.
T = TypeVar("T")


class _NoValue(Exception):
    """A run did not give the metric. The message says why."""


@dataclass(frozen=True)
class _Sample:
    """A trimmed mean, as in Yuen's test, so that one outlier neither decides nor hides a gap."""

    centre: float
    count: int
    sum_of_squares: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "_Sample":
        ordered = sorted(values)
        cut = len(values) // 5
        kept = ordered[cut : len(ordered) - cut]
        clamped = [min(max(value, kept[0]), kept[-1]) for value in ordered]
        middle = fmean(clamped)
        return cls(fmean(kept), len(kept), sum((value - middle) ** 2 for value in clamped))


def _samples(*groups: Sequence[float]) -> tuple[list[_Sample], float]:
    """Return a sample for each group, and their pooled standard deviation."""
    # Logarithms make noise alike in fast and slow cells.
    if all(min(group) > 0 for group in groups):
        groups = tuple(list(map(math.log, group)) for group in groups)
    samples = [_Sample.of(group) for group in groups]
    degrees_of_freedom = sum(sample.count - 1 for sample in samples)
    variance = sum(sample.sum_of_squares for sample in samples) / degrees_of_freedom
    return samples, math.sqrt(variance)


def _differ(good_values: Sequence[float], bad_values: Sequence[float]) -> bool:
    (good, bad), deviation = _samples(good_values, bad_values)
    error = deviation * math.sqrt(1 / good.count + 1 / bad.count)
    critical_t = _CRITICAL_T[good.count + bad.count - 2]
    return abs(good.centre - bad.centre) > critical_t * error + _EPSILON


def _is_like_bad(
    values: Sequence[float], good_values: Sequence[float], bad_values: Sequence[float]
) -> bool | None:
    """Say whether values are nearer to the bad end, or None while noise could account for that."""
    (trial, good, bad), deviation = _samples(values, good_values, bad_values)
    past_halfway = trial.centre - (good.centre + bad.centre) / 2
    error = deviation * math.sqrt(1 / trial.count + (1 / good.count + 1 / bad.count) / 4)
    if abs(past_halfway) <= _MIN_STANDARD_ERRORS * error + _EPSILON:
        return None
    is_like_bad = (past_halfway > 0) == (bad.centre > good.centre)
    # An outlier moves a mean of two past halfway, so most values must be on that side too.
    good_median = median(good_values)
    bad_median = median(bad_values)
    nearer_to_bad = [abs(value - bad_median) < abs(value - good_median) for value in values]
    has_majority = 2 * nearer_to_bad.count(is_like_bad) > len(values)
    return is_like_bad if has_majority else None


class Meter(Generic[T]):
    """Made for one bisection, whose `found` it fills in. Call `compare_ends`, then `try_at`.

    Each trial also measures the ends again, so their lists of values keep growing.
    """

    def __init__(
        self,
        found: Bisection,
        good: T,
        bad: T,
        run_job: Callable[[T, str, Sequence[str]], JobResult],
        needs_like_hardware: bool = True,
    ) -> None:
        assert found.metric
        self._found = found
        self._good = good
        self._bad = bad
        self._run_job = run_job
        self._needs_like_hardware = needs_like_hardware
        self._rule = MetricRule(found.metric)
        self._hardware: set[str] = set()

    def compare_ends(self, suites: Sequence[str]) -> str | None:
        """Pick a test and measure both ends. Return why there is nothing to bisect, if so."""
        found = self._found
        try:
            self._choose_test(suites)
            is_different = self._tell_apart(
                self._good, self._bad, found.good_values, found.bad_values
            )
        except _NoValue as reason:
            return f"An end gave no {found.metric}: {reason}"
        good = median(found.good_values)
        bad = median(found.bad_values)
        unit = self._rule.unit
        found.error = (
            f"{found.metric} is {figure(good, unit)} at the good end and {figure(bad, unit)} at "
            f"the bad one ({change(bad, good)})"
        )
        if not is_different:
            found.inconclusive = True
            runs = count_of(len(found.good_values), "run")
            return f"It is inconclusive: after {runs} each, the ends do not differ beyond noise"
        if self._rule.better and worsening(bad, good, self._rule.better) < 0:
            return "The bad end is the better one. Swap them"
        return None

    def try_at(self, point: T, taken: tuple[str, ...]) -> Trial:
        try:
            return self._try(point, taken)
        except _NoValue as reason:
            return Trial(taken, "inconclusive", str(reason))

    def step_between(self, before: T, after: T) -> tuple[bool, str]:
        """Say whether most of the gap between the ends lies between these two, and give figures."""
        old_values: list[float] = []
        new_values: list[float] = []
        try:
            is_different = self._tell_apart(before, after, old_values, new_values)
        except _NoValue as reason:
            return False, f"a run gave no {self._rule.name}: {reason}"
        old = median(old_values)
        new = median(new_values)
        gap = median(self._found.bad_values) - median(self._found.good_values)
        unit = self._rule.unit
        figures = f"{figure(old, unit)} without it and {figure(new, unit)} with it"
        is_most_of_gap = 2 * (new - old) * gap > gap**2
        return is_different and is_most_of_gap, f"{self._rule.name} is {figures}"

    def _choose_test(self, suites: Sequence[str]) -> None:
        """Take the test that lost most. These runs only choose, so they cannot bias the answer."""
        losses = []
        jobs = []
        for suite in suites:
            good_job = self._run_job(self._good, suite, ())
            bad_job = self._run_job(self._bad, suite, ())
            jobs += [good_job, bad_job]
            rules = {rule.name: rule for rule in bad_job.rules.metrics}
            self._rule = rules.get(self._rule.name, self._rule)
            good = self._values_in(good_job)
            bad = self._values_in(bad_job)
            for test in good.keys() & bad.keys():
                losses.append((self._loss(good[test], bad[test]), suite, test))
        if not losses:
            lacking = next((job for job in jobs if not self._values_in(job)), jobs[0])
            if not lacking.ran and lacking.status != "deselected":
                raise InfrastructureError(f"The two ends cannot run here: {lacking.reason}.")
            raise _NoValue(_why_none(lacking))
        _, self._found.suite, self._found.test = max(losses)

    def _loss(self, good: float, bad: float) -> float:
        """Return the loss as a fraction. If neither direction is better, any change is a loss."""
        loss = worsening(bad, good, self._rule.better) / (abs(good) or 1)
        return loss if self._rule.better else abs(loss)

    def _tell_apart(
        self, first: T, second: T, of_first: list[float], of_second: list[float]
    ) -> bool:
        """Add to each one's values until they differ beyond noise, or there are enough."""
        turns = [(first, of_first), (second, of_second)]
        for rounds in range(1, _MAX_END_ROUNDS + 1):
            for point, values in turns:
                values.append(self._measure(point))
            if rounds >= _MIN_END_ROUNDS and _differ(of_first, of_second):
                return True
            # Each goes first in turn, so that neither always follows the other.
            turns.reverse()
        return False

    def _try(self, point: T, taken: tuple[str, ...]) -> Trial:
        good = self._found.good_values
        bad = self._found.bad_values
        values: list[float] = []
        is_like_bad = None
        while is_like_bad is None and len(values) < _MAX_TRIAL_ROUNDS:
            values.append(self._measure(point))
            if len(good) <= len(bad):
                good.append(self._measure(self._good))
            else:
                bad.append(self._measure(self._bad))
            if len(values) >= _MIN_TRIAL_ROUNDS:
                is_like_bad = _is_like_bad(values, good[-_RECENT_VALUES:], bad[-_RECENT_VALUES:])
        detail = f"{figure(median(values), self._rule.unit)} in {count_of(len(values), 'run')}"
        if is_like_bad is None:
            return Trial(taken, "inconclusive", f"{detail}, between the ends", tuple(values))
        if is_like_bad:
            return Trial(taken, "fails", detail, tuple(values))
        return Trial(taken, "passes", detail, tuple(values))

    def _measure(self, point: T) -> float:
        suite = self._found.suite or ""
        test = self._found.test or ""
        job = self._run_job(point, suite, selectors_for([test]))
        value = self._values_in(job).get(test)
        if value is None:
            raise _NoValue(_why_none(job))
        self._hardware.update(measurement.hardware for measurement in job.metrics)
        if len(self._hardware) > 1 and self._needs_like_hardware:
            raise InfrastructureError(
                f"The trials ran on unlike hardware: {' and '.join(sorted(self._hardware))}. "
                "Keep them to one kind of node, with `constraint` or `node_selector`."
            )
        return value

    def _values_in(self, job: JobResult) -> dict[str, float]:
        return {
            measurement.test: measurement.value
            for measurement in job.metrics
            if measurement.name == self._rule.name and measurement.value is not None
        }


def _why_none(job: JobResult) -> str:
    return first_problem(job, "no selected test gives it")
