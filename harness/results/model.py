"""The records of jobs and runs in results.json. docs/reference/reports.md describes them."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from harness.plan.order import RunOrder
from harness.plan.request import RunRequest
from harness.results.metrics import JobTrends, Measurement, MetricRule
from harness.results.outcomes import Test
from harness.results.setup import Setup
from harness.results.training import Training
from harness.results.verification import ONE_RANK, REFERENCE_CELL, Comparison, Evidence
from harness.util.errors import Obstacle

RESULTS_FILE = "results.json"
JUNIT_FILE = "junit.xml"
COVERAGE_FILE = "coverage.xml"
# In a job's folder. Whatever they hold, it is not results.
ARTIFACTS_FOLDER = "artifacts"
COVERAGE_FOLDER = "coverage"
# Every run has this folder, and a merged report does not.
JOBS_FOLDER = "jobs"
# Marks a bisection's folder. Its runs are of mixed cells, and many are meant to fail.
TRIALS_MARKER = ".harness-trials"
SCHEMA = 2

Status = Literal[
    "passed",
    "known",
    "failed",
    "not-run",
    "not-applicable",
    "deselected",
    "infrastructure",
    "unfinished",
]
Ending = Literal["finished", "deselected", "not-run", "infrastructure", "unfinished"]
# An obligation starts as open, and a run is green only if each is met or waived.
State = Literal["open", "met", "broken", "waived"]
CheckKind = Literal["pin", "world", "output", "floor", "verify"]


@dataclass(frozen=True)
class Attempt:
    number: int
    kind: Literal["first", "relaunch", "retry"]
    target: str
    seconds: float
    # What ended it early, if anything did.
    halted_by: str | None = None


@dataclass(frozen=True)
class Loaded:
    """What a job's test processes really had."""

    facts: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Version:
    """One library, as it was pinned and as it was loaded."""

    name: str
    pinned: str
    loaded: str
    differs: bool


@dataclass(frozen=True)
class ShardRecord:
    """Which shard a part was, and what it adds to the rules about the whole job."""

    index: int
    count: int
    # A digest of the split, in which shards must agree.
    split: str
    # For each measured file, the number of its lines and branches, and those that were missed.
    coverage: dict[str, tuple[int, tuple[str, ...]]] = field(default_factory=dict)
    floor: float | None = None
    precision: int = 0


@dataclass(frozen=True)
class Check:
    """An obligation of a job besides its tests and metrics."""

    kind: CheckKind
    # The build arg, the attempt, the pattern of `must_print`, the coverage floor, or the check.
    name: str
    state: State = "open"
    # For `verify`: what it saw or why it has that state, and what weakens it without failing it.
    remark: str = ""
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Part:
    """What one invocation covered of a job, and how far it got."""

    started: float
    ending: Ending
    # Why it did not run or finish.
    reason: str | None = None
    # Its -k and each --test. `selected` is None if that is unknown, as for a JUnit file.
    keyword: str | None = None
    selected: tuple[str, ...] | None = ()
    collected: tuple[str, ...] = ()
    finished: tuple[str, ...] = ()
    # The suite's folders, files and tests that the selection left out.
    left_out: tuple[str, ...] = ()
    # Every launch told which tests it had, so `collected` and `left_out` are complete.
    is_listed: bool = False
    # A launch was ended before its processes had exited.
    halted: bool = False
    setup: Setup = field(default_factory=dict)
    # A digest of its whole setup, once its cell is built.
    inputs: str | None = None
    # None when it is the job's only part, whose tests are the job's.
    tests: tuple[Test, ...] | None = None
    # Its -m and what followed `--`, less the options for display. They may leave out any tests.
    pytest_options: tuple[str, ...] = ()
    # Why it was NOT RUN.
    obstacle: Obstacle | None = None
    nodes: int = 1
    backend: str = "local"
    shard: ShardRecord | None = None
    metrics: tuple[Measurement, ...] = ()
    checks: tuple[Check, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    # What ran before each of its failed and measured tests, in the same process.
    orders: tuple[RunOrder, ...] = ()
    # Each --after, and the failed tests of an earlier run that it ran in their order again.
    after: tuple[str, ...] = ()
    replayed: tuple[str, ...] = ()
    trainings: tuple[Training, ...] = ()
    # The checks that it owes, `reference_cell` among them. In that cell itself, this names no cell.
    verify: tuple[str, ...] = ()
    reference_cell: str | None = None
    comparisons: tuple[Comparison, ...] = ()

    @property
    def compared_by(self) -> list[str]:
        """Name the checks that compare it with another run."""
        checks = [ONE_RANK] if ONE_RANK in self.verify else []
        return [*checks, REFERENCE_CELL] if self.reference_cell else checks

    @property
    def is_done(self) -> bool:
        return self.ending in ("finished", "deselected")

    @property
    def was_stopped(self) -> bool:
        """Say whether -x or the debugger cut it short. The rest has yet to run."""
        return self.obstacle == "stop"


@dataclass(frozen=True)
class Planned:
    """What a plan asks of a job. Its parts have to cover that, or it is red."""

    keyword: str | None = None
    selected: tuple[str, ...] = ()
    # None lets a part with any setup count.
    setup: Setup | None = None
    # Why no step could have run it, if its pins conflict.
    conflict: Test | None = None


@dataclass(frozen=True)
class SkipRule:
    reason: str
    max: int | None = None


@dataclass(frozen=True)
class Expected:
    """An [[expect]]: of tests, of the build, or with neither of the whole job."""

    reason: str
    messages: tuple[str, ...]
    tests: tuple[str, ...] = ()
    build: bool = False
    strict: bool = True

    @property
    def covers_job(self) -> bool:
        return not (self.tests or self.build)

    def fits(self, text: str) -> bool:
        return any(message in text for message in self.messages)


@dataclass(frozen=True)
class Rules:
    """What a job's tests are judged by."""

    # None allows every skip.
    skips: tuple[SkipRule, ...] | None = None
    expected: tuple[Expected, ...] = ()
    metrics: tuple[MetricRule, ...] = ()
    # Each variant of a script must give every metric. Under pytest, any one test may give it.
    is_script: bool = False
    # A test that trains has yet to be compared with another run when it has passed.
    is_compared: bool = False


@dataclass(frozen=True)
class Artifact:
    # Relative to the job's folder of artifacts.
    name: str
    size: int
    # The script or the test file of the attempt that made it.
    made_by: str


@dataclass(frozen=True)
class Coverage:
    percent: float
    # The percentage, rounded as the project's settings say.
    shown: str
    # Its Cobertura report, relative to the run's folder like a job's log.
    file: str | None = None
    # In place of that, the report of each shard.
    of_shards: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,) if self.file else self.of_shards


