"""The edges at which a value turns red."""

import pytest

from harness.results import outcomes
from harness.results.metrics import Measurement, MetricRule
from harness.verdicts.job.baselines import Point, judged
from harness.verdicts.job.metrics import measurement_of, with_numbers

NOW = 1000
ACCEPTED = {"accepted": ((5, "why"),)}


def judge(values, past, better="higher", tolerance=0.1, **rule):
    """A negative number in `past` stands for a red run of that size."""
    points = []
    for night, value in enumerate(past):
        verdict = "ok" if value > 0 else "regressed"
        points.append(Point(night, abs(value), verdict))
    measurement = Measurement("speed", "t", NOW, tuple(values), 0)
    return judged(measurement, MetricRule("speed", better, tolerance=tolerance, **rule), points)


@pytest.mark.parametrize(
    ("values", "past", "keys", "verdict"),
    [
        ([50] * 3, [100] * 4, {}, "unjudged"),
        ([50] * 3, [100] * 5, {}, "regressed"),
        ([90] * 3, [100] * 5, {}, "ok"),
        ([89.9] * 3, [100] * 5, {}, "regressed"),
        ([110.1] * 3, [100] * 5, {"better": "lower"}, "regressed"),
        ([99.9] * 3, [100] * 5, {"tolerance": 0}, "regressed"),
        ([50], [100] * 5, {}, "suspect"),
        ([50, 100], [100] * 5, {}, "suspect"),
        ([50, 50, 100], [100] * 5, {}, "suspect"),
        ([50, 100, 100], [100] * 5, {}, "ok"),
        # The latest acceptance sets the baseline, and covers no further loss.
        ([75] * 3, [50] * 5 + [100] * 2, {"accepted": ((0, "old"), (5, "new"))}, "regressed"),
        ([60] * 3, [100] * 5 + [-80, -60, -60], ACCEPTED, "regressed"),
        ([76] * 3, [100] * 5 + [-80, -79], ACCEPTED, "ok"),
        ([70] * 3, [100] * 5 + [-80, -70, -70], {**ACCEPTED, "tolerance": 0}, "regressed"),
        ([0.06] * 3, [0.1] * 5 + [-0.08, -0.06, -0.06], ACCEPTED, "regressed"),
        # A slow drift does not become the baseline.
        ([85] * 3, [100] * 10 + [91] * 30, {}, "drifted"),
        ([115] * 3, [100] * 10 + [109] * 30, {"better": "lower"}, "drifted"),
        ([85] * 3, [91] * 40 + [100] * 20, {}, "regressed"),
    ],
)
def test_each_edge(values, past, keys, verdict):
    assert judge(values, past, **keys).verdict == verdict


@pytest.mark.parametrize(("better", "sign"), [("higher", -1), ("lower", 1)])
@pytest.mark.parametrize("scale", [0.001, 1])
def test_noise_allows_two_deviations_and_no_more(better, sign, scale):
    past = [value * scale for value in [95, 105] * 5]
    noise = 0.1 / 2**0.5
    measurement = judge([100 * scale], past, better, tolerance=0)
    assert (measurement.noise, measurement.level) == pytest.approx((noise, 100 * scale))
    edge = 100 * scale * 2.718281828 ** (sign * 2 * noise)
    assert judge([edge * (1 + sign * 0.001)] * 3, past, better, tolerance=0).is_red
    assert not judge([edge * (1 - sign * 0.001)] * 3, past, better, tolerance=0).is_red


@pytest.mark.parametrize(("better", "sign"), [("higher", -1), ("lower", 1)])
def test_a_good_window_is_the_baseline_less_its_sampling_error(better, sign):
    past = [99, 101] * 5 + [100 + sign * 9 + step for step in (-1, 1)] * 15
    measurement = judge([100], past, better)
    assert measurement.level == pytest.approx(100 + sign * 2 * measurement.noise * 100 / 10**0.5)


@pytest.mark.parametrize(
    ("past", "step"),
    [
        ([100, 101] * 9 + [106, 101], 2 / 201),
        ([102.5] + [100, 101] * 30, 2 / 201),
    ],
    ids=["an outlier", "before the last 60"],
)
def test_no_odd_run_widens_the_noise(past, step):
    assert judge([100], past).noise == pytest.approx(step / 2**0.5)


def test_noise_multiplies_a_negative_figure_too():
    past = [Point(n, value, "ok") for n, value in enumerate([-0.095, -0.105] * 5)]
    edge = -0.1 * 2.718281828 ** (-2 * 0.1 / 2**0.5)
    measurement = Measurement("loss", "t", NOW, (edge * 0.999,) * 3, 0)
    assert judged(measurement, MetricRule("loss", "lower", tolerance=0), past).is_red


def measured(*runs):
    rule = MetricRule("speed", repeats="min")
    numbered = []
    for attempt, rank, outcome, *texts in runs:
        properties = tuple(("speed", text) for text in texts)
        run = outcomes.Run(attempt, rank, outcome, properties=properties)
        numbered.append(with_numbers(run, [rule]))
    test = outcomes.Test("t", "passed", runs=tuple(numbered))
    return measurement_of(test, rule, NOW)


@pytest.mark.parametrize("text", ["nan", "inf", "1e200", "1,5", "3 ms"])
def test_one_figure_that_is_no_number_is_red(text):
    assert measured((1, 0, "passed", "1", text), (1, 1, "passed", "1")).verdict == "invalid"


def test_an_attempt_that_failed_on_any_rank_has_measured_nothing():
    runs = (
        (1, 0, "passed", "9"),
        (1, 1, "failed", "9"),
        (2, 0, "passed", "1"),
        (2, 1, "passed", "1"),
    )
    assert measured(*runs).values == (1,)
