"""Which of a test's own processes is blamed, given what the node agent has reported of them."""

import pytest

from harness.agent.process_events import Child, Children, Frame, Raised
from harness.diagnosis import cause_of
from harness.verdicts.attempt.child_blame import explain_failure, explain_timeout
from harness.verdicts.attempt.children import Family
from harness.verdicts.attempt.process import Fault

LIBRARY = "/usr/lib/python3.11"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:1"
BAD_STATUS = "CalledProcessError: Command 'x' returned non-zero exit status 1."
SLEEPS = [Frame("test_a.py", 5, "load", "time.sleep(999)")]
REDUCES = [Frame("test_a.py", 9, "train", "dist.all_reduce(x)")]
IDLE = [Frame(f"{LIBRARY}/multiprocessing/queues.py", 1, "get")]
GETS = [*IDLE, Frame("test_a.py", 7, "train", "for batch in loader:")]
JOINS = [Frame(f"{LIBRARY}/multiprocessing/popen_fork.py", 1, "poll"), Frame("test_a.py", 20, "t")]


def running(pid, stack, rank=None, ancestors=(), **fields):
    return Child(pid, list(ancestors), f"worker{pid}", 1, rank=rank, threads=[stack], **fields)


def dead(pid, error, at, started=1, status=1, rank=None, ancestors=(), **fields):
    errors = [Raised("fatal", at, error, SLEEPS)] if error else []
    name = f"child{pid}.py"
    return Child(
        pid, list(ancestors), name, started, at, status, at, rank=rank, errors=errors, **fields
    )


def family_of(children, errors=(), is_rank=False, last_started=None, guard=""):
    latest = last_started or max((child.started for child in children), default=0)
    return Family(Children(0, children, list(errors), latest, now=100, guard=guard), is_rank, "")


def failure(message, children, source="", output="", details="", **options):
    fault = Fault(message, cause_of("user-code", message), 0, details, errors=(message,))
    return explain_failure(fault, family_of(children, **options), source, output)


def timeout(children, own=JOINS, **options):
    fault = Fault("Timed out here", cause_of("stall", "Timed out here"), 0)
    return explain_timeout(fault, family_of(children, **options), [own], 100, "")


@pytest.mark.parametrize(
    ("message", "source", "is_blamed"),
    [
        ("AssertionError: assert 1 == 0", "assert child.returncode == 0, child.stderr", True),
        ("AssertionError: 1 != 0", "self.assertEqual(worker.exitcode, 0)", True),
        ("AssertionError: assert 1 == 0", "assert status == 0", True),
        ("AssertionError: assert False", "assert all(p.exitcode == 0 for p in workers)", True),
        ("AssertionError: assert 1 == 2", "assert child.wait() == 2", True),
        ("Failed: the job ended with exit code 1", "pytest.fail(text)", True),
        ("RuntimeError: a worker has failed", "raise RuntimeError(text)", True),
        ("RuntimeError: the server did not start", "raise RuntimeError(text)", True),
        ("AssertionError: Traceback:\nKeyError: 7", "assert not errors, errors[0]", True),
        ("AssertionError: Traceback:\nKeyError: 7", "assert 'OOM' in text, text", False),
        ("Empty", "results.get(timeout=5)", True),
        ("AssertionError: assert 256 == 0", "assert status == 0", True),
        ("AssertionError: assert 3 == 0", "assert code == 0", False),
        ("AssertionError: assert 1 == 0", "assert len(files) == 0", False),
        ("AssertionError: assert 1 == 0", "assert result.count == 0", False),
        ("AssertionError: assert 500 == 200", "assert reply.status == 200", False),
        ("AssertionError: no file", "assert file.exists(), f'{child.returncode}'", False),
        ("AssertionError: assert 'a' in 'KeyError: 7'", "assert 'a' in child.stderr", False),
        ("AssertionError: assert (1 == 1 and 'a' in '')", "assert p.wait() == 1 and x in y", False),
        ("AssertionError: assert (1 == 0)", "assert p.wait() == 0 and x in y", True),
        ("AssertionError: assert (0 == 0 and 1 == 0)", "assert n == 0 and p.wait() == 0", True),
        ("ValueError: the stride must be non-zero", "load()", False),
        ("TypeError: unexpected keyword argument 'timeout'", "load(timeout=1)", False),
        ("FileNotFoundError: model.pt", "open(path)", False),
    ],
)
def test_only_a_failure_that_points_at_a_child_is_blamed_on_it(message, source, is_blamed):
    fault = failure(message, [dead(1, "KeyError: 7", at=2)], source)
    assert (fault.cause.error == "KeyError: 7") is is_blamed


