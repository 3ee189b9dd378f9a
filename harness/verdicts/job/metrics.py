"""From the numbers that ranks gave to a job's measurements, and from those to red results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import mean, median, quantiles

from harness.plan.jobs import Job
from harness.results import names
from harness.results.metrics import Measurement, MetricRule, figure, moment
from harness.results.model import JobResult, Part, Rules
from harness.results.outcomes import Cause, Run, Test
from harness.results.parts import by_setup, is_whole, with_splits_as_one
from harness.util.patterns import matches
from harness.util.text import count_of, first_line
from harness.verdicts.job.judging import by_attempt

_REDUCE: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": mean,
    "median": median,
    "min": min,
    "max": max,
    "sum": sum,
    "last": lambda values: values[-1],
}
# How to get the worst rank's value, by which direction is better.
_WORST = {"higher": "min", "lower": "max", None: "mean"}
_MIN_REPEATS_FOR_A_SPREAD = 4
# Squares and sums of larger numbers would overflow.
_LARGEST = 1e150
# These hold no figure, so that a metric that stays red keeps one cause.
_ERRORS = {
    "regressed": "is worse than its history allows",
    "drifted": "is worse than its history allows",
    "out-of-bounds": "is out of its bounds",
    "invalid": "is not a number",
}
_ADVICE = {
    "out-of-bounds": "Find the cause with `harness bisect --metric`, or move the bound.",
    "invalid": "Give one plain, finite number, with no unit and no commas.",
}
_REGRESSION_ADVICE = (
    "Find the pin with `harness bisect --metric`. If the new baseline is meant, report.html has "
    "the entry for harness.toml that accepts it."
)
_AFTER_A_FAILURE_ADVICE = (
    "Fix the job's other failures first. One may be of the test that gives it."
)
_MISSING_ADVICE = (
    "Give it with `record_property`, or fix the suite's `measure`. If it is another suite's, "
    "name that one in the metric's `suites`."
)


def metric_rules(job: Job) -> tuple[MetricRule, ...]:
    rules = []
    for name, metric in job.metrics.items():
        combine = str(metric.combine)
        if metric.combine in (None, "worst"):
            combine = _WORST[metric.direction]
        accepted = []
        for entry in metric.accept:
            if any(matches(job.cell.name, glob) for glob in entry.cell):
                accepted.append((entry.since, entry.reason))
        rule = MetricRule(
            name,
            better=metric.direction,
            unit=metric.unit or "",
            combine=combine,
            repeats=metric.repeats,
            min=metric.min,
            max=metric.max,
            tolerance=metric.tolerance,
            accepted=tuple(sorted(accepted)),
            required=name in job.required_metrics,
            of=metric.of,
            retries=job.suite.retries,
        )
        rules.append(rule)
    return tuple(rules)


def with_numbers(run: Run, rules: Sequence[MetricRule]) -> Run:
    """Fill in a run's `metrics` from each of its properties that is a number."""
    if not run.properties:
        return run
    metrics = {}
    for name in dict(run.properties):
        if numbers := _numbers(_given(run, name)):
            metrics[name] = numbers[-1]
    for rule in rules:
        if numbers := _numbers(_given(run, rule.given_as)):
            metrics[rule.name] = _REDUCE[rule.repeats](numbers)
    return replace(run, metrics=metrics)


def measurement_of(test: Test, rule: MetricRule, measured: float) -> Measurement | None:
    """Combine the ranks of each attempt in which the test passed. The result is not judged yet."""
    failed = {run.attempt for run in test.runs if run.is_failure}
    passed = [run for run in test.runs if run.attempt not in failed and run.outcome == "passed"]
    runs = [run for run in passed if _given(run, rule.given_as)]
    if not runs:
        return None
    if remark := _describe_non_number(runs, rule):
        return Measurement(rule.name, test.id, measured, (), None, verdict="invalid", remark=remark)
    values = []
    for attempt in by_attempt(runs):
        of_ranks = [run.metrics[rule.name] for run in attempt]
        values.append(_REDUCE[rule.combine](of_ranks))
    spreads = [_spread(run, rule) for run in runs]
    spread = max((spread for spread in spreads if spread is not None), default=None)
    return Measurement(rule.name, test.id, measured, tuple(values), median(values), spread=spread)


def _describe_non_number(runs: Sequence[Run], rule: MetricRule) -> str | None:
    for run in runs:
        for text in _given(run, rule.given_as):
            if not _numbers([text]):
                who = "it" if run.rank is None else f"rank {run.rank}"
                return f"{who} gave {first_line(text, 80)!r}"
    return None


def _given(run: Run, name: str) -> list[str]:
    return [text for key, text in run.properties if key == name]


def _numbers(texts: Sequence[str]) -> list[float]:
    """Parse the texts. Return nothing if any of them is not a usable number."""
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        return []
    if all(math.isfinite(number) and abs(number) < _LARGEST for number in numbers):
        return numbers
    return []


def _spread(run: Run, rule: MetricRule) -> float | None:
    numbers = _numbers(_given(run, rule.given_as))
    if rule.repeats == "last" or len(numbers) < _MIN_REPEATS_FOR_A_SPREAD:
        return None
    low, middle, high = quantiles(numbers, method="inclusive")
    return (high - low) / abs(middle) if middle else None


def standing_measurements(parts: Sequence[Part], rules: Rules) -> tuple[Measurement, ...]:
    """Keep one for each test: a red one, or else one that is still to be judged, or the latest."""
    gravest: dict[tuple[str, str], Measurement] = {}
    for measurement in measurements_of_each_setup(parts, rules):
        key = _key(measurement)
        if key not in gravest or _gravity(measurement) >= _gravity(gravest[key]):
            gravest[key] = measurement
    return tuple(gravest.values())


