"""`harness run`, and what `sweep` and `bisect` share with it: carry out a plan, and report it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from harness.agent.spec import file_of
from harness.app.context import open_context
from harness.app.planning import open_project
from harness.app.publishing import publish
from harness.app.rerun import default_history, local_command, portable_command, with_history_for
from harness.app.sharding import with_hash_seeds, with_times_and_shard
from harness.config.project import Project
from harness.execution.context import Context
from harness.execution.run import Execution
from harness.history.database import opened
from harness.history.regressions import with_regressions
from harness.plan.jobs import Plan
from harness.plan.pairing import make_plan
from harness.plan.request import (
    JUDGING,
    LOCATING,
    PER_RUN,
    RANDOM_PER_RUN,
    RunRequest,
    Selection,
    args_affecting_results,
)
from harness.reports.console import Console
from harness.reports.files import write_reports, write_results
from harness.reports.progress import showing_progress
from harness.reports.terminal import print_summary
from harness.reports.wording import headline
from harness.results.coverage import with_coverage
from harness.results.folder import claimed
from harness.results.model import RESULTS_FILE, JobResult, Results, Terms
from harness.results.obligations import complaints, exit_status, selection_problem
from harness.results.store import UnreadableResults, load_results
from harness.util.errors import ConfigError, ExitStatus
from harness.util.masking import masked
from harness.util.own_files import earlier_name
from harness.verdicts.job.baselines import BAD_VALUES
from harness.verdicts.job.reruns import (
    after_a_narrowed_run,
    as_rerun,
    failed_jobs,
    failures_among,
    failures_in,
    orders_in,
    request_of,
)


def run(request: RunRequest, console: Console, is_a_step: bool = False) -> ExitStatus:
    """With `is_a_step`, no test need match. The pipeline's report judges the selection."""
    plan = make_plan(project_with_suites(request), request.selection)
    with open_context(plan, request, console) as context:
        context = replace(context, terms=Terms(defers_selection=is_a_step))
        return exit_status(execute(plan, context, console, keeping_failures(request)))


def keeping_failures(request: RunRequest) -> Callable[[Results], Results]:
    """Return the `amend` by which a narrowed run keeps the other failures for --failed."""
    if _is_narrowed(request):
        with suppress(UnreadableResults):
            last = load_results(request.out / RESULTS_FILE)
            return partial(after_a_narrowed_run, last=last, earlier=failed_jobs(last))
    return _unchanged


def _unchanged(results: Results) -> Results:
    return results


def _is_narrowed(request: RunRequest) -> bool:
    return request.selection.is_narrowed or bool(request.shard or request.test_paths)


def run_failed(typed: RunRequest, console: Console) -> ExitStatus:
    """Run what failed in the last run into the same folder, with that run's options."""
    last = load_results(typed.out)
    earlier = failed_jobs(last)
    original = _first_request(last, earlier, typed.selection)
    request = typed.repeating(original)
    if not earlier:
        project_with_suites(request)
        return _report_nothing_to_rerun(last, request.out, console)
    # One run has one set of options. Failures that had others are left for the next.
    failures = failures_in(last)
    alike = {}
    for name, tests in failures.items():
        if _have_same_options(request_of(last, name), original):
            alike[name] = tests
    if typed.selection.tests:
        alike = failures_among(alike, typed.selection.tests)
    orders = orders_in(last)
    needed = [*chain.from_iterable(alike.values())]
    if any("::" not in name for name in needed):
        # A file may have failed only because of another's import.
        needed += original.test_paths
    if needed:
        for order in chain.from_iterable(orders[name] for name in alike):
            needed += order.files
    project = project_with_suites(request.selecting(tests=tests_to_find(request, needed)))
    plan = make_plan(project, replace(request.selection, profiles=("*",))).narrowed_to(alike)
    if not plan.jobs:
        raise ConfigError(f"None of the failed jobs is selected: {', '.join(failures)}.")
    requests = {job.name: request_of(last, job.name) for job in earlier}
    seeds = {job.name: typed.hash_seed or job.hash_seed for job in earlier}
    plan = replace(
        plan, grid=tuple(replace(job, hash_seed=seeds.get(job.name)) for job in plan.grid)
    )
    plan = plan.owing(orders)
    with open_context(plan, request, console) as context:
        terms = Terms(is_partial_rerun=_differs_from_original(typed, original))
        context = replace(context, terms=terms)

        def amend(now: Results) -> Results:
            return as_rerun(replace(now, job_requests=requests), earlier, original)

        return exit_status(execute(plan, context, console, amend, is_rerun=True))


def tests_to_find(request: RunRequest, needed: Sequence[str]) -> tuple[str, ...]:
    """With no harness.toml, these say which files pytest is given. Some may be gone by now."""
    root = request.config.parent
    present = tuple(name for name in needed if (root / file_of(name)).exists())
    return present or tuple(needed) or request.selection.tests