def test_a_failure_that_was_wanted_is_not_blamed_on_an_earlier_child():
    earlier = [dead(1, "KeyError: 7", at=2)]
    fault = failure("AssertionError: assert 0 != 0", earlier, "assert p.returncode", last_started=3)
    assert fault.cause.error == "AssertionError: assert 0 != 0"


def test_the_command_whose_output_is_quoted_is_blamed_and_not_a_later_one():
    children = [dead(1, "KeyError: 7", at=2), dead(2, "ValueError: wanted", at=4, started=3)]
    message = "AssertionError: Traceback (most recent call last):\nKeyError: 7\nassert 1 == 0"
    fault = failure(message, children, "assert good.returncode == 0, good.stderr")
    assert fault.cause.error == "KeyError: 7"


def test_the_command_whose_status_was_found_is_blamed_and_not_a_later_one():
    children = [dead(1, "KeyError: 7", at=2), dead(2, "OSError: wanted", 4, started=3, status=2)]
    fault = failure("AssertionError: assert 1 == 0", children, "assert good.returncode == 0")
    assert fault.cause.error == "KeyError: 7"


def test_a_bare_type_does_not_count_as_a_quotation():
    children = [dead(1, "AssertionError", at=2), dead(2, "KeyError: 7", at=4, started=3)]
    fault = failure("AssertionError: assert 1 == 0", children, "assert last.returncode == 0")
    assert fault.cause.error == "KeyError: 7"


@pytest.mark.parametrize(
    ("has_gone_on", "childs_status", "shells_status", "is_blamed"),
    [
        (False, 1, 1, True),
        (False, 1, 3, True),
        (True, 1, 1, False),
        # A crash leaves no word on the script.
        (False, -11, 139, True),
        (False, -11, 1, False),
    ],
)
def test_a_failure_that_a_shell_survived_is_only_quoted(
    has_gone_on, childs_status, shells_status, is_blamed
):
    shell = Child(9, [], "", 3, 3, shells_status, 3)
    child = dead(1, "KeyError: 7", 2, status=childs_status, ancestors=[9], is_under_shell=True)
    children = [shell, child._replace(has_shell_gone_on=has_gone_on)]
    for message in (BAD_STATUS, "RuntimeError: it printed KeyError: 7"):
        assert (failure(message, children).cause.error == "KeyError: 7") is is_blamed
    assert "KeyError: 7" in family_of(children).notices()[0].message


def test_a_later_failure_that_the_shell_survived_does_not_hide_the_cause():
    later = dead(2, "OSError", at=4, started=3, ancestors=[9], has_shell_gone_on=True)
    children = [Child(9, [], "", 5, 5, 1, 5), dead(1, "KeyError: 7", 2, ancestors=[9]), later]
    assert failure(BAD_STATUS, children).cause.error == "KeyError: 7"


def test_a_shell_that_survives_a_launcher_survives_its_ranks():
    launcher = dead(8, "ChildFailedError", at=3, ancestors=[9], has_shell_gone_on=True)
    children = [Child(9, [], "", 4, 4, 1, 4), launcher, dead(1, "KeyError: 7", 2, ancestors=[8, 9])]
    assert failure(BAD_STATUS, children).cause.error == BAD_STATUS


