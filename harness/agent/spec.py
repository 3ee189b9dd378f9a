"""What the harness asks of each of the agent's programs. A program finds its spec in a file."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Iterable, Literal, TypeVar

from .layout import SPEC_FILE, TESTS_FOLDER, in_root
from .shard import Shard

_Spec = TypeVar("_Spec", bound="Spec")

# What gets fresh processes.
Isolation = Literal["job", "file", "test"]
# What a suite's `verify` can hold.
CheckName = Literal["replicas", "collectives", "one-rank"]


@dataclass(frozen=True)
class Spec:
    # The agent's module whose `main` carries it out.
    program: ClassVar[str]
    file: ClassVar[str] = SPEC_FILE

    def as_files(self) -> dict[str, bytes]:
        return {self.file: json.dumps(asdict(self)).encode()}

    @classmethod
    def load(cls: type[_Spec]) -> _Spec:
        with open(in_root(cls.file), encoding="utf-8") as file:
            return cls.from_dict(json.load(file))

    @classmethod
    def from_dict(cls: type[_Spec], fields: dict[str, Any]) -> _Spec:
        return cls(**fields)


@dataclass(frozen=True)
class ProbeSpec(Spec):
    """Report what a cell has, where no test process could."""

    program = "probes.probe"
    has_gpus: bool = False
    # The file name of each pinned library, and MPI's launcher.
    wanted_libraries: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class HardwareSpec(Spec):
    """Describe the node's processors."""

    program = "probes.hardware"
    has_gpus: bool


@dataclass(frozen=True)
class CombineSpec(Spec):
    """Combine the coverage data of a job's attempts."""

    program = "combine"
    cwd: str
    # The fields of a `CoverageStarted` event, if there was one.
    settings: dict[str, Any]
    artifacts: list[str]
    artifact_room: int


@dataclass(frozen=True)
class PreloadSpec(Spec):
    """Start fork servers for the attempt whose spec lies beside this one."""

    program = "warm.preloader"
    file = "preload.json"
    modules: list[str]
    # The fork servers are to last through saves.
    is_watched: bool
    # The volumes that a new container would have afresh.
    scratch_volumes: list[str]


