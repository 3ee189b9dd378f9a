"""Which failures, endings and gaps stand when a job's parts are put together."""

from dataclasses import replace

import pytest

from harness.plan.request import RunRequest
from harness.results import model, outcomes
from harness.results.metrics import MetricRule
from harness.results.model import Part, Planned, ShardRecord
from harness.results.obligations import exit_status
from harness.results.parts import left_out_of_all
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import join, merge
from harness.verdicts.job.reruns import (
    after_a_narrowed_run,
    as_rerun,
    failed_jobs,
    failures_in,
    request_of,
    resumed,
)

A = "t/a.py::a"
B = "t/b.py::b"
FP16 = {"options": {"env": "fp16"}}
NOW = {"commit": {"of the project": "now"}}
OLD = {"commit": {"of the project": "old"}}


def part(started, verdicts=None, ending="finished", shard=None, **keys):
    """A verdict of "unreached" is the error that the harness gives to a test that never ran."""
    tests = []
    for name, verdict in (verdicts or {}).items():
        if verdict == "unreached":
            tests.append(outcomes.Test(name, "error"))
        else:
            runs = (outcomes.Run(1, None, verdict),)
            tests.append(outcomes.Test(name, verdict, message=str(started), runs=runs))
    ids = tuple(test.id for test in tests if "::" in test.id)
    keys = {"collected": ids, "finished": ids, "is_listed": ending == "finished", **keys}
    record = ShardRecord(*shard, "") if shard else None
    return Part(started, ending, tests=tuple(tests), shard=record, **keys)


def job(*parts, **keys):
    return conclude(model.JobResult("c", "s", "unfinished", **keys), parts)


def red(*parts, **keys):
    return {test.id: test.message for test in job(*parts, **keys).tests if test.is_red}


PASS = {A: "passed"}


@pytest.mark.parametrize(
    ("parts", "status"),
    [
        ([part(1, ending="unfinished"), part(2, PASS)], "passed"),
        ([part(1, PASS), part(1, ending="unfinished")], "unfinished"),
        ([part(1, ending="unfinished"), part(2, PASS, setup=FP16)], "unfinished"),
        ([part(1, ending="unfinished"), part(2, ending="deselected")], "unfinished"),
        ([part(1, ending="unfinished"), part(2, ending="not-run")], "unfinished"),
        ([part(1, None, "unfinished", (1, 2)), part(2, None, "unfinished", (1, 2))], "unfinished"),
        ([part(1, None, "unfinished", (1, 2)), part(2, None, "deselected", (1, 2))], "deselected"),
        ([part(1, None, "unfinished", (1, 2)), part(2, PASS, shard=(2, 2))], "unfinished"),
        ([part(1, None, "deselected", (1, 2))], "deselected"),
        ([part(1, {A: "known", B: "passed"})], "known"),
    ],
)
def test_a_part_that_did_not_finish_stands_until_its_like_has(parts, status):
    assert job(*parts).status == status


def test_the_latest_failure_that_really_ran_is_the_one_shown():
    failed = part(1, {A: "failed"})
    assert red(failed, part(2, {A: "failed"}, setup=FP16)) == {A: "2"}
    unreached = part(2, {A: "unreached"}, "unfinished")
    assert A in red(failed, unreached, part(3, {A: "skipped", B: "passed"}))


def test_a_crash_at_exit_is_cleared_by_a_run_that_got_to_its_exit():
    crashed = part(1, {**PASS, "(exit)": "failed"})
    assert red(crashed, part(2, {A: "failed"})).keys() == {A}
    assert red(crashed, part(2, {A: "failed"}, halted=True)).keys() == {A, "(exit)"}


def test_one_whole_run_among_narrower_ones_owes_the_metrics():
    rules = model.Rules(metrics=(MetricRule("speed", required=True),))
    whole = part(1, {A: "passed", B: "passed"}, pytest_options=("-m", "not x"))
    narrow = part(2, PASS, pytest_options=("-m", "a"), left_out=(B,))
    assert red(whole, narrow, rules=rules).keys() == {"(metric speed)"}