def test_a_rank_in_a_shells_background_is_the_cause_of_its_peers_failure():
    behind = dead(1, "KeyError: 7", at=2, rank=1, ancestors=[9], has_shell_gone_on=True)
    children = [Child(9, [], "", 4, 4, 1, 4), behind, dead(2, LOST_PEER, 3, rank=0, ancestors=[9])]
    assert failure(BAD_STATUS, children).cause.rank == 1
    assert timeout([behind, running(2, REDUCES, 0)]).cause.error == "KeyError: 7"
    assert timeout([behind._replace(reaped=None)]).cause.error == "Timed out here"


@pytest.mark.parametrize(
    ("source", "guard", "is_blamed"),
    [
        ("sys.exit(result.returncode)", "", True),
        ("sys.exit(1)", "result.returncode != 0", True),
        ("sys.exit(1)", "failures", True),
        ("sys.exit(1)", "accuracy < 0.9", False),
        ("sys.exit(1)", "", False),
    ],
)
def test_a_python_that_survives_its_child_and_exits(source, guard, is_blamed):
    parent = dead(9, None, at=3, threads=[[Frame("run.py", 4, "main", source)]], guard=guard)
    fault = failure(BAD_STATUS, [parent, dead(1, "KeyError: 7", at=2, ancestors=[9])])
    assert fault.line == (5 if is_blamed else 4)


@pytest.mark.parametrize(
    ("guard", "is_blamed"),
    [
        ("result.returncode != 0", True),
        ("subprocess.call(command)", True),
        ("rc", True),
        ("(OSError, subprocess.CalledProcessError)", True),
        ("'OOM' not in result.stderr", False),
        ("reply.status != 200", False),
    ],
)
def test_the_condition_that_led_to_a_failure_may_point_at_a_child(guard, is_blamed):
    fault = failure("Failed: no", [dead(1, "KeyError: 7", at=2)], "pytest.fail('no')", guard=guard)
    assert (fault.cause.error == "KeyError: 7") is is_blamed


@pytest.mark.parametrize(
    ("message", "guard"),
    [
        ("Failed: deadlock", "worker.is_alive()"),
        ("Failed: deadlock", "subprocess.TimeoutExpired"),
        ("AssertionError: assert 124 == 0", ""),
    ],
)
def test_a_test_that_gives_up_in_its_own_words(message, guard):
    stopped = dead(1, None, at=2, status=-15, threads=[SLEEPS])
    fault = failure(message, [stopped], "assert done.returncode == 0", guard=guard)
    assert (fault.cause.category, fault.line) == ("stall", 5)


def test_a_time_limit_on_something_else_is_not_blamed_on_a_server():
    details = "test_a.py:3: in test_it\n    pytest.fail('slow')"
    fault = failure("Failed: slow", [running(1, SLEEPS)], details=details, guard="requests.Timeout")
    assert fault.cause.error == "Failed: slow"


def test_a_rank_that_was_in_mpi_finalize_when_its_launcher_was_killed():
    mpirun = Child(9, [], "", 5, 5, -9, 5, is_stopped=True)
    ranks = [dead(n + 1, None, at=6, status=205, rank=n, ancestors=[9]) for n in (0, 1)]
    children = [mpirun, ranks[0]._replace(threads=[REDUCES]), ranks[1]]
    assert failure("TimeoutExpired: mpirun", children).cause.rank == 1
    assert not family_of(children).notices()


def test_a_bare_type_is_not_quoted_by_another_error_of_that_type():
    assert failure("OSError: mine", [dead(1, "OSError", at=2)]).cause.error == "OSError: mine"


@pytest.mark.parametrize(("output", "is_blamed"), [("KeyError: 7\n", True), ("Too slow\n", False)])
def test_a_caught_error_is_the_cause_if_it_is_the_last_that_was_printed(output, is_blamed):
    child = dead(1, None, at=3)._replace(errors=[Raised("caught", 2, "KeyError: 7", SLEEPS)])
    error = failure(BAD_STATUS, [child], output=output).cause.error
    assert error.endswith(output.strip())
    assert (error == "KeyError: 7") is is_blamed


