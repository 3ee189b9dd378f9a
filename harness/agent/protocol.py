"""The events that tell what happens in an attempt.

check_events.py and process_events.py have the rest of them. orders.py has what the coordinator
answers, and encoding.py turns events into lines.

    rank --event--> node agent --event--> coordinator --event, node and time--> harness
                    node agent <--order-- coordinator

`process_index` is the number of a watched process: a rank, an xdist worker, or the xdist
controller. The events are named tuples because every keeper imports them, and dataclasses are
slow to define.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, NoReturn, Sequence, Union

from .check_events import (
    Calls,
    CallsCompared,
    FlightRecord,
    Mismatched,
    Stepped,
    StepsLost,
    TrainingStarted,
)
from .process_events import (
    Children,
    Halted,
    Neighbours,
)

# After collecting, ranks wait at the barrier with this as their test, to get rank 0's test order.
# With one launch for all files, they also wait there before each import.
ORDER_BARRIER = ""
# A shell adds this to the number of a signal.
FIRST_SIGNAL_STATUS = 128

# Where a failure happened. An early one is a unittest method's, reported before its tearDown.
Stage = Literal["collect", "setup", "early", "call", "subtest", "teardown", "script", "internal"]
Purpose = Literal["artifact", "coverage-data", "coverage-report"]
# What a script does after one of its Pythons fails. With "make", nothing but make's own exit
# follows. One that "goes on" runs to its end, and exits with a status that only Pythons have set.
AfterFailure = Literal["nothing", "make", "goes on", "unknown"]
PythonEnding = Literal["well", "status", "exception"]


# Events from a keeper.


class Launched(NamedTuple):
    process_index: int


class Exited(NamedTuple):
    process_index: int
    # Negative for a signal. None when the keeper was killed too.
    status: int | None
    by_launcher: bool
    # The node agent fills in these two. `started` is False if a wrapper never ran its script,
    # or left before the script had ended.
    started: bool = True
    out_of_memory: bool = False
    # The coordinator fills in this one: the process was due to end, and ended well.
    clean: bool = False
    # It is a shell whose script stops for the failure of none of its Pythons.
    tolerates_pythons: bool = False


class Cold(NamedTuple):
    """The process could not start warm, or it did and then found that it differs from a cold one.

    In the second case `spoils_attempt` is set, and the harness repeats the attempt cold.
    """

    process_index: int
    reason: str
    spoils_attempt: bool = False


# Events from a test process.


class Collecting(NamedTuple):
    process_index: int
    # The file or folder that pytest is about to import.
    test: str
    # Under ranks, the one file of this attempt, once it is known.
    file: str | None


class SkippedFile(NamedTuple):
    process_index: int
    test: str
    reason: str


class Collected(NamedTuple):
    process_index: int
    tests: list[str]
    deselected: int
    # What -k or --test left out.
    left_out: list[str]
    # Under ranks, the other files that pytest found. Each gets its own attempt.
    deferred: list[str]
    # The tests whose `parallel` marker asks for another number of ranks, with that number.
    other_ranks: dict[str, int]


class TestsFound(NamedTuple):
    """A script is about to run these tests with unittest. It sends their `Started` itself."""

    process_index: int
    tests: list[str]
    pid: int = 0
    after_failure: AfterFailure = "nothing"


class PythonStarted(NamedTuple):
    """A script has started a Python. There may be many, but none is another's child."""

    process_index: int
    pid: int
    # Its command line.
    detail: str
    starts_unittest: bool
    # Its own script calls unittest, so it must not end without a test.
    owes_tests: bool = False


class PythonEnded(NamedTuple):
    """One of a script's Pythons is exiting. One that crashes sends nothing."""

    process_index: int
    pid: int
    ending: PythonEnding
    # The message of the `Failed` that ended it.
    error: str = ""
    # It has failed, and a shell or make above it goes on all the same.
    is_tolerated: bool = False