@pytest.mark.parametrize(
    ("parts", "is_missing"),
    [
        ([part(1, PASS, setup=NOW), part(2, PASS, setup=OLD)], False),
        ([part(1, {A: "failed"}, setup=OLD), part(2, PASS, setup=NOW)], False),
        ([part(1, PASS, setup=OLD), part(2, {A: "failed"}, setup=NOW)], False),
        (
            [part(1, PASS, setup=OLD), part(2, {A: "failed"}, setup=NOW), part(3, PASS, setup=OLD)],
            True,
        ),
        ([part(1, PASS, selected=None)], False),
    ],
)
def test_only_the_planned_commit_answers_for_the_plan(parts, is_missing):
    assert ("(missing)" in red(*parts, planned=Planned(setup=NOW))) == is_missing


def test_untracked_code_counts_unless_both_sides_know_what_is_tracked():
    planned = Planned(setup={"code": {"files": "a"}, "tracked code": {"files": "a"}})
    assert "(missing)" in red(part(1, PASS, setup={"code": {"files": "b"}}), planned=planned)


def test_a_split_that_no_machine_could_run_hides_no_gap_in_another():
    could_not = replace(part(1, None, "not-run", (1, 3), setup=FP16), obstacle="hardware")
    assert "(missing)" in red(could_not, part(2, PASS, shard=(1, 2)), owes_all_shards=True)


@pytest.mark.parametrize(
    ("later", "status", "parts"),
    [
        (part(2, {A: "passed", B: "passed"}), "passed", 1),
        (part(2, PASS, keyword="a", left_out=(B,)), "failed", 2),
        (part(2, {A: "passed", B: "passed"}, setup=FP16), "failed", 2),
        (part(2, PASS, "unfinished"), "unfinished", 2),
    ],
)
def test_a_resumed_job_forgets_a_failure_only_for_the_same_whole_run(later, status, parts):
    both = resumed(job(part(1, {A: "passed", B: "failed"})), job(later))
    assert (both.status, len(both.parts)) == (status, parts)


def test_a_failure_in_an_unfinished_part_survives_a_narrower_resume():
    earlier = job(part(1, {B: "failed"}, "unfinished"))
    both = resumed(earlier, job(part(2, PASS, keyword="a", left_out=(B,))))
    assert [test.id for test in both.tests if test.is_red] == [B]


@pytest.mark.parametrize("term", ["excuses_old_failures", "excuses_experimental"])
def test_a_failure_that_was_excused_is_still_to_be_rerun(term):
    results = model.Results(
        1,
        cells=(model.CellResult("c", experimental=True),),
        jobs=(job(part(1, {A: "failed"})),),
        news=model.News((model.Change("still", "c", "s", A),)),
        terms=model.Terms(**{term: True}),
    )
    assert failures_in(results) == {"c/s": (A,)}


@pytest.mark.parametrize(
    "parts",
    [
        [part(1, {A: "failed"}, "unfinished")],
        [part(1, {A: "failed"}, "not-run", obstacle="stop")],
        [part(1, {A: "failed", "(exit)": "failed"})],
    ],
)
def test_a_job_that_owes_more_than_some_tests_is_rerun_whole(parts):
    assert failures_in(model.Results(1, jobs=(job(*parts),))) == {"c/s": ()}


def test_a_merged_job_has_the_rules_of_its_latest_run():
    owing = model.Rules(metrics=(MetricRule("speed", required=True),))
    jobs = [job(part(2, PASS), rules=owing, started=2), job(part(1, PASS), started=1)]
    assert join(jobs).rules == join(jobs[::-1]).rules == owing
    jobs[1] = replace(jobs[1], log="job.log")
    assert join(jobs).rules == owing


