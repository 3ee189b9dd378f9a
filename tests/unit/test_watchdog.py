"""When ranks may go on and when an attempt must end, from recorded events on a fake clock."""

from dataclasses import replace

import pytest
from support.streams import SCENARIOS, TICK, decisions, load

from harness.agent import protocol
from harness.agent.coordinator.watchdog import Watchdog


def halts(spec, events):
    return [(cause, at) for kind, cause, _, at in decisions(spec, events) if kind == "halt"]


def time_of(kind, events):
    return next(event["time"] for event in events if event["kind"] == kind)


def launcher_start(events):
    return next(event for event in events if event["kind"] == "launcher_started")


def until(seconds, events):
    """Leave out the recorded ending, and let the clock run on."""
    kept = [event for event in events if event["kind"] not in ("halt", "end")]
    return [*kept, {"kind": "end", "time": seconds}]


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_decides_as_the_real_one_did(name):
    spec, events = load(name)
    decided = decisions(spec, events)
    started = []
    halted = []
    for event in events:
        if event["kind"] == "start" and not spec.script:
            started.append((event["process_index"], event["test"]))
        elif event["kind"] == "halt":
            indexes = [index for index, *_ in event["processes"]]
            halted.append((event["cause"], indexes))
    starts = [(index, test) for kind, index, test, _ in decided if kind == "start"]
    assert started or halted
    assert sorted(starts, key=str) == sorted(started, key=str)
    assert [(cause, indexes) for kind, cause, indexes, _ in decided if kind == "halt"] == halted


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("passes", []),
        ("skips-on-one-rank", []),
        ("fails-alike", []),
        ("diverged", ["diverged"]),
        ("mismatch", ["mismatch"]),
        ("blocked", ["blocked"]),
        ("script", ["blocked"]),
        ("hang", ["timeout"]),
        ("segfault", ["crash"]),
        ("abort-at-exit", ["crash"]),
        ("lost-worker", ["crash"]),
    ],
)
def test_only_ranks_that_are_out_of_step_are_halted(name, causes):
    assert [cause for cause, _ in halts(*load(name))] == causes


@pytest.mark.parametrize("grace", [0.5, 30])
def test_the_grace_counts_from_the_first_failure(grace):
    spec, events = load("blocked")
    ((cause, at),) = halts(replace(spec, grace=grace, timeout=99), until(60, events))
    assert (cause, at - time_of("failure", events)) == (
        "blocked",
        pytest.approx(grace, abs=2 * TICK),
    )


@pytest.mark.parametrize("timeout", [1, 300])
def test_the_timeout_counts_from_the_start_of_the_test(timeout):
    spec, events = load("hang")
    ((cause, at),) = halts(replace(spec, timeout=timeout), until(400, events))
    assert (cause, at - time_of("start", events)) == ("timeout", pytest.approx(timeout, abs=0.1))


def test_no_rank_starts_before_the_slowest_is_ready():
    spec, events = load("passes")
    replayed = [launcher_start(events)]
    ready_at = {}
    for event in events:
        rank = event.get("process_index")
        time = event["time"] + 2 if rank == 1 else event["time"]
        if event["kind"] in ("launched", "collected"):
            replayed.append({**event, "time": time})
        elif event["kind"] == "ready" and rank not in ready_at:
            replayed.append({**event, "time": time})
            ready_at[rank] = time
    starts = decisions(spec, sorted(replayed, key=lambda event: event["time"]))
    ready = max(ready_at.values())
    assert [(rank, at) for _, rank, _, at in starts] == [(0, ready), (1, ready)]


def test_a_rank_that_never_starts_runs_into_the_startup_timeout():
    spec, events = load("passes")
    began = launcher_start(events)["time"]
    alone = [
        e for e in events if e.get("process_index") == 0 and e["time"] <= time_of("start", events)
    ]
    assert halts(spec, until(100, [launcher_start(events), *alone])) == [
        ("timeout", pytest.approx(60 + began, abs=2 * TICK))
    ]


def test_a_worker_that_ran_out_of_tests_waits_for_the_slowest():
    spec, _ = load("lost-worker")
    watchdog = Watchdog(replace(spec, workers=2, timeout=300, startup_timeout=300), 0)
    for process_index, test in enumerate([None, "slow"]):
        watchdog.observe(protocol.Ready(process_index, test), 0)
    watchdog.release(0)
    assert watchdog.check(299) is None

    watchdog.observe(protocol.Ready(1, None), 299)
    watchdog.release(299)
    assert (watchdog.check(358), watchdog.check(360).cause) == (None, "timeout")


