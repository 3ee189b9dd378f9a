"""Read from a finished attempt in what order its tests ran, and which of their runs count."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from harness.agent.spec import is_selected
from harness.execution.schedule import Launch
from harness.plan.jobs import Job
from harness.plan.order import RunOrder
from harness.results.outcomes import Run
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.order import Orders, Shown, common_path


@dataclass(frozen=True)
class Counted:
    runs: dict[str, Sequence[Run]]
    # The tests that its round owes a result. Those that only ran before them are left out.
    collected: tuple[str, ...] | None
    # The tests that need a replay.
    unproved: frozenset[str]


def counted_in(
    recorder: AttemptRecorder,
    collected: tuple[str, ...] | None,
    launch: Launch,
    job: Job,
    orders: Orders,
) -> Counted:
    has_earlier_tests = launch.order or (job.after and not launch.is_alone)
    only = launch.only if has_earlier_tests else None
    all_runs = recorder.runs.by_test()
    ran = _orders_in(recorder, job)
    shown = Shown(all_runs, ran, only, launch.is_alone, is_replay=bool(launch.order))
    runs, unproved = orders.sift(shown)
    if launch.order:
        # A relaunch cannot go on with a replay.
        collected = tuple(test for test in collected or () if test in runs)
    elif launch.is_alone:
        collected = collected or ()
    elif collected:
        collected = tuple(test for test in collected if test in runs or is_selected(test, only))
    if launch.order or launch.is_alone:
        missed = set(launch.only or ()).difference(collected or ())
        unproved.update(orders.of(missed))
    return Counted(runs, collected, frozenset(unproved))


def _orders_in(recorder: AttemptRecorder, job: Job) -> list[RunOrder]:
    # The others are folders.
    files = tuple(name for name in recorder.imported if PurePosixPath(name).suffix)
    scope = common_path(files)
    has_left_out = any(is_selected(name, [scope]) for name in recorder.left_out)
    has_bad_file = any(map(recorder.runs.has_any_failure, files))
    # Under --watch, the failures of the last run come first.
    is_in_usual_order = len(recorder.begun) == 1 and not (job.orders or job.after)
    is_whole = is_in_usual_order and not (has_left_out or has_bad_file)
    begun = recorder.begun.values()
    return [RunOrder(tuple(tests), files, scope if is_whole else None) for tests in begun]