def _key(measurement: Measurement) -> tuple[str, str]:
    return measurement.name, measurement.test


def _gravity(measurement: Measurement) -> tuple[bool, bool, float]:
    return measurement.is_red, measurement.awaits_judging, measurement.measured


def measurements_of_each_setup(parts: Sequence[Part], rules: Rules) -> list[Measurement]:
    """Keep each test's latest in each setup. As with a failure, a red one stands until a pass."""
    measurements = []
    for group in by_setup(parts):
        measurements += _of_one_setup(group, rules)
    return measurements


def _of_one_setup(parts: Sequence[Part], rules: Rules) -> list[Measurement]:
    standing: list[Measurement] = []
    for part in parts:
        standing = [old for old in standing if not _is_replaced(old, part, rules.metrics)]
        held = set(map(_key, standing))
        standing += [new for new in part.metrics if _key(new) not in held]
    if rules.is_script or not standing or len(parts) < 2:
        return standing
    whole = [part for part in with_splits_as_one(parts) if _has_run_whole(part)]
    return [measurement for measurement in standing if not _is_of_removed_test(measurement, whole)]


def _is_of_removed_test(measurement: Measurement, whole: Sequence[Part]) -> bool:
    """Say whether a later run of the whole job did not have the measurement's test."""
    later = [part for part in whole if part.started > measurement.measured]
    return any(measurement.test not in part.collected for part in later)


def _has_run_whole(part: Part) -> bool:
    return part.ending == "finished" and part.is_listed and is_whole(part)


def _is_replaced(old: Measurement, later: Part, rules: Sequence[MetricRule]) -> bool:
    again = [new for new in later.metrics if _key(new) == _key(old)]
    verdicts = [test.verdict for test in later.tests or () if test.id == old.test]
    if not old.is_red:
        return bool(again or verdicts)
    if again:
        return again[0].is_red or clears(again[0], old)
    has_passed = bool(verdicts) and verdicts[0] in ("passed", "flaky")
    if _has_run_whole(later):
        # If the metric is still required, `missing_metrics` makes this part red.
        return has_passed or old.test not in later.collected
    has_rule = any(rule.name == old.name for rule in rules)
    return has_passed and not has_rule


def clears(now: Measurement, red: Measurement) -> bool:
    """Say whether a value that is not red shows that the fault is gone."""
    if red.verdict in ("regressed", "drifted"):
        return now.verdict == "ok" or now.doubt in ("no-rule", "new-level")
    return True


def metric_failures(job: JobResult) -> Iterator[Test]:
    """Yield a result for each red or flaky measurement."""
    rules = {rule.name: rule for rule in job.rules.metrics}
    for measurement in job.metrics:
        rule = rules.get(measurement.name, MetricRule(measurement.name))
        if measurement.is_red:
            yield _failure(job, measurement, rule.unit)
        elif not all(map(rule.is_within_bounds, measurement.values)):
            yield _flake(measurement, rule)


def missing_metrics(
    rules: Rules, parts: Sequence[Part], tests: Sequence[Test], ran_every_test: bool
) -> Iterator[Test]:
    """Yield a result for each metric that is required, and that the parts of one setup lack."""
    given = _of_one_setup(parts, rules)
    passed = [test.id for test in tests if test.verdict in ("passed", "flaky")]
    # A failure may explain a missing number, but an old one must not hide that from --fail-on new.
    has_red = any(test.is_red for test in tests)
    advice = _AFTER_A_FAILURE_ADVICE if has_red else _MISSING_ADVICE
    for rule in rules.metrics:
        if not rule.required:
            continue
        measured = {measurement.test for measurement in given if measurement.name == rule.name}
        if rules.is_script:
            scripts = (test for test in passed if names.script_of(test) == test)
            yield from (_missing(rule.name, test) for test in scripts if test not in measured)
        elif ran_every_test and passed and not measured:
            yield _missing(rule.name, None, advice)


def _failure(job: JobResult, measurement: Measurement, unit: str) -> Test:
    name = measurement.name
    if measurement.is_lost:
        return _missing(name, measurement.test)
    message = f"{name} is {figure(measurement.value, unit)}: {measurement.remark}"
    if measurement.verdict == "drifted":
        message += ". It got there slowly"
    if len(measurement.values) > 1:
        message += f". Measured {count_of(len(measurement.values), 'time')}: "
        message += ", ".join(map(figure, measurement.values))
    if measurement.first_bad is not None:
        since = moment(measurement.first_bad)
        entry = f'{{ cell = "{job.cell}", since = {since}, reason = "..." }}'
        message += f"\nTo accept it, add this to the metric's `accept` list: {entry}"
    advice = _ADVICE.get(measurement.verdict, _REGRESSION_ADVICE)
    cause = Cause("metric", None, f"{name} {_ERRORS[measurement.verdict]}", advice)
    return Test(names.metric_of(name, measurement.test), "failed", message=message, cause=cause)


def _flake(measurement: Measurement, rule: MetricRule) -> Test:
    error = f"{measurement.name} {_ERRORS['out-of-bounds']}"
    values = ", ".join(figure(value, rule.unit) for value in measurement.values)
    cause = Cause("metric", None, error, _ADVICE["out-of-bounds"])
    test = names.metric_of(measurement.name, measurement.test)
    return Test(test, "flaky", message=f"{error}: {values}", cause=cause)


def _missing(name: str, test: str | None, advice: str = _MISSING_ADVICE) -> Test:
    message = f"{name} is declared, but no rank gave it"
    cause = Cause("metric", None, message, advice)
    return Test(names.metric_of(name, test), "error", message=message, cause=cause)