def after_a_failure(is_at_barrier=True):
    """Return a watchdog of three ranks, of which rank 1 has failed."""
    watchdog = Watchdog(replace(load("blocked")[0], ranks=3, grace=50, timeout=99), 0)
    for process_index in range(3):
        watchdog.observe(protocol.Ready(process_index, "test"), 0)
    watchdog.release(0)
    watchdog.observe(protocol.Failed(1, "test", "call", "planted", "", "here"), 1)
    if is_at_barrier:
        watchdog.observe(protocol.Ready(1, None), 1)
    return watchdog


@pytest.mark.parametrize(
    ("rounds", "is_halted"),
    [
        (["02", "02", "02"], True),
        (["", "02", "02"], True),
        (["02", "02"], False),
        (["0"] * 9, False),
        (["0", "2"] * 5, False),
        (["02", "02", "0", "02"], False),
    ],
)
def test_the_grace_ends_only_when_all_are_blocked_at_once(rounds, is_halted):
    watchdog = after_a_failure()
    for now, blocked in enumerate(rounds, 2):
        question = watchdog.ask_blocked(now)
        for process_index in question.processes:
            watchdog.observe(
                protocol.BlockedAnswer(
                    process_index, question.round, str(process_index) in blocked
                ),
                now,
            )
    assert bool(watchdog.check(20)) == is_halted


def test_a_rank_that_does_not_answer_keeps_its_grace():
    watchdog = after_a_failure()
    question = watchdog.ask_blocked(2)
    for now in range(3, 9):
        watchdog.observe(protocol.BlockedAnswer(0, question.round, True), now)
        watchdog.observe(protocol.BlockedAnswer(2, question.round - 1, True), now)
        assert (watchdog.ask_blocked(now), watchdog.check(now)) == (None, None)


def test_a_rank_that_has_left_is_not_halted_for_a_communicator_that_it_is_not_in():
    watchdog = Watchdog(replace(load("blocked")[0], ranks=3, timeout=99), 0)
    for process_index in range(3):
        watchdog.observe(protocol.Ready(process_index, "test"), 0)
    watchdog.release(0)
    for process_index in (1, 2):
        watchdog.observe(protocol.Ready(process_index, None), 1)
    for now in range(1, 9):
        if question := watchdog.ask_blocked(now):
            for index in question.processes:
                answer = protocol.BlockedAnswer(index, question.round, True)
                watchdog.observe(answer._replace(is_overdue=True, members=[0, 2]), now)
    assert watchdog.check(9)[:2] == ("left", [(0, "testing"), (2, "waiting")])


def is_ended_after_a_pass(remaining, left):
    """Rank 1 has passed. It and the other two give these answers for a minute."""
    watchdog = Watchdog(replace(load("blocked")[0], ranks=3, timeout=99), 0)
    for process_index in range(3):
        watchdog.observe(protocol.Ready(process_index, "test"), 0)
    watchdog.release(0)
    watchdog.observe(protocol.Ready(1, None), 1)
    assert watchdog.ask_blocked(1) is None
    for now in range(2, 60):
        if question := watchdog.ask_blocked(now):
            for index in question.processes:
                answer = protocol.BlockedAnswer(index, question.round, True)
                watchdog.observe(answer._replace(**(left if index == 1 else remaining)), now)
    halt = watchdog.check(60)
    return bool(halt) and halt.cause == "left"


@pytest.mark.parametrize(
    ("remaining", "left", "is_ended"),
    [
        ({"is_overdue": True}, {}, True),
        ({"is_overdue": True, "members": [0, 1]}, {}, True),
        ({"members": [], "calls": {"0": 5}}, {"calls": {"0": 4}}, True),
        # They may still be at work on a call that it has made too.
        ({}, {}, False),
        ({"members": [], "calls": {"0": 5}}, {"calls": {"0": 5}}, False),
        # It is no member.
        ({"is_overdue": True, "members": [0, 2]}, {}, False),
        ({"members": [], "calls": {"1": 5}}, {"calls": {"0": 4}}, False),
        # It has a thread at work.
        ({"is_overdue": True}, {"is_blocked": False}, False),
    ],
)
def test_a_test_that_has_not_failed_is_ended_only_if_it_cannot_go_on(remaining, left, is_ended):
    assert is_ended_after_a_pass(remaining, left) == is_ended


def test_no_rank_is_asked_while_the_failed_one_is_in_its_teardown():
    assert after_a_failure(is_at_barrier=False).ask_blocked(2) is None
