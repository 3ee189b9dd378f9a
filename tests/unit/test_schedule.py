"""What a job launches next, given what its launches have shown."""

import pytest

from harness.agent.shard import Shard
from harness.execution.schedule import LaunchReport, Policy, advanced, next_launch, schedule_of
from harness.plan.order import RunOrder
from harness.sources.workload import Target

A, B, C = TESTS = ("t/a.py::a", "t/a.py::b", "t/b.py::c")
FILES = ("t/a.py", "t/b.py")
SUITE = Target("suite", ["t"])


def ran(*tests, collected=None, red=(), retryable=None, unsure=(), **more):
    return LaunchReport(
        tests if collected is None else collected,
        tests,
        bool(red),
        red=frozenset(red),
        retryable=frozenset(red if retryable is None else retryable),
        unsure=frozenset(unsure),
        **more,
    )


def died_importing(name):
    return LaunchReport(None, (name,), True, red=frozenset([name]))


def play(*outcomes, targets=(SUITE,), **policy):
    """Return each launch, and the schedule at the end. There must be no further launch."""
    schedule = schedule_of(Policy(**{"max_relaunches": 9, "files": FILES, **policy}), targets)
    launches = []
    for outcome in outcomes:
        launches.append(next_launch(schedule))
        schedule = advanced(schedule, outcome)
    assert next_launch(schedule) is None
    return launches, schedule


def steps(*outcomes, **keys):
    return [(launch.kind, launch.only) for launch in play(*outcomes, **keys)[0]]


def abandoned(*outcomes, **keys):
    return [(one.tests, one.why) for one in play(*outcomes, **keys)[1].abandoned if one.tests]


def test_a_healthy_target_takes_one_launch():
    (launch,), schedule = play(ran(*TESTS), tests=(A,), retries=3)
    assert (launch.target, launch.kind, launch.only) == (SUITE, "first", (A,))
    assert (schedule.is_listed, schedule.has_failed, schedule.abandoned) == (True, False, ())


def test_the_rest_is_launched_before_any_retry():
    outcomes = ran(A, collected=TESTS, red=[A]), ran(B, C, red=[C]), ran(A), ran(C, red=[C])
    outcomes += (ran(C),)
    assert steps(*outcomes, retries=2) == [
        ("first", None),
        ("relaunch", (B, C)),
        ("retry", (A,)),
        ("retry", (C,)),
        ("retry", (C,)),
    ]
    assert not play(*outcomes, retries=2)[1].has_failed


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_test_gets_exactly_its_retries(retries):
    assert play(*[ran(A, red=[A])] * (1 + retries), retries=retries)[1].has_failed


def test_what_no_retry_can_help_gets_none():
    assert play(ran(A, red=[A], retryable=[]), retries=1)[1].has_failed


def test_a_retry_that_ends_early_goes_on_as_a_retry():
    many = (*TESTS, "t/b.py::d")
    outcomes = ran(*many, red=many), ran(A, collected=many, red=[A]), ran(*many[1:])
    assert steps(*outcomes, retries=1)[1:] == [("retry", many), ("retry", many[1:])]


def test_each_process_gets_one_replay_and_one_that_proves_nothing_gets_a_second():
    orders = {A: RunOrder((A, B)), B: RunOrder((A, B)), C: RunOrder((C,))}
    in_vain = ran(C, unproved=frozenset([C]), orders={C: orders[C]})
    outcomes = ran(*TESTS, unproved=frozenset(TESTS), orders=orders), ran(A, B), in_vain, in_vain
    launches, schedule = play(*outcomes)
    assert [launch.order.tests for launch in launches[1:]] == [(A, B), (C,), (C,)]
    assert [one.tests for one in schedule.abandoned] == [(C,)]


def test_with_exit_first_a_retry_comes_before_the_rest_and_is_no_failure():
    outcomes = ran(A, collected=TESTS, red=[A]), ran(A), ran(B, C)
    policy = {"retries": 1, "exit_first": True, "max_relaunches": 0}
    assert steps(*outcomes, **policy)[1:] == [("retry", (A,)), ("relaunch", (B, C))]
    schedule = advanced(schedule_of(Policy(**policy), [SUITE]), outcomes[0])
    assert not schedule.has_failed
    assert advanced(schedule, ran(A, red=[A])).has_failed


@pytest.mark.parametrize("limit", [0, 1])
def test_only_so_many_launches_follow_a_failure(limit):
    outcomes = [ran(TESTS[n], collected=TESTS[n:], red=[TESTS[n]]) for n in range(limit + 1)]
    ((tests, why),) = abandoned(*outcomes, max_relaunches=limit)
    assert (tests, f"limit of {limit} relaunch" in why) == (TESTS[limit + 1 :], True)


def test_a_launch_that_ends_early_without_a_failure_is_not_counted():
    assert abandoned(ran(A, collected=TESTS), ran(B, C), max_relaunches=0) == []


@pytest.mark.parametrize(
    "second", [ran(collected=(B, C)), LaunchReport(None, ("(start-up)",), True)]
)
def test_a_relaunch_that_runs_no_test_is_the_last(second):
    expected = [((B, C), "its launch ended before any test")]
    assert abandoned(ran(A, collected=TESTS, red=[A]), second) == expected


