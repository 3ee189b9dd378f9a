"""harness pipeline"""

from dataclasses import replace
from pathlib import Path

import click

from harness.ci.buildkite import upload_yaml
from harness.ci.steps import Request, Steps
from harness.cli import options
from harness.cli.project import config_words, open_project, refuse_unhonoured
from harness.config.settings import Buildkite
from harness.plan.jobs import make_plan
from harness.plan.request import Selection
from harness.sources.checkouts import check_source_names
from harness.sweep.preview import plan_sweep, refresh_token
from harness.util.errors import ConfigError, InfrastructureError


@click.command("pipeline")
@options.config_option
@options.test_selection_options
@options.input_options
@options.no_prune_option
@options.fail_on_option
@click.option("--part", type=click.IntRange(1), default=1, hidden=True)
def command(
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    no_prune: bool,
    fail_on: str,
    part: int,
) -> None:
    """Print the selected jobs as Buildkite steps.

    \b
    Example:
      harness pipeline --cell 'gpu-*' --source horovod=. --package horovod=. > steps.yml
      buildkite-agent pipeline upload --no-interpolation steps.yml
    """
    project = open_project(config)
    if selection.sweep:
        selection = replace(selection, refresh=selection.refresh or refresh_token())
    elif no_prune or fail_on != "any":
        raise click.UsageError("--no-prune and --fail-on are for a --sweep.")
    plan = make_plan(project, selection)
    if selection.sweep:
        plan, _ = plan_sweep(plan, [name for name, _ in inputs.packages], prune=not no_prune)
    refuse_unhonoured(plan)
    check_source_names(project, [name for name, _ in inputs.sources])
    if not plan.jobs:
        raise InfrastructureError(
            "No selected suite applies to a selected cell, so nothing would run."
        )
    settings = project.settings.buildkite or Buildkite()
    settings = settings.model_copy(update={"registry": inputs.registry or settings.registry})
    if settings.registry and inputs.runtime == "venv":
        raise ConfigError("A registry holds images. Leave out either it or --runtime venv.")
    request = Request(
        settings,
        config_words(config),
        "docker" if inputs.runtime == "auto" else inputs.runtime,
        replace(inputs, packages=()).words(),
        [(name, str(path)) for name, path in inputs.packages],
        no_prune,
        fail_on,
    )
    again = [*selection.words(), *inputs.words(), "--runtime", inputs.runtime, "--fail-on", fail_on]
    again += ["--no-prune"] if no_prune else []
    again += ["--registry", inputs.registry] if inputs.registry else []
    click.echo(upload_yaml(Steps(plan, request), part, again), nl=False)
