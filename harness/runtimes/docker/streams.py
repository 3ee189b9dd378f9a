"""Read an attached container's output without becoming deaf to a cancellation."""

import contextlib
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any

from docker.utils.socket import SocketError, frames_iter

from docker import DockerClient
from harness.agent.clock import WatchClock
from harness.cancel import POLL_SECONDS, Cancel
from harness.runtimes.protocol import OnOutput, Silent

_MAX_QUEUED_FRAMES = 64


@contextlib.contextmanager
def attached(client: DockerClient, container: str) -> Iterator[Any]:
    """Attach to stdin too: the engine closes it when this connection goes, however we end."""
    streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
    connection: Any = client.api.attach_socket(container, params=streams)
    raw = getattr(connection, "_sock", connection)
    raw.settimeout(None)
    try:
        yield connection
    finally:
        with contextlib.suppress(OSError):
            raw.shutdown(socket.SHUT_RDWR)
        if response := getattr(connection, "_response", None):
            response.close()
        raw.close()


def relay(connection: Any, on_output: OnOutput, cancel: Cancel, max_silence: float | None) -> None:
    frames: queue.Queue[bytes | None] = queue.Queue(_MAX_QUEUED_FRAMES)
    abandoned = threading.Event()

    def offer(frame: bytes | None) -> None:
        while not abandoned.is_set():
            with contextlib.suppress(queue.Full):
                return frames.put(frame, timeout=POLL_SECONDS)
        return None

    def read() -> None:
        # A broken stream ends like a finished one. Asking for the exit status tells them apart.
        with contextlib.suppress(OSError, ValueError, AttributeError, SocketError):
            for _, frame in frames_iter(connection, tty=False):  # type: ignore[no-untyped-call]
                offer(frame)
        offer(None)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (frame := _next_frame(frames, cancel, max_silence)) is not None:
            on_output(frame)
    finally:
        abandoned.set()


def _next_frame(
    frames: queue.Queue[bytes | None], cancel: Cancel, max_silence: float | None
) -> bytes | None:
    silence = WatchClock()
    while not max_silence or silence.now() < max_silence:
        cancel.check()
        with contextlib.suppress(queue.Empty):
            return frames.get(timeout=POLL_SECONDS)
    raise Silent(f"no output for {max_silence:g} s")
