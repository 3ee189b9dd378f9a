"""harness run"""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import click

from harness.app.run import execute
from harness.app.session import rerun_prefix, session_for
from harness.cli import options
from harness.cli.project import config_path, open_project
from harness.cli.refusals import RunningCommand
from harness.plan.jobs import make_plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.results.exit_status import exit_status
from harness.results.model import Results
from harness.results.store import load_results
from harness.util.errors import ConfigError, ExitStatus
from harness.verdicts.reruns import failures_in


@click.command("run", cls=RunningCommand)
@options.config_option
@options.test_selection_options
@click.option("--failed", is_flag=True, help="Only what failed in the last run into --out.")
@options.input_options
@options.control_options
@options.no_check_option
@options.history_option
@options.fail_on_option
@click.option(
    "--without-gpus",
    is_flag=True,
    help="Build and launch GPU cells with no GPU, to rehearse them. They end red.",
)
@click.option("--allow-deselected", is_flag=True, hidden=True)
def command(
    config: Path | None,
    selection: Selection,
    failed: bool,
    inputs: options.Inputs,
    controls: options.Controls,
    no_check: bool,
    history: Path | None,
    fail_on: str,
    without_gpus: bool,
    allow_deselected: bool,
) -> ExitStatus:
    """Run suites in cells, in parallel, and write JUnit and other reports.

    \b
    Example:
      harness run --cell cpu-tf2.15 --suite horovod-keras --source horovod=../horovod
    """
    project, console = open_project(config), Console()
    if not project.settings.suites:
        raise ConfigError(f"{config_path(config)}: no suites. Add a [suites.NAME] table.")
    options.check_fail_on(fail_on, history)
    failures: dict[str, tuple[str, ...]] = {}
    if failed:
        last = load_results(controls.out)
        failures = _failures_to_rerun(last, controls.out)
        selection, inputs = _as_in(last, selection, inputs)
        if not failures:
            console.line(f"Nothing failed in {controls.out}, so there is nothing to rerun.")
            return ExitStatus.OK
        plan = make_plan(project, replace(selection, profiles=("*",))).narrowed_to(failures)
        if not plan.jobs:
            raise ConfigError(f"None of the failed jobs is selected: {', '.join(failures)}.")
    else:
        plan = make_plan(project, selection)
    with session_for(plan, inputs, console) as session:
        rerun = rerun_prefix(config, inputs, session.runtime.name, selection)
        rerun += ["--no-check"] * no_check + ["--without-gpus"] * without_gpus
        run_options = replace(
            session.run_options(controls),
            without_gpus=without_gpus,
            check=not no_check,
            rerun=tuple(rerun),
        )
        results = execute(plan, run_options, session, history=history, earlier_failures=failures)
    status = exit_status(results, fail_on == "new")
    # One step of a pipeline may have no test that matches. Its report step sees them all.
    return ExitStatus.OK if allow_deselected and status == ExitStatus.USAGE else status


def _as_in(
    last: Results, selection: Selection, inputs: options.Inputs
) -> tuple[Selection, options.Inputs]:
    """Without the last run's --package, say, a rerun would test something else."""
    words = next((job.rerun for job in last.jobs if job.rerun), ())
    given = dict(pairwise(words))

    def named(flag: str) -> tuple[tuple[str, Path], ...]:
        pairs = (value.partition("=") for word, value in pairwise(words) if word == flag)
        return tuple((name, Path(path)) for name, _, path in pairs)

    return replace(
        selection,
        ranks=selection.ranks or int(given.get("--ranks", 0)) or None,
        sweep=selection.sweep or given.get("--sweep"),
        refresh=selection.refresh or given.get("--refresh", ""),
    ), replace(
        inputs,
        sources=inputs.sources or named("--source"),
        packages=inputs.packages or named("--package"),
    )


def _failures_to_rerun(results: Results, out: Path) -> dict[str, tuple[str, ...]]:
    failures = failures_in(results)
    if not failures and not any(job.ran for job in results.jobs):
        raise ConfigError(f"{out}: the last run ran nothing. Run again without --failed.")
    return failures
