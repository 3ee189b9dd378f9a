"""What a job's attempts add up to."""

from pathlib import Path

import pytest

from harness.config.cell import Cell, Location
from harness.results import outcomes
from harness.results.model import Attempt, Check, Part, Rules
from harness.results.outcomes import Cause, Run
from harness.verdicts.job.environment import Environment
from harness.verdicts.job.judging import judge
from harness.verdicts.job.recorder import JobRecorder

A = "t.py::a"
B = "t.py::b"
MUST_PRINT = Part(0, "finished", checks=(Check("output", "done", "open"),))


def job_recorder_of(runs, ranks=None, own_ranks=None, halts=(None,)):
    job_recorder = JobRecorder(Rules(), ranks, Environment(Cell("c", Location(Path(), 0))))
    for number, halted_by in enumerate(halts, 1):
        job_recorder.record(Attempt(number, "first", "t.py", 0, halted_by), runs, runs, own_ranks)
    return job_recorder


def test_a_test_that_asked_for_more_ranks_needs_them_all():
    runs = {A: [Run(1, rank, "passed") for rank in (0, 1)]}
    assert job_recorder_of(runs, ranks=2, own_ranks=3).red_among([A]) == []
    (test,) = job_recorder_of(runs, ranks=2, own_ranks=3).fill_in(Part(0, "finished")).tests
    assert (test.verdict, test.message) == ("error", "No result from rank 2")


@pytest.mark.parametrize(("is_deterministic", "retried"), [(False, [A]), (True, [])])
def test_a_deterministic_fault_gets_no_retry(is_deterministic, retried):
    cause = Cause("pins", None, "wrong", "", deterministic=is_deterministic)
    runs = {A: [Run(1, None, "failed", cause=cause)], B: [Run(1, None, "passed")]}
    assert job_recorder_of(runs).worth_retrying([A, B]) == retried


def test_a_figure_that_only_one_rank_gives_is_read():
    runs = {A: [Run(1, 0, "passed", properties=(("speed", "1"),)), Run(1, 1, "passed")]}
    assert [test.id for test in job_recorder_of(runs, ranks=2).with_properties([A])] == [A]


def test_a_part_tells_what_it_left_out_what_ran_and_whether_it_was_cut_short():
    job_recorder = job_recorder_of(
        {A: [Run(1, None, "passed")], "t.py::unrun": []}, halts=(None, "crash")
    )
    job_recorder.left_out.update(dict.fromkeys([A, B]))
    part = job_recorder.fill_in(Part(0, "finished"))
    assert (part.left_out, part.finished, part.halted, part.is_listed) == ((B,), (A,), True, True)
    assert job_recorder.has_run_a_test


@pytest.mark.parametrize(
    ("is_rerun", "left_out", "state"),
    [(True, [A, B], "waived"), (True, [A], "open"), (True, [], "open"), (False, [B], "open")],
)
def test_only_a_rerun_of_some_tests_need_not_print(is_rerun, left_out, state):
    job_recorder = job_recorder_of({A: [Run(1, None, "passed")]})
    job_recorder.is_rerun = is_rerun
    job_recorder.left_out = dict.fromkeys(left_out)
    part = job_recorder.fill_in(MUST_PRINT)
    assert part.checks[0].state == state
    assert any(test.is_red for test in part.tests) == (state == "open")


@pytest.mark.parametrize(("category", "verdict"), [("divergence", "failed"), ("stall", "flaky")])
def test_a_pass_does_not_make_good_a_divergence_behind_another_fault(category, verdict):
    later = outcomes.LaterFault("It parted", outcomes.Cause(category, 0, "It parted", ""))
    cause = outcomes.Cause("user-code", 0, "assert 0", "")
    failed = outcomes.Run(1, 0, "failed", cause=cause, later_faults=(later,))
    assert judge("test", [failed, outcomes.Run(2, 0, "passed")], 1).verdict == verdict