def test_a_resume_that_is_like_only_one_earlier_part_keeps_the_other():
    earlier = job(part(1, {A: "failed"}, setup=FP16), part(2, PASS))
    assert resumed(earlier, job(part(3, PASS))).status == "failed"


@pytest.mark.parametrize(("message", "status"), [("1", "known"), ("another", "failed")])
def test_a_job_that_is_declared_to_fail_has_to_fail_as_declared(message, status):
    rules = model.Rules(expected=(model.Expected("why", (message,)),))
    known = outcomes.Test(A, "known", message="1", known_because="why")
    assert job(replace(part(1, PASS), tests=(known,)), rules=rules).status == status


@pytest.mark.parametrize(("limit", "status"), [(None, "passed"), (1, "passed"), (0, "failed")])
def test_a_reason_to_skip_may_be_used_as_often_as_its_max(limit, status):
    rules = model.Rules(skips=(model.SkipRule("*", limit),))
    assert job(part(1, {A: "passed", B: "skipped"}), rules=rules).status == status


def test_a_part_with_no_test_takes_no_rule_from_one_that_has_some():
    rules = model.Rules(skips=(model.SkipRule("*", 0),))
    parts = part(1, {A: "passed", B: "skipped"}), part(2, ending="deselected")
    assert job(*parts, rules=rules).status == "failed"


def test_a_job_keeps_the_checks_of_its_finished_part():
    checks = (model.Check("pin", "numpy", "open"),)
    assert job(part(1, PASS, checks=checks)).checks == checks


def test_a_failed_import_is_not_cleared_by_a_run_that_never_got_to_it():
    never = part(2, is_listed=False)
    assert "t/a.py" in red(part(1, {"t/a.py": "failed"}), never)


@pytest.mark.parametrize("keys", [{"is_listed": False}, {"pytest_options": ("--ignore=t/b.py",)}])
def test_a_part_that_cannot_tell_what_it_left_out_makes_up_for_nothing(keys):
    owed = part(1, ending="unfinished")
    assert job(owed, part(2, PASS, keyword="a", **keys)).status == "unfinished"


def test_one_failure_among_passes_is_not_cleared_for_the_plan_by_another_commit():
    parts = part(1, {A: "failed", B: "passed"}, setup=NOW), part(2, PASS, setup=OLD)
    assert "(missing)" in red(*parts, planned=Planned(setup=NOW))


@pytest.mark.parametrize(("keys", "is_owed"), [({}, True), ({"left_out": (B,)}, False)])
def test_an_option_excuses_a_metric_only_if_it_left_out_a_test(keys, is_owed):
    rules = model.Rules(metrics=(MetricRule("speed", required=True),))
    assert bool(red(part(1, PASS, pytest_options=("--fp16",), **keys), rules=rules)) == is_owed


@pytest.mark.parametrize(
    ("missed", "floor", "precisions", "is_under"),
    [
        (1, 100, (0, 0), True),
        (0, 100, (0, 0), False),
        (104, 90, (0, 1), True),
        (104, 90, (0, 0), False),
    ],
)
def test_the_floor_holds_beside_an_empty_shard(missed, floor, precisions, is_under):
    lines = {"a.py": (1000, tuple(map(str, range(missed))))}
    first = replace(part(1, PASS), shard=ShardRecord(1, 2, "", lines, floor, precisions[0]))
    empty = replace(
        part(2, None, "deselected"), shard=ShardRecord(2, 2, "", {}, floor, precisions[1])
    )
    assert ("(coverage)" in red(first, empty)) == is_under


@pytest.mark.parametrize("other", [[], [part(1, None, "not-run", obstacle="hardware")]])
@pytest.mark.parametrize("name", [f"{A}[gone]", "t/a.py::gone"])
def test_a_named_test_that_no_job_has_is_an_error(name, other):
    jobs = [job(part(1, PASS, selected=(A, name)))]
    jobs += [replace(job(replace(unrun, selected=(A, name))), cell="gpu") for unrun in other]
    assert exit_status(model.Results(1, jobs=tuple(jobs))) == 2


