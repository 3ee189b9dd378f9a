"""One container for one command: created, given its files, and always removed."""

import contextlib
import io
import os
import queue
import socket
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

from docker.errors import DockerException
from docker.types import DeviceRequest, LogConfig, Ulimit
from docker.utils.socket import SocketError, frames_iter
from requests import RequestException

from docker import DockerClient
from harness.agent.clock import WatchClock
from harness.builders.protocol import Command, Prepared
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.leftovers import own_mark
from harness.util.processes import OnOutput, Silent

OWNER_LABEL = "harness.owner"
_ROOT = PurePosixPath("/harness-job")
_MAX_QUEUED_FRAMES = 64


@contextlib.contextmanager
def created(
    client: DockerClient, prepared: Prepared, command: Command, tty: bool = False
) -> Iterator[str]:
    container = _create(client, prepared, command, tty)
    try:
        with tempfile.TemporaryFile() as archive:
            _write_archive(command.files, archive)
            client.api.put_archive(container, "/", archive)
        yield container
    finally:
        remove(client, container)


def remove(client: DockerClient, container: str) -> None:
    # If the engine is gone, the next run clears the container.
    with contextlib.suppress(DockerException, RequestException):
        client.api.remove_container(container, force=True, v=True)


def _create(client: DockerClient, prepared: Prepared, command: Command, tty: bool) -> str:
    cell, wanted = prepared.cell, prepared.cell.container
    # A count would give every container the first GPUs, so the leased ones are named.
    gpus = DeviceRequest(device_ids=list(command.gpus), capabilities=[["gpu"]])
    host_config = client.api.create_host_config(
        init=True,
        # Output comes over the attached stream, and must not also fill the engine's disk.
        log_config=LogConfig(type="none"),
        device_requests=[gpus] if command.gpus else None,
        network_mode="none" if command.isolated else wanted.network_mode,
        privileged=wanted.privileged,
        ipc_mode=wanted.ipc,
        runtime=wanted.runtime,
        shm_size=wanted.shm_size,
        mem_limit=wanted.mem_limit,
        ulimits=[Ulimit(name=one.name, soft=one.soft, hard=one.hard) for one in wanted.ulimits],
        cap_add=list(wanted.cap_add),
        cap_drop=list(wanted.cap_drop),
        security_opt=list(wanted.security_opt),
    )
    # NVIDIA's images ask for all GPUs, and get them where `nvidia` is the default runtime.
    visible = {"NVIDIA_VISIBLE_DEVICES": ",".join(command.gpus) or "void"}
    reply = client.api.create_container(
        prepared.location,
        list(command.argv),
        entrypoint=None if wanted.entrypoint is None else list(wanted.entrypoint) or [""],
        environment={**command.environment, **visible},
        labels={**cell.labels, OWNER_LABEL: own_mark(), "harness.cell": cell.name},
        user=wanted.user,
        working_dir=str(_ROOT),
        stdin_open=True,
        tty=tty,
        host_config=host_config,
        use_config_proxy=False,
    )
    return str(reply["Id"])


def _write_archive(files: Mapping[str, Path | bytes], archive: IO[bytes]) -> None:
    """Anyone may write to everything, as we do not know which user the image runs as."""
    root = PurePosixPath(_ROOT.name)
    folders = {root, *(root / parent for name in files for parent in PurePosixPath(name).parents)}
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in sorted(folders):
            entry = _entry(folder, 0o777, 0)
            entry.type = tarfile.DIRTYPE
            tar.addfile(entry)
        for name, content in files.items():
            if isinstance(content, bytes):
                tar.addfile(_entry(root / name, 0o666, len(content)), io.BytesIO(content))
                continue
            mode = 0o777 if os.access(content, os.X_OK) else 0o666
            with content.open("rb") as file:
                tar.addfile(_entry(root / name, mode, content.stat().st_size), file)
    archive.seek(0)


def _entry(path: PurePosixPath, mode: int, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(str(path))
    entry.mode, entry.size, entry.mtime = mode, size, int(time.time())
    return entry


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
