"""A running job's metrics: their verdicts so far, and so which tests to measure again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.history.database import opened
from harness.results.metrics import Measurement, MetricRule
from harness.results.model import JobResult
from harness.results.outcomes import Test
from harness.util.masking import masked
from harness.verdicts.job.baselines import Point, judged
from harness.verdicts.job.metrics import measurement_of


class Meter:
    """The latest measurement of each metric and test in one job.

    After each launch, `Attempts` has it `read` the tests that passed and `judge` what they gave.
    The job's result takes `measurements` at the end.
    """

    def __init__(self, job: JobResult, history: Path | None, least: int | None) -> None:
        """`job` is the result of a job that has just started. `least` is its --measurements."""
        self._job = job
        self._history = history
        self._least = least or 1
        self._latest: dict[tuple[str, str], Measurement] = {}
        # Under --repeat, those of earlier repetitions: the last, and the first that was red.
        self._earlier: dict[tuple[str, str], Measurement] = {}
        self._red: dict[tuple[str, str], Measurement] = {}

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        return tuple((self._earlier | self._latest | self._red).values())

    @property
    def suspects(self) -> set[str]:
        return {latest.test for latest in self._latest.values() if latest.verdict == "suspect"}

    def end_repetition(self) -> set[str]:
        """Name the tests that gave a red value in it. No later repetition makes that good."""
        red = {key: latest for key, latest in self._latest.items() if latest.is_red}
        self._red = red | self._red
        self._earlier |= self._latest
        self._latest = {}
        return {test for _, test in red}

    def read(self, tests: Iterable[Test]) -> list[Measurement]:
        measurements = []
        for test in tests:
            for rule in self._job.rules.metrics:
                if measurement := measurement_of(test, rule, self._job.started or 0):
                    measurements.append(measurement)
        return measurements

    def judge(
        self, measurements: Sequence[Measurement], hardware: str, processes: int
    ) -> tuple[frozenset[str], frozenset[str]]:
        """Judge and keep these. Name the tests that broke a bound, and those that need a value."""
        rules = {rule.name: rule for rule in self._job.rules.metrics}
        measurements = [replace(m, hardware=hardware, processes=processes) for m in measurements]
        past = self._past(measurements)
        outside = set()
        unsure = set()
        for measurement in measurements:
            key = measurement.name, measurement.test
            rule = rules[measurement.name]
            measurement = self._latest[key] = judged(measurement, rule, past.get(key))
            if measurement.verdict == "out-of-bounds":
                outside.add(measurement.test)
            if self._needs_a_value(measurement, rule):
                unsure.add(measurement.test)
        return frozenset(outside), frozenset(unsure)

    def _needs_a_value(self, measurement: Measurement, rule: MetricRule) -> bool:
        has_too_few = rule.tolerance is not None and 0 < len(measurement.values) < self._least
        return has_too_few or measurement.verdict == "suspect"

    def _past(self, measurements: Sequence[Measurement]) -> Mapping[tuple[str, str], list[Point]]:
        if not self._history:
            return {}
        past = {}
        with opened(self._history) as history:
            for measurement in measurements:
                points = history.points(self._job.cell, self._job.suite, masked(measurement))
                past[measurement.name, measurement.test] = points
        return past
