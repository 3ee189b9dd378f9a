"""`harness report`: merge run folders and JUnit files, judge them, and write the reports."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.app.planning import plan_for, plan_sweep, sweep_of
from harness.app.rerun import portable_command
from harness.config.project import Project
from harness.execution.inputs import setup_of, with_code
from harness.execution.unstarted import judged_against
from harness.history.comparison import Baseline, compare
from harness.history.regressions import with_regressions
from harness.junit.counting import JunitCounter
from harness.junit.own import has_jobs
from harness.junit.reader import JunitJobs
from harness.plan.jobs import Job, Plan
from harness.plan.request import RunRequest
from harness.reports.files import write_reports
from harness.reports.rerun import Rerun
from harness.results.counts import Counts, counts_of
from harness.results.coverage import with_coverage
from harness.results.discovery import Found
from harness.results.folder import mark_as_ours
from harness.results.model import RESULTS_FILE, Coverage, JobResult, Results, Terms
from harness.results.obligations import exit_status
from harness.results.setup import Setup
from harness.results.store import UnreadableResults, load_results
from harness.sources.workload import workload_of
from harness.util.errors import ExitStatus
from harness.util.masking import masked
from harness.util.own_files import RUN_FOLDER_MARKER
from harness.verdicts.job.merging import merge

_NOT_ENOUGH = (
    f"came without its run's {RESULTS_FILE}, and only that has the setup, shards and metrics "
    "that are still to be judged"
)


@dataclass(frozen=True)
class Report:
    results: Results
    counts: Counts
    # Each file that could not be counted, and why.
    problems: dict[str, str]
    baseline: Baseline | None = None
    exit_status: ExitStatus = ExitStatus.OK


def report(
    request: RunRequest, found: Found, baseline: Found | None, out: Path | None, against_plan: bool
) -> Report:
    """Merge and judge the results that were found. With `out`, also write the reports there."""
    if out:
        mark_as_ours(out)
    merged = _gather(found, out, against_plan)
    terms = Terms(
        excuses_old_failures=request.fail_on == "new",
        excuses_experimental=against_plan,
        is_partial_rerun=merged.results.terms.is_partial_rerun,
    )
    results = replace(merged.results, terms=terms)
    counts = merged.counts
    compared = None
    if against_plan:
        results = _against_plan(results, request)
        counts = counts_of(results, counts.files)
    results = with_coverage(results, out or Path(), may_write=bool(out))
    if request.history:
        results = _judged_by(results, request.history)
    if baseline:
        before = _gather(baseline, out)
        compared = Baseline(before.counts, compare(before.results, results))
    if out:
        write_reports(results, out, counts, compared)
    return Report(results, counts, merged.problems, compared, exit_status(results))


def _judged_by(results: Results, history: Path) -> Results:
    """Judge the results by the history and record them. Add --history to reruns that need it."""
    results = with_regressions(results, history)

    jobs = tuple(_with_history_option(job, history) for job in results.jobs)
    request = replace(results.request, history=history) if results.request else None
    return replace(results, jobs=jobs, request=request)


def _with_history_option(job: JobResult, history: Path) -> JobResult:
    has_tolerance = any(rule.tolerance is not None for rule in job.rules.metrics)
    command = Rerun.of(job)
    if not (has_tolerance and command) or command.has_option("--history"):
        return job
    command = replace(command, setup=(*command.setup, "--history", os.path.relpath(history)))
    return replace(job, rerun=command.argv)


def _against_plan(results: Results, request: RunRequest) -> Results:
    # `report` has no --package, so the results tell which libraries were replaced.
    replaced = {}
    for cell in results.cells:
        for name in cell.packages:
            replaced[name] = Path()
    plan = plan_sweep(plan_for(request), replace(request, packages=tuple(replaced.items())))
    if request.selection.sweep:
        results = replace(results, sweep=sweep_of(plan))
    results = judged_against(results, plan, partial(_planned_setup, request, plan.project))
    return _with_commands(results, plan, request)


def _planned_setup(request: RunRequest, project: Project, job: Job) -> Setup:
    """Return the setup that the job would have here, without fetching or building anything."""
    setup = setup_of(job, request, project)
    root = project.root
    if job.suite.source:
        source = project.settings.sources[job.suite.source]
        if source.git:
            return setup
        if source.path:
            root = project.root / source.path
    if not root.is_dir():
        return setup
    return with_code(setup, job, workload_of(job, root, project), root, project)


def _with_commands(results: Results, plan: Plan, request: RunRequest) -> Results:
    """Give a job that left no results the command to run it, with the options that the rest had."""
    setup = _stored_setup(results) or portable_command(replace(request, history=None))
    commands = {job.name: (*setup, *job.argv) for job in plan.jobs}
    jobs = []
    for job in results.jobs:
        if not job.rerun and job.name in commands:
            job = replace(job, rerun=commands[job.name])
        jobs.append(job)
    return replace(results, jobs=tuple(jobs))


def _stored_setup(results: Results) -> Sequence[str] | None:
    for job in results.jobs:
        if command := Rerun.of(job):
            return command.setup
    return None


def _gather(found: Found, out: Path | None, against_plan: bool = False) -> Report:
    """Read all the files into one set of results, whose files are linked from `out`."""
    runs = []
    counter = JunitCounter()
    jobs = JunitJobs()
    problems = {}
    for file in found.runs:
        try:
            runs.append(_load(Path(file), out))
        except UnreadableResults as error:
            problems[file] = error.problem
    for file, cell in found.junit.items():
        root = counter.read(file)
        if root is None:
            continue
        jobs.add(cell, file, root)
        if has_jobs(root) and (against_plan or _has_lost_its_results(Path(file).parent)):
            problems[file] = _NOT_ENOUGH
    problems.update(counter.problems)
    for file, problem in problems.items():
        cell = found.runs.get(file) or found.junit[file]
        jobs.add_problem(cell, file, problem)
    from_runs = merge(runs)
    from_junit = tuple(jobs.jobs())
    # A report that was merged earlier may hold jobs from these same JUnit files.
    junit_names = {job.name for job in from_junit}
    repeated = tuple(job for job in from_runs.jobs if job.name in junit_names)
    if repeated:
        from_junit = merge([replace(from_runs, jobs=repeated), Results(0, jobs=from_junit)]).jobs
        others = tuple(job for job in from_runs.jobs if job.name not in junit_names)
        from_runs = replace(from_runs, jobs=others)
    results = replace(from_runs, jobs=from_runs.jobs + from_junit)
    results = masked(jobs.with_run_faults(results))
    counts = counts_of(from_runs, len(runs)) + counter.counts()
    return Report(results, counts, problems)


def _has_lost_its_results(folder: Path) -> bool:
    return (folder / RUN_FOLDER_MARKER).exists() and not (folder / RESULTS_FILE).exists()


def _load(file: Path, out: Path | None) -> Results:
    """Load one run, and make the paths of its logs and other files relative to `out`."""
    results = load_results(file)

    def moved(path: str | None) -> str | None:
        if not path:
            return path
        return os.path.relpath(file.parent / path, out or os.curdir)

    def moved_coverage(coverage: Coverage | None) -> Coverage | None:
        if coverage is None:
            return None
        paths = [moved(path) for path in coverage.of_shards]
        of_shards = tuple(path for path in paths if path)
        return replace(coverage, file=moved(coverage.file), of_shards=of_shards)

    jobs = tuple(
        replace(
            job,
            log=moved(job.log),
            artifacts_folder=moved(job.artifacts_folder),
            coverage=moved_coverage(job.coverage),
        )
        for job in results.jobs
    )
    return replace(results, jobs=jobs)
