"""From the events of training to the verdict of `replicas`."""

import json
from dataclasses import asdict

import pytest

from harness.agent import check_events, protocol
from harness.agent.spec import AttemptSpec
from harness.agent.verify.steps.record import is_named_by
from harness.verdicts.attempt.recorder import AttemptRecorder

TEST = "test_it.py::test_a"
WEIGHTS = [("kernel", [4, 4], None), ("bias", [4], None)]


def series(rank, checksums, size=2, name="a", gradient=1.0, last=None, **started):
    """`checksums` has the kernel's after each recorded step. The bias is the same everywhere."""
    started = {"weights": WEIGHTS, "optimizer": "SGD", **started}
    events = [check_events.TrainingStarted(rank, name, rank, size, "PyTorch", **started)]
    for step, checksum in checksums.items():
        figures = {"gradient_norm": gradient, "weight_norm": 1.0, "batch": rank}
        events.append(check_events.Stepped(rank, name, step, "after", [checksum, 0], figures))
    return [*events, events[-1]._replace(moment="last", **{"samples": [0, 0], **(last or {})})]


def play(*ranks, checks=("replicas",), outcome="passed", xfailed=False, size=None, end=True):
    size = size or len(ranks)
    recorder = AttemptRecorder(1, AttemptSpec(9, 9, 9, ranks=size, checks=list(checks)))
    events = [protocol.Started(rank, TEST) for rank in range(size)]
    for its_events in ranks:
        events += its_events
    for rank in range(size):
        events.append(protocol.Finished(rank, TEST, outcome, "", 1, [], xfailed, []))
    for event in [*events, protocol.Ended()] if end else events:
        recorder.feed(protocol.Stamped(event, 0, 0))
    return recorder


def fault(recorder):
    lead = recorder.runs.by_test()[TEST][0]
    return f"{lead.cause.rank}: {lead.message}" if lead.cause else None


def test_the_odd_rank_is_the_one_outside_the_majority():
    ranks = [series(rank, {0: 0, 1: 1, 2: 2 if rank else 9}, size=3) for rank in range(3)]
    assert fault(play(*ranks)) == (
        "0: The weights of rank 0 differ from those of ranks 1, 2 from step 2: kernel. "
        "The gradients agreed, and so did the weights before that step."
    )


@pytest.mark.parametrize(
    ("other", "gradient", "words"),
    [
        ({0: 0, 1: 8, 2: 9}, 2.0, "from step 1: kernel. The gradients differed:"),
        ({0: 7, 1: 8, 2: 9}, 2.0, "The starting weights differed too."),
        ({0: 7, 1: 8, 2: 9}, 1.0, "Only the starting weights differed"),
        ({0: 0, 1: 8, 2: 9}, float("nan"), "The gradients differed"),
        # They meet again, but not because of a first broadcast.
        ({0: 0, 1: 8, 2: 2}, 1.0, "from step 1"),
        ({0: 7, 1: 8, 2: 2}, 2.0, "from step 1"),
    ],
)
def test_the_cause_says_what_differed(other, gradient, words):
    assert words in fault(play(series(0, {0: 0, 1: 1, 2: 2}), series(1, other, gradient=gradient)))


def test_a_first_broadcast_may_follow_a_few_steps_but_not_many():
    for meeting, is_red in ((3, False), (16, True)):
        first = series(0, {0: 0, 1: 1, 2: 2, meeting: 3})
        second = series(1, {0: 7, 1: 8, 2: 9, meeting: 3})
        assert bool(fault(play(first, second))) == is_red


@pytest.mark.parametrize(
    ("has_changed", "sample", "is_red"), [(False, 0, True), (True, 0, False), (True, 5, True)]
)
def test_last_weights_that_the_program_has_replaced_are_judged_by_their_sample(
    has_changed, sample, is_red
):
    last = {"step": 99, "checksums": [8, 0], "samples": [sample, 0], "has_changed": has_changed}
    first = series(0, {0: 0, 64: 1}, last={"step": 99, "checksums": [2, 0]})
    message = fault(play(first, series(1, {0: 0, 64: 1}, last=last)))
    assert ("from one of steps 65 to 99" in message) if is_red else message is None


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_a_rank_that_stops_early_has_diverged_unless_it_has_failed(outcome):
    failure = [protocol.Failed(rank, TEST, "call", "OSError", "", "") for rank in (0, 1)]
    events = series(1, {0: 0, 1: 1}) + (failure if outcome == "failed" else [])
    recorder = play(series(0, {0: 0, 1: 1, 2: 2}), events, outcome=outcome)
    texts = [run.message + run.details for run in recorder.runs.by_test()[TEST]]
    assert ("Rank 1 made 1 step, and rank 0 made 2" in "".join(texts)) == (outcome == "passed")


def test_a_model_that_one_rank_trains_first_is_not_taken_for_the_shared_one():
    shared = {0: 0, 1: 1}
    recorder = play([*series(0, {0: 5, 1: 6}, name="b"), *series(0, shared)], series(1, shared))
    (evidence,) = recorder.steps.evidence
    assert (fault(recorder), evidence.ranks, evidence.gap) == (None, (0, 1), "")
    assert evidence.notice == "a model that rank 0 trained has no match on rank 1"