def test_a_test_that_a_relaunch_does_not_find_is_not_forgotten():
    outcomes = ran(A, collected=TESTS, red=[A]), ran(B), ran()
    assert [tests for tests, _ in abandoned(*outcomes)] == [(C,)]


@pytest.mark.parametrize(
    ("target", "name"), [(SUITE, "(start-up)"), (Target("t/a.py", ["t/a.py"], "t/a.py"), "t/a.py")]
)
def test_a_launch_that_tells_nothing_is_red(target, name):
    _, schedule = play(LaunchReport(), targets=[target])
    assert (schedule.abandoned[0].tests, schedule.is_listed) == ((name,), False)


def test_a_lost_node_repeats_what_it_took_with_it():
    lost = ran(A, collected=TESTS, has_lost_a_node=True)
    outcomes = LaunchReport(has_lost_a_node=True), lost, ran(B, C)
    assert steps(*outcomes, max_relaunches=0)[1:] == [("relaunch", None), ("relaunch", (B, C))]


def test_a_file_that_kills_its_importer_is_left_out():
    launches, schedule = play(died_importing("t/a.py"), ran(C))
    assert (launches[1].kind, launches[1].fatal_imports) == ("relaunch", ("t/a.py",))
    assert (schedule.is_listed, schedule.has_failed) == (True, True)
    assert abandoned(died_importing("t/a.py"), max_relaunches=0)[0][0] == ("(start-up)",)
    assert len(play(died_importing("t/a.py"), ran(C), max_relaunches=0, exit_first=True)[0]) == 2


def test_under_ranks_the_next_file_is_no_relaunch():
    launches, _ = play(died_importing("t/a.py"), ran(C), isolation="file", max_relaunches=0)
    assert (launches[1].kind, launches[1].done_files) == ("first", ("t/a.py",))


@pytest.mark.parametrize("name", ["t", "(start-up)"])
def test_nothing_is_left_after_a_folder_or_the_start_has_died(name):
    assert not play(died_importing(name))[1].is_listed


def test_each_deferred_file_and_each_number_of_ranks_gets_its_launch():
    first = ran(A, file="t/a.py", deferred=("t/b.py",), other_ranks={B: 3}, left_out=("t/a.py::z",))
    launches, _ = play(first, ran(B), ran(C, deferred=("t/a.py",)), isolation="file")
    assert [(one.target.file, one.target.ranks, one.only) for one in launches] == [
        (None, None, None),
        ("t/a.py", 3, (B,)),
        ("t/b.py", None, None),
    ]
    assert launches[-1].dealt == 3


def test_a_test_on_other_ranks_is_owed_even_if_its_launch_dies():
    first = ran(A, file="t/a.py", other_ranks={B: 3})
    assert abandoned(first, died_importing("t/a.py"), isolation="file")[0][0] == (B,)


def test_a_relaunch_stays_in_the_file_that_the_first_launch_took():
    launches, _ = play(ran(A, collected=(A, B), red=[A], file="t/a.py"), ran(B), isolation="file")
    assert launches[1].target == Target("t/a.py", ["t"], "t/a.py")


def test_a_file_of_other_shards_is_not_launched():
    shard = Shard(1, 2, ("", "t/b.py::"), (1, 2))
    targets = [Target(file, [file], file) for file in reversed(FILES)]
    (launch,), schedule = play(ran(A, B), targets=targets, shard=shard, isolation="file")
    assert (launch.target.file, schedule.left_out) == ("t/a.py", ("t/b.py",))


@pytest.mark.parametrize(
    ("policy", "first"),
    [
        ({}, "t/a.py"),
        ({"file_seconds": {"t/b.py": 9, "t/a.py": 1}}, "t/b.py"),
        ({"file_seconds": {"t/a.py": 9}, "first": [C]}, "t/b.py"),
    ],
)
def test_the_last_failure_goes_first_and_then_the_longest_file(policy, first):
    targets = [Target(file, [file], file) for file in FILES]
    assert play(ran(A), ran(C), targets=targets, **policy)[0][0].target.file == first


def test_a_folder_starts_with_its_longest_file():
    seconds = {"t/a.py": 1, "t/b.py": 9, "gone.py": 99}
    (launch,), _ = play(ran(C), isolation="file", file_seconds=seconds)
    assert launch.done_files == ("t/a.py",)


def test_a_suspect_is_measured_until_it_is_decided_and_at_most_five_times():
    assert steps(ran(A, B, unsure=[A]), ran(A)) == [("first", None), ("retry", (A,))]
    assert len(steps(*[ran(A, unsure=[A])] * 5)) == 5


def test_a_failure_while_measuring_has_its_retries():
    outcomes = ran(A, unsure=[A]), ran(A, red=[A]), ran(A, unsure=[A]), ran(A)
    assert not play(*outcomes, retries=1)[1].has_failed


def test_a_red_test_is_not_measured_into_green():
    assert play(ran(A, red=[A], unsure=[A]))[1].has_failed


def test_a_file_that_is_done_or_another_shard_s_does_not_end_the_job():
    shard = Shard(2, 2, ("", "t/b.py::"), (1, 2))
    targets = [Target(file, [file], file) for file in (*FILES, "t/b.py", "t/c.py")]
    launches, _ = play(ran(C), ran("t/c.py::d"), targets=targets, shard=shard, isolation="file")
    assert [launch.target.file for launch in launches] == ["t/b.py", "t/c.py"]