def _first_request(last: Results, failed: list[JobResult], selection: Selection) -> RunRequest:
    """Take the options of the latest failure that the selection asks for."""
    if not failed:
        return request_of(last, "")
    selected = [job for job in failed if selection.names(job.cell, job.suite)]
    latest = max(selected or failed, key=lambda job: job.started or 0)
    return request_of(last, latest.name)


def _have_same_options(first: RunRequest, second: RunRequest) -> bool:
    first = RunRequest().repeating(first)
    second = RunRequest().repeating(second)
    if first.selection.sweep != second.selection.sweep:
        return False
    return _options_that_count(first) == _options_that_count(second)


def _report_nothing_to_rerun(last: Results, out: Path, console: Console) -> ExitStatus:
    """Say so only after a green run, or `run || run --failed` would pass for a refused one."""
    if exit_status(last) != ExitStatus.OK:
        lines = [
            f"{out}: no job failed, but the last run was not green. Run again without --failed.",
            headline(last),
        ]
        lines += [obligation.complaint for obligation in complaints(last)]
        raise ConfigError("\n".join(lines))
    console.line(f"Nothing failed in {out}, so there is nothing to rerun.")
    return ExitStatus.OK


def _differs_from_original(typed: RunRequest, original: RunRequest) -> bool:
    """Say whether the user has narrowed a rerun, or has changed how its tests run."""
    usual = _options_that_count(RunRequest().repeating(original))
    return _options_that_count(typed.repeating(original)) != usual


def _options_that_count(request: RunRequest) -> dict[str, object]:
    given = {
        **request.given(),
        "pytest_args": args_affecting_results(request.selection.pytest_args),
    }
    ignored = {*JUDGING, *PER_RUN, *LOCATING, *RANDOM_PER_RUN}
    return {name: value for name, value in given.items() if name not in ignored}


def execute(
    plan: Plan,
    context: Context,
    console: Console,
    amend: Callable[[Results], Results] = _unchanged,
    *,
    resuming: Results | None = None,
    is_rerun: bool = False,
    is_trial: bool = False,
) -> Results:
    """Run the plan with its progress shown, and write its reports.

    `amend` adds what only the caller knows to the results, each time before they are saved.
    A bisection's trial prints no summary, and has no command that would rerun it.
    """
    as_given = context.request
    if not is_trial:
        context = _with_terms_and_history(context, plan)
    out = context.request.out
    history = context.request.history
    repeated = with_history_for(as_given, plan)
    rerun = [] if is_trial else portable_command(repeated)
    if history:
        # Find out that it is unusable before the run, and not after.
        with opened(history):
            pass
    # Only a history that the user named may split a job, since each machine has its own default.
    plan = with_times_and_shard(plan, as_given)
    plan = with_hash_seeds(plan, as_given)
    keeps_jobs = bool(resuming) or is_rerun or _is_narrowed(as_given)
    with claimed(out, keeps_jobs=keeps_jobs) as reserve:

        def save(results: Results) -> None:
            try:
                write_results(amend(results), out)
            except OSError:
                # The disk may be full. The reserve is a file that holds room for this case.
                reserve.unlink(missing_ok=True)
                write_results(amend(results), out)

        with showing_progress(console, out, is_shared=bool(context.terminal)) as progress:
            results = Execution(plan, context, progress, rerun).run(save, resuming)
            results = masked(amend(results))
        has_earlier = (out / earlier_name(RESULTS_FILE)).exists()
        if has_earlier and (problem := selection_problem(results)):
            # A typo must not cost the earlier results, and a refusal puts them back.
            if not is_trial:
                print_summary(console, results, None)
            raise ConfigError(f"{problem} The earlier results in {out} are kept.")
        try:
            reserve.unlink(missing_ok=True)
            results = with_coverage(results, out)
            if history:
                results = with_regressions(results, history)
        finally:
            try:
                write_reports(results, out)
            finally:
                if not is_trial:
                    print_summary(console, results, out, local_command(repeated))
                    publish(console, results, context.request.config)
    return results


def _with_terms_and_history(context: Context, plan: Plan) -> Context:
    """Give a run its terms, and the history that a tolerance needs."""
    request = context.request
    has_tolerance = any(job.has_tolerance for job in plan.jobs)
    defers_metrics = bool(request.measurements or request.shard) and not request.history
    if has_tolerance and defers_metrics:
        # A later report judges the metrics and cannot measure again, so take enough values now.
        request = replace(request, measurements=request.measurements or BAD_VALUES)
    elif has_tolerance:
        request = replace(request, history=request.history or default_history(plan.project))
    terms = replace(
        context.terms,
        excuses_old_failures=request.fail_on == "new",
        defers_metrics=defers_metrics,
        is_a_shard=bool(request.shard),
    )
    return replace(context, request=request, terms=terms)


def project_with_suites(request: RunRequest) -> Project:
    project = open_project(request)
    if not project.settings.suites:
        raise ConfigError(f"{project.config}: no suites. Add a [suites.NAME] table.")
    return project
