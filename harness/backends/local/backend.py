"""The local backend. A job's one node is this machine, or a container on it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from harness.backends.local.gpus import GpuLocks
from harness.backends.local.machine import Machine
from harness.backends.local.pool import Pool
from harness.backends.protocol import Command, Handle, Node, Resources
from harness.builders.protocol import Prepared
from harness.pins.check import Checker
from harness.plan.jobs import Job
from harness.plan.request import RunRequest
from harness.util.concurrency import Cancel
from harness.util.errors import Unavailable
from harness.util.text import count_of

# Each xdist worker imports and collects everything, so more gain little.
_MAX_AUTO_WORKERS = 16
_NEEDS_ISOLATION = "the suite must run without a network, which needs Docker"


class Runner(Protocol):
    """Starts commands in one kind of built cell: as host processes, or as containers."""

    can_isolate: bool

    def start(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> Handle: ...

    def interact(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> int: ...

    def clear_leftovers(self) -> int: ...


@dataclass(frozen=True)
class _Allocation:
    nodes: Sequence[Node]
    runner: Runner
    prepared: Prepared

    def start(self, node: Node, command: Command) -> Handle:
        return self.runner.start(self.prepared, _seeing(node.gpus, command), node.gpus)


class LocalBackend:
    def __init__(
        self,
        runner: Runner,
        machine: Machine,
        locks: GpuLocks,
        checker: Checker,
        request: RunRequest,
        cancel: Cancel,
    ) -> None:
        self._runner, self._machine, self._locks, self._checker = runner, machine, locks, checker
        self._without_gpus, self._cancel = request.without_gpus, cancel
        self._pool = Pool(machine, locks, request.max_jobs)

    @property
    def gpu_models(self) -> Sequence[str]:
        return [gpu.name for gpu in self._machine.inventory.gpus]

    def obstacle(self, job: Job) -> str | None:
        needed, present = job.gpus_needed, len(self._machine.gpus)
        if needed and not self._without_gpus:
            if not present:
                return "this machine has no GPU"
            if needed > present:
                return f"it needs {count_of(needed, 'GPU')}, and this machine has {present}"
            for finding in self._checker.on_machine(job.cell, self._machine.gpu_facts):
                if finding.is_red:
                    return finding.message.removesuffix(".")
        return _NEEDS_ISOLATION if job.suite.isolated and not self._runner.can_isolate else None

    def resources_for(self, jobs: Sequence[Job]) -> list[Resources]:
        flexible = [job.cell.gpu for job in jobs if job.suite.workers == "auto"]
        return [self._resources(job, flexible.count(job.cell.gpu)) for job in jobs]

    def batch(self) -> AbstractContextManager[None]:
        return self._pool.paused()

    @contextmanager
    def allocate(self, prepared: Prepared, resources: Resources) -> Iterator[_Allocation]:
        with self._pool.lease(resources, self._cancel) as gpus:
            node = Node(tuple(gpus), self._machine.inventory.driver if gpus else None)
            yield _Allocation([node], self._runner, prepared)

    def interact(self, prepared: Prepared, command: Command) -> int:
        """Run a command on the user's terminal. In a GPU cell, it gets every GPU that is free."""
        if command.isolated and not self._runner.can_isolate:
            raise Unavailable(_NEEDS_ISOLATION)
        wanted = len(self._machine.gpus) if prepared.cell.gpu else 0
        gpus = [gpu for _ in range(wanted) for gpu in self._locks.take(1) or ()]
        try:
            return self._runner.interact(prepared, _seeing(gpus, command), gpus)
        finally:
            self._locks.give_back(gpus)

    def clear_leftovers(self) -> int:
        return self._runner.clear_leftovers()

    def _resources(self, job: Job, rivals: int) -> Resources:
        suite, machine = job.suite, self._machine
        workers = self._auto_workers(job, rivals) if suite.workers == "auto" else suite.workers
        processes = suite.ranks or workers or 1
        # A rank takes half a core, and a worker a whole one. A larger job takes the whole machine.
        return Resources(
            min(2 * workers if workers else processes, 2 * machine.cores),
            min(processes * suite.memory, machine.memory),
            processes if job.cell.gpu and not self._without_gpus else 0,
            workers,
        )

    def _auto_workers(self, job: Job, rivals: int) -> int:
        machine = self._machine
        if job.cell.gpu:
            share = len(machine.gpus) // rivals
        else:
            share = max(machine.cores // rivals, min(machine.cores, 2))
        fit_in_memory = machine.memory // max(job.suite.memory, 1)
        return max(1, min(share, fit_in_memory, len(job.tests) or share, _MAX_AUTO_WORKERS))


def _seeing(gpus: Sequence[str], command: Command) -> Command:
    """Show a command only these GPUs. UUIDs hold in any container, even a privileged one."""
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    return replace(command, environment={**command.environment, **visible})
