"""No test falls between shards, and merged shards are judged as the whole job is."""

from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import DATA

from harness.agent.shard import Shard
from harness.config.cell import Cell, Location
from harness.config.suite import Suite
from harness.execution.inputs import with_floating_pins
from harness.history.database import opened
from harness.plan.jobs import Job
from harness.plan.shards import decode_split, frozen, shards_of, split
from harness.results import model, outcomes
from harness.results.obligations import exit_status
from harness.util.errors import ConfigError
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import merge
from harness.verdicts.job.reruns import kept_result

FILES = st.sampled_from(["a.py", "a.py.b/c.py", "a/b.py", "a_b.py", "é.py"])
IDS = st.builds("{}::{}".format, FILES, st.text("ab:[]; ", max_size=3))
TIMES = st.dictionaries(IDS, st.floats(0, 100), max_size=30)
TESTS = [f"a.py::{name}" for name in "wxyz"]


def all_shards(times, count):
    return [decode_split(frozen(split(times, count)), index + 1, count) for index in range(count)]


@given(TIMES, st.sets(IDS, max_size=20), st.integers(1, 9), st.integers(0, 9))
def test_every_test_has_one_shard_whether_or_not_the_split_knows_it(times, new, count, dealt):
    tests = {*times, *new}
    taken = []
    for shard in all_shards(times, count):
        share = shard.take(tests, dealt)
        assert all(shard.has_share_of(test.partition("::")[0]) for test in share)
        taken += share
    assert sorted(taken) == sorted(tests)


@given(st.lists(st.integers(0, 5), max_size=8), st.integers(1, 9))
def test_without_times_the_tests_of_all_files_are_dealt_evenly(sizes, count):
    files = [(list(map(str, range(size))), sum(sizes[:n])) for n, size in enumerate(sizes)]
    taken = []
    for shard in all_shards({}, count):
        taken.append(sum(len(shard.take(tests, dealt)) for tests, dealt in files))
    assert sum(taken) == sum(sizes)
    assert max(taken) - min(taken) <= 1


@given(st.lists(st.lists(st.integers(1, 60), min_size=12, max_size=20), min_size=2, max_size=8))
def test_a_split_is_close_to_a_perfect_one_that_is_known_to_exist(hidden):
    times = {}
    for index, shares in enumerate(hidden):
        for place, share in enumerate(shares):
            times[f"f{place % 5}.py::t{index}-{place}"] = 100 * share / sum(shares)
    loads = [sum(map(times.get, shard.take(times))) for shard in all_shards(times, len(hidden))]
    assert max(loads) <= 110


def test_files_stay_whole_where_that_costs_nothing():
    files = ["a.py", "b.py", "c.py", "d.py"]
    times = {f"{file}::{test}": 1 for file, test in product(files, "xyz")}
    launches = [sum(map(shard.has_share_of, files)) for shard in all_shards(times, 2)]
    assert launches == [2, 2]


def test_a_split_for_another_count_is_refused():
    with pytest.raises(ConfigError, match="for 3 shards"):
        decode_split(frozen(split({"a": 1}, 3)), 1, 2)


@pytest.mark.parametrize(("seconds", "count"), [([], 1), ([100] * 10, 4), ([900, 100], 2)])
def test_auto_follows_the_recorded_times(seconds, count):
    job = Job(Cell("c", Location(DATA, 1)), "s", Suite(paths=["a"], shards="auto"))
    times = {f"a.py::{number}": time for number, time in enumerate(seconds)}
    assert len(shards_of(replace(job, times=times))) == count


