"""harness pipeline"""

import click

from harness.app.pipeline import pipeline
from harness.ci.provider import PROVIDERS
from harness.cli import options
from harness.plan.request import RunRequest
from harness.util.text import printable


@click.command("pipeline")
@options.config_option
@options.test_selection_options
@options.input_options
@options.no_prune_option
@options.fail_on_option
@click.option("--part", type=click.IntRange(1), default=1, hidden=True)
@options.as_request
def command(request: RunRequest, part: int) -> None:
    """Print the selected jobs as Buildkite steps, and on stderr the queues that they need.

    \b
    Example:
      harness pipeline --cell 'gpu-*' --source horovod=. --package horovod=. > steps.yml
      buildkite-agent pipeline upload --no-interpolation steps.yml
    """
    if (request.no_prune or request.fail_on != "any") and not request.selection.sweep:
        raise click.UsageError("--no-prune and --fail-on are for a --sweep.")
    steps, requirements = pipeline(request, PROVIDERS["buildkite"], part)
    click.echo(steps, nl=False)
    for line in requirements:
        click.echo(printable(line), err=True)