def test_a_pool_whose_initializer_fails():
    logged = [Raised("caught", 2, "KeyError: 7", SLEEPS)]
    worker = dead(1, None, at=3, status=0, is_worker=True)._replace(errors=logged)
    assert failure("BrokenProcessPool: terminated", [worker]).cause.error == "KeyError: 7"


def test_an_expect_may_declare_either_error():
    (error,) = failure(BAD_STATUS, [dead(1, "KeyError: 7", at=2)]).errors
    assert BAD_STATUS in error
    assert "KeyError: 7" in error


def test_a_rank_that_lost_its_peer_is_not_the_cause_even_if_it_was_first():
    ranks = [dead(1, LOST_PEER, at=2, rank=0), dead(2, None, at=3, status=-11, rank=1)]
    cause = failure(f"ProcessRaisedException: {LOST_PEER}", ranks).cause
    assert (cause.category, cause.rank) == ("crash", 1)


def test_a_rank_that_finished_early_is_blamed_and_not_the_one_that_lost_it():
    ranks = [dead(1, LOST_PEER, at=2, rank=0), dead(2, None, at=3, status=0, rank=1)]
    cause = failure(f"ProcessRaisedException: {LOST_PEER}", ranks).cause
    assert (cause.category, cause.rank) == ("stall", 1)
    assert cause.error.startswith("Rank 1 finished while rank 0 still waited at test_a.py:5")


def test_the_ranks_of_an_earlier_launch_did_not_finish_early():
    ranks = [dead(2, None, at=2, status=0, rank=1), dead(1, LOST_PEER, at=5, started=3, rank=0)]
    assert failure(f"ProcessRaisedException: {LOST_PEER}", ranks).cause.rank != 1


def test_a_launchers_rank_is_named_even_for_a_bare_status():
    launcher = Child(9, [], "", 3, 3, 3, 3)
    aborted = dead(1, None, at=2, status=3, rank=1, ancestors=[9])
    assert failure(BAD_STATUS, [launcher, aborted]).cause.rank == 1


def test_a_rank_that_was_stopped_is_not_the_cause():
    stopped = dead(1, None, at=2, status=-9, rank=0, is_stopped=True)
    assert failure(BAD_STATUS, [stopped, dead(2, "KeyError: 7", at=3, rank=1)]).cause.rank == 1


def test_a_rank_that_gave_up_points_at_the_one_that_its_launcher_then_stopped():
    gave_up = "RuntimeError: Timed out waiting 3000ms for recv operation to complete"
    waited = dead(1, gave_up, at=5, rank=0)._replace(errors=[Raised("fatal", 5, gave_up, REDUCES)])
    hung = dead(2, None, at=6, status=-15, rank=1, threads=[SLEEPS])
    fault = failure(f"ProcessRaisedException: {gave_up}", [waited, hung])
    assert (fault.cause.category, fault.cause.rank, fault.line) == ("stall", 1, 5)


def test_a_worker_that_elastic_training_survived_is_not_the_cause():
    launcher = dead(9, "RuntimeError: one or more processes exited with non-zero status", at=9)
    lost = dead(1, "RuntimeError: on purpose", at=2, rank=2, ancestors=[9])
    later = dead(2, "KeyError: 7", at=5, rank=1, ancestors=[9], rejoined=3)
    assert failure(BAD_STATUS, [launcher, lost, later]).cause.error == "KeyError: 7"


def test_a_helper_that_passes_on_a_crash_is_neither_blamed_nor_quoted():
    helper = dead(9, None, at=3, status=139, threads=[IDLE])
    worker = dead(1, None, at=2, status=-11, rank=1, ancestors=[9], threads=[SLEEPS])
    assert failure(BAD_STATUS, [helper, worker]).cause.rank == 1
    assert [one.message[:22] for one in family_of([helper, worker]).notices()] == [
        "Rank 1 died of SIGSEGV"
    ]


