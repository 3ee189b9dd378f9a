"""A suite: tests, and how to launch them."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, model_validator

from harness.agent.launchers import LAUNCHERS
from harness.agent.shard import MAX_SHARDS
from harness.agent.spec import CheckName
from harness.config.fields import (
    Command,
    Condition,
    Count,
    JobPath,
    LinePattern,
    LocalWeight,
    ModuleName,
    Name,
    NumberPattern,
    OneOrMore,
    PackageRequirement,
    PathPattern,
    Processes,
    Seconds,
    ShortFor,
    Size,
    Table,
    Text,
    ValueOrList,
    Variable,
    Word,
    Words,
    as_bytes,
    error_at,
)
from harness.config.inheritance import origins_of_keys
from harness.config.suite_names import with_launcher, with_ranks

_MIN_STARTUP_SECONDS = 60
# The entries of these may have a `when`.
CONDITIONAL_KEYS = ("exclude", "skips", "preload")

# As for cells.
_TEMPLATE_SUFFIX = "-base"
_DEFAULT_MEMORY = "256MB"
_DEFAULT_ARTIFACT_LIMIT = "512MB"

if TYPE_CHECKING:
    LauncherName = str
else:
    LauncherName = Literal[tuple(LAUNCHERS)]


class Need(Table):
    condition: Condition = Field(
        description="gpu, cpu, mpi, gloo, python>=3.9, a pin such as tfra<0.8, arg.NAME==VALUE or "
        "cell==GLOB, with `not`, `and` and `or`."
    )
    reason: Text | None = Field(
        default=None,
        description="Why the suite needs it. Shown for each cell that does not meet the condition.",
    )


class Exclusion(Table):
    path: PathPattern = Field(description="A glob of files to leave out.")
    when: Condition | None = Field(
        default=None, description="Leave them out only in cells that meet this condition."
    )


class AllowedSkip(Table):
    reason: Text = Field(
        description="A glob for the skip's reason. That of an xfail starts with `xfail:`."
    )
    max: Count | None = Field(
        default=None, description="The most tests that may skip for this reason."
    )
    when: Condition | None = Field(
        default=None, description="Allow the skip only in cells that meet this condition."
    )


class Preload(Table):
    module: ModuleName = Field(description="The module, as `import` names it.")
    when: Condition | None = Field(
        default=None, description="Preload it only in cells that meet this condition."
    )


class Service(Table):
    command: Command = Field(description="The command that starts the server. No shell reads it.")
    port: Annotated[int, Field(ge=1, le=65535)] = Field(
        description="The local port that the server listens on once it is ready."
    )


class SuiteTable(Table):
    """A suite as it is written."""

    model_config = ConfigDict(title="Suite")

    extends: Name | None = Field(
        default=None,
        description="Another suite, from which this one takes every key that it does not set.",
    )
    source: Name | None = Field(
        default=None,
        description="The [sources.NAME] that `paths` and `files` are in. By default this project.",
    )
    paths: OneOrMore[PathPattern] = Field(
        default=[], description="pytest files, folders or globs. Give either this or `command`."
    )
    exclude: OneOrMore[Annotated[Exclusion, ShortFor("path")]] = Field(
        default=[], description="Files that are neither run nor copied: globs, or { path, when }."
    )
    files: OneOrMore[PathPattern] | None = Field(
        default=None,
        description="What to copy into the cell besides `paths`. By default all that git does "
        "not ignore.",
    )
    project_files: OneOrMore[PathPattern] = Field(
        default=[],
        description="With a `source`: files of this project to copy in beside the source's.",
    )
    requirements: OneOrMore[PackageRequirement] = Field(
        default=[], description="Packages to install on top of the cell, for this suite alone."
    )
    setup: Words = Field(
        default=[],
        description="A command that runs once on each node, before any rank, in the ranks' "
        "folder. No shell reads it.",
    )
    cwd: JobPath = Field(
        default=".", description="The folder, among the copied files, in which the ranks start."
    )
    pytest_args: Words = Field(default=[], description="More options for pytest.")
    command: Words = Field(
        default=[],
        description="In place of `paths`: a program that passes by exiting 0 on every rank. No "
        "shell reads it.",
    )
    variants: dict[Name, Words] = Field(
        default={}, description="Named sets of flags for `command`. Each is one test."
    )
    junit: OneOrMore[JobPath] = Field(
        default=[],
        description="Globs of the JUnit files that `command` writes, relative to the ranks' "
        "folder. They hold the job's tests. {rank} stands for the rank, here and in `command`.",
    )

    must_print: OneOrMore[LinePattern] = Field(
        default=[], description="Regular expressions. Each must match a line that a rank prints."
    )
    must_not_print: OneOrMore[LinePattern] = Field(
        default=[], description="Regular expressions. None may match a line that a rank prints."
    )
    measure: dict[Name, NumberPattern] = Field(
        default={},
        description="Metrics from the ranks' output: for each name, a regular expression with one "
        "group around the number.",
    )
    verify: OneOrMore[CheckName] = Field(
        default=[],
        description="Checks for training that is silently wrong: replicas, collectives and "
        "one-rank.",
    )
    local_weights: OneOrMore[LocalWeight] = Field(
        default=[],
        description="Globs of the names of weights that rightly differ between ranks, or of "
        "functions that train them, as in `train_baseline()`.",
    )
    reference_cell: Text | None = Field(
        default=None, description="The cell whose first training steps every other's must match."
    )
    artifacts: OneOrMore[JobPath] = Field(
        default=[], description="Globs of the files to keep, relative to the ranks' folder."
    )
    artifact_limit: Size = Field(
        default=as_bytes(_DEFAULT_ARTIFACT_LIMIT),
        json_schema_extra={"default": _DEFAULT_ARTIFACT_LIMIT},
        description="The most that one job's artifacts may take together.",
    )

    needs: OneOrMore[Annotated[Need, ShortFor("condition")]] = Field(
        default=[],
        description="Conditions that a cell must meet, such as gpu or tfra<0.8, or { condition, "
        "reason }.",
    )
    profiles: OneOrMore[Text] = Field(
        default=[], description="Run the suite only under one of these profiles."
    )

    ranks: ValueOrList[Processes] | None = Field(
        default=None,
        description="How many ranks to launch. A list gives one job for each value. By default one "
        "plain process.",
    )
    isolation: Literal["job", "file", "test"] | None = Field(
        default=None,
        description="What gets fresh processes: the whole job, each file or each test. By default "
        "each file with `ranks`, and the job without.",
    )
    nodes: Processes = Field(
        default=1,
        description="How many nodes to spread the ranks over. It needs Docker, Slurm or "
        "Kubernetes.",
    )
    launcher: ValueOrList[LauncherName] | None = Field(
        default=None,
        description="What starts the ranks. By default mpi, which is the cell's Open MPI or MPICH. "
        "Where MPI_KIND is None it is gloo, or torchrun for PyTorch without Horovod. A list "
        "gives one job for each launcher that the cell has.",
    )
    gpus: Processes | None = Field(
        default=None,
        description="How many GPUs the job needs in a GPU cell. By default one for each rank or "
        "worker.",
    )
    workers: Processes | Literal["auto"] | None = Field(
        default=None,
        description="pytest-xdist workers, in place of `ranks`: a number, or auto for one per "
        "core or GPU.",
    )
    preload: OneOrMore[Annotated[Preload, ShortFor("module")]] = Field(
        default=[],
        description="Modules to import once for the job, and fork each rank and worker from: "
        "names, or { module, when }.",
    )
    wrapper: Words = Field(
        default=[],
        description="A command to put before each rank's, such as numactl.",
    )
    env: dict[Variable, Word] = Field(
        default={}, description="Environment variables, on top of the cell's."
    )
    services: list[Service] = Field(default=[], description="Servers to start before the tests.")
    isolated: bool = Field(
        default=False, description="Run only with no network, whatever the cell says."
    )
    memory: Size = Field(
        default=as_bytes(_DEFAULT_MEMORY),
        json_schema_extra={"default": _DEFAULT_MEMORY},
        description="What one process needs, such as 2GB. It guides scheduling. Slurm makes it a "
        "limit, and so does Kubernetes for a job that measures.",
    )

    timeout: Seconds = Field(default=300, description="Seconds that each test may take.")
    startup_timeout: Seconds | None = Field(
        default=None,
        description="Seconds for `setup`, to start, and to import each file. By default "
        "`timeout`, but at least 60.",
    )
    grace: Seconds = Field(
        default=10,
        description="Seconds that the other ranks get to finish a test after one has failed.",
    )
    retries: Count = Field(
        default=0,
        description="Further tries for each failed test, and for a job that loses a node.",
    )
    max_relaunches: Count = Field(
        default=20, description="The most new attempts that one job gets after failures."
    )
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] | Literal["auto"] = Field(
        default=1,
        description="How many shards `pipeline` and the cluster backends split each job into, or "
        "auto for one per five minutes of recorded test time.",
    )
    skips: OneOrMore[Annotated[AllowedSkip, ShortFor("reason")]] | None = Field(
        default=None,
        description="The only skips allowed: globs of reasons, or { reason, max, when }. By "
        "default any.",
    )


class Suite(SuiteTable):
    """A suite as it runs: with what it inherits, and with one value of each list."""

    ranks: Processes | None = None
    launcher: LauncherName | None = None

    _origins: Mapping[str, str] = PrivateAttr(default={})

    def keys_to(self, name: str, key: str) -> tuple[str, str, str]:
        """Return the path in harness.toml to one of its keys, which it may have inherited."""
        return "suites", self._origins.get(key, name), key

    def conditions(self) -> Iterator[tuple[str, str]]:
        """Yield each of its conditions, after the key that holds it."""
        for need in self.needs:
            yield "needs", need.condition
        for key in CONDITIONAL_KEYS:
            for entry in getattr(self, key) or ():
                if entry.when:
                    yield key, entry.when

    @property
    def startup_seconds(self) -> float:
        return self.startup_timeout or max(self.timeout, _MIN_STARTUP_SECONDS)

    @property
    def launches_for_each(self) -> Literal["job", "file", "test"]:
        return self.isolation or ("file" if self.ranks else "job")

    @property
    def shares_a_process(self) -> bool:
        """Say whether pytest runs one of its tests after another in the same process."""
        return not self.command and self.launches_for_each != "test"

    @property
    def runs_under_coverage(self) -> bool:
        words = [word.rpartition("/")[2] for word in self.wrapper + self.command]
        return ("coverage", "run") in pairwise(words)

    @model_validator(mode="after")
    def _has_keys_that_fit(self) -> "Suite":
        self.check_keys()
        return self

    def check_keys(self) -> None:
        if bool(self.paths) == bool(self.command):
            raise ValueError("give either `paths` to pytest files or a `command`")
        self._check_ranks()
        if self.project_files and not self.source:
            raise ValueError("`project_files` is for a suite with a `source`. Use `files`")
        if self.variants and not self.command:
            raise ValueError("`variants` needs a `command`")
        if self.junit and not self.command:
            raise ValueError("`junit` needs a `command`. With `paths`, pytest names the tests")
        if self.command and (self.workers or self.pytest_args):
            raise ValueError("`workers` and `pytest_args` are for pytest. Remove them")
        if self.command and self.isolation:
            raise ValueError("`isolation` is for pytest. Each `command` has its own launch")
        if self.workers and self.launches_for_each != "job":
            raise ValueError("`workers` share the whole job. Remove them, or remove `isolation`")

    def _check_ranks(self) -> None:
        if self.ranks and self.workers:
            raise ValueError("give `ranks` or `workers`, not both")
        if self.launcher and not self.ranks:
            raise ValueError("`launcher` needs `ranks`")
        if "one-rank" in self.verify and not self.ranks:
            raise ValueError("one-rank, in `verify`, needs `ranks`")
        if self.nodes > (self.ranks or 1):
            raise ValueError("`ranks` counts the ranks on all nodes, so give at least `nodes`")


def _resolve(tables: Mapping[str, SuiteTable]) -> dict[str, Suite]:
    """Apply `extends` and the lists, and leave out the templates."""
    parents = {table.extends for table in tables.values()}
    suites = {}
    for name, origins in origins_of_keys(tables).items():
        keys = {key: getattr(tables[origin], key) for key, origin in origins.items()}
        has_tests = keys.get("paths") or keys.get("command")
        if name in parents and (name.endswith(_TEMPLATE_SUFFIX) or not has_tests):
            continue
        for full_name, values in _combinations(name, keys):
            # Each key has been checked in the table that sets it.
            suite = Suite.model_construct(**values)
            suite._origins = origins
            try:
                suite.check_keys()
            except ValueError as error:
                raise error_at([name], _with_inherited(str(error), name, origins)) from None
            suites[full_name] = suite
    return suites


def _combinations(name: str, keys: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(keys.get("launcher"), list):
        for launcher in keys["launcher"]:
            yield from _combinations(with_launcher(name, launcher), {**keys, "launcher": launcher})
    elif isinstance(keys.get("ranks"), list):
        for ranks in keys["ranks"]:
            yield with_ranks(name, ranks), {**keys, "ranks": ranks}
    else:
        yield name, keys


def _with_inherited(problem: str, name: str, origins: Mapping[str, str]) -> str:
    """Say where each key of a problem comes from, if it is not in the suite's own table."""
    sentences = [problem]
    for key, origin in origins.items():
        if origin != name and f"`{key}`" in problem:
            sentences.append(f"It inherits `{key}` from {origin}")
    return ". ".join(sentences)


if TYPE_CHECKING:
    Suites = dict[str, Suite]
else:
    Suites = Annotated[dict[Name, SuiteTable], AfterValidator(_resolve)]
