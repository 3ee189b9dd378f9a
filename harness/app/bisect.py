"""`harness bisect GOOD BAD`: find the pins by which a test or a metric got worse."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from harness.app.context import open_context
from harness.app.planning import open_project, refuse_builds_on_host
from harness.app.trials import open_trials
from harness.config.cell import Cell
from harness.history.database import DEFAULT_HISTORY
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results.model import JobResult
from harness.results.parts import parts_of
from harness.results.verification import REFERENCE_CELL
from harness.results.verified import awaited_in
from harness.sweep.bisection import Bisection, Bisector, Trial
from harness.sweep.ends import GOOD_END, End, find_end, for_metric, plan_in_cell
from harness.sweep.metric_bisection import MetricBisector
from harness.util.errors import ConfigError
from harness.verdicts.job.references import with_reference


def bisect(
    request: RunRequest, good_spec: str, bad_spec: str, console: Console, metric: str | None = None
) -> tuple[Bisection, End, End]:
    """Return what was found, and the good and the bad end."""
    project = open_project(request)
    selection = request.selection
    history = request.history or project.root / DEFAULT_HISTORY
    good = find_end(project, good_spec, history)
    bad = find_end(project, bad_spec, history)
    refuse_builds_on_host(request, [good.cell, bad.cell])
    if metric is not None:
        bad, selection = for_metric(bad, metric, selection)
    plan_in = partial(plan_in_cell, project, bad)
    # Plan both, so that an option that does not fit the good end is refused before any run.
    plan_in(good.cell, selection)
    bad_plan = plan_in(bad.cell, selection)
    suites = [job.suite_name for job in bad_plan.jobs if metric is None or metric in job.metrics]
    if metric is not None and not suites:
        raise ConfigError(f"--metric: no selected suite gives {metric} in {bad.cell.name}.")
    with (
        open_context(bad_plan, request, console) as context,
        open_trials(request.out, console) as run_trial,
    ):

        def run_job(cell: Cell, suite: str, tests: Sequence[str]) -> JobResult:
            narrowed = replace(selection, suites=(suite,), tests=tuple(tests) or selection.tests)
            return run_trial(plan_in(cell, narrowed), context, cell.name).jobs[0]

        @cache
        def at_good_end(suite: str, tests: tuple[str, ...]) -> JobResult:
            return replace(run_job(good.cell, suite, tests), cell=GOOD_END)

        def run_and_compare(cell: Cell, suite: str, tests: Sequence[str]) -> JobResult:
            if cell is good.cell:
                job = at_good_end(suite, tuple(tests))
            else:
                job = run_job(cell, suite, tests)
            if any(awaited_in(part, REFERENCE_CELL) for part in parts_of(job)):
                return with_reference(job, at_good_end(suite, tuple(tests)))
            return job

        def on_trial(trial: Trial) -> None:
            outcome = f"with {', '.join(trial.taken)}: {trial.outcome}"
            detail = f" ({trial.detail})" if trial.detail else ""
            console.line((outcome, "bold"), detail)

        if metric is None:
            found = Bisector(good.cell, bad.cell, run_and_compare, on_trial).bisect(suites)
        else:
            found = MetricBisector(metric, good.cell, bad.cell, run_job, on_trial).bisect(suites)
        return found, good, bad
