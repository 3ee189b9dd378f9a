"""How well metrics are judged, and how long a year of them takes to report."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks import reading
from benchmarks.simulation import noisy, simulate
from benchmarks.tools import HARNESS, Row, timed
from harness.history.database import opened
from harness.results.metrics import Measurement, MetricRule
from harness.results.model import CellResult, JobResult, Part, Results, Rules
from harness.results.outcomes import Test
from harness.results.store import load_results, to_json


def detection(_folder: Path) -> Iterator[Row]:
    for series, nights in ((1000, 60), (200, 365)):
        caught, alarms, comparisons = simulate(0, series, nights)
        assert caught >= 0.95
        assert alarms < 0.001
        yield (
            f"A 20% drop in 5% noise, over {nights} nights",
            f"{caught:.1%} caught on the first night",
            "",
            f"{1000 * alarms:.2f} false alarms in 1,000, of {comparisons:,} comparisons",
        )


def history(folder: Path) -> Iterator[Row]:
    """A pin changes every week. On the last night, one cell's first metric has halved."""
    rng = random.Random(0)
    rules = Rules(metrics=tuple(MetricRule(f"m{n}", "higher", tolerance=0.1) for n in range(20)))

    def job(cell: int, number: int) -> JobResult:
        started = 86_400 * number
        tests = (Test("t.py::test", "passed"),)
        samples: list[tuple[float, ...]] = [(noisy(rng, 100),) for _ in rules.metrics]
        if (cell, number) == (0, 366):
            # A loss counts only once it has been measured again.
            samples[0] = (50, 50, 50)
        metrics = tuple(
            Measurement(rule.name, tests[0].id, started, values, values[0])
            for rule, values in zip(rules.metrics, samples, strict=True)
        )
        parts = (Part(started, "finished", metrics=metrics),)
        return JobResult(
            f"cell{cell}",
            "suite",
            "passed",
            started=started,
            tests=tests,
            parts=parts,
            rules=rules,
            metrics=metrics,
        )

    def night(number: int) -> Results:
        cells = tuple(CellResult(f"cell{n}", args={"NCCL": f"2.{number // 7}"}) for n in range(50))
        return Results(86_400 * number, cells=cells, jobs=tuple(job(n, number) for n in range(50)))

    with opened(folder / "metrics.db") as database:
        for number in range(1, 366):
            database.record(night(number))
    (folder / "night.json").write_bytes(to_json(night(366)))
    argv = [HARNESS, "report", "night.json", "--history=metrics.db", "--out=metrics"]
    seconds = timed(argv, folder, statuses=(1,)).seconds
    red = []
    for result in load_results(folder / "metrics").jobs:
        red += [(result.cell, metric.name) for metric in result.metrics if metric.is_red]
    assert red == [("cell0", "m0")]
    baseline = reading.time_a_report_after_a_year(folder)
    yield (
        "A night's report after a year of 50 cells by 20 metrics",
        f"{seconds:.1f} s",
        f"`history`: {baseline:.1f} s",
        f"{seconds / baseline:.2f} times its time",
    )
