"""What the harness needs of a CI system, and the systems that it knows."""

from collections.abc import Mapping
from typing import Protocol

from harness.ci.buildkite import BuildkiteProvider
from harness.ci.steps import Pipeline


class CiProvider(Protocol):
    # With more steps than this, all of a cell's suites share one step.
    max_steps: int

    def is_running(self, environ: Mapping[str, str]) -> bool:
        """Say whether this process is in one of the provider's jobs."""

    def group(self, title: str, expanded: bool) -> str:
        """Return the line that starts a foldable group in a job's log."""

    def summary(self, pipeline: Pipeline, is_red: bool) -> str:
        """Return the shell command that shows the report's summary.md on the build's page."""

    def render(self, pipeline: Pipeline, part: int) -> str:
        """Return the pipeline, or one part of it, in the provider's own format."""

    def requirements(self, pipeline: Pipeline) -> list[str]:
        """Say what has to be set up for the pipeline to run, in lines of text."""


PROVIDERS: dict[str, CiProvider] = {"buildkite": BuildkiteProvider()}


def running_provider(environ: Mapping[str, str]) -> CiProvider | None:
    return next((one for one in PROVIDERS.values() if one.is_running(environ)), None)