class LoadingTests(NamedTuple):
    """Marks the start or the end of the imports by which unittest finds a script's tests."""

    process_index: int
    pid: int
    has_begun: bool


class FailedAside(NamedTuple):
    """A test has failed under unittest, in a script whose tests are those of its JUnit files."""

    process_index: int
    test: str
    message: str
    details: str


class Ready(NamedTuple):
    """The process waits at the barrier: for a test, for ORDER_BARRIER, or with None to exit."""

    process_index: int
    test: str | None


class Failed(NamedTuple):
    process_index: int
    test: str | None
    phase: Stage
    message: str
    details: str
    # Equal on ranks that raised the same exception along the same path.
    place: str
    # The line of the tests' own code that it came from.
    origin: str = ""
    file: str | None = None
    line: int | None = None
    # The errors that an [[expect]] has to declare. With none, that is `message`.
    errors: Sequence[str] = ()


class Rerun(NamedTuple):
    """A plugin is about to start the test again."""

    process_index: int
    test: str | None


class Finished(NamedTuple):
    process_index: int
    test: str
    outcome: Literal["passed", "skipped", "failed"]
    reason: str
    duration: float
    skipped_subtests: list[str]
    xfailed: bool
    # What the test gave to `record_property`.
    properties: list[tuple[str, str]]


class Warned(NamedTuple):
    """pytest has recorded a warning, `times` times, in the test that is about to finish."""

    process_index: int
    message: str
    # Relative, if it is one of the copied files.
    file: str
    line: int
    times: int


class SessionFailed(NamedTuple):
    """pytest fails the run, and no failed test explains why."""

    process_index: int
    status: int
    reason: str


class Summarising(NamedTuple):
    """Marks the start or the end of the summary that pytest's plugins print."""

    process_index: int
    has_begun: bool


class CoverageStarted(NamedTuple):
    """pytest-cov has started with these settings. The harness applies the floor and reports."""

    process_index: int
    data_file: str
    config_file: str
    floor: float | None
    precision: int | None
    # Each kind of report that was asked for, with its destination or modifier.
    reports: dict[str, str | None]


class DurationsAsked(NamedTuple):
    """pytest was given --durations. The harness makes the table, for the whole job."""

    process_index: int
    # 0 asks for all.
    count: int  # type: ignore[assignment]
    minimum: float


class Prompt(NamedTuple):
    """With --pdb, the process waits for a line from the user."""

    process_index: int


class BlockedAnswer(NamedTuple):
    """Answers `AskBlocked`: has the rank been in one collective since the previous round?

    A rank that has left the test is blocked if it has no thread that could yet join one.
    """

    process_index: int
    round: int
    is_blocked: bool
    # The ranks in that collective. None stands for all.
    members: Sequence[int] | None = None
    # By PyTorch's process group: the number of the call that it waits in, or else of its last.
    calls: dict[str, int] | None = None
    # The node agent fills this in: the rank has spun for longer than any work on its data takes.
    is_overdue: bool = False


class World(NamedTuple):
    """A library has started, and sees this many ranks."""

    process_index: int
    library: str
    size: int


class Probed(NamedTuple):
    """What the process has loaded. A field that has not changed since the last time is empty."""

    process_index: int
    final: bool
    facts: dict[str, str]
    # The version of each imported module, and of each installed package.
    modules: dict[str, str]
    packages: dict[str, str]
    # The file of each module that was imported from the copy of the project.
    local: dict[str, str]


# Events from the node agent.


class Stale(NamedTuple):
    """Maps each of the project's packages to a file in which the cell's installed copy differs."""

    packages: dict[str, str]


class Bound(NamedTuple):
    """The process may use only these of its node's cores."""

    process_index: int
    cores: list[int]


class LauncherStarted(NamedTuple):
    pass


class LauncherEnded(NamedTuple):
    # None if the launcher, or a service before it, could not be started.
    status: int | None
    detail: str


class Started(NamedTuple):
    """The process has left the barrier, for a test or, with None, for its exit."""

    process_index: int
    test: str | None