@dataclass(frozen=True)
class PytestSpec:
    """Which tests an attempt runs."""

    paths: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    # The command line gave some of those, so what they deselect is still a part of the job.
    has_own_options: bool = False
    keyword: str | None = None
    # The only tests to run, and the only files and folders to import.
    only: list[str] | None = None
    files: list[str] | None = None
    # If set, all that is to run, in this order. It ends with the last test of `only`.
    order: list[str] = field(default_factory=list)
    # The tests and files to run before the others.
    first: list[str] = field(default_factory=list)
    isolation: Isolation = "job"
    # Only collect. The files would each have their own attempt, so undo each import afterwards.
    is_survey: bool = False
    # Unless isolated by job, an attempt runs one file: this, or else the first that is not done.
    only_file: str | None = None
    done_files: list[str] = field(default_factory=list)
    # The job's shard, and how many tests the files before this one had.
    shard: Shard | None = None
    dealt: int = 0
    # What each file last took. xdist's workers start with the longest.
    file_seconds: dict[str, float] = field(default_factory=dict)
    # All of the suite's paths. Their conftest.py files apply to each attempt.
    suite_paths: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OutputSpec:
    """The suite's patterns for what its processes print."""

    must_print: list[str] = field(default_factory=list)
    must_not_print: list[str] = field(default_factory=list)
    measure: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AttemptSpec(Spec):
    """Start a job's processes once, and watch them."""

    program = "supervisor"
    timeout: float
    startup_timeout: float
    grace: float

    # How the processes start.
    ranks: int | None = None
    launcher: str = "mpi"
    workers: int | None = None
    wrapper: list[str] = field(default_factory=list)
    services: list[tuple[list[str], int]] = field(default_factory=list)
    # Their folder, among the copied files. Other paths start from the top of those.
    cwd: str = "."
    hash_seed: int | None = None

    # What they run. A script's results are named after `script_name`. Without one, pytest runs.
    pytest: PytestSpec = field(default_factory=PytestSpec)
    script: list[str] | None = None
    script_name: str | None = None
    # Globs of the JUnit files that hold the script's tests.
    junit: list[str] = field(default_factory=list)
    # Set if the script is a suite's `setup`: the globs of its `paths`, which may then match more.
    setup_of: list[str] | None = None
    # End after a failed test, so that the harness can decide whether to go on.
    exit_first: bool = False
    pdb: bool = False

    # What comes back.
    output: OutputSpec = field(default_factory=OutputSpec)
    # Globs from `cwd`, and the bytes that the job may still keep.
    artifacts: list[str] = field(default_factory=list)
    artifact_room: int = 0

    # What to record for the checks: "steps" and "collectives", which name modules of `verify`.
    verify: list[str] = field(default_factory=list)
    # The suite's own `verify` and `local_weights`.
    checks: list[CheckName] = field(default_factory=list)
    local_weights: list[str] = field(default_factory=list)

    # The packages whose installed copy may differ from the project's. None means all.
    pinned: list[str] | None = None
    # Set in a GPU cell: the file name of each pinned library, to look for if no test loads it.
    gpu_libraries: dict[str, str] | None = None
    # The harness built the cell's Python. It is not the user's own.
    is_built: bool = False

    # The name of each node, where the others can reach each, and which of them this copy is for.
    nodes: list[str] = field(default_factory=lambda: [""])
    addresses: list[str] = field(default_factory=list)
    node: int = 0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> AttemptSpec:
        pytest = dict(fields["pytest"])
        if pytest.get("shard"):
            pytest["shard"] = Shard(**pytest["shard"])
        parts = {"pytest": PytestSpec(**pytest), "output": OutputSpec(**fields["output"])}
        return cls(**{**fields, **parts})

    @property
    def searches_output(self) -> bool:
        return bool(self.output.must_print or self.output.must_not_print or self.output.measure)

    @property
    def folder(self) -> str:
        return working_folder(self.cwd)

    def path_to(self, name: str) -> str:
        """Return the argument that names a copied file, and cannot pass for an option."""
        return os.path.join(".", os.path.relpath(in_root(TESTS_FOLDER, name), self.folder))

    @property
    def test_processes(self) -> int:
        """Without ranks, only a `setup` has several nodes. It runs once on each."""
        return self.ranks or self.workers or len(self.nodes)

    @property
    def process_count(self) -> int:
        """Count the watched processes: those that run tests, and any xdist controller."""
        return self.test_processes + bool(self.workers)

    @property
    def is_across_nodes(self) -> bool:
        return len(self.nodes) > 1

    def processes_by_node(self) -> list[range]:
        return share_out(self.process_count, len(self.nodes))

    @property
    def local_processes(self) -> range:
        return self.processes_by_node()[self.node]


def working_folder(cwd: str) -> str:
    return os.path.normpath(in_root(TESTS_FOLDER, cwd))


def share_out(count: int, nodes: int) -> list[range]:
    """Give each node a block of consecutive numbers. The first nodes take any that are left."""
    each, rest = divmod(count, nodes)
    starts = [node * each + min(node, rest) for node in range(nodes + 1)]
    return [range(start, end) for start, end in zip(starts, starts[1:])]


def enclosing_ids(test: str) -> list[str]:
    """Return every id that selects a test: itself, its function, classes, file and folders."""
    file, _, within = test.partition("::")
    ids = [test, file, "."]
    scope = file
    for part in within.partition("[")[0].split("::") if within else ():
        scope = f"{scope}::{part}"
        ids.append(scope)
    folder = file.rpartition("/")[0]
    while folder:
        ids.append(folder)
        folder = folder.rpartition("/")[0]
    return ids


def lies_in(file: str, path: str) -> bool:
    return path in (".", file) or file.startswith(f"{path}/")


def in_order(tests: list[str], order: list[str], only: Iterable[str] | None) -> list[str]:
    """Keep the tests that `order` selects, each where it first does, up to the last of `only`."""
    positions: dict[str, int] = {}
    for position, name in enumerate(order):
        positions.setdefault(name, position)

    def position_of(test: str) -> int:
        return min(positions.get(name, len(order)) for name in enclosing_ids(test))

    ordered = sorted((test for test in tests if is_selected(test, positions)), key=position_of)
    while ordered and not is_selected(ordered[-1], only):
        ordered.pop()
    return ordered


def file_of(test: str) -> str:
    return test.partition("::")[0]


def is_selected(test: str, only: Iterable[str] | None) -> bool:
    return only is None or any(name in only for name in enclosing_ids(test))
