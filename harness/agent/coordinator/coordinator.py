"""Turn the node agents' events into orders for them, and pass the events on to the harness."""

from __future__ import annotations

from typing import Callable

from ..check_events import Calls, FlightRecord
from ..orders import Dismiss, End, Halt, Order, Release
from ..protocol import (
    ORDER_BARRIER,
    BlockedAnswer,
    Disconnected,
    Ended,
    Event,
    Exited,
    Finished,
    LauncherEnded,
    LauncherStarted,
    Prompt,
    Ready,
    Resumed,
    Stamped,
    Started,
)
from ..spec import AttemptSpec
from .calls import CallWatch
from .watchdog import Watchdog

# After the launcher has ended, the keepers that it stopped get this long to send their events.
_LAST_EVENTS_SECONDS = 0.3
# Only the coordinator needs these, and they are a third of all events, or more.
_NOT_PASSED_ON = (Ready, Disconnected, BlockedAnswer, Calls, FlightRecord)
# These take a fast path. They change the coordinator's own state only under the debugger.
_PER_TEST_EVENTS = (Started, Finished, Ready)


class Coordinator:
    """Decides what the node agents of one attempt do.

    The supervisor makes one, or across nodes the hub does. Its owner gives it each event with
    `observe`, calls `orders` often and carries those out, until `has_ended` is true. The watchdog
    decides while the launcher runs. The last order is always `End`, which `Ended` answers.
    """

    def __init__(self, spec: AttemptSpec, now: float, publish: Callable[[Stamped], object]) -> None:
        self.has_ended = False
        self._watchdog = Watchdog(spec, now)
        self._publish = publish
        self._call_watch = CallWatch(spec, self._publish_own)
        self._dismissals: list[Order] = []
        self._launcher_end: tuple[LauncherEnded, float] | None = None
        self._has_launcher_started = False
        self._is_ending = False
        # The processes that are in the debugger. While there is one, the timeouts are paused.
        self._debugging: set[int] = set()
        self._paused_seconds = 0.0
        self._last_time = now

    def observe(self, event: Event, node: int, time: float) -> None:
        now = self._without_pauses(time)
        if self._debugging or type(event) not in _PER_TEST_EVENTS:
            event = self._update_state(event, now)
        self._watchdog.observe(event, now)
        self._call_watch.observe(event, now)
        if type(event) not in _NOT_PASSED_ON:
            self._publish(Stamped(event, node, round(time, 4)))

    def _publish_own(self, event: Event) -> None:
        self._publish(Stamped(event, 0, round(self._last_time, 4)))

    def _update_state(self, event: Event, now: float) -> Event:
        if isinstance(event, Prompt):
            self._debugging.add(event.process_index)
        elif isinstance(event, (Resumed, Finished, Ready, Exited)):
            self._debugging.discard(event.process_index)
        if isinstance(event, Exited) and self._watchdog.is_clean_exit(event):
            event = event._replace(clean=True)
            self._dismissals.append(Dismiss(event.process_index))
        elif isinstance(event, LauncherStarted):
            self._has_launcher_started = True
        elif isinstance(event, LauncherEnded):
            self._launcher_end = event, now
            self._debugging.clear()
        elif isinstance(event, Ended):
            self.has_ended = True
        return event

    def orders(self, time: float) -> list[Order]:
        """Return what the node agents are to do now. Call it often, since timeouts need it."""
        now = self._without_pauses(time)
        orders = self._dismissals
        self._dismissals = []
        if self._is_ending:
            return []
        if self._launcher_end:
            orders += self._after_launcher(*self._launcher_end, now)
        elif self._has_launcher_started and not self._debugging:
            orders += self._watch(now)
        self._is_ending = any(isinstance(order, End) for order in orders)
        return orders

    def _without_pauses(self, time: float) -> float:
        """Return the time for timeouts, which stands still while a user is in the debugger."""
        if self._debugging:
            self._paused_seconds += time - self._last_time
        self._last_time = time
        return time - self._paused_seconds

    def _watch(self, now: float) -> list[Order]:
        watchdog = self._watchdog
        orders: list[Order] = []
        self._call_watch.review(now)
        if self._call_watch.is_out_of_step:
            watchdog.note_mismatch(self._call_watch.is_stuck(now))
        if released := watchdog.release(now):
            tests = [(process.index, process.next_test) for process in released]
            is_order_barrier = released[0].next_test == ORDER_BARRIER
            sequence = watchdog.common_test_order() if is_order_barrier else None
            # The ranks are waiting for this. Any timeout is found in the next round.
            return [Release(tests, sequence)]
        if not watchdog.is_done and (halt := watchdog.check(now)):
            orders.append(halt)
            watchdog.note_halt(halt, now)
        elif question := watchdog.ask_blocked(now):
            orders.append(question)
        if watchdog.is_done:
            orders.append(End())
        return orders

    def _after_launcher(self, end: LauncherEnded, since: float, now: float) -> list[Order]:
        if end.status is None:
            return [Halt("launcher", [], detail=end.detail), End()]
        processes = self._watchdog.processes
        have_exited = all(process.phase == "exited" for process in processes)
        if not have_exited and now < since + _LAST_EVENTS_SECONDS:
            return []
        phases = [(process.index, process.phase) for process in processes]
        if any(process.died_at is not None for process in processes):
            return [Halt("crash", phases), End()]
        if end.status or not have_exited:
            return [Halt("launcher", phases, detail=end.detail), End()]
        return [End()]