def test_under_ranks_a_childs_own_rank_is_said_to_be_of_another_world():
    fault = failure(BAD_STATUS, [dead(1, "KeyError: 7", at=2, rank=1)], is_rank=True)
    assert fault.message.startswith("A child process (child1.py, rank 1 of its own world) died")


@pytest.mark.parametrize(("after", "error"), [("", "KeyError: 7"), ("Done\n", BAD_STATUS)])
def test_a_child_that_is_not_watched_is_judged_by_the_end_of_its_output(after, error):
    output = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nKeyError: 7\n'
    program = dead(1, None, at=2)._replace(name="", program="python3.7")
    assert failure(BAD_STATUS, [program], output=output + after).cause.error == error


@pytest.mark.parametrize("name", ["sh", "run.sh", "make", ""])
def test_a_traceback_is_not_the_cause_behind_a_program_that_may_have_gone_on(name):
    output = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nKeyError: 7\n'
    program = dead(1, None, at=2)._replace(name="", program=name)
    assert failure(BAD_STATUS, [program], output=output).cause.error == BAD_STATUS


@pytest.mark.parametrize(
    ("command", "is_blamed"),
    [
        ("cd work && /venv/bin/python -I a.py", True),
        ("python -I a.py || true; exit 1", False),
        ("bash run.sh a.py", False),
        (["sh", "-ec", "python -I a.py; echo done"], True),
        (["sh", "-c", "python -I a.py; test -f out"], False),
        (["./run", "-c", "python -I a.py"], False),
    ],
)
def test_the_script_in_an_error_may_show_that_its_shell_stopped(command, is_blamed):
    output = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nKeyError: 7\n'
    shell = dead(1, None, at=2)._replace(name="", program="sh")
    fault = failure(BAD_STATUS.replace("'x'", f"'{command}'"), [shell], output=output)
    assert (fault.cause.error == "KeyError: 7") is is_blamed


@pytest.mark.parametrize(
    ("file", "is_blamed"), [("queue.py", False), ("multiprocessing/queues.py", True)]
)
def test_a_hang_after_the_test_has_joined_a_worker(file, is_blamed):
    worker = dead(1, "KeyError: 7", at=2, is_worker=True, was_awaited=True)
    fault = timeout([worker._replace(reaped=3)], own=[Frame(f"{LIBRARY}/{file}", 1, "get")])
    assert (fault.cause.error == "KeyError: 7") is is_blamed


@pytest.mark.parametrize(
    ("fields", "file", "peers", "is_blamed"),
    [
        ({}, "queue.py", [], True),
        ({"was_awaited": True}, "queue.py", [], False),
        ({"was_awaited": True}, "multiprocessing/queues.py", [], False),
        ({"was_awaited": True, "is_worker": True}, "queue.py", [], False),
        ({"was_awaited": True, "is_worker": True}, "multiprocessing/queues.py", [], True),
        ({"was_awaited": True, "rank": 1}, "queue.py", [running(2, REDUCES, rank=0)], True),
    ],
)
def test_a_wait_after_the_test_has_seen_a_child_end(fields, file, peers, is_blamed):
    children = [dead(1, "KeyError: 7", at=2, **fields), *peers]
    fault = failure("Empty", children, "results.get(timeout=5)", details=f"{LIBRARY}/{file}:1")
    assert (fault.cause.error == "KeyError: 7") is is_blamed


