"""A cell that did not give a metric stands among those that did."""

from dataclasses import replace

import pytest
from support.metrics import TEST, measured_night, without_figures

from harness.reports.figures import figure_rows
from harness.results import model, outcomes
from harness.sweep.figures import comparisons_of


def verdicts_of(results):
    (comparison,) = comparisons_of(results)
    return {row.cell: row.verdict for row in figure_rows(comparison)}


@pytest.mark.parametrize("is_script", [False, True])
def test_it_is_red_and_leads_to_its_failure(is_script):
    night = measured_night(1, test="train" if is_script else TEST, a=1, b=2, c=3)
    results = without_figures(night, "a", is_script=is_script)
    assert verdicts_of(results) == {"a": "missing", "b": "not judged", "c": "not judged"}
    (missing,) = [figure for figure in comparisons_of(results)[0].figures if figure.cell == "a"]
    assert missing.measurement.is_red
    assert [test.id for test in results.jobs[0].tests if test.is_red] == [missing.failure]


def test_a_metric_that_no_cell_gave_is_shown_too():
    results = without_figures(measured_night(1, a=1, b=2), "a", "b")
    assert verdicts_of(results) == {"a": "missing", "b": "missing"}


def test_one_that_is_declared_to_be_missing_is_not_red():
    expected = (model.Expected("no timer", ("no rank gave it",)),)
    results = without_figures(measured_night(1, a=1), "a", expected=expected)
    assert verdicts_of(results) == {"a": "known"}


def test_a_figure_that_passed_on_a_retry_is_flaky():
    results = measured_night(1, a=1)
    (job,) = results.jobs
    job = replace(job, tests=(*job.tests, outcomes.Test(f"{TEST}::(metric speed)", "flaky")))
    assert verdicts_of(replace(results, jobs=(job,))) == {"a": "flaky"}
