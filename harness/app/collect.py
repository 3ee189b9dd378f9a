"""`list --tests` and `run -- --collect-only`: the tests that each job has. No result is touched."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from harness.app.context import open_context
from harness.app.run import project_with_suites
from harness.app.sharding import with_hash_seeds, with_times_and_shard
from harness.backends.protocol import Resources
from harness.execution.cells import Cells
from harness.execution.context import Context
from harness.execution.jobs import JobRun, first_result
from harness.execution.runnable import why_not_runnable
from harness.execution.survey import COLLECT_ONLY
from harness.plan.jobs import Job
from harness.plan.pairing import make_plan
from harness.plan.request import LISTING_PYTEST_ARGS, RunRequest
from harness.reports.console import Console, print_json
from harness.results import names
from harness.results.model import JobResult
from harness.results.obligations import Obligation, Shortfall, exit_status_of, of_job_not_run
from harness.sources.workload import workload_of
from harness.util.errors import ConfigError, ExitStatus, Unavailable
from harness.util.leftovers import scratch_folder
from harness.util.text import count_of

_MAX_THREADS = 32
# The harness itself finds these before any test.
_EARLY_FAULTS = (names.BUILD, names.SETUP, names.START_UP, names.NO_TESTS)


@dataclass(frozen=True)
class _Listing:
    job: Job
    tests: tuple[str, ...] = ()
    # Why the list may lack tests.
    errors: tuple[str, ...] = ()
    obligation: Obligation | None = None


def list_tests(request: RunRequest, console: Console, as_json: bool = False) -> ExitStatus:
    others = [word for word in request.selection.pytest_args if word not in LISTING_PYTEST_ARGS]
    request = request.selecting(pytest_args=tuple(others))
    plan = make_plan(project_with_suites(request), request.selection)
    plan = with_hash_seeds(with_times_and_shard(plan, request), request)
    # Only the list goes to stdout, so that a program can read it.
    progress = Console(sys.stderr)
    with scratch_folder() as out:
        quiet = replace(request, out=out, exit_first=False, pdb=False, history=None)
        with open_context(plan, quiet, progress) as context:
            cells = Cells(context, lambda text: progress.line((text, "dim")))
            resources = context.backend.resources_for(plan.jobs)
            with ThreadPoolExecutor(_MAX_THREADS) as threads:
                listings = list(threads.map(partial(_list, context, cells), plan.jobs, resources))
            context.cancel.check()
    if as_json:
        print_json({"jobs": list(map(_as_json, listings))})
    else:
        _print(console, listings)
    return _exit_status(listings)


def _list(context: Context, cells: Cells, job: Job, resources: Resources) -> _Listing:
    try:
        if job.suite.command:
            tree = context.sources.tree_of(job, partial(cells.installed, job.cell))
            targets = workload_of(job, tree.root, context.project).targets
            return _Listing(job, tuple(target.title for target in targets))
        if reason := why_not_runnable(job, context.builder, context.backend):
            raise reason
    except Unavailable as reason:
        obligation = of_job_not_run(job.name, reason.obstacle, context.request.strict)
        return _Listing(job, errors=(f"NOT RUN: {reason}",), obligation=obligation)
    listing_job = replace(job, pytest_args=(*job.pytest_args, COLLECT_ONLY))
    first = first_result(listing_job, context)
    job_run = JobRun(listing_job, first, None, context, cells, note=lambda _: None)
    job_run.run(resources)
    return _listing_of(job, job_run.result, context.request.strict)


def _listing_of(job: Job, result: JobResult, is_strict: bool) -> _Listing:
    part = result.parts[0]
    if part.ending == "not-run":
        obligation = of_job_not_run(job.name, part.obstacle, is_strict)
        return _Listing(job, errors=(f"NOT RUN: {part.reason}",), obligation=obligation)
    if not part.is_done:
        obligation = Obligation("job", job.name, Shortfall.UNFINISHED)
        return _Listing(job, errors=(str(part.reason),), obligation=obligation)
    errors = []
    for test in result.tests:
        # The rest are red only because nothing ran.
        if test.is_red and (test.runs or test.id in _EARLY_FAULTS):
            errors.append(f"{test.id}: {test.message}")
    broken = Obligation("job", job.name, Shortfall.RED, "broken") if errors else None
    return _Listing(job, part.collected, tuple(errors), broken)


def _print(console: Console, listings: list[_Listing]) -> None:
    for listing in listings:
        console.line((listing.job.name, "bold"), f"  {count_of(len(listing.tests), 'test')}")
        for test in listing.tests:
            console.line(test, indent=4)
        is_settled = not listing.obligation or listing.obligation.is_settled
        for error in listing.errors:
            console.line((error, "yellow" if is_settled else "red"), indent=4)


def _as_json(listing: _Listing) -> dict[str, object]:
    job = listing.job
    return {
        "cell": job.cell.name,
        "suite": job.suite_name,
        "ranks": job.suite.ranks,
        "tests": listing.tests,
        "errors": listing.errors,
    }


def _exit_status(listings: list[_Listing]) -> ExitStatus:
    obligations = [listing.obligation for listing in listings if listing.obligation]
    if not any(listing.tests for listing in listings):
        if not obligations:
            raise ConfigError("No test is selected.")
        obligations.append(Obligation("run", names.NO_TESTS, Shortfall.NOT_RUN))
    return exit_status_of(obligations)
