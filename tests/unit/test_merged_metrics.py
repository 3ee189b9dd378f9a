"""In a merge, a good value answers only for its own setup, and only while its test gives one."""

from dataclasses import replace

import pytest
from support.metrics import SPEED, TEST, measured_night

from harness.history.regressions import with_regressions
from harness.plan.request import RunRequest
from harness.results import model, outcomes
from harness.results.metrics import Measurement, MetricRule
from harness.results.obligations import exit_status
from harness.results.parts import parts_of
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import merge
from harness.verdicts.job.reruns import as_rerun, failed_jobs, failures_in

OTHER = "test_a.py::test_other"
REQUIRED = MetricRule("speed", required=True)


def ran(started, gives, env="", rule=REQUIRED, value=100, **more):
    """`gives` is the value's verdict, or else the test's, or None if the test is gone."""
    has_value = gives not in ("passed", "skipped", None)
    verdicts = {OTHER: "passed"}
    metrics = ()
    if has_value:
        verdicts[TEST] = "passed"
        values = (value,) * 3
        metrics = (
            Measurement("speed", TEST, started, values, value, "8 x CPU", verdict=gives, **more),
        )
    elif gives:
        verdicts[TEST] = gives
    part = model.Part(
        started,
        "finished",
        collected=tuple(verdicts),
        finished=tuple(verdicts),
        is_listed=True,
        setup={"options": {"env": env}},
        tests=tuple(outcomes.Test(*pair) for pair in verdicts.items()),
        metrics=metrics,
    )
    job = model.JobResult("c", "s", "passed", started=started, rules=model.Rules(metrics=(rule,)))
    return model.Results(started, jobs=(conclude(job, [part]),))


@pytest.mark.parametrize(
    ("runs", "status"),
    [
        ([("ok", ""), (None, "")], 1),
        ([("ok", ""), ("skipped", "")], 1),
        ([("ok", ""), ("passed", "")], 1),
        ([(None, ""), ("ok", "")], 0),
        ([("passed", ""), ("ok", "")], 0),
        ([("passed", "fp16"), ("ok", "")], 1),
        ([("ok", ""), ("passed", "fp16")], 1),
        ([("ok", ""), ("ok", "fp16")], 0),
        ([("out-of-bounds", ""), ("ok", "")], 0),
        ([("out-of-bounds", ""), ("skipped", "")], 1),
        ([("out-of-bounds", "fp16"), ("ok", "")], 1),
        ([("out-of-bounds", ""), ("out-of-bounds", "fp16"), ("ok", "")], 1),
        ([("out-of-bounds", ""), ("out-of-bounds", "fp16"), ("ok", ""), ("ok", "fp16")], 0),
        ([("regressed", ""), ("unjudged", "")], 1),
    ],
)
def test_a_merge_is_green_only_if_each_setup_gave_a_good_value_last(runs, status):
    assert exit_status(merge([ran(n, *run) for n, run in enumerate(runs, 1)])) == status


def test_a_value_that_awaits_its_history_is_judged_whatever_another_setup_gave(tmp_path):
    for night in range(1, 7):
        with_regressions(measured_night(night, c=100), tmp_path / "h.db")
    slow = ran(86400 * 7, "unjudged", "fp16", SPEED, 50, doubt="no-history")
    good = ran(86400 * 8, "unjudged", "", SPEED, 100, doubt="no-history")
    assert exit_status(with_regressions(merge([slow, good]), tmp_path / "h.db")) == 1
    assert exit_status(merge([slow, ran(86400 * 8, "ok", "", SPEED)])) == 2


def test_a_rerun_of_some_tests_has_to_give_the_red_value_again():
    earlier = ran(1, "out-of-bounds")
    (job,) = ran(2, "passed").jobs
    tests = (outcomes.Test(TEST, "passed"), outcomes.Test(OTHER, "skipped"))
    part = replace(job.parts[0], selected=(TEST, OTHER), left_out=("test_b.py",), tests=tests)
    rules = model.Rules(metrics=(REQUIRED, MetricRule("loss")))
    now = model.Results(2, jobs=(conclude(replace(job, rules=rules), [part]),))
    (rerun,) = as_rerun(now, failed_jobs(earlier), RunRequest()).jobs
    assert rerun.status == "failed"
    assert rerun.tests[-1].message == "speed is declared, but no rank gave it"


def standing(*runs, rules=(REQUIRED,)):
    """Give the verdicts of the measurements that stand. Each run comes with keys for its part."""
    parts = []
    for run, keys in runs:
        (ran_job,) = run.jobs
        tests = tuple(test for test in ran_job.tests if "(" not in test.id)
        parts.append(replace(ran_job.parts[0], tests=tests, **keys))
    job = model.JobResult("c", "s", "passed", rules=model.Rules(metrics=rules))
    return [metric.verdict for metric in conclude(job, parts).metrics]


OPTIONAL = MetricRule("speed", required=False)
ANOTHER = MetricRule("size", required=False)
NARROW = {"keyword": "a"}


@pytest.mark.parametrize(
    ("gives", "keys", "rules", "stands"),
    [
        (None, {}, (OPTIONAL,), False),
        (None, NARROW, (OPTIONAL,), True),
        ("skipped", {}, (OPTIONAL,), True),
        ("skipped", NARROW, (ANOTHER,), True),
        ("passed", {}, (OPTIONAL,), False),
        ("passed", NARROW, (OPTIONAL,), True),
        ("passed", NARROW, (OPTIONAL, ANOTHER), True),
        ("passed", NARROW, (ANOTHER,), False),
    ],
)
def test_a_red_value_stands_until_its_test_or_its_rule_is_gone(gives, keys, rules, stands):
    runs = (ran(1, "out-of-bounds"), {}), (ran(2, gives), keys)
    assert standing(*runs, rules=rules) == (["out-of-bounds"] if stands else [])


@pytest.mark.parametrize(
    ("gives", "doubt", "status"), [("ok", None, 0), ("unjudged", "no-history", 1)]
)
def test_a_value_of_another_commit_does_not_stand_for_an_unjudged_one_of_the_plan(
    gives, doubt, status
):
    runs = {"now": ran(1, gives, doubt=doubt), "other": ran(2, "ok")}
    parts = [
        replace(parts_of(run.jobs[0])[0], setup={"commit": {"of the project": commit}})
        for commit, run in runs.items()
    ]
    job = replace(runs["now"].jobs[0], planned=model.Planned(setup=parts[0].setup))
    assert exit_status(model.Results(2, jobs=(conclude(job, parts),))) == status


def test_failed_also_reruns_a_test_whose_value_was_left_for_a_report():
    (job,) = ran(1, "unjudged", doubt="no-history").jobs
    tests = outcomes.Test(OTHER, "failed"), outcomes.Test(TEST, "passed")
    failed = conclude(job, [replace(job.parts[0], tests=tests)])
    assert failures_in(model.Results(1, jobs=(failed,))) == {"c/s": (OTHER, TEST)}
