"""A declared failure hides no other fault of the same test, on any rank."""

import pytest

from harness.agent import process_events
from harness.agent import protocol as events
from harness.agent.spec import AttemptSpec
from harness.results import model
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.judging import judge
from harness.verdicts.job.rules import apply_to_test

TEST = "t.py::test"
DECLARED = "ValueError: declared"
NEW = "KeyError: new"
LOST_PEER = "HorovodInternalError: Horovod has been shut down. This was caused by an exception"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n{}\n'
CHAIN = f"{TRACEBACK}\nDuring handling of the above exception, another one:\n\n{TRACEBACK}"


def verdict(happenings, ranks=None, script=None, declared=DECLARED):
    spec = AttemptSpec(9, 9, 9, ranks=ranks, script=script, script_name=script and TEST)
    recorder = AttemptRecorder(1, spec)
    rules = model.Rules(expected=(model.Expected("why", (declared,), ("*",)),))
    starts = [events.Started(process_index, TEST) for process_index in range(ranks or 1)]
    for event in (*starts, *happenings, events.Ended()):
        recorder.feed(events.Stamped(event, 0, 0))
    return apply_to_test(rules, judge(TEST, recorder.runs.by_test()[TEST], ranks)).verdict


def failed(message, phase="call", process_index=0):
    return events.Failed(process_index, TEST, phase, message, message, message)


def finished(process_index=0):
    return events.Finished(process_index, TEST, "failed", "", 0, [], False, [])


def died(status):
    return [
        events.Exited(0, status, by_launcher=False),
        process_events.Halted("crash", [process_events.ProcessState(0, "exited", [])], 0, ""),
    ]


@pytest.mark.parametrize("ranks", [None, 1])
@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([(DECLARED, "call")], "known"),
        ([(NEW, "subtest"), (DECLARED, "call")], "failed"),
        ([(DECLARED, "call"), (NEW, "teardown")], "failed"),
        ([(NEW, "early"), (DECLARED, "teardown")], "failed"),
        ([(NEW, "subtest"), (DECLARED, "early"), (DECLARED, "call")], "failed"),
        ([(DECLARED, "early"), (NEW, "subtest"), (DECLARED, "call")], "failed"),
    ],
)
def test_the_fault_of_each_phase_has_to_be_declared(faults, expected, ranks):
    assert verdict([failed(*fault) for fault in faults] + [finished()], ranks) == expected


@pytest.mark.parametrize(("second", "expected"), [(DECLARED, "known"), (NEW, "failed")])
def test_the_fault_of_each_rank_has_to_be_declared(second, expected):
    happenings = [failed(DECLARED), failed(second, process_index=1), finished(), finished(1)]
    assert verdict(happenings, ranks=2) == expected


@pytest.mark.parametrize("status", [1, -11])
@pytest.mark.parametrize("has_finished", [False, True])
def test_a_death_after_a_declared_failure_is_new(status, has_finished):
    happenings = [failed(DECLARED)]
    if has_finished:
        happenings.append(finished())
    assert verdict(happenings + died(status)) == "failed"


@pytest.mark.parametrize(("status", "expected"), [(1, "known"), (2, "failed"), (-11, "failed")])
def test_an_exception_in_a_script_explains_only_its_own_status(status, expected):
    assert verdict([failed(DECLARED, "script"), *died(status)], script=["python"]) == expected


@pytest.mark.parametrize(("status", "expected"), [(3, "known"), (1, "failed"), (4, "failed")])
def test_an_exit_in_a_script_explains_only_its_own_status(status, expected):
    happenings = [failed("SystemExit: 259", "script"), *died(status)]
    assert verdict(happenings, script=["python"], declared="SystemExit: 259") == expected


@pytest.mark.parametrize(
    ("first", "last", "expected"), [(DECLARED, NEW, "failed"), (NEW, DECLARED, "known")]
)
def test_the_last_error_of_a_printed_chain_has_to_be_declared(first, last, expected):
    printed = events.Output(0, CHAIN.format(first, last))
    assert verdict([printed, *died(1)], script=["sh"]) == expected


@pytest.mark.parametrize(
    ("first", "last"),
    [("ResourceExhaustedError: OOM when allocating tensor", NEW), (DECLARED, LOST_PEER)],
)
def test_the_root_of_a_printed_chain_hides_no_later_error(first, last):
    printed = events.Output(0, CHAIN.format(first, last))
    assert verdict([printed, *died(1)], script=["sh"], declared=first) == "failed"


def test_with_no_ranks_no_fault_is_taken_for_a_follow_on():
    assert verdict([failed(DECLARED), failed(LOST_PEER, "teardown"), finished()]) == "failed"


def test_a_death_is_new_after_a_declared_failure_of_the_same_test():
    happenings = [failed(DECLARED), finished(), events.Started(0, TEST), *died(-11)]
    assert verdict(happenings) == "failed"
