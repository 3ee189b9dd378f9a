"""The parent of one test process. It reports how that process ended.

A launcher's own report cannot tell the rank that died from the ranks it then killed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess

from ..layout import SLOT_PLACEHOLDER, SLOT_VARIABLE, output_pipe
from .channel import Channel

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK")
_XDIST_WORKER = "--xdist-worker"
_COMMAND_NOT_FOUND = 127


def worker_command(python: str) -> list[str]:
    return [_XDIST_WORKER, python]


def main(arguments: list[str]) -> int:
    name, *command = arguments
    slot = _launcher_rank() if name == "rank" else int(name)
    command = [word.replace(SLOT_PLACEHOLDER, str(slot)) for word in command]
    environment = {**os.environ, SLOT_VARIABLE: str(slot)}
    output = os.open(output_pipe(slot), os.O_WRONLY)
    if command[0] == _XDIST_WORKER:
        # A worker talks to its controller on stdout.
        command, stdout = command[1:], None
        gpus = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
    else:
        stdout = output

    stop_requests = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
    channel = Channel(slot)
    channel.send("launched")
    try:
        child = subprocess.Popen(
            command, env=environment, stdout=stdout, stderr=output, close_fds=False
        )
    except OSError as error:
        os.write(output, os.fsencode(f"{command[0]}: command not found ({error.strerror})\n"))
        status = _COMMAND_NOT_FOUND
    else:
        _offer_to_oom_killer(child.pid)
        status = child.wait()
    # While a keeper waits here, the launcher leaves the other ranks alone.
    channel.send("exit", status=status, by_launcher=bool(stop_requests) and status < 0)
    return 0


def _launcher_rank() -> int:
    return next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)


def _offer_to_oom_killer(pid: int) -> None:
    """When memory runs out, a test should die and the agent live to tell of it."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write("500")