@pytest.mark.parametrize(
    ("children", "rank", "line"),
    [
        ([running(1, REDUCES, 0), running(2, SLEEPS, 1), running(3, IDLE)], 1, 5),
        # An idle worker of rank 1's is not at fault, and one that is stuck is.
        ([running(1, REDUCES, 0), running(2, SLEEPS, 1), running(3, IDLE, ancestors=[2])], 1, 5),
        ([running(1, REDUCES, 0), running(2, GETS, 1), running(3, SLEEPS, ancestors=[2])], 1, 5),
        ([running(1, REDUCES, 0), dead(2, None, at=2, status=0, rank=1)], 1, None),
        ([running(1, GETS, 0), running(2, SLEEPS, 1), running(3, REDUCES, 1, is_older=True)], 1, 5),
        # The others have outlived the one that died.
        ([running(1, REDUCES, 0), running(2, SLEEPS, 1), dead(3, "OSError", 2, rank=2)], 1, 5),
        ([running(1, REDUCES, 0), running(2, REDUCES, 1)], None, 9),
    ],
)
def test_who_holds_up_the_rest(children, rank, line):
    fault = timeout(children)
    assert (fault.cause.category, fault.cause.rank, fault.line) == ("stall", rank, line)


@pytest.mark.parametrize(
    ("children", "own"),
    [
        ([running(1, IDLE)], JOINS),
        # It has only run out of time, among many short children.
        ([running(1, SLEEPS)._replace(started=99)], JOINS),
        ([dead(1, "KeyError: 7", at=99, started=98, is_worker=True)], JOINS),
        ([running(1, GETS), dead(2, "KeyError: 7", at=2)], SLEEPS),
        ([running(1, SLEEPS)], SLEEPS),
        ([running(1, SLEEPS), running(2, GETS)], SLEEPS),
        ([dead(1, "KeyError: 7", at=2)], JOINS),
        ([dead(1, "KeyError: 7", at=2)._replace(is_worker=True)], SLEEPS),
    ],
)
def test_a_hang_of_the_tests_own_stays_its_own(children, own):
    assert timeout(children, own).cause.error == "Timed out here"


def test_a_task_that_failed_is_the_cause_of_the_others_wait():
    failed = running(2, IDLE, 1, errors=[Raised("caught", 2, "KeyError: 7", SLEEPS)])
    cause = timeout([running(1, REDUCES, 0), failed]).cause
    assert (cause.error, cause.rank) == ("KeyError: 7", 1)


def test_a_worker_that_waits_for_its_own_lock_holds_up_those_that_wait_for_it():
    locked = [Frame("test_a.py", 3, "train", "lock.acquire()")]
    assert timeout([running(1, GETS, 0), running(2, locked, 1)]).cause.rank == 1


def test_a_child_that_joins_a_thread_is_where_that_thread_is():
    joins = [Frame(f"{LIBRARY}/threading.py", 1, "_shutdown")]
    assert timeout([running(1, joins)._replace(threads=[joins, IDLE, SLEEPS])]).line == 5


def test_a_worker_that_cannot_exit_before_its_queue_is_read():
    flushes = [Frame(f"{LIBRARY}/multiprocessing/queues.py", 1, "_finalize_join")]
    assert "with data in a queue" in timeout([running(1, flushes), running(2, IDLE)]).cause.error


def test_a_pool_that_keeps_replacing_workers_whose_initializer_fails():
    died = dead(1, "KeyError: 7", at=99, started=98, is_worker=True)._replace(name="worker")
    assert timeout([died, running(2, SLEEPS)]).cause.error == "KeyError: 7"


def test_a_status_with_no_error_is_told_with_the_last_output():
    fault = failure(BAD_STATUS, [dead(1, None, at=2)], output="Starting\nNo GPU\n")
    assert fault.cause.error.endswith("exited with code 1, after the output: No GPU")


def test_a_dead_thread_is_the_cause_of_a_wait_for_it():
    died = Raised("thread", 2, "KeyError: 7", SLEEPS, "Thread-1 (prefetch)")
    assert "a thread (prefetch) died of KeyError: 7" in timeout([], GETS, errors=[died]).message


def test_the_notices_of_a_crowd_are_bounded():
    crowd = [dead(pid, f"KeyError: {pid}", at=pid) for pid in range(1, 65)]
    notices = Family(Children(0, crowd, [], 1, 100, unlisted=936), False, "").notices()
    assert (len(notices), notices[-1].message) == (11, "990 more child processes failed")
