"""Horovod's stall warning and the tests' own time limits, from events to a verdict."""

import pytest

from harness.agent import process_events, protocol
from harness.agent.spec import AttemptSpec
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.judging import judge

TEST = "test_a.py::test_a"
SLEEP = process_events.Frame("test_a.py", 4, "test_a", "time.sleep(99)")
STEP = process_events.Frame("test_a.py", 5, "test_a", "step()")
BARRIER = process_events.Frame("test_a.py", 6, "test_a", "comm.Barrier()")
BANNER = "++++++ Timeout ++++++\n"


def judged(ranks, *timed_events):
    recorder = AttemptRecorder(1, AttemptSpec(30, 30, 5, ranks=ranks))
    starts = [(0, protocol.Started(index, TEST)) for index in range(ranks or 1)]
    for time, event in [*starts, *timed_events]:
        recorder.feed(protocol.Stamped(event=event, node=0, time=time))
    return judge(TEST, recorder.runs.by_test()[TEST], ranks)


def halted(cause, *frames, gone="exited"):
    states = [
        process_events.ProcessState(index, "testing" if frame else gone, [[frame]] if frame else [])
        for index, frame in enumerate(frames)
    ]
    return process_events.Halted(cause, states, 30, "")


def warning(*missing):
    head = "[W stall_inspector.cc:107] ... remainder of ranks for more than 6 seconds. \n"
    return protocol.Output(0, head + "Missing ranks:\n" + "".join(f"{line}\n" for line in missing))


def thread_dump(index, frame):
    stack = f'  File "{frame.file}", line {frame.line}, in {frame.function}\n    {frame.source}\n'
    return protocol.Output(index, f"{BANNER}~~~ Stack of MainThread (7) ~~~\n{stack}{BANNER}")


def exited(index, status=1):
    return protocol.Exited(index, status, False, clean=False)


def signalled(index, frame):
    message = "Failed: Timeout (>2.0s) from pytest-timeout."
    details = f"{frame.file}:{frame.line}: in {frame.function}\n    {frame.source}\nE   {message}"
    yield 2, protocol.Failed(index, TEST, "call", message, details, "")
    yield 2, protocol.Finished(index, TEST, "failed", "", 2, [], False, [])


def test_horovod_names_the_rank_where_the_stacks_do_not():
    test = judged(2, (27, warning("1: [allreduce.dense]")), (30, halted("timeout", STEP, STEP)))
    assert test.cause.rank == 1
    assert "Horovod was missing allreduce.dense from rank 1" in test.cause.error


def test_ranks_that_submit_different_tensors():
    test = judged(2, (27, warning("0: [b]", "1: [a]")), (30, halted("timeout", STEP, STEP)))
    assert test.message.startswith("ranks 0, 1: ")
    assert "b from rank 0 and a from rank 1" in test.cause.error


def test_a_stall_that_has_ended_is_not_the_cause():
    test = judged(2, (7, warning("1: [old]")), (30, halted("timeout", SLEEP, BARRIER)))
    assert (test.cause.rank, "Horovod" in test.cause.error) == (0, False)


@pytest.mark.parametrize(
    ("output", "limit"),
    [
        (thread_dump(0, SLEEP).text, "pytest-timeout"),
        (
            "Timeout (0:00:02)!\nThread 0x7f (most recent call first):\n"
            '  File "test_a.py", line 4 in test_a\n',
            "faulthandler_timeout",
        ),
    ],
)
def test_a_limit_that_ends_the_process_is_a_stall(output, limit):
    events = [protocol.Output(0, output), exited(0), halted("crash", None)]
    cause = judged(None, *((2, event) for event in events)).cause
    assert cause.category == "stall"
    assert cause.error.startswith(f"Timed out after 2 s (ended by {limit}) at test_a.py:4")
    assert limit in cause.advice


def test_a_crash_after_a_dump_is_a_crash():
    events = [thread_dump(0, SLEEP), exited(0, -11), halted("crash", None)]
    assert judged(None, *((2, event) for event in events)).cause.category == "crash"


@pytest.mark.parametrize(
    "rest",
    [
        [halted("crash", None, SLEEP)],
        [thread_dump(1, SLEEP), exited(1), halted("crash", None, None)],
    ],
)
def test_the_rank_whose_limit_came_first_only_waited(rest):
    test = judged(2, *((2, event) for event in [thread_dump(0, BARRIER), exited(0), *rest]))
    assert (test.cause.category, test.cause.rank) == ("stall", 1)


def test_the_signal_method_blames_the_rank_that_did_not_wait():
    both = judged(2, (1, warning("1: [dense]")), *signalled(0, BARRIER), *signalled(1, SLEEP))
    assert (both.cause.rank, "dense from rank 1" in both.cause.error) == (1, True)
    in_native_code = judged(
        2, *signalled(0, BARRIER), (7, halted("blocked", None, SLEEP, gone="waiting"))
    )
    assert in_native_code.cause.rank == 1
