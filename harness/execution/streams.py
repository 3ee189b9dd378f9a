"""Read the events of an agent's program as they come, from one node or from several."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from harness.agent.clock import WatchClock
from harness.agent.coordinator.hub import Hub
from harness.agent.encoding import from_line
from harness.agent.orders import End, Order, order_to_line
from harness.agent.protocol import AddressLost, ArtifactsSent, Ended, FilePiece, Output, Stamped
from harness.agent.spec import AttemptSpec
from harness.backends.protocol import Exit, Handle, NodeLost
from harness.util.concurrency import POLL_SECONDS, Cancel, Cancelled
from harness.util.errors import InfrastructureError, Stopped
from harness.util.processes import LineSplitter, relay
from harness.util.text import name_nodes

OnEvent = Callable[[Stamped], None]

# The list of a large suite's tests is one event.
_MAX_EVENT_BYTES = 64 << 20
# A node's agent speaks four times a second, unless it is taking stacks.
_SILENCE_SECONDS = 45
_TICK_SECONDS = 0.02
# After an interrupt, an attempt has this long to send what it has written.
RESCUE_SECONDS = 3.5
_RESCUED = (FilePiece, ArtifactsSent, Output)
_QUEUED_CHUNKS_FOR_EACH_NODE = 16
_READS_BEFORE_BATCHING = 100
# Even the quickest tests do not fill a pipe in this time.
_BATCH_SECONDS = 0.02


def follow_one(
    handle: Handle, on_event: OnEvent, cancel: Cancel, max_silence: float | None, has_files: bool
) -> Exit:
    """With `has_files`, a program that has to stop early is first asked for its artifacts."""
    last = 0.0
    is_leaving = False

    def on_line(line: str) -> None:
        nonlocal last
        stamped = from_line(line) or Stamped(Output(None, f"{line}\n"), 0, last)
        last = stamped.time
        if not is_leaving or isinstance(stamped.event, _RESCUED):
            on_event(stamped)

    lines = LineSplitter(on_line, _MAX_EVENT_BYTES)
    try:
        relay(_in_batches(handle), lines.feed, cancel, max_silence)
    except (Cancelled, Stopped):
        is_leaving = True
        deadline = time.monotonic() + (RESCUE_SECONDS if has_files else 0)
        with suppress(InfrastructureError, OSError):
            handle.write(order_to_line(End()).encode())
            while time.monotonic() < deadline and (chunk := handle.read(POLL_SECONDS)) != b"":
                lines.feed(chunk or b"")
        raise
    lines.close()
    return handle.wait()


def _in_batches(handle: Handle) -> Callable[[float], bytes | None]:
    """Let a long stream of events gather. To wake for each would take a core from the ranks."""
    reads = itertools.count()

    def read(seconds: float) -> bytes | None:
        if next(reads) > _READS_BEFORE_BATCHING:
            chunk = handle.read(0)
            if chunk is not None:
                return chunk
            time.sleep(_BATCH_SECONDS)
        return handle.read(seconds)

    return read


def follow_nodes(
    handles: Sequence[Handle],
    spec: AttemptSpec,
    on_event: OnEvent,
    cancel: Cancel,
    reconnect_seconds: float,
) -> tuple[int, Exit]:
    """Coordinate an attempt. If a node's agent ends before the attempt does, return that node."""
    nodes = Nodes(spec, on_event, lambda node, data: handles[node].write(data))
    clock = WatchClock()
    last_heard = dict.fromkeys(range(len(handles)), clock.now())
    with _Readers(handles) as readers, _rescuing(nodes, readers):
        while last_heard:
            cancel.check()
            for node, arrived, chunk in readers.take():
                last_heard[node] = clock.now()
                if isinstance(chunk, bytes):
                    nodes.feed(node, chunk, arrived)
                elif isinstance(chunk, Exit):
                    del last_heard[node]
                    if node not in nodes.ended:
                        nodes.give_up(node)
                        return node, chunk
                else:
                    nodes.advance(time.monotonic())
                    raise chunk
            nodes.advance(time.monotonic())
            limit = _SILENCE_SECONDS + reconnect_seconds
            now = clock.now()
            if last_heard and now > min(last_heard.values()) + limit:
                # A node spoke within the second before it stopped.
                silent = [
                    spec.nodes[node] for node in last_heard if now > last_heard[node] + limit - 1
                ]
                raise NodeLost(f"Lost {name_nodes(silent)}: no word from there for {limit:g} s")
    return 0, Exit(0)


