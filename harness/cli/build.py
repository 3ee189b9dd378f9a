"""harness build"""

import click

from harness.app.build import build
from harness.cli import options
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.util.errors import ExitStatus


@click.command("build")
@options.config_option
@options.selection_options
@options.input_options
@options.control_options
@options.no_check_option
@click.option("--push", is_flag=True, help="Push to --registry, and skip what is already there.")
@options.as_request
def command(request: RunRequest, push: bool) -> ExitStatus:
    """Build cells without running tests. A GPU cell builds without a GPU.

    \b
    Example:
      harness build --cell 'gpu-cuda12.3-*'
    """
    if push and not (request.registry and request.runtime in ("auto", "docker")):
        raise click.UsageError("--push needs --registry, and the docker runtime.")
    return build(request, push, Console())
