"""`harness bisect`: run the trials that find the pins by which a test began to fail."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from harness.app.context import open_context
from harness.app.planning import open_project, refuse_builds_on_host
from harness.app.run import execute
from harness.config.cell import Cell
from harness.history.database import DEFAULT_HISTORY
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results.folder import claimed
from harness.results.model import TRIALS_MARKER, JobResult
from harness.sweep.bisection import Bisection, Bisector, Trial
from harness.sweep.ends import End, find_end, plan_in_cell
from harness.util.errors import Interruption


def bisect(
    request: RunRequest, good_spec: str, bad_spec: str, console: Console
) -> tuple[Bisection, End, End]:
    """Return what was found, and the good and the bad end."""
    project, selection = open_project(request), request.selection
    history = request.history or project.root / DEFAULT_HISTORY
    good, bad = (find_end(project, spec, history) for spec in (good_spec, bad_spec))
    refuse_builds_on_host(request, [good.cell, bad.cell])
    plan_in = partial(plan_in_cell, project, bad)
    # Plan both, so that an option that does not fit the good end is refused before any run.
    _, first = (plan_in(end.cell, selection) for end in (good, bad))
    numbers, home = itertools.count(1), request.out / "bisect"
    with open_context(first, request, console) as context, claimed(home):
        (home / TRIALS_MARKER).touch()

        def run_job(cell: Cell, suite: str, tests: Sequence[str]) -> JobResult:
            only = replace(selection, suites=(suite,), tests=tuple(tests) or selection.tests)
            plan, folder = plan_in(cell, only), home / "jobs" / f"{next(numbers)}-{cell.name}"
            trial = replace(context.request, out=folder, no_check=True, history=None)
            own = replace(context, request=trial, project=plan.project)
            results = execute(plan, own, console, is_trial=True)
            if results.interrupted:
                raise Interruption(results.interrupted)
            return results.jobs[0]

        def on_trial(trial: Trial) -> None:
            said = f"with {', '.join(trial.taken)}: {trial.outcome}"
            console.line((said, "bold"), f" ({trial.detail})" if trial.detail else "")

        bisector = Bisector(good.cell, bad.cell, run_job, on_trial)
        return bisector.bisect([job.suite_name for job in first.jobs]), good, bad