@dataclass(frozen=True)
class Summary:
    """What pytest's plugins printed at the end of an attempt."""

    title: str
    text: str


@dataclass(frozen=True)
class Origin:
    """When and where a reused job really ran."""

    started: float
    host: str
    backend: str = "local"
    # The address of its CI build.
    build: str | None = None

    def __str__(self) -> str:
        when = datetime.fromtimestamp(self.started, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
        where = self.host if self.backend == "local" else f"{self.backend}, from {self.host}"
        if self.build:
            return f"{when} on {where} ({self.build})"
        return f"{when} on {where}"


@dataclass(frozen=True)
class JobResult:
    """One suite in one cell. `conclude` works out its status and its tests from its parts."""

    cell: str
    suite: str
    status: Status
    # Why it did not run or finish.
    reason: str | None = None
    started: float | None = None
    seconds: float = 0
    ranks: int | None = None
    workers: int | None = None
    gpus: tuple[str, ...] = ()
    source: str | None = None
    log: str | None = None
    rerun: tuple[str, ...] = ()
    loaded: Loaded = field(default_factory=Loaded)
    attempts: tuple[Attempt, ...] = ()
    tests: tuple[Test, ...] = ()
    # A digest of all that its last part depended on.
    inputs: str | None = None
    parts: tuple[Part, ...] = ()
    rules: Rules = Rules()
    versions: tuple[Version, ...] = ()
    # Rank N had this PYTHONHASHSEED, plus N, unless the cell or the suite set one.
    hash_seed: int | None = None
    # pytest's own files that the job ran without. Only upgraded results have any.
    uncopied: tuple[str, ...] = ()
    # The folder is relative to the run's, like the log.
    artifacts_folder: str | None = None
    artifacts: tuple[Artifact, ...] = ()
    # Why each file or glob gave no artifact.
    left_behind: dict[str, str] = field(default_factory=dict)
    coverage: Coverage | None = None
    summaries: tuple[Summary, ...] = ()
    # The nodes of its last allocation, in the order of their ranks.
    nodes: tuple[str, ...] = ()
    # A sentence for each node that it lost, each way its nodes differed, and too few cores.
    node_notices: tuple[str, ...] = ()
    reused_from: Origin | None = None
    metrics: tuple[Measurement, ...] = ()
    # For a job that measures, its suite's `env` and each --env, which may explain a change.
    variables: dict[str, str] = field(default_factory=dict)
    # Why it is NOT RUN. In a job that has failed, why some of it did not run.
    obstacle: Obstacle | None = None
    # Those of its last part, or of all the shards that it ended with.
    checks: tuple[Check, ...] = ()
    # With --against-plan.
    planned: Planned | None = None
    # No more of its shards will come, so one that is absent is a failure.
    owes_all_shards: bool = False
    # When this run took its result from `reused_from`.
    reused_at: float | None = None
    # The entries of `left_behind` that are globs which matched no file.
    unmatched_globs: tuple[str, ...] = ()
    # What each floating pin's build arg resolved to, if the job's conditions depend on that.
    resolved: dict[str, str] = field(default_factory=dict)
    # With pytest's --durations: how many tests to list, or 0 for all, and from how many seconds.
    slowest: tuple[int, float] | None = None

    @property
    def name(self) -> str:
        return f"{self.cell}/{self.suite}"

    @property
    def ran(self) -> bool:
        return self.status in ("passed", "known", "failed")


@dataclass(frozen=True)
class CellResult:
    name: str
    gpu: bool = False
    experimental: bool = False
    args: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # Each --package, and the hash of its content.
    packages: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    cached: bool | None = None
    build_seconds: float = 0
    # Its pins in a few words.
    stack: str = ""


@dataclass(frozen=True)
class SweepCell:
    name: str
    # The label of its value on each axis.
    labels: dict[str, str]
    # What `check` has against it.
    ruled_out: str | None = None


@dataclass(frozen=True)
class Sweep:
    name: str
    cells: tuple[SweepCell, ...]
    # Makes its floating pins build afresh, and stays the same when it is resumed.
    refresh: str = ""


@dataclass(frozen=True)
class Change:
    """How one test compares with the history."""

    kind: Literal["new", "fixed", "still", "flaky"]
    cell: str
    suite: str
    test: str
    # When it began to fail.
    since: float | None = None
    flaky_runs: int = 0
    runs: int = 0
    # For a test that failed before too, but for another cause: that cause.
    earlier_cause: str | None = None


@dataclass(frozen=True)
class News:
    """A run's regressions, fixes and flaky tests. The stored format fixes this name."""

    changes: tuple[Change, ...] = ()
    # For each job with a new failure, what differs from its last green run: before and after.
    differences: dict[str, dict[str, tuple[str | None, str | None]]] = field(default_factory=dict)
    # For each job that measures, what its plots show.
    trends: dict[str, JobTrends] = field(default_factory=dict)


@dataclass(frozen=True)
class Terms:
    """What the command that judged a run was told to let pass."""

    # --fail-on new.
    excuses_old_failures: bool = False
    # --against-plan.
    excuses_experimental: bool = False
    # It is one step of several. Only their report knows whether any had a selected test.
    defers_selection: bool = False
    # The other shards may have all the tests.
    is_a_shard: bool = False
    # Only a later report has the history that its metrics are judged by.
    defers_metrics: bool = False
    # `--failed` was given a selection or other options, and so was not to clear every failure.
    is_partial_rerun: bool = False


@dataclass(frozen=True)
class Results:
    """The whole of a results.json: one run, or several that were merged."""

    started: float
    seconds: float = 0
    runtime: str | None = None
    strict: bool = False
    # The name of the signal that stopped the run.
    interrupted: str | None = None
    # Each --cell or --suite that ran nothing.
    unserved: tuple[str, ...] = ()
    # Each test that was asked for, and that no job has.
    unmatched: tuple[str, ...] = ()
    # After `--failed`: the tests that it set out to run.
    earlier_failures: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # After `--failed` or a narrowed run: the jobs that earlier runs left red, with all their parts.
    earlier_jobs: tuple[JobResult, ...] = ()
    cells: tuple[CellResult, ...] = ()
    jobs: tuple[JobResult, ...] = ()
    sweep: Sweep | None = None
    news: News | None = None
    schema: int = SCHEMA
    # Why a later run into the same folder was refused. These results are not that run's.
    refused: str | None = None
    # The options of the command that ran it, if they are known.
    request: RunRequest | None = None
    # After `--failed`: the options of the run that had `earlier_jobs`, and those of the jobs whose
    # failures this run did not repeat.
    earlier_request: RunRequest | None = None
    not_repeated: tuple[str, ...] = ()
    # Of all the jobs together.
    coverage: Coverage | None = None
    terms: Terms = Terms()
    # The options of the run that each of `earlier_jobs` failed in, if a later run has kept it.
    job_requests: dict[str, RunRequest] = field(default_factory=dict)
