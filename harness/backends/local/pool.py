"""Hands out the machine's resources to the jobs that wait for them."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.backends.local.gpus import GpuLocks
from harness.backends.local.machine import Machine
from harness.backends.resources import SLOTS_PER_CORE, Demand
from harness.util.concurrency import Cancel

# Nothing tells us when another harness frees a GPU.
_RECHECK_SECONDS = 0.2

Priority = tuple[float, ...]


@dataclass(eq=False)
class Ticket:
    demand: Demand
    priority: Priority
    gpus: list[str] = field(default_factory=list)
    granted: threading.Event = field(default_factory=threading.Event)

    @property
    def amounts(self) -> dict[str, int]:
        return {"jobs": 1, "slots": self.demand.slots, "memory": self.demand.memory}


class Pool:
    def __init__(self, machine: Machine, locks: GpuLocks, max_jobs: int | None) -> None:
        slots = machine.cores * SLOTS_PER_CORE
        self._free = {"jobs": max_jobs or slots, "slots": slots, "memory": machine.memory}
        self._locks = locks
        self._is_held = False
        self._waiting: list[Ticket] = []
        self._mutex = threading.Lock()

    def hold(self) -> None:
        """Grant nothing until `resume`, so that priority counts and not who asked first."""
        self._is_held = True

    def resume(self) -> None:
        with self._mutex:
            self._is_held = False
            self._grant()

    def request(self, demand: Demand, priority: Priority) -> Ticket:
        ticket = Ticket(demand, priority)
        with self._mutex:
            bisect.insort(self._waiting, ticket, key=lambda waiting: waiting.priority)
            self._grant()
        return ticket

    @contextmanager
    def lease(self, demand: Demand, priority: Priority, cancel: Cancel) -> Iterator[list[str]]:
        """Wait for a turn, lowest priority first, and give the leased GPUs."""
        ticket = self.request(demand, priority)
        try:
            while not ticket.granted.wait(_RECHECK_SECONDS):
                cancel.check()
                with self._mutex:
                    if self._waiting and self._waiting[0] is ticket:
                        self._grant()
            cancel.check()
            yield ticket.gpus
        finally:
            self.release(ticket)

    def release(self, ticket: Ticket) -> None:
        with self._mutex:
            if ticket.granted.is_set():
                self._locks.give_back(ticket.gpus)
                for kind, amount in ticket.amounts.items():
                    self._free[kind] += amount
            else:
                self._waiting.remove(ticket)
            self._grant()

    def _grant(self) -> None:
        """A job may overtake another, but never for a resource that the other is short of."""
        contested: set[str] = set()
        for ticket in [] if self._is_held else list(self._waiting):
            wanted = {*ticket.amounts, *(["gpus"] if ticket.demand.gpus else [])}
            short = {kind for kind, amount in ticket.amounts.items() if amount > self._free[kind]}
            if short or wanted & contested:
                contested |= short
            elif (gpus := self._locks.take(ticket.demand.gpus)) is None:
                contested.add("gpus")
            else:
                for kind, amount in ticket.amounts.items():
                    self._free[kind] -= amount
                self._waiting.remove(ticket)
                ticket.gpus = gpus
                ticket.granted.set()
