"""harness github"""

from collections.abc import Sequence

import click

from harness.app.github_steps import carry_out
from harness.ci.github_artifacts import make_uploadable
from harness.plan.request import DEFAULT_OUT
from harness.reports.console import Console


@click.group("github", hidden=True)
def command() -> None:
    """What the workflow of `harness init --github` calls."""


@command.command("step")
@click.pass_context
def step(context: click.Context) -> int:
    """Carry out the step in HARNESS_STEP, which `harness pipeline --provider github` made."""

    def invoke(argv: Sequence[str]) -> int:
        harness = context.find_root().command
        return int(harness.main(list(argv), "harness", standalone_mode=False) or 0)

    return carry_out(Console(), invoke)


@command.command("before-upload")
def before_upload() -> None:
    """Rename the results that upload-artifact would reject."""
    for path in make_uploadable(DEFAULT_OUT):
        Console().line(f"Renamed {path}, since an artifact cannot have that name.")