def ran(started, verdicts, shard=None, rules=model.Rules(), ending=None, **record):  # noqa: B008
    code = record.pop("code", None)
    unprinted = record.pop("unprinted", ())
    taken = sorted(shard.take(verdicts) if shard else verdicts)
    runs = {name: outcomes.Run(1, None, verdicts[name], message="why") for name in taken}
    if not ending:
        ending = "finished" if taken or not shard else "deselected"
    part = model.Part(
        started,
        ending,
        collected=tuple(taken),
        finished=tuple(taken),
        left_out=tuple(name for name in verdicts if name not in taken),
        is_listed=True,
        inputs="same",
        setup={"code": {"python files": code}} if code else {},
        checks=tuple(model.Check("output", pattern) for pattern in unprinted),
        tests=tuple(outcomes.Test(n, verdicts[n], started, "why", runs=(runs[n],)) for n in taken),
        shard=shard and model.ShardRecord(shard.index, shard.count, **{"split": "", **record}),
    )
    job = model.JobResult("c", "s", "unfinished", started=started, rules=rules)
    return model.Results(started, jobs=(conclude(job, [part]),))


def reported(*runs):
    return merge(runs)


def red(*runs):
    return {test.id: test.message for test in reported(*runs).jobs[0].tests if test.is_red}


VERDICTS = st.dictionaries(st.sampled_from(TESTS), st.sampled_from(["passed", "skipped", "failed"]))
RULES = st.sampled_from(
    [
        model.Rules(),
        model.Rules(skips=(model.SkipRule("why", 1),)),
        model.Rules(expected=(model.Expected("a fault", ("other",)),)),
    ]
)
PASSING = dict.fromkeys(TESTS, "passed")


@given(VERDICTS, RULES, st.integers(1, 5).flatmap(lambda n: st.permutations(range(1, n + 1))))
def test_merged_shards_have_the_verdicts_of_the_whole_job(verdicts, rules, order):
    shards = [ran(n, verdicts, Shard(i, len(order)), rules) for n, i in enumerate(order, 1)]
    whole = ran(1, verdicts, None, rules).jobs[0]
    # The first report lacked the last shard, and is merged again with it.
    in_two_steps = [merge(shards[:-1]), shards[-1]] if len(shards) > 1 else shards
    for runs in (shards, in_two_steps):
        (job,) = merge(runs).jobs
        assert job.status == whole.status
        assert {t.id: t.verdict for t in job.tests} == {t.id: t.verdict for t in whole.tests}
    if len(shards) > 1:
        for lost in range(len(shards)):
            assert "(missing)" in red(*shards[:lost], *shards[lost + 1 :])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (ran(2, PASSING, Shard(1, 2), code="a"), "Shard 2 of 2 left no"),
        (ran(2, PASSING, Shard(2, 3), code="a"), "left no results"),
        (ran(2, PASSING, Shard(2, 2), code="a", split="other"), "left no results"),
        (ran(2, PASSING, Shard(2, 2), code="b"), "different code"),
        (ran(2, {}, Shard(2, 2), ending="not-run"), "Shard 2 of 2 left no"),
        (ran(2, dict.fromkeys(TESTS[:3], "passed"), Shard(2, 2)), "No shard ran a.py::z"),
        (ran(0.5, PASSING), "Shard 2 of 2 left no"),
    ],
)
def test_shards_that_do_not_add_up_are_red(second, words):
    (message,) = red(ran(1, PASSING, Shard(1, 2), code="a"), second).values()
    assert words in message


@pytest.mark.parametrize(
    ("selection", "is_red"),
    [({}, True), ({"selected": ("a.py",)}, True), ({"selected": (TESTS[0],)}, False)],
)
def test_a_test_that_every_shard_leaves_to_another_is_red(selection, is_red):
    # One more test on the second agent shifts its turns, so that neither takes x.
    lists = TESTS[:3], [*TESTS[:3], "a.py::w2"]
    runs = [ran(n, dict.fromkeys(ids, "passed"), Shard(n, 2)) for n, ids in enumerate(lists, 1)]
    jobs = [replace(r.jobs[0], parts=(replace(r.jobs[0].parts[0], **selection),)) for r in runs]
    found = red(*(replace(run, jobs=(job,)) for run, job in zip(runs, jobs, strict=True)))
    assert found == ({"(shards)": "No shard ran a.py::x"} if is_red else {})


