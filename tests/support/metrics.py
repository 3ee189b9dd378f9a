"""Nights of one metric, made without starting a process."""

from dataclasses import replace
from statistics import median

from harness.results import model, outcomes
from harness.results.metrics import Measurement, MetricRule
from harness.verdicts.job.conclusion import conclude

SPEED = MetricRule("speed", "higher", "samples/s", tolerance=0.1)
TEST = "test_a.py::test_speed"


def measured_night(number, rule=SPEED, pin="1", hardware="8 x CPU", test=TEST, **cells):
    """Each cell gives one value, or a tuple with that of each attempt."""
    started = 86400 * number

    def job(cell, given):
        values = given if isinstance(given, tuple) else (given,)
        metric = Measurement(rule.name, test, started, values, median(values), hardware)
        tests = (outcomes.Test(test, "passed", runs=(outcomes.Run(1, 0, "passed"),)),)
        part = model.Part(
            started, "finished", collected=(test,), finished=(test,), tests=tests, metrics=(metric,)
        )
        rules = model.Rules(metrics=(rule,))
        return conclude(model.JobResult(cell, "s", "passed", started=started, rules=rules), [part])

    return model.Results(
        started,
        cells=tuple(model.CellResult(cell, args={"NCCL": pin}) for cell in cells),
        jobs=tuple(job(cell, given) for cell, given in cells.items()),
    )


def without_figures(results, *cells, **rules):
    """Judge these cells as if their test had passed and given no number."""

    def stripped(job):
        if job.cell not in cells:
            return job
        part = replace(job.parts[0], tests=job.tests, metrics=())
        return conclude(replace(job, rules=replace(job.rules, **rules)), [part])

    return replace(results, jobs=tuple(map(stripped, results.jobs)))
