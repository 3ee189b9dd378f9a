"""Which of the processes around a failed test its report names."""

import pytest

from harness.agent.process_events import Neighbour
from harness.results import outcomes
from harness.verdicts.job.neighbours import with_neighbours

AROUND = [
    Neighbour("leftover", "t.py::test_store", 7, "redis-server", [6379]),
    Neighbour("running", "t.py::test_other", 8, "python", [8080]),
    Neighbour("other job", "b/unit", 9, "", [1024, 29500, 40000]),
    Neighbour("other run", "c/unit", 10, "", [29501]),
]
IN_USE = "OSError: [Errno 98] Address already in use"


def explained(error, neighbours):
    cause = outcomes.Cause("user-code", None, error, "usual advice")
    run = outcomes.Run(1, None, "failed", message=error, cause=cause)
    test = outcomes.Test("t.py::test_it", "failed", message=error, cause=cause, runs=(run,))
    return with_neighbours(test, neighbours)


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (f"{IN_USE} (while attempting to bind on address ('::1', 6379))", "test_store"),
        ("The server socket has failed to listen on [::]:29500 (errno: 98)", "b/unit"),
        ("DistNetworkError: port: 29501, useIpv6: 0, code: -98, name: EADDRINUSE", "c/unit"),
        ("listen tcp 127.0.0.1:8080: bind: address already in use", "test_other"),
        (IN_USE, "test_store"),
        ("BlockingIOError: the lock is held", "test_store"),
    ],
)
def test_only_what_may_explain_the_error_is_named(error, named):
    (note,) = explained(error, AROUND).notes
    assert named in note


@pytest.mark.parametrize("error", [f"{IN_USE}: ('127.0.0.1', 5000)", "AssertionError: 1 != 2"])
def test_bystanders_are_not_named(error):
    test = explained(error, AROUND)
    assert (test.notes, test.cause.advice) == ((), "usual advice")


def test_with_no_port_in_the_error_a_launcher_s_own_ports_do_not_count():
    test = explained(IN_USE, AROUND[2:])
    assert test.notes == ("The other job b/unit of this run was listening on port 29500.",)
    assert "only the likely cause" in test.cause.advice


@pytest.mark.parametrize("error", [IN_USE, f"{IN_USE}: ('127.0.0.1', 5000)"])
def test_another_job_is_not_blamed_for_a_port_that_the_test_s_own_process_holds(error):
    own = Neighbour("running", "t.py::test_it", 5, "python", [1025, 5000])
    test = explained(error, [*AROUND[2:], own])
    assert test.notes == ("The test's own process 5 was listening on port 5000.",)
    assert "left its socket open" in test.cause.advice
