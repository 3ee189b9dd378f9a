"""The harness's side of a node server, whose own side is `agent/server`."""

import base64
import contextlib
import io
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.agent import confine, layout
from harness.agent.server.link import PIECE_BYTES, Link, Message
from harness.backends.confinement import Confinement
from harness.backends.protocol import Command, Exit, Files, Handle
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.errors import InfrastructureError
from harness.util.text import printable

_LINES_KEPT = 6
_QUIT_SECONDS = 1


class ServerClient:
    """Talks to one node server, for as long as that lives.

    Whoever started the server has a thread carry `link`, and sets `check`. Commands then run one
    at a time: `fill` or `put` their files, `run` them, and stop the handle.
    """

    def __init__(self) -> None:
        self.link = Link()
        self.host_name: str | None = None
        # Those of CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES that the server was given.
        self.gpu_variables: Mapping[str, str] = {}
        # Raises if the server is lost. Returns how it ended, if that stands for its command's end.
        self.check: Callable[[], Exit | None] = lambda: None
        # How many commands we have stopped whose last messages are still to come.
        self.stopping = 0
        self._last_lines: list[str] = []
        self._keys = map(str, itertools.count())
        # The key in the server's store of each file that `fill` has sent.
        self._stored: dict[Path | bytes, str] = {}

    @property
    def last_output(self) -> str:
        """Give what the server and the cluster have printed last, which says why if it ends."""
        return "; ".join(self._last_lines)

    @property
    def silence(self) -> float:
        if self.link.last_heard is None:
            return 0
        return time.monotonic() - self.link.last_heard

    def note_output(self, line: bytes) -> None:
        text = printable(line.decode(errors="replace")).strip()[:1000]
        if text and text not in self._last_lines:
            self._last_lines = [*self._last_lines, text][-_LINES_KEPT:]

    def has_greeted(self) -> bool:
        if self.host_name is None and (hello := self.link.take(0)):
            _, self.host_name, self.gpu_variables = hello
        return self.host_name is not None

    def fill(self, command: Command, links: Mapping[str, str], cancel: Cancel) -> None:
        """Have a new folder made for a command. A file is sent only the first time."""
        placed = {}
        for name, content in command.files.items():
            if content not in self._stored:
                self._stored[content] = self._send_file(content, cancel)
            placed[name] = self._stored[content], _mode_of(content)
        self.link.send("fill", placed, links, bool(command.snapshot))

    def put(self, files: Files, cancel: Cancel) -> None:
        """Add files, as they are now, to the folder that is there."""
        placed = {}
        for name, content in files.items():
            placed[name] = self._send_file(content, cancel), _mode_of(content)
        self.link.send("put", placed)

    def run(
        self,
        node: str,
        argv: Sequence[str],
        variables: Mapping[str, str],
        confinement: Confinement | None,
        clears_folder: bool,
    ) -> Handle:
        if confinement:
            script = f"{layout.AGENT_FOLDER}/confine.py"
            argv = confinement.around(layout.CELL_PYTHON, script, argv)
        self.link.send("run", list(argv), dict(variables))
        return _Running(self, node, confinement, clears_folder)

    def stop(self, clears_folder: bool) -> None:
        self.stopping += 1
        self.link.send("stop")
        if clears_folder:
            self.link.send("clear")

    def _send_file(self, content: Path | bytes, cancel: Cancel) -> str:
        """Return its key in the server's store."""
        key = next(self._keys)
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            # An empty file has one piece too.
            self._send_piece(key, file.read(PIECE_BYTES), cancel)
            for piece in iter(partial(file.read, PIECE_BYTES), b""):
                self._send_piece(key, piece, cancel)
        return key

    def _send_piece(self, key: str, piece: bytes, cancel: Cancel) -> None:
        while not self.link.has_room(POLL_SECONDS):
            cancel.check()
            if self.check():
                # The command's handle tells how the server ended.
                return
        self.link.send("piece", key, base64.b64encode(piece).decode())


