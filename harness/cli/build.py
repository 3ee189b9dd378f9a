"""harness build"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from harness.cli import options
from harness.cli.building import Builder
from harness.cli.session import session_for
from harness.errors import ExitStatus
from harness.plan import Selection, make_plan
from harness.reports.console import Console
from harness.reports.files import write_results
from harness.results.model import Results

_MAX_THREADS = 32


@click.command("build")
@options.config_option
@options.selection_options
@options.input_options
@options.jobs_option
@options.out_option
@options.strict_option
@options.no_check_option
@click.option("--push", is_flag=True, help="Push to --registry, and skip what is already there.")
def command(
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    jobs: int | None,
    out: Path,
    strict: bool,
    no_check: bool,
    push: bool,
) -> ExitStatus:
    """Build cells without running tests. A GPU cell builds without a GPU.

    \b
    Example:
      harness build --cell 'gpu-cuda12.3-*'
    """
    if push and not (inputs.registry and inputs.runtime != "venv"):
        raise click.UsageError("--push needs --registry, and the docker runtime.")
    plan = make_plan(options.open_project(config), selection)
    needed = {job.cell.name for job in plan.jobs}
    wanted = [cell for cell in plan.cells if cell.name in needed or not selection.suites]
    with session_for(
        plan, replace(inputs, runtime="docker") if push else inputs, Console()
    ) as session:
        builder = Builder(plan, session, out, jobs, check=not no_check, push=push)
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            outcomes = list(threads.map(builder.build, wanted))
        if push and builder.failed_jobs:
            # In a pipeline the test steps will not run, so this step has to tell the report why.
            write_results(Results(time.time(), jobs=tuple(builder.failed_jobs)), out)
    worst = max(filter(None, outcomes), default=ExitStatus.OK)
    is_short = None in outcomes if strict or selection.cells else ExitStatus.OK not in outcomes
    return worst or (ExitStatus.INFRASTRUCTURE if is_short else ExitStatus.OK)
