"""Read from a finished attempt which tests each of its processes ran, and in what order."""

from pathlib import PurePosixPath

from harness.agent.spec import is_selected
from harness.execution.schedule import Launch
from harness.plan.jobs import Job
from harness.plan.order import RunOrder
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.order import Shown, common_path


def shown_by(recorder: AttemptRecorder, launch: Launch, job: Job) -> Shown:
    runs = recorder.runs.by_test()
    # The others are folders.
    files = tuple(name for name in recorder.imported if PurePosixPath(name).suffix)
    scope = common_path(files)
    has_left_out = any(is_selected(name, [scope]) for name in recorder.left_out)
    is_in_pytests_order = len(recorder.begun) == 1 and not job.orders
    is_whole = is_in_pytests_order and not has_left_out and runs.keys().isdisjoint(files)
    orders = [
        RunOrder(tuple(tests), files, scope if is_whole else None)
        for tests in recorder.begun.values()
    ]
    only = launch.only if launch.order or (job.after and not launch.is_alone) else None
    return Shown(runs, orders, only, launch.is_alone, is_replay=bool(launch.order))