class _Running:
    """The `Handle` of a command that a node server runs."""

    def __init__(
        self, client: ServerClient, node: str, confinement: Confinement | None, clears_folder: bool
    ) -> None:
        self._client = client
        self._node = node
        self._confinement = confinement
        self._clears_folder = clears_folder
        self._last_chunk = b""
        self._exit: Exit | None = None

    def read(self, seconds: float) -> bytes | None:
        if self._exit:
            return b""
        message = self._client.link.take(seconds)
        # Asked only now, so that all which a lost node had sent is kept.
        if message is None and (ending := self._client.check()):
            message = self._client.link.take(0) or ["exit", ending.status, ending.out_of_memory]
            if message[0] == "exit":
                self._client.stopping = 0
        return self._handle(message)

    def _handle(self, message: Message | None) -> bytes | None:
        match message:
            case ["broken", why]:
                raise InfrastructureError(f"Cannot use {self._node}: {why}")
            case ["stopped"]:
                self._client.stopping -= 1
            case _ if self._client.stopping:
                # It is from an earlier command.
                pass
            case ["output", content]:
                self._last_chunk = base64.b64decode(content)
                return self._last_chunk
            case ["exit", confine.REFUSED, _] if self._confinement and self._confinement.required:
                why = printable(self._last_chunk.decode(errors="replace")).strip()
                raise self._confinement.refusal(f"{self._node} allows no namespaces ({why})")
            case ["exit", status, out_of_memory]:
                self._exit = Exit(status, out_of_memory)
                return b""
        return None

    def write(self, data: bytes) -> None:
        self._client.link.send("input", base64.b64encode(data).decode())

    def wait(self) -> Exit:
        assert self._exit
        return self._exit

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[str]:
        # The server has room for one, which lasts as long as it does.
        self._client.link.send("snapshot")
        yield "kept"

    def stop(self) -> None:
        self._client.stop(self._clears_folder)


class ServerSession:
    """The `Session` of every backend: a job's folder on a node server, until `close`."""

    def __init__(
        self,
        client: ServerClient,
        node: str,
        variables: Mapping[str, str],
        confinement: Confinement | None,
        on_close: Callable[[], None],
    ) -> None:
        self._client = client
        self._node = node
        self._variables = variables
        self._confinement = confinement
        self._on_close = on_close

    def start(self, argv: Sequence[str], files: Files, cancel: Cancel) -> Handle:
        self._client.put(files, cancel)
        return self._client.run(
            self._node, argv, self._variables, self._confinement, clears_folder=False
        )

    def spare_fork_servers(self) -> None:
        self._client.link.send("spare", os.path.basename(layout.fork_servers_file()))
        # The server takes later commands into the namespaces that the first one has made.
        self._confinement = None

    def close(self) -> None:
        self._on_close()


def local_session(start: Callable[[Command], Handle], node: str, command: Command) -> ServerSession:
    """Start a node server as an ordinary command, whose files and variables its commands get."""
    argv = [*layout.CELL_PYTHON, "-S", f"{layout.AGENT_FOLDER}/__main__.py", "server.server"]
    server = _LocalServer(start(replace(command, argv=[*argv, "local"])))
    return ServerSession(server.client, node, {}, None, server.close)


class _LocalServer:
    """A node server on this machine. A thread carries its link over its stdio, until `close`."""

    def __init__(self, handle: Handle) -> None:
        self.client = ServerClient()
        self.client.check = self._check
        self._handle = handle
        self._ending: Exit | Exception | None = None
        self._is_closed = False
        self._carrier = threading.Thread(target=self._carry, daemon=True)
        self._carrier.start()

    def close(self) -> None:
        self.client.link.send("quit")
        self._carrier.join(_QUIT_SECONDS)
        self._is_closed = True
        self._carrier.join()
        # It may have died with a message on its way.
        with contextlib.suppress(BrokenPipeError):
            self._handle.stop()

    def _check(self) -> Exit | None:
        if isinstance(self._ending, Exception):
            raise self._ending
        return self._ending

    def _carry(self) -> None:
        try:
            self.client.link.carry(self._read, self._write)
            if not self._is_closed:
                self._ending = self._handle.wait()
        except Exception as error:
            self._ending = error

    def _read(self) -> bytes:
        while not self._is_closed:
            chunk = self._handle.read(POLL_SECONDS)
            if chunk is not None:
                return chunk
        return b""

    def _write(self, data: bytes) -> None:
        # If the server has ended, its output ends too, and `wait` then says how.
        with contextlib.suppress(InfrastructureError, ValueError):
            self._handle.write(data)


def _mode_of(content: Path | bytes) -> int:
    is_program = isinstance(content, Path) and os.access(content, os.X_OK)
    return 0o755 if is_program else 0o644
