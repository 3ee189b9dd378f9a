"""What the harness needs of a CI system to generate its steps, and the systems that it knows."""

from typing import Protocol

from harness.ci.buildkite import BuildkiteProvider
from harness.ci.github import GithubProvider
from harness.ci.steps import Pipeline
from harness.config.settings import Settings
from harness.plan.request import RunRequest


class CiProvider(Protocol):
    # With more steps than this, all of a cell's suites share one step.
    max_steps: int

    def accept(self, request: RunRequest, settings: Settings) -> RunRequest:
        """Add the provider's settings to a request, or refuse one that it cannot serve."""

    def step_for_each_job(self, settings: Settings) -> bool:
        """Say whether jobs that need one build are still to get a step each."""

    def render(self, pipeline: Pipeline, part: int) -> str:
        """Return the pipeline, or one part of it, in the provider's own format."""

    def requirements(self, pipeline: Pipeline) -> list[str]:
        """Say what has to be set up for the pipeline to run, in lines of text."""


PROVIDERS: dict[str, CiProvider] = {"buildkite": BuildkiteProvider(), "github": GithubProvider()}
