"""The local backend. A job's node is this machine, or its nodes are containers on it."""

import math
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from harness.agent.layout import VISIBLE_GPUS_VARIABLE
from harness.agent.spec import share_out
from harness.backends.local.machine import Machine
from harness.backends.local.placement import Placement
from harness.backends.local.pool import GpuLocks, Pool
from harness.backends.protocol import (
    Command,
    Handle,
    Node,
    OnWait,
    Resources,
    Session,
    wait_quietly,
)
from harness.backends.server import local_session
from harness.builders.checks import Check
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.plan.jobs import Job
from harness.plan.request import RunRequest
from harness.sources.volumes import missing_source
from harness.util.concurrency import Cancel
from harness.util.errors import Unavailable
from harness.util.text import count_of

# Each xdist worker imports and collects everything, so more gain little.
_MAX_AUTO_WORKERS = 16
_NEEDS_NODES = "it needs {} nodes, which takes Docker, or --backend slurm or kubernetes"


Start = Callable[[Node, Command], Handle]


class Runner(Protocol):
    """Starts commands in one kind of built cell: as host processes, or as containers."""

    # It can make several nodes of this machine.
    makes_nodes: bool

    def network(self, prepared: Prepared) -> AbstractContextManager[Start]:
        """Yield a way to start commands on nodes that reach each other by their names."""

    def why_not_runnable(self, cell: Cell, gpus: Sequence[str]) -> Unavailable | None:
        """Say why it cannot start the cell with one of these GPUs, or with none."""

    def why_not_confinable(self, cell: Cell, isolated: bool) -> Unavailable | None:
        """Say why it cannot take the network away, or make a volume read-only."""

    def warnings(self, cell: Cell) -> Sequence[str]: ...

    def start(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> Handle: ...

    def interact(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> int: ...

    def clear_leftovers(self) -> int: ...


@dataclass(frozen=True)
class _Allocation:
    nodes: Sequence[Node]
    start_there: Start
    cell: Cell
    reconnect_seconds: float = 0

    def start(self, node: Node, command: Command) -> Handle:
        return self.start_there(node, _with_visible_gpus(self.cell, node.gpus, command))

    def open_session(self, node: Node, command: Command) -> Session:
        return local_session(partial(self.start, node), node.name, command)


class LocalBackend:
    """One serves a whole command. Each job leases cores, memory and GPUs from its pool.

    The runner then starts the job's commands, as processes or as containers.
    """

    name = "local"
    shares_this_machine = True

    def __init__(
        self,
        runner: Runner,
        machine: Machine,
        locks: GpuLocks,
        placement: Placement,
        request: RunRequest,
        cancel: Cancel,
        lacks: Mapping[str, str],
    ) -> None:
        """`lacks` says what some suites need and this machine is known not to have."""
        self._lacks = lacks
        self._runner = runner
        self._machine = machine
        self._locks = locks
        self._placement = placement
        self._without_gpus = request.without_gpus
        self._cancel = cancel
        # Jobs cannot share the debugger's terminal.
        self._pool = Pool(machine, locks, 1 if request.pdb else request.max_jobs)

    @property
    def gpu_driver(self) -> str | None:
        return self._machine.inventory.driver

    @property
    def gpu_models(self) -> Sequence[str]:
        return [gpu.name for gpu in self._machine.inventory.gpus]

    def why_not_runnable(self, job: Job) -> Unavailable | None:
        try:
            gpus = self._gpu_choices(job)
        except Unavailable as reason:
            return reason
        if lack := self._lacks.get(job.table_name):
            return Unavailable(lack)
        if job.suite.nodes > 1 and not self._runner.makes_nodes:
            return Unavailable(_NEEDS_NODES.format(job.suite.nodes))
        return self._why_not_runnable_in(job.cell, gpus, job.suite.isolated)

    def _why_not_runnable_in(
        self, cell: Cell, gpus: Sequence[str], isolated: bool
    ) -> Unavailable | None:
        why = self._runner.why_not_runnable(cell, gpus) or missing_source(cell)
        return why or self._runner.why_not_confinable(cell, isolated)

    def checks(self) -> Sequence[Check]:
        return ()

    def why_never(self, prepared: Prepared, resources: Resources) -> str | None:
        return None

    def why_no_room(self, prepared: Prepared, resources: Resources) -> str | None:
        return None

    def warnings(self, job: Job) -> Sequence[str]:
        inventory = self._machine.inventory
        choices = self._gpu_choices(job)
        models = {gpu.name: gpu for gpu in inventory.gpus if gpu.uuid in choices}.values()
        messages = []
        for gpu in models:
            messages += [finding.message for finding in self._placement.findings(job.cell, gpu)]
        messages += self._runner.warnings(job.cell)
        warnings = [f"{job.cell.name}: {message}" for message in messages]
        if choices and inventory.fault:
            warnings.append(inventory.fault)
        return warnings

    def resources_for(self, jobs: Sequence[Job]) -> list[Resources]:
        flexible = [job.cell.gpu for job in jobs if job.suite.workers == "auto"]
        return [self._resources(job, flexible.count(job.cell.gpu)) for job in jobs]

    def batch(self) -> AbstractContextManager[None]:
        return self._pool.paused()

    @contextmanager
    def allocate(
        self, prepared: Prepared, resources: Resources, on_wait: OnWait = wait_quietly
    ) -> Iterator[_Allocation]:
        runner = self._runner
        with self._pool.lease(resources, self._cancel) as gpus:
            driver = self._machine.inventory.driver if gpus else None
            if resources.nodes == 1:
                only = Node(tuple(gpus), driver, socket.gethostname())
                yield _Allocation(
                    [only], lambda _, command: runner.start(prepared, command, gpus), prepared.cell
                )
                return
            nodes = [
                Node(share, driver, f"node{number}", f"node{number}")
                for number, share in enumerate(_gpus_by_node(gpus, resources.nodes), 1)
            ]
            with runner.network(prepared) as start:
                yield _Allocation(nodes, start, prepared.cell)

    def submission(self, prepared: Prepared, resources: Resources) -> str:
        return (
            f"On this machine: {count_of(resources.nodes, 'node')}, {resources.half_cores / 2:g} "
            f"cores, {resources.memory >> 20} MiB of memory, {count_of(resources.gpus, 'GPU')}"
        )

    def interact(self, prepared: Prepared, command: Command) -> int:
        """Run a command on the user's terminal. In a GPU cell, it gets every GPU that is free."""
        if why := self._why_not_runnable_in(prepared.cell, (), command.isolated):
            raise why
        fit = self._placement.fit_for(prepared.cell) if prepared.cell.gpu else []
        gpus = [gpu.uuid for gpu in fit if self._locks.take(1, [gpu.uuid])]
        try:
            command = _with_visible_gpus(prepared.cell, gpus, command)
            return self._runner.interact(prepared, command, gpus)
        finally:
            self._locks.give_back(gpus)

    def clear_leftovers(self) -> int:
        return self._runner.clear_leftovers()

    def _resources(self, job: Job, auto_jobs: int) -> Resources:
        suite = job.suite
        machine = self._machine
        choices = self._gpu_choices(job)
        workers = self._auto_workers(job, auto_jobs) if suite.workers == "auto" else suite.workers
        processes = suite.ranks or workers or 1
        # A rank takes half a core, and a worker a whole one. A larger job takes the whole machine.
        half_cores = min(2 * workers if workers else processes, 2 * machine.cores)
        return Resources(
            # Jobs are not bound to cores, so only an empty machine keeps others off them.
            2 * machine.cores if job.required_metrics else half_cores,
            min(processes * suite.memory, machine.memory),
            (suite.gpus or processes) if choices else 0,
            choices,
            workers,
            nodes=suite.nodes,
            name=job.name,
            exclusive=bool(job.required_metrics),
            cores_on_a_node=min(math.ceil(processes / suite.nodes), machine.cores),
        )

    def _gpu_choices(self, job: Job) -> tuple[str, ...]:
        uses_gpus = job.cell.gpu and not self._without_gpus
        return tuple(gpu.uuid for gpu in self._placement.choices(job)) if uses_gpus else ()

    def _auto_workers(self, job: Job, auto_jobs: int) -> int:
        machine = self._machine
        if job.cell.gpu:
            share = job.suite.gpus or len(self._gpu_choices(job)) // auto_jobs
        else:
            share = max(machine.cores // auto_jobs, min(machine.cores, 2))
        fit_in_memory = machine.memory // max(job.suite.memory, 1)
        return max(1, min(share, fit_in_memory, len(job.tests) or share, _MAX_AUTO_WORKERS))


def _gpus_by_node(gpus: Sequence[str], nodes: int) -> list[tuple[str, ...]]:
    """Divide GPUs as ranks are divided. Where there are fewer than nodes, nodes share them."""
    if 0 < len(gpus) < nodes:
        return [(gpus[node % len(gpus)],) for node in range(nodes)]
    return [tuple(gpus[block.start : block.stop]) for block in share_out(len(gpus), nodes)]


def _with_visible_gpus(cell: Cell, gpus: Sequence[str], command: Command) -> Command:
    """Show a command only these GPUs. UUIDs hold in any container, even a privileged one."""
    if cell.is_default:
        return command
    visible = {VISIBLE_GPUS_VARIABLE: ",".join(gpus)}
    return replace(command, environment={**command.environment, **visible})
