"""The events that tell where processes are, and how children ended. See protocol.py."""

from __future__ import annotations

from typing import Literal, NamedTuple, Sequence

# What a process is doing. It is idle between tests, and waiting when it is at the barrier.
Phase = Literal["starting", "testing", "idle", "waiting", "exiting", "exited"]
HaltCause = Literal["crash", "blocked", "left", "timeout", "launcher", "diverged", "mismatch"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class Raised(NamedTuple):
    """An exception that ended a child or a thread, or that a child caught and put into words."""

    kind: Literal["fatal", "thread", "caught"]
    # On the node's monotonic clock, like all the times of children.
    time: float
    message: str
    # The innermost comes first.
    frames: list[Frame]
    thread: str = ""


class Child(NamedTuple):
    """A process that a test has started, directly or not."""

    pid: int
    # From its parent upwards, without the test's own process.
    ancestors: list[int]
    # Its function or its script. It is empty for a program that is not a watched Python.
    name: str
    started: float
    # None while it runs.
    ended: float | None = None
    # Negative for a signal. None while it runs, or if nobody saw it.
    status: int | None = None
    # When its parent collected its status, and so may have learnt of its failure.
    reaped: float | None = None
    # Another process asked it to end.
    is_stopped: bool = False
    # multiprocessing started it.
    is_worker: bool = False
    # An earlier test started it.
    is_older: bool = False
    rank: int | None = None
    # When it last joined a world, if that was not its first.
    rejoined: float | None = None
    errors: Sequence[Raised] = ()
    # As in `ProcessState`: where it is, or where it crashed, exited or was stopped.
    threads: Sequence[Sequence[Frame]] = ()
    # Its parent is a shell.
    is_under_shell: bool = False
    # The script of a shell above it does not stop for its failure.
    has_shell_gone_on: bool = False
    # The condition that led to the `raise` or the `exit` that ended it.
    guard: str = ""
    # The kernel's name for its program, if it has failed and its parent is watched.
    program: str = ""
    # Its parent collected its status in the normal course, and not in cleaning up after an error.
    was_awaited: bool = False


class Children(NamedTuple):
    """What a process's children have done since its test began. It replaces any earlier one.

    It comes just before the process's `Failed`, `Finished`, `Exited` or `Halted`. It lists those
    that have failed or have a rank or a stack, with their ancestors.
    """

    process_index: int
    children: list[Child]
    # The exceptions that ended threads of the process itself.
    errors: list[Raised]
    # When it last started a child, listed or not.
    last_started: float
    now: float
    # How many more children have failed.
    unlisted: int = 0
    # The condition that led to the process's own failure, as in `if code: pytest.fail()`.
    guard: str = ""
    # Before the line that failed, the test had checked that something fails.
    has_expected_a_failure: bool = False


class ProcessState(NamedTuple):
    process_index: int
    phase: Phase
    # The main thread comes first, and in each thread the innermost frame.
    threads: list[list[Frame]]
    # What the main thread was doing below its innermost Python frame, if py-spy could tell.
    native: Sequence[Frame] = ()


class Neighbour(NamedTuple):
    """A process that a finished or a running test has started, or that is another job's."""

    kind: Literal["leftover", "running", "other job", "other run"]
    # That test or that job.
    name: str
    pid: int
    command: str
    # The TCP ports that it listens on.
    ports: Sequence[int]


class Neighbours(NamedTuple):
    """What was running on the node when the process's test failed."""

    process_index: int
    processes: list[Neighbour]


class Halted(NamedTuple):
    """Answers `Halt` with the state of each process that the attempt gave up on."""

    cause: HaltCause
    processes: list[ProcessState]
    # The timeout or the grace that ran out.
    seconds: float
    detail: str
