"""What every backend offers: an allocation for each job, and commands that run in it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from harness.builders.checks import Check
from harness.builders.protocol import Prepared
from harness.plan.jobs import Job
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable

# Each file by its name in the job's folder.
Files = Mapping[str, Path | bytes]
# It is told why a job is still waiting, whenever that changes.
OnWait = Callable[[str], object]


def wait_quietly(_reason: str) -> None:
    """Do not say why a job waits."""


class NodeLost(InfrastructureError):
    """A node has died, or has been taken away. The rest of its allocation is of no more use."""


@dataclass(frozen=True)
class Resources:
    """What one job asks for, on all its nodes together."""

    # Counted in halves, because ranks spend much of their time waiting and so can share a core.
    half_cores: int = 0
    memory: int = 0
    gpus: int = 0
    # The GPUs that will do, best first. With none given, any will.
    gpu_choices: tuple[str, ...] = ()
    # The number of xdist workers that these resources are for.
    workers: int | None = None
    # How long the job took last time, so that long jobs can start first.
    seconds: float | None = None
    nodes: int = 1
    # The job's name, for a cluster's queue to show.
    name: str = "probe"
    # The job measures, so no other may use its cores or its GPUs.
    exclusive: bool = False
    # How many cores the ranks or workers of one node should have among them.
    cores_on_a_node: int = 0


@dataclass(frozen=True)
class Node:
    """A host or container that holds ranks."""

    # The UUIDs of the GPUs that the job has here.
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    # What results call it, and the name or IP address by which the job's other nodes reach it.
    name: str = ""
    address: str = ""


@dataclass(frozen=True)
class Command:
    """It runs in a new folder that holds `files`. Its stdin closes if the harness dies."""

    argv: Sequence[str]
    files: Files = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    # It must have no network.
    isolated: bool = False
    # It starts from the files that an earlier command left, which `Handle.snapshot` has named.
    snapshot: str | None = None


@dataclass(frozen=True)
class Exit:
    status: int
    out_of_memory: bool = False


class Handle(Protocol):
    """A command that has been started. Any call but `stop` may raise NodeLost."""

    def read(self, seconds: float) -> bytes | None:
        """Return more of its stdout and stderr: None if none came in time, or b"" at the end."""

    def write(self, data: bytes) -> None:
        """Write to its stdin."""

    def wait(self) -> Exit:
        """Return how it ended. Call this once its output has ended."""

    def snapshot(self) -> AbstractContextManager[str]:
        """Keep the files that it left until the block ends, and name them. Call it after `wait`."""

    def stop(self) -> None:
        """End it if it still runs, and remove all that it left. Always call this."""


class Session(Protocol):
    """One folder on a node, in which commands run one after another. Warm starts need that."""

    def start(self, argv: Sequence[str], files: Files, cancel: Cancel) -> Handle:
        """Add files to the folder, and start a command. The last one must have been stopped."""

    def spare_fork_servers(self) -> None:
        """Let the fork servers outlive the command that has just started them."""

    def close(self) -> None:
        """End all its processes, and remove the folder. Always call this, once."""


class Allocation(Protocol):
    """The nodes that one job holds, for all its attempts."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def reconnect_seconds(self) -> float:
        """Give the seconds for which a node may be out of touch, and yet come back."""

    def start(self, node: Node, command: Command) -> Handle: ...

    def open_session(self, node: Node, command: Command) -> Session:
        """Its commands get all that `command` has, except for its argv."""


class Backend(Protocol):
    """Where jobs run. One serves a whole command, and any thread may call it."""

    @property
    def name(self) -> str:
        """Give its name, as --backend has it."""

    @property
    def shares_this_machine(self) -> bool:
        """Say whether jobs run beside the harness and its builds, and not in a cluster's queue."""

    @property
    def gpu_driver(self) -> str | None:
        """Give the version of the GPUs' driver, if it is known before an allocation."""

    @property
    def gpu_models(self) -> Sequence[str]:
        """Name the kinds of GPU that a job may get."""

    def why_not_runnable(self, job: Job) -> Unavailable | None:
        """Say why the job cannot run here, if that is known without trying.

        Missing hardware comes before any other reason. Raise InfrastructureError if the job could
        run, but for something that is broken.
        """

    def checks(self) -> Iterable[Check]:
        """Say whether we have the access that jobs need, for `doctor`."""

    def why_never(self, prepared: Prepared, resources: Resources) -> str | None:
        """Ask a cluster, without submitting anything, whether it could ever run a job."""

    def why_no_room(self, prepared: Prepared, resources: Resources) -> str | None:
        """Say, for `doctor`, if too few of today's nodes fit a job. A run waits for more."""

    def warnings(self, job: Job) -> Sequence[str]:
        """Say what will go otherwise here than the job's settings lead one to expect."""

    def resources_for(self, jobs: Sequence[Job]) -> list[Resources]:
        """Size each of a run's jobs. Those with `workers = "auto"` share what there is."""

    def batch(self) -> AbstractContextManager[None]:
        """Collect the requests that are made in this block, to serve them in the best order."""

    def allocate(
        self, prepared: Prepared, resources: Resources, on_wait: OnWait = wait_quietly
    ) -> AbstractContextManager[Allocation]:
        """Wait until the resources are free, and hold them until the block ends."""

    def submission(self, prepared: Prepared, resources: Resources) -> str:
        """Show what `allocate` would ask for."""

    def interact(self, prepared: Prepared, command: Command) -> int:
        """Run a command on the user's own terminal, and return its exit status."""

    def clear_leftovers(self) -> int:
        """Remove what killed harnesses left, and count it."""