def test_ranks_with_different_models_do_not_count_as_compared():
    other = [("other", [3], None), ("more", [3], None)]
    recorder = play(series(0, {0: 0, 1: 1}), series(1, {0: 0, 1: 2}, weights=other))
    (evidence,) = recorder.steps.evidence
    assert (fault(recorder), evidence.ranks, evidence.absent) == (None, (0,), (1,))


def test_a_shard_of_another_shape_is_named():
    uneven = [("kernel", [5, 4], None), WEIGHTS[1]]
    recorder = play(series(0, {0: 0, 1: 1}), series(1, {0: 2, 1: 3}, weights=uneven))
    assert "from step 1: kernel." in fault(recorder)


@pytest.mark.parametrize("traits", [[], ["joined"]])
def test_a_wrapped_model_is_owed_by_every_rank_that_has_not_joined(traits):
    events = series(0, {0: 0, 1: 1}, is_distributed=True, last={"traits": traits})
    (evidence,) = play(events, size=2).steps.evidence
    assert evidence.gap == (
        "" if traits else "rank 1 made no step with a model that rank 0 trained"
    )


@pytest.mark.parametrize(
    "keys",
    [{"checks": ["one-rank"]}, {"outcome": "skipped"}, {"outcome": "skipped", "xfailed": True}],
)
def test_steps_are_kept_where_replicas_are_not_judged(keys):
    recorder = play(series(0, {0: 0, 1: 1}), series(1, {0: 0, 1: 2}), **keys)
    assert fault(recorder) is None
    assert bool(recorder.steps.evidence) == ("checks" in keys)
    assert len(recorder.steps.trainings) == 1


def test_a_lost_node_does_not_clear_an_earlier_test():
    recorder = play(series(0, {0: 0, 1: 1}), series(1, {0: 0, 1: 2}), end=False)
    recorder.feed(protocol.Stamped(protocol.Started(0, "test_it.py::test_b"), 0, 0))
    recorder.lose_node()
    assert "from step 1" in fault(recorder)


def test_a_hook_that_failed_leaves_a_gap():
    (evidence,) = play([check_events.StepsLost(0, "a hook raised OSError")], []).steps.evidence
    assert (evidence.count, evidence.gap) == (0, "a hook raised OSError")


@pytest.mark.parametrize(
    ("started", "words"),
    [
        ({"callers": ["train()", "test_a()"]}, 'local_weights = ["test_a()"]'),
        ({"callers": ["train()", "main()", "a.py:9"]}, 'local_weights = ["train()"]'),
        ({"callers": ["train()"], "gradient": 1.0}, "name them in the suite's"),
        ({"callers": ["train()"], "is_distributed": True}, "name them in the suite's"),
    ],
)
def test_the_advice_says_how_to_declare_a_model_that_is_each_ranks_own(started, words):
    odd = series(1, {0: 0, 1: 2}, **{"gradient": 2.0, **started})
    recorder = play(series(0, {0: 0, 1: 1}, **started), odd)
    assert words in recorder.runs.by_test()[TEST][0].cause.advice


@pytest.mark.parametrize("count", [99, 100])
def test_optimizers_that_are_thinned_out_are_a_notice(count):
    events = []
    for number in range(count):
        events += series(0, {0: 0, 1: 1}, size=1, name=str(number))
    (evidence,) = play(events).steps.evidence
    assert ("only a few are checked" in evidence.notice) == (count == 100)


def test_the_stored_form_is_bounded_and_keeps_the_steps_around_the_parting():
    steps = [*range(11), *(2**power for power in range(4, 40))]
    first = series(0, dict.fromkeys(steps, 0), gradient=float("inf"))
    second = series(1, {step: int(step > 1000) for step in steps})
    (training,) = play(first, second).steps.trainings
    numbers = [step.number for step in training.series[0].steps]
    assert (training.parting.agreed, training.parting.differed) == (512, 1024)
    assert len(numbers) < 20
    assert {*range(11), 512, 1024, steps[-1]} <= set(numbers)
    json.dumps(asdict(training), allow_nan=False)


@pytest.mark.parametrize(
    ("copied_steps", "drift", "is_red"),
    [((0, 1, 2), 0, False), ((0, 1, 2), 1, True), ((0, 2), 0, True), ((7, 8, 9), 0, True)],
)
def test_working_copies_of_a_model_may_differ(copied_steps, drift, is_red):
    ranks = []
    for rank in range(2):
        events = series(rank, {0: 0, 1: 1, 2: 2, 3: 3 + drift * rank}, line=1)
        for step in copied_steps:
            events += series(rank, {0: step, 1: 50 + rank}, name=f"copy {step}", line=2)
        ranks.append(events)
    assert bool(fault(play(*ranks))) == is_red


@pytest.mark.parametrize(
    ("pattern", "caller", "fits"),
    [
        ("src/train.py:6", "src/train.py:6", True),
        ("train.py:6", "src/train.py:6", True),
        ("train.py:6", "src/pretrain.py:6", False),
        ("test_local_*()", "test_local_sgd()", True),
        ("fit()", "refit()", False),
    ],
)
def test_a_declared_line_may_lack_its_folders(pattern, caller, fits):
    assert is_named_by(pattern, caller) == fits
