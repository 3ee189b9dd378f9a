"""Make the node agents of one attempt look like one, to the coordinator and to the harness."""

from __future__ import annotations

import math
from typing import Callable, Iterable

from .. import orders, process_events, protocol
from ..orders import Order
from ..protocol import Alive, Ended, Event, Stamped
from ..spec import AttemptSpec
from .coordinator import Coordinator

# While a node is this far behind, its silence may be the link's, so no timeout runs.
_MAX_LAG_SECONDS = 1
_PING_SECONDS = 0.02
_DECISION_SECONDS = 0.02
# ssh's exit status for a host that it cannot reach.
_NO_SUCH_HOST = 255
# The hub answers these itself, or merges those of all nodes into one.
_MERGED_EVENTS = {
    protocol.NodeReady,
    protocol.RemoteCall,
    protocol.RemoteEnded,
    protocol.LauncherStarted,
    protocol.LauncherEnded,
    process_events.Halted,
    protocol.Ended,
}
_FAULTS = (protocol.Failed, protocol.Exited, protocol.LauncherEnded)
# Two clocks drift apart by less than this fraction of the time that passes.
_MAX_DRIFT = 1e-3


class Hub:
    """Stands between the coordinator and several nodes. It runs in the harness, and does no I/O.

    The harness makes one for each attempt across nodes. It gives each node's events to `receive`,
    and calls `tick` often. The hub then calls `send` with each order for a node, and `publish` with
    each event for the harness.

    When all nodes are ready, the hub orders the launch, and relays the launcher's remote calls.
    When all have ended, it publishes one `Ended`. If a node is lost first, the harness calls
    `give_up` and drops the hub.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        now: float,
        publish: Callable[[Stamped], object],
        send: Callable[[int, Order], object],
    ) -> None:
        self._node_names = spec.nodes
        self._send = send
        # The node of each process, by the process's index.
        self._node_of: list[int] = []
        for node, indexes in enumerate(spec.processes_by_node()):
            self._node_of += [node] * len(indexes)
        self._coordinator = Coordinator(spec, 0, publish)
        self._timeline = Timeline(len(spec.nodes))
        # The coordinator's time. It stands still while a node is out of touch.
        self._time = 0.0
        self._last_tick = now
        self._last_ping = now
        self._last_decision = now
        self._is_decision_due = False
        self._ready_count = 0
        self._arrived: dict[int, protocol.NodeReady] = {}
        # The node that each open remote call came from.
        self._callers: dict[str, int] = {}
        self._has_launched = False
        self._running_launchers = set(range(len(spec.nodes)))
        self._launcher_end = protocol.LauncherEnded(0, "")
        # The answers so far, while a halt is under way.
        self._halt_answers: list[process_events.Halted] | None = None
        self._is_end_due = False
        self._is_ending = False
        self._ended_nodes: set[int] = set()

    def receive(self, stamped: Stamped, now: float) -> None:
        if self._timeline.add(stamped, now):
            self._route(stamped.event, stamped.node)

    def pass_on(self, event: Event, node: int) -> None:
        """Take an event that has no time of its own."""
        self._coordinator.observe(event, node, self._time)

    def tick(self, now: float) -> None:
        """Send the orders that are due. Call it often, since timeouts need it."""
        if self._are_all_in_touch(now):
            self._time += now - self._last_tick
        self._last_tick = now
        self._route_all(self._timeline.release())
        if self._timeline.is_holding:
            self._ping_nodes(now)
        # A decision looks at every rank, so one after each event would take quadratic time.
        if self._is_decision_due or now > self._last_decision + _DECISION_SECONDS:
            self._is_decision_due = False
            self._last_decision = now
            for order in self._coordinator.orders(self._time):
                self._distribute(order)
        # The end kills the launcher, and with it the ranks whose stacks are still being taken.
        if self._is_end_due and self._halt_answers is None:
            self._is_end_due = False
            self._is_ending = True
            self._send_to_all(orders.End())

    def give_up(self) -> None:
        """Pass on the events that are held back, since a node's agent has died."""
        self._route_all(self._timeline.release_all())

    def _are_all_in_touch(self, now: float) -> bool:
        return now < self._timeline.watermark + _MAX_LAG_SECONDS

    def _ping_nodes(self, now: float) -> None:
        is_due = now > self._last_ping + _PING_SECONDS
        if is_due and self._are_all_in_touch(now) and not self._is_ending:
            self._last_ping = now
            self._send_to_all(orders.Ping())

    def _distribute(self, order: Order) -> None:
        if isinstance(order, orders.Release):
            self._ready_count = 0
            tests_by_node: dict[int, list[tuple[int, str | None]]] = {}
            for index, test in order.tests:
                tests_by_node.setdefault(self._node_of[index], []).append((index, test))
            for node, tests in tests_by_node.items():
                self._send(node, order._replace(tests=tests))
        elif isinstance(order, orders.Dismiss):
            self._send(self._node_of[order.process_index], order)
        elif isinstance(order, orders.AskBlocked):
            self._send_to_all(order)
        elif isinstance(order, orders.Halt):
            self._halt_answers = []
            for node in range(len(self._node_names)):
                phases = [
                    (index, phase) for index, phase in order.phases if self._node_of[index] == node
                ]
                self._send(node, order._replace(phases=phases))
        else:
            assert isinstance(order, orders.End)
            self._is_end_due = True

    def _send_to_all(self, order: Order) -> None:
        for node in range(len(self._node_names)):
            self._send(node, order)

    def _route_all(self, events: Iterable[tuple[Event, int]]) -> None:
        for event, node in events:
            self._route(event, node)

    def _route(self, event: Event, node: int) -> None:
        kind = type(event)
        if kind is protocol.Ready:
            self._ready_count += 1
            if self._ready_count == len(self._node_of):
                self._is_decision_due = True
        merged = self._merge(event, node) if kind in _MERGED_EVENTS else event
        # An event without fields is an empty tuple, and so false.
        if merged is not None:
            self._coordinator.observe(merged, node, self._time)

    def _merge(self, event: Event, node: int) -> Event | None:
        """Return the one event that stands for those of all nodes, once there is one."""
        if isinstance(event, protocol.LauncherStarted):
            is_first = not self._has_launched
            self._has_launched = True
            return event if is_first else None
        if isinstance(event, protocol.LauncherEnded):
            return self._on_launcher_end(event, node)
        if isinstance(event, process_events.Halted):
            return self._on_halted(event)
        if isinstance(event, protocol.Ended):
            self._ended_nodes.add(node)
            return event if len(self._ended_nodes) == len(self._node_names) else None
        if isinstance(event, protocol.NodeReady):
            self._on_arrival(event, node)
        elif isinstance(event, protocol.RemoteCall):
            self._on_call(event, node)
        elif isinstance(event, protocol.RemoteEnded):
            self._send(self._callers.pop(event.call), orders.EndCall(*event))
        return None

    def _on_arrival(self, event: protocol.NodeReady, node: int) -> None:
        self._arrived[node] = event
        if len(self._arrived) == len(self._node_names):
            arrivals = [self._arrived[number] for number in sorted(self._arrived)]
            addresses = [arrival.address for arrival in arrivals]
            interfaces = [arrival.interface for arrival in arrivals]
            self._send_to_all(orders.Launch(addresses, interfaces, arrivals[0].free_port))

    def _on_call(self, event: protocol.RemoteCall, caller: int) -> None:
        for node, arrived in self._arrived.items():
            if event.host == arrived.address:
                self._callers[event.call] = caller
                self._send(node, orders.RunRemote(event.call, event.command))
                return
        self._send(caller, orders.EndCall(event.call, _NO_SUCH_HOST))

    def _on_launcher_end(self, event: protocol.LauncherEnded, node: int) -> Event | None:
        """The launch has ended when one node's launcher has failed, or all have ended."""
        if node not in self._running_launchers:
            return None
        if event.detail:
            detail = f"{event.detail}, on {self._node_names[node]}"
            self._launcher_end = event._replace(detail=detail)
        if event.status == 0:
            self._running_launchers.remove(node)
        else:
            self._running_launchers.clear()
        return None if self._running_launchers else self._launcher_end

    def _on_halted(self, event: process_events.Halted) -> Event | None:
        assert self._halt_answers is not None
        self._halt_answers.append(event)
        if len(self._halt_answers) < len(self._node_names):
            return None
        states = []
        for answer in self._halt_answers:
            states += answer.processes
        states.sort(key=lambda state: state.process_index)
        self._halt_answers = None
        return event._replace(processes=states)


