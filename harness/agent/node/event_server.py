"""The node agent's end of every channel and output pipe."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import struct
from dataclasses import dataclass, field
from typing import Callable, Protocol

from ..encoding import from_dict
from ..protocol import Event, Launched


class Readable(Protocol):
    descriptor: int

    def drain(self) -> None: ...


@dataclass
class Client:
    """One connection from a keeper, a test process or a remote shell, until it hangs up.

    Each of its events gets a reply. Those of events that came together are sent together.
    """

    connection: socket.socket
    pid: int
    process_index: int | None = None
    is_keeper: bool = False
    unread: bytearray = field(default_factory=bytearray)
    # Another event came with the one that is being handled, so the client did not wait for this.
    has_sent_more: bool = False
    postponed_replies: int = 0

    def reply(self, text: str | None = None) -> None:
        """Let the client go on. A reply is one byte, and then any text as a line of JSON."""
        message = "!" if text is None else f"!{json.dumps(text)}\n"
        message = "!" * self.postponed_replies + message
        self.postponed_replies = 0
        with contextlib.suppress(OSError):
            self.connection.sendall(message.encode())


class EventServer:
    """Listens on a Unix socket for the events of one node's processes.

    The node agent makes one, passes its `address` to the processes, and adds their output pipes
    with `watch`. All the callbacks run inside `poll`. It lasts as long as the node agent's process.
    """

    def __init__(
        self,
        on_event: Callable[[Client, Event], None],
        on_hang_up: Callable[[Client, int], None],
    ) -> None:
        self._on_event = on_event
        self._on_hang_up = on_hang_up
        self._selector = selectors.PollSelector()
        # An abstract address leaves no file and has no path length to exceed.
        self.address = f"harness-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def watch(self, source: Readable) -> None:
        self._selector.register(source.descriptor, selectors.EVENT_READ, source)

    def poll(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if isinstance(key.data, Client):
                self._receive(key.data)
            elif key.data:
                key.data.drain()
            else:
                self._accept_all()

    def _accept_all(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, user, _ = struct.unpack("3I", credentials)
                if user == os.geteuid():
                    client = Client(connection, pid)
                    self._selector.register(connection, selectors.EVENT_READ, client)
                else:
                    connection.close()

    def _receive(self, client: Client) -> None:
        try:
            data = client.connection.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self._selector.unregister(client.connection)
            client.connection.close()
            if client.process_index is not None:
                self._on_hang_up(client, client.process_index)
            return
        client.unread += data
        # The list of a large suite's tests comes in many pieces.
        if b"\n" not in data:
            return
        *lines, client.unread = client.unread.split(b"\n")
        for number, line in enumerate(lines, 1):
            client.has_sent_more = number < len(lines)
            fields = json.loads(line.decode())
            event = from_dict(fields)
            # The remote shell's event has none.
            client.process_index = fields.get("process_index")
            if isinstance(event, Launched):
                client.is_keeper = True
            self._on_event(client, event)
