"""What a job takes of the machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.backends.local.machine import Machine
from harness.plan.jobs import Job

# Ranks spend much of their time waiting for each other, so two share a core.
SLOTS_PER_CORE = 2
# Each xdist worker imports and collects everything, so more gain little.
_MAX_AUTO_WORKERS = 16


@dataclass(frozen=True)
class Demand:
    slots: int
    memory: int
    gpus: int
    workers: int | None = None


def gpus_needed(job: Job) -> int:
    """The fewest that the job can run with: one for each rank or worker."""
    workers = job.suite.workers if isinstance(job.suite.workers, int) else 1
    return (job.suite.ranks or workers) if job.cell.gpu else 0


def demands_of(jobs: Sequence[Job], machine: Machine) -> dict[str, Demand]:
    flexible = [job.cell.gpu for job in jobs if job.suite.workers == "auto"]
    return {job.name: _demand(job, machine, flexible.count(job.cell.gpu)) for job in jobs}


def _demand(job: Job, machine: Machine, rivals: int) -> Demand:
    suite = job.suite
    workers = _auto_workers(job, machine, rivals) if suite.workers == "auto" else suite.workers
    processes = suite.ranks or workers or 1
    slots = workers * SLOTS_PER_CORE if workers else processes
    # A job larger than the machine takes all of it.
    return Demand(
        min(slots, machine.cores * SLOTS_PER_CORE),
        min(processes * suite.memory, machine.memory),
        processes if job.cell.gpu else 0,
        workers,
    )


def _auto_workers(job: Job, machine: Machine, rivals: int) -> int:
    if job.cell.gpu:
        share = len(machine.gpus) // rivals
    else:
        share = max(machine.cores // rivals, min(machine.cores, 2))
    fit_in_memory = machine.memory // max(job.suite.memory, 1)
    return max(1, min(share, fit_in_memory, len(job.tests) or share, _MAX_AUTO_WORKERS))


def priority_of(demand: Demand, seconds: float | None) -> tuple[float, float]:
    """The widest first, while the GPUs are all free; then the longest, or the never timed."""
    return -demand.gpus, -(math.inf if seconds is None else seconds)
