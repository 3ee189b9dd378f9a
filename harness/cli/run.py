"""harness run"""

import os
from dataclasses import replace
from pathlib import Path

import click

from harness.cli import options
from harness.cli.session import Session, rerun_prefix, session_for
from harness.errors import ConfigError, ExitStatus
from harness.execution.folder import claimed
from harness.execution.run import Execution, RunOptions
from harness.plan import Plan, Selection, make_plan
from harness.reports.console import Console
from harness.reports.files import write_results
from harness.reports.progress import showing_progress
from harness.reports.terminal import print_summary
from harness.results.model import Results
from harness.results.names import selector_of
from harness.results.outcome import conclude
from harness.results.store import load_results
from harness.schedule.machine import inspect_machine


@click.command("run")
@options.config_option
@options.test_selection_options
@click.option("--failed", is_flag=True, help="Only what failed in the last run into --out.")
@options.input_options
@options.jobs_option
@options.out_option
@options.strict_option
@options.no_check_option
@click.option(
    "--without-gpus",
    is_flag=True,
    help="Build and launch GPU cells with no GPU, to rehearse them. They end red.",
)
def command(
    config: Path | None,
    selection: Selection,
    failed: bool,
    inputs: options.Inputs,
    jobs: int | None,
    out: Path,
    strict: bool,
    no_check: bool,
    without_gpus: bool,
) -> ExitStatus:
    """Run suites in cells, in parallel, and write JUnit and other reports.

    \b
    Example:
      harness run --cell cpu-tf2.15 --suite horovod-keras --source horovod=../horovod
    """
    project, console = options.open_project(config), Console()
    if not project.settings.suites:
        raise ConfigError(f"{options.config_path(config)}: no suites. Add a [suites.NAME] table.")
    if failed:
        failures = _failures_in(load_results(out))
        if not failures:
            console.line(f"Nothing failed in {out}, so there is nothing to rerun.")
            return ExitStatus.OK
        plan = make_plan(project, replace(selection, profiles=("*",))).narrowed_to(failures)
    else:
        plan = make_plan(project, selection)
    with session_for(plan, inputs, console) as session:
        rerun = rerun_prefix(config, inputs, session.runtime.name, selection.ranks)
        rerun += ["--no-check"] * no_check + ["--without-gpus"] * without_gpus
        run_options = RunOptions(
            out,
            session.checkouts,
            session.packages,
            max_jobs=jobs,
            strict=strict,
            without_gpus=without_gpus,
            check=not no_check,
            rerun=tuple(rerun),
        )
        results = execute(plan, run_options, session)
    return conclude(results).exit_status


def execute(plan: Plan, run_options: RunOptions, session: Session) -> Results:
    out, machine = run_options.out, inspect_machine(os.environ)
    with claimed(out) as reserve:

        def save(results: Results) -> None:
            try:
                write_results(results, out)
            except OSError:
                reserve.unlink(missing_ok=True)
                write_results(results, out)

        with showing_progress(session.console) as progress:
            execution = Execution(
                plan, run_options, session.runtime, machine, os.environ, session.cancel, progress
            )
            results = execution.run(save)
        try:
            reserve.unlink(missing_ok=True)
            write_results(results, out)
        finally:
            print_summary(session.console, results, out)
    return results


def _failures_in(results: Results) -> dict[str, list[str]]:
    """Map each job to its failed tests, or to none when the whole job has to run again."""
    failures: dict[str, list[str]] = {}
    for job in results.jobs:
        selectors = [selector_of(test.id) for test in job.tests if test.is_red]
        if job.status in ("infrastructure", "unfinished") or None in selectors:
            failures[job.name] = []
        elif selectors:
            failures[job.name] = list(dict.fromkeys(filter(None, selectors)))
    return failures
