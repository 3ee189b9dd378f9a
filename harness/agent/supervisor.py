"""Run one node's share of an attempt. Events leave on stdout, and orders come on stdin.

With a single node, the coordinator runs in this process. So no barrier waits for a round trip to
the harness, which sends only the debugger's input and the order to end early.
"""

from __future__ import annotations

import os
import select
import signal
import sys
from typing import TextIO

from .clock import WatchClock, monotonic
from .coordinator.coordinator import Coordinator
from .encoding import to_line
from .node.network import address_of
from .node.node import NodeAgent
from .orders import Answer, Order, order_from_line
from .protocol import AddressLost, Alive, Ended, Event, Exited, Failed, NodeReady, Stamped
from .spec import AttemptSpec

_HEARTBEAT_SECONDS = 0.25


def main(_arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # An image may set PYTHONUNBUFFERED, under which a short write loses the rest of an event.
    stdout = os.fdopen(sys.stdout.fileno(), "w", closefd=False)
    spec = AttemptSpec.load()
    if spec.is_across_nodes:
        _run_under_hub(spec, stdout)
    else:
        _run_alone(spec, stdout)
    return 0


def _run_alone(spec: AttemptSpec, stdout: TextIO) -> None:
    stdin = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    clock = WatchClock()
    coordinator = Coordinator(spec, clock.now(), lambda stamped: stdout.write(to_line(stamped)))
    with NodeAgent(
        spec,
        emit=lambda event: coordinator.observe(event, spec.node, clock.now()),
        flush=stdout.flush,
        is_abandoned=_harness_is_gone,
    ) as node:
        node.launch()
        while not coordinator.has_ended:
            for order in coordinator.orders(clock.now()):
                node.obey(order)
            if not coordinator.has_ended:
                node.poll()
            if not coordinator.has_ended and select.select([stdin], [], [], 0)[0]:
                if line := stdin.readline():
                    node.obey(order_from_line(line))
                elif spec.pdb:
                    # An entrypoint has cut our stdin off.
                    node.obey(Answer(""))
        stdout.flush()


def _harness_is_gone() -> bool:
    """Say whether our stdin has hung up, which it does when the harness dies."""
    poller = select.poll()
    poller.register(sys.stdin, 0)
    return bool(poller.poll(0))


def _run_under_hub(spec: AttemptSpec, stdout: TextIO) -> None:
    hub = _HubConnection(spec.node, stdout)
    with NodeAgent(spec, hub.emit, hub.flush, is_abandoned=lambda: False) as node:
        node.watch(hub)
        node.launch()
        while not hub.has_ended:
            node.poll()
            while hub.orders:
                node.obey(hub.orders.pop(0))
        hub.flush()


class _HubConnection:
    """Our stdio, for one attempt. The node agent calls `drain` whenever orders have come."""

    descriptor = 0

    def __init__(self, node: int, stdout: TextIO) -> None:
        self.orders: list[Order] = []
        self.has_ended = False
        self._ready: NodeReady | None = None
        self._stdout = stdout
        self._node = node
        self._unread = b""
        self._last_sent = 0.0

    def emit(self, event: Event) -> None:
        if isinstance(event, NodeReady):
            self._ready = event
        # The hub waits to hear from every node before it believes a fault, so this comes in time.
        elif self._ready and isinstance(event, (Alive, Failed, Exited)):
            if address_of(self._ready.interface) != self._ready.address:
                event = AddressLost("it was taken off the network")
        elif isinstance(event, Ended):
            self.has_ended = True
        self._last_sent = monotonic()
        self._stdout.write(to_line(Stamped(event, self._node, round(self._last_sent, 5))))

    def flush(self) -> None:
        if monotonic() > self._last_sent + _HEARTBEAT_SECONDS:
            self.emit(Alive())
        self._stdout.flush()

    def drain(self) -> None:
        chunk = os.read(self.descriptor, 1 << 16)
        if not chunk:
            sys.exit("The agent's stdin was closed. The image's entrypoint must pass it on.")
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        self.orders += map(order_from_line, lines)
