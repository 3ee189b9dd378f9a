"""`harness bisect [PATH...]`: find the earlier tests behind which a test fails."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness.agent.spec import is_selected
from harness.app.context import open_context
from harness.app.run import project_with_suites, tests_to_find
from harness.app.trials import open_trials
from harness.plan.jobs import Job, Plan
from harness.plan.order import files_of
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results.model import RESULTS_FILE, JobResult
from harness.results.outcomes import Test
from harness.results.store import UnreadableResults, load_results
from harness.sweep.bisection import Trial, first_problem
from harness.sweep.earlier_tests import EarlierTests, find_earlier_tests, suspects_in
from harness.util.errors import ConfigError, InfrastructureError
from harness.util.patterns import keyword_matches
from harness.util.text import count_of
from harness.verdicts.job.judging import first_and_count
from harness.verdicts.job.reruns import failed_jobs, request_of


def bisect_earlier(typed: RunRequest, console: Console) -> EarlierTests:
    """Start from a failure of the last run, which has its true order. With none, run for one."""
    request, failed = _last_failures(typed)
    if failed:
        console.line(f"Taking the order of the tests from the last run, in {typed.out}.")
        files = [file for job in failed for _, order in suspects_in(job) for file in order.files]
        project = project_with_suites(request.selecting(tests=tests_to_find(request, files)))
        plan = make_plan(project, replace(request.selection, profiles=("*",)))
        plan = plan.narrowed_to({job.name: () for job in failed})
    else:
        after = (".",) if typed.selection.tests else ()
        plan = make_plan(project_with_suites(request.selecting(after=after)), request.selection)
    jobs = {job.name: _without_retries(job) for job in plan.jobs if job.suite.shares_a_process}
    if not jobs:
        raise ConfigError(
            "To find an earlier test, select a pytest suite whose tests share a process. To find "
            "a pin, name two cells. To find a commit, give --commits GOOD..BAD."
        )
    with (
        open_context(plan, request, console) as context,
        open_trials(request.out, console) as run_trial,
    ):

        def run_job(job: Job) -> JobResult:
            ran = run_trial(_of_one_job(plan, job), context, job.cell.name).jobs[0]
            if ran.status == "infrastructure":
                raise InfrastructureError(f"{job.name}: {ran.reason}")
            return ran

        known = [result for result in failed if result.name in jobs]
        found = EarlierTests([], problem="No selected test fails behind the tests before it")
        for result in known or (run_job(with_all_before(job)) for job in jobs.values()):
            result = _with_selected_tests(result, typed)
            if any(test.is_red for test in result.tests):
                job = replace(jobs[result.name], hash_seed=result.hash_seed)

                def run_behind(
                    test: Test, tests: Sequence[str], files: Sequence[str], job: Job = job
                ) -> JobResult:
                    alone = replace(job, keyword=None, tests=(test.id,))
                    return run_job(replace(alone, after=tuple(tests), imports=tuple(files)))

                found = find_earlier_tests(result, run_behind, partial(_print_trial, console))
            elif not (result.tests or found.test or result.status == "deselected"):
                found.problem = f"{result.name}: {first_problem(result, 'no such test ran')}"
            if found.culprits:
                break
        return found


def _last_failures(typed: RunRequest) -> tuple[RunRequest, list[JobResult]]:
    """Return the last run's jobs that have a selected suspect, and the options to run them with."""
    with suppress(UnreadableResults):
        last = load_results(typed.out / RESULTS_FILE)
        jobs = [job for job in failed_jobs(last) if typed.selection.names(job.cell, job.suite)]
        jobs = [job for job in jobs if suspects_in(_with_selected_tests(job, typed))]
        if jobs:
            original = request_of(last, jobs[0].name)
            alike = [job for job in jobs if request_of(last, job.name) == original]
            return typed.repeating(original), alike
    return typed, []


def _with_selected_tests(job: JobResult, request: RunRequest) -> JobResult:
    selection = request.selection
    named = selection.tests or request.test_paths or None
    tests = [test for test in job.tests if is_selected(test.id, named)]
    tests = [test for test in tests if keyword_matches(selection.keyword or "", test.id)]
    return replace(job, tests=tuple(tests))


def with_all_before(job: Job) -> Job:
    """The selection names the tests in question. Their process is to run all the others too."""
    if not job.tests:
        return replace(job, keyword=None)
    after = ["."] if job.suite.launches_for_each == "job" else files_of(job.tests)
    return replace(job, keyword=None, after=tuple(after))


def _without_retries(job: Job) -> Job:
    return replace(job, suite=job.suite.model_copy(update={"retries": 0}))


def _of_one_job(plan: Plan, job: Job) -> Plan:
    selection = replace(plan.selection, cells=(), suites=(), tests=job.tests)
    return replace(plan, selection=selection, cells=(job.cell,), grid=(job,))


def _print_trial(console: Console, trial: Trial, are_imports: bool) -> None:
    how = "after importing" if are_imports else "behind"
    place = f"{how} {first_and_count(trial.taken)}" if trial.taken else "alone"
    detail = f" ({trial.detail})" if trial.detail else ""
    console.line((f"{place}: {trial.outcome}", "bold"), detail)


def print_earlier_tests(console: Console, found: EarlierTests) -> None:
    console.line()
    if found.test:
        console.line(f"{found.cell}/{found.suite} {found.test}: {found.error}")
    if found.problem:
        console.line((f"No culprit. {found.problem}.", "red"))
        return
    among = count_of(len(found.differing), "other file" if found.are_imports else "earlier test")
    needs = "once these are imported" if found.are_imports else "behind these"
    trials = count_of(len(found.trials), "trial")
    console.line((f"It passes alone, and fails {needs}, of {among}, after {trials}:", "bold"))
    for name in found.culprits:
        console.line(name, indent=2)
