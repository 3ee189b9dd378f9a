"""harness run"""

import click

from harness.app.run import run, run_failed
from harness.cli import options
from harness.cli.refusals import RunningCommand
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.util.errors import ExitStatus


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
@options.as_request
def command(request: RunRequest, failed: bool, allow_deselected: bool) -> ExitStatus:
    """Run suites in cells, in parallel, and write JUnit and other reports.

    \b
    Example:
      harness run --cell cpu-tf2.15 --suite horovod-keras --source horovod=../horovod
    """
    options.check_fail_on(request)
    return run_failed(request, Console()) if failed else run(request, Console(), allow_deselected)
