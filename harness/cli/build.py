"""harness build"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from harness.app.build import Builder, build_and_tell, cells_for
from harness.app.session import session_for
from harness.cli import options
from harness.cli.project import open_project
from harness.plan.jobs import make_plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.reports.files import write_results
from harness.results.model import Results
from harness.util.errors import ExitStatus
from harness.util.masking import masked

_MAX_THREADS = 32


@click.command("build")
@options.config_option
@options.selection_options
@options.input_options
@options.control_options
@options.no_check_option
@click.option("--push", is_flag=True, help="Push to --registry, and skip what is already there.")
def command(
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    controls: options.Controls,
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
    plan = make_plan(open_project(config), selection)
    needed = {job.cell.name for job in plan.jobs}
    wanted = [cell for cell in plan.cells if cell.name in needed or not selection.suites]
    inputs, console = replace(inputs, runtime="docker") if push else inputs, Console()
    with session_for(plan, inputs, console) as session:
        cells = cells_for(plan, session, controls)
        builder = Builder(plan, cells, controls.out, check=not no_check, push=push)
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            outcomes = list(threads.map(partial(build_and_tell, builder, console), wanted))
        if push and builder.failed_jobs:
            # In a pipeline the test steps will not run, so this step has to tell the report why.
            write_results(
                masked(Results(time.time(), jobs=tuple(builder.failed_jobs))), controls.out
            )
    worst = max(filter(None, outcomes), default=ExitStatus.OK)
    needs_all = controls.strict or selection.cells
    is_short = None in outcomes if needs_all else ExitStatus.OK not in outcomes
    return worst or (ExitStatus.INFRASTRUCTURE if is_short else ExitStatus.OK)
