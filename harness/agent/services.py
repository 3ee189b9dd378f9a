"""Start the launcher, and the servers that a suite's tests talk to."""

from __future__ import annotations

import socket
import subprocess
from time import monotonic
from typing import Callable

_SERVICE_PATIENCE_SECONDS = 60


class StartError(Exception):
    pass


def start_process(
    command: list[str], environment: dict[str, str], output: int
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # A test that signals its whole process group must not reach the supervisor.
            start_new_session=True,
        )
    except OSError as error:
        raise StartError(
            f"{command[0]}: command not found ({error.strerror}). Install it in the cell."
        ) from error


def start_service(
    command: list[str],
    port: int,
    environment: dict[str, str],
    output: int,
    pause: Callable[[], None],
) -> None:
    """Start a server and wait until it listens on loopback."""
    process = start_process(command, environment, output)
    deadline = monotonic() + _SERVICE_PATIENCE_SECONDS
    while not _is_listening(port):
        # Status 0 may be a server that went into the background.
        if process.poll():
            raise StartError(f"The service {command[0]} exited with code {process.returncode}")
        if monotonic() > deadline:
            raise StartError(
                f"The service {command[0]} did not listen on port {port} "
                f"within {_SERVICE_PATIENCE_SECONDS} s"
            )
        pause()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
