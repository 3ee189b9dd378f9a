"""A backend that asks a cluster for each job's nodes, and leaves the scheduling to it."""

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from harness.agent.clock import WatchClock
from harness.backends.confinement import Confinement
from harness.backends.protocol import Allocation, Command, OnWait, Resources, wait_quietly
from harness.builders.checks import Check
from harness.builders.protocol import Prepared
from harness.config.clusters import Cluster
from harness.plan.jobs import Job
from harness.plan.request import RunRequest
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable

# The size of a node is not known before there is one.
_AUTO_WORKERS = 2
# For the node server, the agent and the launcher.
_OVERHEAD_BYTES = 1 << 30
# A process that has loaded CUDA and cuDNN holds about this much more of the host's memory.
_CUDA_BYTES = 2 << 30
# A shorter wait is not worth a line.
_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Share:
    """What each of a job's nodes asks for."""

    half_cores: int
    mebibytes: int
    gpus: int

    @classmethod
    def of(cls, resources: Resources) -> "Share":
        half_cores = math.ceil(resources.half_cores / resources.nodes)
        memory = math.ceil(resources.memory / resources.nodes)
        gpus = math.ceil(resources.gpus / resources.nodes)
        return cls(half_cores or 1, (memory + _OVERHEAD_BYTES) >> 20, gpus)


class QueueWait:
    """Tells why a job is waiting, and ends a wait that is cancelled or has lasted too long."""

    def __init__(self, settings: Cluster, on_wait: OnWait, cancel: Cancel) -> None:
        self._minutes = settings.queue_timeout_minutes
        self._on_wait = on_wait
        self._cancel = cancel
        self._clock = WatchClock()
        self._last_reason = ""

    @property
    def seconds(self) -> float:
        return self._clock.now()

    def pause(self, reason: str, seconds: float) -> None:
        if self.seconds > 60 * self._minutes:
            raise InfrastructureError(
                f"Gave up after {self._minutes} min in the queue: {reason}. To wait longer, raise "
                "`queue_timeout_minutes`"
            )
        if reason != self._last_reason and self.seconds > _QUIET_SECONDS:
            self._last_reason = reason
            self._on_wait(reason)
        until = self.seconds + seconds
        while self.seconds < until:
            self._cancel.sleep()


class ClusterBackend(ABC):
    """What the clusters share. One serves a whole command, and holds no nodes between jobs.

    For each job, a subclass's `_hold` asks for the nodes and starts a node server on each.
    """

    name: str
    shares_this_machine = False
    gpu_models: Sequence[str] = ()
    gpu_driver: str | None = None
    _half_cores_for_a_rank = 2

    def __init__(self, settings: Cluster, request: RunRequest, cancel: Cancel) -> None:
        self._queue_settings = settings
        self._cancel = cancel
        self._without_gpus = request.without_gpus
        # Jobs cannot share the debugger's terminal.
        self._turns = threading.Semaphore(1 if request.pdb else request.max_jobs or sys.maxsize)

    @abstractmethod
    def checks(self) -> Iterator[Check]:
        """Say whether we have the access that jobs need."""

    @abstractmethod
    def why_never(self, prepared: Prepared, resources: Resources) -> str | None:
        """Ask the cluster, without submitting anything, whether it could ever run a job.

        What the cluster will repair by itself, such as a node that is down, is no reason.
        """

    @abstractmethod
    def submission(self, prepared: Prepared, resources: Resources) -> str: ...

    @abstractmethod
    def _hold(
        self, prepared: Prepared, resources: Resources, wait: QueueWait
    ) -> AbstractContextManager[Allocation]: ...

    def why_not_runnable(self, job: Job) -> Unavailable | None:
        confinement = Confinement.of(job.cell, job.suite.isolated, binds_paths=False)
        if job.suite.nodes > 1 and confinement.required:
            return confinement.refusal("its nodes reach each other over the cluster's network")
        return None

    def why_no_room(self, prepared: Prepared, resources: Resources) -> str | None:
        return None

    def warnings(self, job: Job) -> Sequence[str]:
        return ()

    def resources_for(self, jobs: Sequence[Job]) -> list[Resources]:
        return [self._resources(job) for job in jobs]

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def allocate(
        self, prepared: Prepared, resources: Resources, on_wait: OnWait = wait_quietly
    ) -> Iterator[Allocation]:
        with self._cancel.holding(self._turns):
            wait = QueueWait(self._queue_settings, on_wait, self._cancel)
            with self._hold(prepared, resources, wait) as allocation:
                yield allocation

    def interact(self, prepared: Prepared, command: Command) -> int:
        raise Unavailable("a cluster gives no terminal")

    def clear_leftovers(self) -> int:
        return 0

    def _resources(self, job: Job) -> Resources:
        suite = job.suite
        uses_gpus = job.cell.gpu and not self._without_gpus
        automatic = (suite.gpus or 1) if job.cell.gpu else _AUTO_WORKERS
        workers = automatic if suite.workers == "auto" else suite.workers
        # A cluster gives every node the same, so each is sized for the one with the most ranks.
        processes = math.ceil((suite.ranks or workers or 1) / suite.nodes) * suite.nodes
        half_cores_each = 2 if workers or job.required_metrics else self._half_cores_for_a_rank
        return Resources(
            processes * half_cores_each,
            processes * (suite.memory + (_CUDA_BYTES if uses_gpus else 0)),
            (suite.gpus or processes) if uses_gpus else 0,
            workers=workers,
            nodes=suite.nodes,
            name=job.name,
            exclusive=bool(job.required_metrics),
            cores_on_a_node=processes // suite.nodes,
        )