def test_an_old_failure_is_not_excused_if_no_test_ran():
    results = model.Results(
        1,
        jobs=(job(part(1, {"(build)": "unreached"})),),
        news=model.News((model.Change("still", "c", "s", "(build)"),)),
        terms=model.Terms(excuses_old_failures=True),
    )
    assert exit_status(results) == 1


@pytest.mark.parametrize(("is_partial", "status"), [(False, 1), (True, 0)])
def test_a_merge_keeps_what_a_rerun_did_not_repeat(is_partial, status):
    last = model.Results(1, jobs=(replace(job(part(1, {A: "failed"})), suite="other"),))
    now = model.Results(
        2, jobs=(job(part(2, PASS)),), terms=model.Terms(is_partial_rerun=is_partial)
    )
    rerun = replace(now, earlier_jobs=last.jobs, not_repeated=("c/other",))
    assert exit_status(merge([rerun, now])) == status


@pytest.mark.parametrize("now", [{A: "failed"}, {A: "passed"}])
def test_a_rerun_says_which_jobs_have_failures_that_it_did_not_repeat(now):
    last = model.Results(1, jobs=(job(part(1, {A: "failed", B: "failed"})),))
    rerun = model.Results(2, jobs=(job(part(2, now, selected=(A,))),))
    assert as_rerun(rerun, failed_jobs(last), RunRequest()).not_repeated == ("c/s",)


@pytest.mark.parametrize("later", [part(2, None, "deselected"), part(2, PASS, selected=(A,))])
def test_a_narrower_rerun_does_not_carry_out_the_plan(later):
    last = model.Results(1, jobs=(job(part(1, PASS, setup=OLD), planned=Planned(setup=NOW)),))
    narrow = replace(later, selected=(A,), left_out=(B,))
    rerun = model.Results(2, jobs=(job(narrow),))
    assert as_rerun(rerun, failed_jobs(last), RunRequest()).not_repeated == ("c/s",)


def test_one_shard_of_a_resume_replaces_no_earlier_failure():
    earlier = job(part(1, {A: "passed", B: "failed"}))
    assert resumed(earlier, job(part(2, PASS, shard=(1, 2)))).status == "failed"


def after(now):
    """Make the results of a narrowed run, after a run with --cold in which B failed."""
    failed = job(part(1, {A: "passed", B: "failed"}))
    last = model.Results(1, request=RunRequest(cold=True), jobs=(failed,))
    results = model.Results(2, request=RunRequest(), jobs=(now,))
    return after_a_narrowed_run(results, last, failed_jobs(last))


@pytest.mark.parametrize(
    ("now", "owed"),
    [
        (job(part(2, PASS, selected=(A,), left_out=(B,))), {"c/s": (B,)}),
        (job(part(2, PASS, shard=(1, 2))), {"c/s": (B,)}),
        (replace(job(part(2, PASS)), suite="other"), {"c/s": (B,)}),
        (job(part(2, {A: "passed", B: "passed"})), {}),
    ],
)
def test_only_its_whole_job_takes_a_failure_from_a_later_rerun(now, owed):
    assert failures_in(after(now)) == owed


@pytest.mark.parametrize(("verdict", "is_cold"), [("passed", True), ("failed", False)])
def test_a_job_is_rerun_with_the_options_of_its_latest_failure(verdict, is_cold):
    results = after(job(part(2, {A: verdict}, selected=(A,), left_out=(B,))))
    assert request_of(results, "c/s").cold == is_cold


def test_what_two_parts_left_out_is_matched_by_its_folder():
    later = [
        part(2, {"u/c.py::c": "passed"}, selected=("u",), left_out=("t",)),
        part(3, {"u/c.py::c": "passed"}, keyword="c", left_out=(A,)),
    ]
    assert left_out_of_all(later) == [A]