def test_only_the_same_shard_or_the_whole_job_clears_a_shard():
    failed = ran(1, {**PASSING, TESTS[0]: "failed"}, Shard(1, 2))
    second = ran(2, PASSING, Shard(2, 2))
    assert list(red(failed, second)) == [TESTS[0]]
    assert red(failed, second, ran(3, PASSING, Shard(1, 2))) == red(failed, ran(3, PASSING)) == {}
    (cut_short,) = merge([ran(1, {}, Shard(1, 2), ending="unfinished"), second]).jobs
    assert (cut_short.status, kept_result(cut_short, "same")) == ("unfinished", None)


@pytest.mark.parametrize(
    ("first", "second", "failures"),
    [
        ({"unprinted": ("a",)}, {"unprinted": ("b",)}, []),
        ({"unprinted": ("a", "b")}, {"unprinted": ("b",)}, ["(output)"]),
        ({"coverage": {"f": (4, ("1", "2"))}, "floor": 75}, {"coverage": {"f": (4, ("2",))}}, []),
        (
            {"coverage": {"f": (4, ())}, "floor": 76},
            {"coverage": {"g": (4, (*"12",))}},
            ["(coverage)"],
        ),
        ({"floor": 1}, {"floor": 1}, ["(coverage)"]),
    ],
)
def test_output_and_coverage_are_judged_over_all_shards(first, second, failures):
    shards = ran(1, PASSING, Shard(1, 2), **first), ran(2, PASSING, Shard(2, 2), **second)
    assert [shard.jobs[0].status for shard in shards] == ["passed", "passed"]
    assert list(red(*shards)) == failures


@pytest.mark.parametrize(("second", "merged"), [({}, ()), ({"*.png": "none"}, ("*.png",))])
def test_a_glob_is_unmatched_only_if_no_shard_matched_it(second, merged):
    def shard(index, left_behind):
        (job,) = ran(index, PASSING, Shard(index, 2)).jobs
        attempts = (model.Attempt(1, "first", "a.py", 0),)
        job = replace(
            job, attempts=attempts, left_behind=left_behind, unmatched_globs=tuple(left_behind)
        )
        return model.Results(index, jobs=(job,))

    (job,) = reported(shard(1, {"*.png": "none"}), shard(2, second)).jobs
    assert tuple(job.left_behind) == job.unmatched_globs == merged


def test_the_history_takes_times_from_merged_shards_and_forgets_removed_tests(tmp_path):
    shards = [ran(index, PASSING, Shard(index, 2)) for index in (1, 2)]
    with opened(tmp_path / "h.db") as history:
        history.record(shards[0])
        assert history.times("c", "s") == {}
        history.record(reported(*shards))
        assert history.times("other cell", "s") == dict(zip(TESTS, [1, 2, 1, 2], strict=True))
        history.record(ran(5, {TESTS[0]: "passed"}))
        history.record(ran(4, PASSING))
        assert history.times("c", "s") == {TESTS[0]: 5}


@pytest.mark.parametrize(("second", "expected"), [("1.0", set()), ("2.0", {"(missing)"})])
def test_shards_add_up_only_on_one_version_of_a_floating_pin(second, expected):
    cell = Cell("c", Location(DATA, 1), args={"LIB_PACKAGE": "lib>=1"})

    def on(version, index):
        (job,) = ran(index, PASSING, Shard(index, 2)).jobs
        setup = with_floating_pins({}, cell, {"lib": version, "unpinned": str(index)})
        part = replace(job.parts[0], setup=setup)
        return model.Results(index, jobs=(replace(job, parts=(part,)),))

    assert red(on("1.0", 1), on(second, 2)).keys() == expected


@pytest.mark.parametrize(("unproved", "status"), [(1, 1), (2, 0)])
def test_only_a_shard_that_has_tests_has_to_prove_its_pins(unproved, status):
    def shard(index):
        (job,) = ran(index, {TESTS[0]: "passed"}, Shard(index, 2)).jobs
        check = model.Check("pin", "LIB_PACKAGE", "open" if index == unproved else "met")
        parts = (replace(job.parts[0], checks=(check,)),)
        return model.Results(index, jobs=(replace(job, parts=parts),))

    assert exit_status(reported(shard(1), shard(2))) == status
