"""The exit status of results that are built directly, one obligation at a time."""

from dataclasses import replace

import pytest

from harness.plan.request import RunRequest, Selection
from harness.results import model, outcomes
from harness.results.model import Check, Part, ShardRecord, Terms
from harness.results.obligations import exit_status, headline_of, selection_problem

A = "t/a.py::a"
B = "t/b.py::b"
PASSED = outcomes.Test(A, "passed", runs=(outcomes.Run(1, None, "passed"),))
FAILED = outcomes.Test(B, "failed", runs=(outcomes.Run(1, None, "failed"),))


def job(*tests, status=None, cell="c", part=None, **keys):
    ids = tuple(test.id for test in tests if "::" in test.id)
    only_part = replace(Part(1, "finished", collected=ids, finished=ids), **(part or {}))
    if not status:
        status = "failed" if any(test.is_red for test in tests) else "passed"
    return model.JobResult(cell, "s", status, tests=tests, parts=(only_part,), **keys)


def deselected(**part):
    return job(status="deselected", part={"ending": "deselected", **part})


def not_run(obstacle):
    return job(status="not-run", cell="g", obstacle=obstacle, part={"ending": "not-run"})


def status(*jobs, **keys):
    return exit_status(model.Results(1, jobs=jobs, **keys))


def excusing(*jobs):
    """Give the status under --fail-on new, if the history has every red result as an old one."""
    old = []
    for result in jobs:
        old += [
            model.Change("still", result.cell, "s", test.id) for test in result.tests if test.is_red
        ]
    return status(*jobs, news=model.News(tuple(old)), terms=Terms(excuses_old_failures=True))


@pytest.mark.parametrize(
    ("state", "expected"), [("met", 0), ("waived", 0), ("open", 1), ("broken", 1)]
)
def test_a_job_that_passed_has_to_have_settled_its_checks(state, expected):
    checks = (Check("pin", "LIB", state),)
    assert status(job(PASSED, checks=checks)) == expected
    assert excusing(job(PASSED, FAILED, checks=checks)) == 0
    assert status(job(PASSED, checks=checks, part={"shard": ShardRecord(1, 2, "")})) == 0


def test_a_collected_test_has_to_have_a_result():
    assert status(job(PASSED, part={"collected": (A, B)})) == 1


@pytest.mark.parametrize(
    ("cell", "is_excused", "expected"), [("x", 1, 0), ("x", 0, 1), ("c", 1, 1)]
)
def test_only_a_plan_excuses_an_experimental_cell(cell, is_excused, expected):
    cells = (model.CellResult("c"), model.CellResult("x", experimental=True))
    terms = Terms(excuses_experimental=bool(is_excused))
    assert status(job(FAILED, cell=cell), cells=cells, terms=terms) == expected


@pytest.mark.parametrize(
    ("jobs", "terms", "expected"),
    [
        ([deselected()], Terms(), 2),
        ([deselected()], Terms(defers_selection=True), 0),
        ([deselected()], Terms(is_a_shard=True), 0),
        ([], Terms(is_a_shard=True), 3),
        ([deselected(), not_run("hardware")], Terms(is_a_shard=True), 3),
    ],
)
def test_only_a_step_or_a_shard_may_have_no_test(jobs, terms, expected):
    assert status(*jobs, terms=terms) == expected


@pytest.mark.parametrize(
    ("selection", "option"),
    [({}, "-k"), ({"markers": "x"}, "-m"), ({"pytest_args": ("--lf",)}, "The selection")],
)
def test_an_empty_selection_is_named(selection, option):
    results = model.Results(1, jobs=(deselected(),), request=RunRequest(Selection(**selection)))
    assert selection_problem(results) == f"{option} matches no test."
    assert not selection_problem(replace(results, terms=Terms(is_a_shard=True)))
    assert not selection_problem(replace(results, jobs=(job(PASSED),), unmatched=(B,)))


def test_the_gravest_shortfall_gives_the_word():
    results = model.Results(1, jobs=(job(FAILED),), interrupted="SIGINT")
    assert headline_of(results).word == "INTERRUPTED"


def test_an_old_failure_does_not_excuse_the_rest_of_its_job():
    assert excusing(job(PASSED, FAILED, obstacle="machine")) == 3
    assert excusing(job(PASSED, FAILED), not_run("stop")) == 1


@pytest.mark.parametrize(
    ("red", "collected", "expected"),
    [
        (outcomes.Test("(build)", "error"), (), 0),
        (outcomes.Test("(start-up)", "error"), (), 1),
        (outcomes.Test("(start-up)", "error", runs=FAILED.runs), (), 0),
        (outcomes.Test("t/b.py", "error"), (), 1),
        (outcomes.Test("(odd name)", "error"), ("(odd name)",), 1),
        (outcomes.Test("(exit)", "failed", runs=(outcomes.Run(1, None, "skipped"),)), (), 1),
    ],
)
def test_only_a_failure_that_happened_is_an_old_one(red, collected, expected):
    assert excusing(job(PASSED), job(red, cell="d", part={"collected": collected})) == expected


@pytest.mark.parametrize("failed", [(), (A,)])
def test_each_job_that_a_rerun_did_not_repeat_is_red(failed):
    earlier = {"gone/s": (B,), "c/s": failed}
    keys = {"not_repeated": tuple(earlier), "earlier_failures": earlier, "unmatched": (B,)}
    assert status(job(PASSED), **keys) == 1


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"left_out": ("t/b.py",)}, 2),
        ({"shard": ShardRecord(1, 2, "")}, 2),
        ({"shard": ShardRecord(1, 2, ""), "left_out": ("t/b.py",)}, 0),
        ({"ending": "unfinished"}, 0),
    ],
)
def test_a_named_test_is_owed_unless_the_job_may_hold_it_unseen(part, expected):
    assert status(job(PASSED, part={"selected": (A, B), **part})) == expected
