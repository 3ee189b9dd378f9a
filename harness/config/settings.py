"""The top level of harness.toml."""

from typing import Annotated

from pydantic import Field, model_validator

from harness.config.fields import Name, OneOrMore, PathPattern, Table, Text
from harness.config.suite import Suite
from harness.config.sweep import SweepSettings


class Venv(Table):
    install: Text
    inputs: OneOrMore[PathPattern] = []


class Source(Table):
    git: Text | None = None
    ref: Text | None = None
    path: Text | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> "Source":
        if bool(self.git) == bool(self.path) or (self.path and self.ref):
            raise ValueError("give either `git` with a `ref`, or `path`")
        return self


class Expectation(Table):
    """A known failure: of tests, of a build, of a rule, or with none of these of a whole job."""

    cell: Annotated[OneOrMore[Text], Field(min_length=1)] = ["*"]
    suite: Text = "*"
    test: OneOrMore[Text] = []
    build: bool = False
    rule: Text | None = None
    message: OneOrMore[Text] = []
    reason: Text

    @property
    def covers_job(self) -> bool:
        return not (self.test or self.build or self.rule)

    def fits(self, text: str) -> bool:
        """Only a rule may be declared with no message, and then any text fits."""
        return not self.message or any(message in text for message in self.message)

    @model_validator(mode="after")
    def _is_specific(self) -> "Expectation":
        if sum(map(bool, (self.test, self.build, self.rule))) > 1:
            raise ValueError("give only one of `test`, `build` and `rule`")
        if not (self.message or self.rule):
            raise ValueError("add the `message` that it fails with, so that another fault is red")
        return self


class Buildkite(Table):
    command: Text = "harness"
    cpu_queue: Text = "default"
    gpu_queue: Text = "gpu-{gpus}"
    # Queues by number of GPUs. A job takes the smallest that has enough.
    gpu_queues: dict[Annotated[str, Field(pattern=r"^[1-9]\d*$")], Text] = {}
    registry: Text | None = None
    build_timeout_minutes: Annotated[int, Field(ge=1)] = 90
    test_timeout_minutes: Annotated[int, Field(ge=1)] = 60


class Settings(Table):
    compose: Text = "docker-compose.test.yml"
    ignore_compose_keys: OneOrMore[Text] = []
    rules: OneOrMore[Text] = []
    venv: Venv | None = None
    sources: dict[Name, Source] = {}
    suites: dict[Name, Suite] = {}
    expect: list[Expectation] = []
    sweeps: dict[Name, SweepSettings] = {}
    buildkite: Buildkite | None = None