class Output(NamedTuple):
    # None for the output of the launcher, the services and the image's entrypoint.
    process_index: int | None
    text: str


class Printed(NamedTuple):
    """A line has matched a pattern of `must_print` or `must_not_print`."""

    process_index: int
    pattern: str
    line: str


class Measured(NamedTuple):
    """What a pattern of `measure` found in the latest section of output."""

    process_index: int
    name: str
    values: list[str]


class Resumed(NamedTuple):
    """The process has left the debugger."""

    process_index: int


class FilePiece(NamedTuple):
    """A piece of a file that is to be kept. The pieces of one file follow each other."""

    purpose: Purpose
    name: str
    # In base64.
    content: str
    is_last: bool


class JunitPiece(NamedTuple):
    """A piece of a file that a glob of `junit` matches. One file's pieces follow each other."""

    glob: str
    name: str
    # The process that the file belongs to. None if several could have written it.
    owner: int | None
    # In base64.
    content: str
    is_last: bool
    # Why the file does not count, as the end of a sentence about it.
    problem: str


class ArtifactsSent(NamedTuple):
    """The attempt's artifacts have been sent."""

    # The globs of `artifacts` that matched something.
    matched: list[str]
    # Why each file that was not sent was left behind.
    left_behind: dict[str, str]


class PathsListed(NamedTuple):
    """What the suite's `paths` match after its `setup`, each with whether it is a file."""

    paths: dict[str, bool]


class CoverageTotal(NamedTuple):
    """The coverage of a job's attempts, combined."""

    percent: float
    # The percentage as coverage.py shows it, and any floor that it is under.
    shown: str
    missed_floor: float | None
    table: str


class Disconnected(NamedTuple):
    """A Python interpreter below this process's keeper has ended. The keeper is still there."""

    process_index: int


class Ended(NamedTuple):
    """The attempt is over, and all its events have been sent."""


# Events from a node agent that is one of several. They go no further than the hub.


class NodeReady(NamedTuple):
    """The node is ready to launch. The others reach it at this address."""

    address: str
    interface: str
    free_port: int


class Alive(NamedTuple):
    """A heartbeat, and the answer to `Ping`."""


class AddressLost(NamedTuple):
    """The node has no address at which the others can reach it, or no longer has."""

    reason: str


class RemoteCall(NamedTuple):
    """The launcher has asked its remote shell to run a command on the node with this address."""

    call: str
    host: str
    command: str


class RemoteEnded(NamedTuple):
    call: str
    status: int


Event = Union[
    Launched,
    Exited,
    Cold,
    Collecting,
    SkippedFile,
    Collected,
    TestsFound,
    PythonStarted,
    PythonEnded,
    LoadingTests,
    FailedAside,
    Ready,
    Failed,
    Rerun,
    Finished,
    Warned,
    SessionFailed,
    Summarising,
    CoverageStarted,
    DurationsAsked,
    Prompt,
    BlockedAnswer,
    World,
    Probed,
    TrainingStarted,
    Stepped,
    StepsLost,
    Stale,
    Bound,
    LauncherStarted,
    LauncherEnded,
    Started,
    Output,
    Printed,
    Measured,
    Resumed,
    FilePiece,
    JunitPiece,
    ArtifactsSent,
    PathsListed,
    CoverageTotal,
    Disconnected,
    Children,
    Neighbours,
    Halted,
    Ended,
    Calls,
    FlightRecord,
    Mismatched,
    CallsCompared,
    NodeReady,
    Alive,
    AddressLost,
    RemoteCall,
    RemoteEnded,
]


class Stamped(NamedTuple):
    """An event with the number of its node, and its time on the sender's clock."""

    event: Event
    node: int
    time: float


def unhandled(message: NoReturn) -> NoReturn:
    """End a dispatch with this, and mypy names each event or order that it has missed."""
    raise AssertionError(f"Unhandled: {message!r}")
