"""The real pool and priorities, on a simulated clock."""

import heapq
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tools import Row
from harness.backends.local.gpus import Gpu, GpuInventory
from harness.backends.local.leases import GpuLocks
from harness.backends.local.machine import Machine
from harness.backends.local.pool import Pool, Ticket
from harness.backends.protocol import Resources

_GPUS, _JOBS, _SEEDS = 8, 200, 20
_MACHINE = Machine(64, 1, GpuInventory(tuple(Gpu(f"GPU-{n}", "", (8, 0)) for n in range(_GPUS))))


def simulate(folder: Path) -> Iterator[Row]:
    excesses, waits = zip(*(_one_day(folder, seed) for seed in range(_SEEDS)), strict=True)
    yield (
        f"{_JOBS} jobs of 1 to {_GPUS} GPUs on {_GPUS}, simulated {_SEEDS} times",
        f"{statistics.mean(excesses):.1%} above, at worst {max(excesses):.1%}",
        "the lower bound",
        f"a late {_GPUS}-GPU job waits at most {max(waits):.2f} of the longest job",
    )


def _one_day(folder: Path, seed: int) -> tuple[float, float]:
    rng = random.Random(seed)
    sizes = rng.choices([1, 2, 4, 8], [4, 4, 1.5, 0.5], k=_JOBS)
    jobs = [(gpus, rng.lognormvariate(4.5, 0.8)) for gpus in sizes]
    longest = max(seconds for _, seconds in jobs)
    bound = max(sum(gpus * seconds for gpus, seconds in jobs) / _GPUS, longest)
    total, _ = _run(folder, rng, jobs, None)
    # Its image is ready only when the narrow jobs have taken over.
    _, wait = _run(folder, rng, jobs, 0.7 * bound)
    return total / bound - 1, wait / longest


def _run(
    folder: Path, rng: random.Random, jobs: list[tuple[int, float]], late_at: float | None
) -> tuple[float, float]:
    pool = Pool(_MACHINE, GpuLocks(_MACHINE.gpus, folder), None)
    waiting: dict[Ticket, float] = {}

    def submit(gpus: int, seconds: float) -> Ticket:
        # The recorded duration is last night's, and off by up to a fifth.
        ticket = pool.request(Resources(gpus, 0, gpus, seconds=seconds * rng.uniform(0.8, 1.2)))
        waiting[ticket] = seconds
        return ticket

    with pool.paused():
        for job in jobs:
            submit(*job)
    running: list[tuple[float, int, Ticket]] = []
    now, late, arrived, wait = 0.0, None, 0.0, 0.0
    while waiting or running:
        if late_at is not None and late is None and now >= late_at:
            late, arrived = submit(_GPUS, 100), now
        for ticket in [one for one in waiting if one.granted.is_set()]:
            wait = now - arrived if ticket is late else wait
            heapq.heappush(running, (now + waiting.pop(ticket), id(ticket), ticket))
        now, _, ended = heapq.heappop(running)
        pool.release(ended)
    return now, wait
