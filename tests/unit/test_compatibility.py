"""What a sweep's table says of each cell, and which axis it blames."""

import json
from dataclasses import replace

import pytest

from harness.reports.console import Console
from harness.reports.files import write_reports
from harness.reports.terminal import print_summary
from harness.results import model, outcomes
from harness.sweep.compatibility import compatibility_of


def failed(name, error, category="user-code", verdict="failed", **more):
    cause = outcomes.Cause(category, None, error, "")
    return outcomes.Test(name, verdict, message=error, cause=cause, **more)


def known(name):
    return failed(name, "OldError", verdict="known", known_because="declared long ago")


OK = outcomes.Test("test_ok", "passed")
NEW = failed("test_new", "NewError")
OLD = (known("test_old"), known("test_older"))


def job(cell, *tests, suite="s"):
    status = "failed" if any(test.is_red for test in tests) else "passed"
    return model.JobResult(cell, suite, status, tests=tests)


def sweep(*jobs):
    """A cell's name is its values on the axes x and y."""
    names = dict.fromkeys(result.cell for result in jobs)
    cells = tuple(model.SweepCell(name, {"x": name[0], "y": name[1]}) for name in names)
    return model.Results(1, jobs=jobs, sweep=model.Sweep("s", cells))


def test_a_known_failure_hides_neither_the_real_one_nor_its_axis(tmp_path, capsys):
    results = sweep(
        job("a1", OK, *OLD), job("a2", *OLD, NEW), job("b1", OK, *OLD), job("b2", *OLD, NEW)
    )
    write_reports(results, tmp_path)
    print_summary(Console(), results, None)
    table = json.loads((tmp_path / "compatibility.json").read_text())
    rows = [(row["outcome"], row["test"]) for row in table["rows"]]
    assert rows == [("known", "test_old"), ("fails", "test_new")] * 2
    assert table["separating_axes"] == ["y"]
    pages = [(tmp_path / f"compatibility.{kind}").read_text() for kind in ("md", "html")]
    for text in (capsys.readouterr().out, *pages):
        assert "user-code: NewError" in text
        assert "user-code: declared long ago" in text
        assert "y alone separates red from green" in text


@pytest.mark.parametrize(
    ("b1", "b2"),
    [
        ((OK, *OLD), (NEW, *OLD)),
        # These never got as far as the failure, so they are not known to lack it.
        ((OK,), (known("(build)"),)),
        ((OK,), (OK, known("test_new"))),
    ],
)
def test_known_failures_in_some_cells_do_not_shift_the_blame(b1, b2):
    results = sweep(job("a1", OK), job("a2", NEW), job("b1", *b1), job("b2", *b2))
    assert compatibility_of(results).separating_axes == ["y"]


def test_with_no_other_failure_the_known_ones_are_separated():
    results = sweep(job("a1", OK), job("a2", OK), job("b1", *OLD), job("b2", *OLD))
    assert compatibility_of(results).separating_axes == ["x"]


def test_a_test_s_own_error_comes_before_what_follows_from_it():
    missing = [failed(f"t{n}::(metric m)", "m is declared", "metric", "error") for n in range(2)]
    (row,) = compatibility_of(sweep(job("a1", *missing, NEW))).rows
    assert row.detail == "NewError"


SHARD = model.Part(1, "finished", shard=model.ShardRecord(1, 2, "even"))


@pytest.mark.parametrize("tests", [(OK,), (OK, *OLD)])
@pytest.mark.parametrize(
    "other",
    [
        model.JobResult("a1", "t", "not-run", "no GPU"),
        model.JobResult("a1", "t", "unfinished", tests=(OK,)),
        model.JobResult("a1", "t", "infrastructure", "the engine died"),
        job("a1", failed("(missing)", "left no results", "harness", "error"), suite="t"),
        replace(job("a1", OK, suite="t"), parts=(SHARD,)),
    ],
)
def test_a_cell_with_a_job_that_did_not_finish_is_neither_green_nor_red(tests, other):
    table = compatibility_of(sweep(job("a1", *tests), other, job("a2", OK)))
    assert [row.outcome for row in table.rows] == ["not run", "works"]
    assert table.rows[0].detail not in ("", "it was not selected")
    assert table.separating_axes == []