@contextmanager
def _rescuing(nodes: "Nodes", readers: "_Readers") -> Iterator[None]:
    """Get the artifacts of an attempt that has to stop early."""
    try:
        yield
    except (Cancelled, Stopped):
        deadline = time.monotonic() + RESCUE_SECONDS
        with suppress(InfrastructureError, OSError):
            sending = nodes.leave()
            while time.monotonic() < deadline and sending - nodes.ended:
                for node, arrived, chunk in readers.take():
                    if isinstance(chunk, bytes):
                        nodes.feed(node, chunk, arrived)
                    else:
                        sending.discard(node)
        raise


class Nodes:
    """The hub of one attempt, with the bytes that go in and out of it. It does no I/O of its own.

    Call `feed` with what the nodes print, and `advance` often, until all have ended. `give_up` and
    `leave` end the attempt early.
    """

    def __init__(
        self, spec: AttemptSpec, on_event: OnEvent, write: Callable[[int, bytes], object]
    ) -> None:
        self.ended: set[int] = set()
        self._names = spec.nodes
        self._on_event = on_event
        self._write = write
        self._is_leaving = False
        self._published: list[Stamped] = []
        self._arrived = time.monotonic()
        self._hub = Hub(spec, self._arrived, self._published.append, self._send)
        self._lines = [self._splitter(node) for node in range(len(spec.nodes))]

    def feed(self, node: int, chunk: bytes, arrived: float) -> None:
        self._arrived = arrived
        self._lines[node].feed(chunk)

    def advance(self, now: float) -> None:
        """Give the orders that are due, and only then record, so that no rank waits for that."""
        self._hub.tick(now)
        self._publish()

    def give_up(self, node: int) -> None:
        self._lines[node].close()
        self._hub.give_up()
        self._publish()

    def leave(self) -> set[int]:
        """End the attempt, and pass on only its files from now on. Return the nodes' numbers."""
        self._is_leaving = True
        self._hub.give_up()
        for stamped in self._published:
            self._rescue(stamped)
        for node in range(len(self._names)):
            self._send(node, End())
        return set(range(len(self._names)))

    def _rescue(self, stamped: Stamped) -> None:
        if isinstance(stamped.event, _RESCUED):
            self._on_event(stamped)

    def _publish(self) -> None:
        events = self._published.copy()
        self._published.clear()
        for stamped in events:
            self._on_event(stamped)

    def _send(self, node: int, order: Order) -> None:
        if node not in self.ended:
            self._write(node, order_to_line(order).encode())

    def _splitter(self, node: int) -> LineSplitter:
        def on_line(line: str) -> None:
            stamped = from_line(line)
            if stamped is None:
                self._hub.pass_on(Output(None, f"{line}\n"), node)
                return
            if type(stamped.event) is Ended:
                self.ended.add(node)
            elif type(stamped.event) is AddressLost:
                self._publish()
                raise NodeLost(f"Lost {self._names[node]}: {stamped.event.reason}")
            if self._is_leaving:
                self._rescue(stamped)
            else:
                self._hub.receive(stamped, self._arrived)

        return LineSplitter(on_line, _MAX_EVENT_BYTES)


class _Readers:
    """A thread for each handle. It gives chunks, and then how the command ended, or an error."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self._queue: queue.Queue[tuple[int, float, bytes | Exit | Exception]] = queue.Queue(
            _QUEUED_CHUNKS_FOR_EACH_NODE * len(handles)
        )
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._read, args=pair, daemon=True)
            for pair in enumerate(handles)
        ]

    def __enter__(self) -> "_Readers":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._is_closed = True
        for thread in self._threads:
            thread.join()

    def take(self) -> list[tuple[int, float, bytes | Exit | Exception]]:
        taken = []
        with suppress(queue.Empty):
            taken.append(self._queue.get(timeout=_TICK_SECONDS))
            for _ in range(self._queue.qsize()):
                taken.append(self._queue.get_nowait())
        return taken

    def _read(self, node: int, handle: Handle) -> None:
        try:
            while not self._is_closed:
                chunk = handle.read(POLL_SECONDS)
                if chunk == b"":
                    self._offer(node, handle.wait())
                    return
                if chunk:
                    self._offer(node, chunk)
        except Exception as error:
            self._offer(node, error)

    def _offer(self, node: int, item: bytes | Exit | Exception) -> None:
        entry = node, time.monotonic(), item
        while not self._is_closed:
            with suppress(queue.Full):
                self._queue.put(entry, timeout=POLL_SECONDS)
                return
