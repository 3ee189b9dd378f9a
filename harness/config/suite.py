"""A suite: tests, and how to launch them. docs/configuration.md describes each key."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from harness.agent.launchers import LAUNCHERS
from harness.config.fields import (
    Condition,
    Count,
    Name,
    OneOrMore,
    PathPattern,
    Processes,
    Seconds,
    Size,
    Table,
    Text,
    Variable,
    Word,
    Words,
)

_MIN_STARTUP_SECONDS = 60


if TYPE_CHECKING:
    LauncherName = str
else:
    LauncherName = Literal[tuple(LAUNCHERS)]


def _short_for(key: str) -> BeforeValidator:
    """Let a bare string stand for a table with this one key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class Need(Table):
    condition: Condition
    reason: Text | None = None


class Exclusion(Table):
    path: PathPattern
    when: Condition | None = None


class AllowedSkip(Table):
    reason: Text
    max: Count | None = None
    when: Condition | None = None


class Service(Table):
    command: Annotated[Words, Field(min_length=1)]
    port: Annotated[int, Field(ge=1, le=65535)]


class Suite(Table):
    source: Name | None = None
    paths: OneOrMore[PathPattern] = []
    exclude: OneOrMore[Annotated[Exclusion, _short_for("path")]] = []
    files: OneOrMore[PathPattern] | None = None
    pytest_args: Words = []
    command: Words = []
    variants: dict[Name, Words] = {}

    needs: OneOrMore[Annotated[Need, _short_for("condition")]] = []
    profiles: OneOrMore[Text] = []

    ranks: Processes | None = None
    launcher: LauncherName | None = None
    workers: Processes | Literal["auto"] | None = None
    wrapper: Words = []
    env: dict[Variable, Word] = {}
    services: list[Service] = []
    isolated: bool = False
    memory: Size = 256 << 20

    timeout: Seconds = 300
    startup_timeout: Seconds | None = None
    grace: Seconds = 10
    retries: Count = 0
    max_relaunches: Count = 20
    skips: OneOrMore[Annotated[AllowedSkip, _short_for("reason")]] | None = None

    @property
    def startup_seconds(self) -> float:
        return self.startup_timeout or max(self.timeout, _MIN_STARTUP_SECONDS)

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "Suite":
        if bool(self.paths) == bool(self.command):
            raise ValueError("give either `paths` to pytest files or a `command`")
        if self.ranks and self.workers:
            raise ValueError("give `ranks` or `workers`, not both")
        if self.launcher and not self.ranks:
            raise ValueError("`launcher` needs `ranks`")
        if self.variants and not self.command:
            raise ValueError("`variants` needs a `command`")
        if self.command and (self.workers or self.pytest_args):
            raise ValueError("`workers` and `pytest_args` are for pytest. Remove them")
        return self
