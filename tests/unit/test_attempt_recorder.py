"""From recorded events to runs, and from those to each test's verdict."""

from itertools import chain

import pytest
from support.streams import load, recorder_of

from harness.results import model, outcomes
from harness.verdicts.job.judging import judge
from harness.verdicts.job.rules import apply_to_test, refuse_other_skips

PLANTED = "rank 1: AssertionError: planted"


def judged(name, edit=list):
    ranks = load(name)[0].ranks
    by_test = recorder_of(name, edit).runs.by_test()
    return {test.rpartition("::")[2]: judge(test, runs, ranks) for test, runs in by_test.items()}


def expecting(*messages):
    return model.Rules(expected=(model.Expected("a known fault", messages, ("*",)),))


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("passes", {"test_a": "passed", "test_b": "skipped"}),
        ("skips-on-one-rank", {"test_a": "passed", "test_b": "passed"}),
        ("fails-alike", {"test_a": "failed", "test_b": "passed"}),
        ("diverged", {"test_a": "failed"}),
        ("mismatch", {"test_suite.py": "error"}),
        ("abort-at-exit", {"test_a": "passed", "(exit)": "failed"}),
        ("lost-worker", {"test_a": "failed", "test_b": "passed"}),
        ("objection", {"test_a": "failed", "(exit)": "failed"}),
    ],
)
def test_each_test_has_its_verdict(name, verdicts):
    assert {key: test.verdict for key, test in judged(name).items()} == verdicts


@pytest.mark.parametrize(
    ("name", "test", "start", "category", "rank"),
    [
        ("blocked", "test_a", PLANTED, "user-code", 1),
        ("script", "script", PLANTED, "user-code", 1),
        ("fails-alike", "test_a", "ranks 0, 1: AssertionError: planted", "user-code", None),
        ("segfault", "test_a", "rank 1 died of SIGSEGV", "crash", 1),
        ("hang", "test_a", "rank 1: Timed out after 3 s: rank 1 was elsewhere", "stall", 1),
        ("abort-at-exit", "(exit)", "rank 1 died of SIGABRT", "crash", 1),
        ("lost-worker", "test_a", "The xdist worker exited with code 9", "crash", None),
        ("objection", "(exit)", "pytest exited with status 1: ERROR: 3 leaks", "user-code", None),
    ],
)
def test_a_failure_names_its_cause_and_rank(name, test, start, category, rank):
    failure = judged(name)[test]
    assert failure.message.startswith(start)
    assert failure.cause.category == category
    assert rank in (None, failure.cause.rank)


def test_a_rank_that_waited_is_stopped_and_has_its_stack():
    lead, other = judged("blocked")["test_a"].runs
    assert (lead.outcome, other.outcome, other.cause) == ("failed", "stopped", None)
    assert "comm.allreduce(1)" in other.details


def test_times_come_from_the_events():
    def slower(events):
        return [{**event, "time": event["time"] * 100} for event in events]

    assert judged("hang", slower)["test_a"].seconds == pytest.approx(
        100 * judged("hang")["test_a"].seconds, rel=0.01
    )


def test_a_test_that_one_rank_never_reported_is_no_pass():
    def without_rank_one(events):
        return [e for e in events if (e["kind"], e.get("process_index")) != ("finish", 1)]

    test = judged("passes", without_rank_one)["test_a"]
    assert (test.verdict, test.message) == ("error", "No result from rank 1")


@pytest.mark.parametrize("name", ["passes", "fails-alike", "skips-on-one-rank", "objection"])
def test_a_stream_that_is_cut_anywhere_before_the_exits_is_red(name):
    events = load(name)[1]
    first_exit = next(n for n, event in enumerate(events) if event["kind"] == "exit")
    for length in range(first_exit):
        recorder = recorder_of(name, lambda events, length=length: events[:length])
        recorder.lose_agent("it was killed", out_of_memory=False)
        runs = chain.from_iterable(recorder.runs.by_test().values())
        assert any(run.is_failure for run in runs), length


def test_a_later_pass_under_the_same_id_does_not_replace_a_failure():
    def renamed(event):
        is_of_a_test = "::" in (event.get("test") or "")
        return {**event, "test": "t.py::test_a"} if is_of_a_test else event

    def one_id(events):
        return list(map(renamed, events))

    assert judged("fails-alike", one_id)["test_a"].verdict == "failed"


@pytest.mark.parametrize("name", ["blocked", "diverged", "fails-alike"])
def test_an_expectation_covers_its_fault_and_the_ranks_that_it_stops(name):
    assert apply_to_test(expecting("planted"), judged(name)["test_a"]).verdict == "known"


def test_an_expectation_does_not_cover_a_second_fault():
    test = judged("abort-in-teardown")["test_a"]
    red = apply_to_test(expecting("planted"), test)
    assert (red.verdict, red.cause.category) == ("failed", "crash")
    assert red.message.startswith("The process died of SIGABRT")
    assert apply_to_test(expecting("planted", "SIGABRT"), test).verdict == "known"


def test_an_expectation_does_not_cover_another_fault_in_an_earlier_attempt():
    first = outcomes.Run(0, None, "failed", message="new")
    second = outcomes.Run(1, None, "failed", message="old")
    assert apply_to_test(expecting("old"), judge("t", [first, second], None)).verdict == "failed"


def test_an_expectation_does_not_cover_the_last_of_very_many_faults():
    def with_subtests(events):
        at, failure = next((n, e) for n, e in enumerate(events) if e["kind"] == "failure")
        many = [{**failure, "phase": "subtest", "message": f"planted {n}"} for n in range(300)]
        return [*events[:at], *many, {**failure, "message": "new"}, *events[at + 1 :]]

    assert apply_to_test(expecting("planted"), judged("objection", with_subtests)["test_a"]).is_red


@pytest.mark.parametrize(("allowed", "verdict"), [("root only", "passed"), ("other", "failed")])
def test_a_skip_on_one_rank_obeys_the_suites_skips(allowed, verdict):
    rules = model.Rules(skips=(model.SkipRule(allowed),))
    assert refuse_other_skips(rules, judged("skips-on-one-rank")["test_a"]).verdict == verdict
