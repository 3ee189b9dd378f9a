"""A rank that left a test is its cause, where the others have only lost it."""

import pytest

from harness.agent import process_events, protocol
from harness.agent.node.questions import is_at_a_first_reduce
from harness.agent.spec import AttemptSpec
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.judging import judge

TEST = "test_a.py::test_a"
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Read error: Connection reset by peer"
SHUT_DOWN = "horovod.common.exceptions.HorovodInternalError: Horovod has been shut down."
TIMED_OUT = "RuntimeError: [gloo/buffer.cc:81] Timed out waiting 2000ms for recv operation"
NO_STORE = "torch.distributed.DistStoreError: Timed out after 3 seconds waiting for clients."


def judged(*endings):
    """Each is an outcome or an error, and may have the seconds and the line with it."""
    recorder = AttemptRecorder(1, AttemptSpec(30, 30, 5, ranks=len(endings)))
    events = [protocol.Started(rank, TEST) for rank in range(len(endings))]
    states = []
    for rank, ending in enumerate(endings):
        how, seconds, line = ending if isinstance(ending, tuple) else (ending, 1, 9)
        states.append(
            process_events.ProcessState(rank, "testing" if how == "runs" else "waiting", [])
        )
        if ":" in how:
            failed = protocol.Failed(rank, TEST, "call", how, "", "")
            events.append(failed._replace(file="test_a.py", line=line))
            how = "failed"
        if how != "runs":
            events.append(protocol.Finished(rank, TEST, how, "", seconds, [], False, []))
    for event in [*events, process_events.Halted("blocked", states, 5, ""), protocol.Ended()]:
        recorder.feed(protocol.Stamped(event=event, node=0, time=0))
    return judge(TEST, recorder.runs.by_test()[TEST], len(endings))


@pytest.mark.parametrize(
    ("endings", "message"),
    [
        ((RESET, "skipped"), "rank 1 skipped the test while rank 0 still waited at test_a.py:9"),
        (("passed", SHUT_DOWN, SHUT_DOWN), "rank 0 finished while ranks 1, 2 still waited"),
        ((RESET, "passed", "runs"), "rank 1 finished while rank 0"),
        ((RESET, "passed", "skipped"), "rank 2 skipped"),
        ((RESET, "runs"), "rank 1 left the group while rank 0"),
        (((TIMED_OUT, 2, 9), "passed"), "rank 1 finished"),
        (((NO_STORE, 3, 9), "skipped"), "rank 1 skipped"),
    ],
)
def test_the_rank_that_left_is_the_cause(endings, message):
    test = judged(*endings)
    assert test.message.startswith(message)
    assert (test.cause.category, test.cause.rank) == ("stall", int(message[5]))


@pytest.mark.parametrize(
    "endings",
    [
        ("AssertionError: own", "passed", RESET),
        (RESET, RESET),
        (RESET, "runs", "runs"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "skipped"),
        (f"torch.multiprocessing.spawn.ProcessRaisedException: {RESET}", "skipped"),
        # It was only slow.
        ((TIMED_OUT, 2, 9), ("passed", 5, 9)),
        # They may have waited for each other.
        ((TIMED_OUT, 2, 9), (TIMED_OUT, 2, 12), "skipped"),
    ],
)
def test_it_is_not_blamed_without_reason(endings):
    assert judged(*endings).message.startswith(("rank 0: ", "ranks 0, 1: "))
    assert "still waited" not in judged(*endings).message


@pytest.mark.parametrize(
    ("line", "is_waiting"),
    [
        ("assert comm.allreduce(comm.Get_rank()) == 1", True),
        ("comm.allreduce(slow())", False),
        ("functools.reduce(operator.mul, numbers)", False),
        ("np.add.reduce(objects)", False),
    ],
)
def test_a_rank_that_holds_the_gil_waits_only_in_mpi4py_s_reduce(tmp_path, line, is_waiting):
    (tmp_path / "a.py").write_text(line)
    assert is_at_a_first_reduce(f'  File "{tmp_path}/a.py", line 1 in test\n') == is_waiting