class Timeline:
    """Puts the faults of several nodes in the order in which they happened.

    A rank's death and a peer's complaint about it travel by different links, and may overtake each
    other. So a fault, and all that follows it, is held until every node has been heard from since.

    The hub has one for its attempt. It calls `add` for each event, and `release` at each tick.
    """

    def __init__(self, nodes: int) -> None:
        # The time of each node's latest event, on that node's clock.
        self._last_node_time = [0.0] * nodes
        # What turns each node's time into ours. The quickest event so far gives the best estimate.
        self._offsets = [math.inf] * nodes
        # The time of each node's latest event, on our clock.
        self._received_until = [-math.inf] * nodes
        self._held: list[Stamped] = []

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def watermark(self) -> float:
        """All events before this time have arrived."""
        return min(self._received_until)

    def add(self, stamped: Stamped, now: float) -> bool:
        """Note an event, and say whether it may be passed on at once."""
        event, node, time = stamped
        kind = type(event)
        drifted = self._offsets[node] + (time - self._last_node_time[node]) * _MAX_DRIFT
        measured = now - time
        # This runs for every event, and a call of `min` is slower.
        offset = drifted if drifted < measured else measured
        self._offsets[node] = offset
        self._last_node_time[node] = time
        self._received_until[node] = math.inf if kind is Ended else time + offset
        if kind is Alive:
            return False
        if self._held or kind in _FAULTS:
            self._held.append(stamped)
            return False
        return True

    def release(self) -> list[tuple[Event, int]]:
        """Return the held events that no earlier one can still overtake, each with its node."""
        if not self._held:
            return []
        watermark = self.watermark
        self._held.sort(key=self._local_time)
        released = []
        for stamped in self._held:
            if isinstance(stamped.event, _FAULTS) and self._local_time(stamped) > watermark:
                break
            released.append((stamped.event, stamped.node))
        del self._held[: len(released)]
        return released

    def release_all(self) -> list[tuple[Event, int]]:
        self._received_until = [math.inf] * len(self._received_until)
        return self.release()

    def _local_time(self, stamped: Stamped) -> float:
        return stamped.time + self._offsets[stamped.node]
