"""The parent of one test process. It reports how that process ended.

A launcher's own report cannot tell the rank that died from the ranks it then killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys

from ..layout import (
    ARTIFACTS_VARIABLE,
    COMMAND_VARIABLE,
    PARENT_INDEX_VARIABLE,
    PROCESS_INDEX_PLACEHOLDER,
    PROCESS_INDEX_VARIABLE,
    VISIBLE_GPUS_VARIABLE,
    artifacts_folder,
    gpus_of_rank,
    gpus_of_worker,
    hash_seed_in,
    node_variables_file,
    output_pipe,
    shim_folder,
    visible_gpus,
)
from ..protocol import Cold, Exited, Launched
from .channel import Channel
from .forked import Forked, RefusedError, fork_server_of

_XDIST_WORKER = "--xdist-worker"
_COMMAND_NOT_FOUND = 127


def worker_command(python: str, workers: int) -> list[str]:
    """Return the start of the command that a keeper gets for an xdist worker."""
    return [_XDIST_WORKER, str(workers), python]


def main(arguments: list[str]) -> int:
    """Take the process's index, or for a rank the variable that has it, and then the command."""
    index_or_variable, *command = arguments
    is_rank = not index_or_variable.isdigit()
    process_index = _rank_in(index_or_variable) if is_rank else int(index_or_variable)
    if not os.path.exists(output_pipe(process_index)):
        sys.exit(
            f"The launcher started rank {process_index} on {os.uname().nodename}, "
            "which is not its node."
        )
    _restore_node_variables()
    if not command:
        command = json.loads(os.environ.pop(COMMAND_VARIABLE))
    command = [word.replace(PROCESS_INDEX_PLACEHOLDER, str(process_index)) for word in command]
    environment = _environment(process_index, is_rank)
    output = os.open(output_pipe(process_index), os.O_WRONLY)
    stdout: int | None = output
    # A lone process and an xdist controller keep all the GPUs.
    gpus = visible_gpus(environment)
    if command[0] == _XDIST_WORKER:
        _, workers, *command = command
        gpus = gpus_of_worker(process_index, gpus, int(workers))
        # A worker talks to its controller on stdout.
        stdout = None
    elif is_rank:
        gpus = gpus_of_rank(process_index, gpus)
    if gpus:
        environment[VISIBLE_GPUS_VARIABLE] = ",".join(gpus)
    _run_and_report(process_index, command, environment, stdout, output)
    if is_rank:
        # Hydra ends a job that a rank has left early only if it sees this close before our exit.
        with contextlib.suppress(KeyError, ValueError, OSError):
            os.close(int(os.environ["PMI_FD"]))
    return 0


def _rank_in(variable: str) -> int:
    if variable not in os.environ:
        sys.exit(f"The launcher did not set {variable}, so this process cannot tell its rank.")
    return int(os.environ[variable])


def _restore_node_variables() -> None:
    """Some launchers give every node the first node's variables."""
    with contextlib.suppress(FileNotFoundError), open(node_variables_file(), "rb") as file:
        os.environ.update(json.load(file))


def _environment(process_index: int, is_rank: bool) -> dict[str, str]:
    environment = dict(os.environ)
    environment[PROCESS_INDEX_VARIABLE] = str(process_index)
    # An xdist worker is not a child of its controller's tests.
    environment.pop(PARENT_INDEX_VARIABLE, None)
    environment[ARTIFACTS_VARIABLE] = artifacts_folder(process_index)
    # Each rank has its own hash seed, as under plain mpirun. xdist needs its workers to agree.
    rank = process_index if is_rank else 0
    environment.update(hash_seed_in(environment, rank))
    if is_rank:
        # Each rank would otherwise combine, and delete, the data that the others are writing.
        data_file = environment.get("COVERAGE_FILE", ".coverage")
        environment["COVERAGE_FILE"] = f"{data_file}-rank{rank}"
    if os.path.isdir(shim_folder()):
        environment["PATH"] = _with_shims(environment.get("PATH", os.defpath))
    return environment


def _with_shims(path: str) -> str:
    """Put the shims just before the folder that they stand for, so that they hide no other."""
    folders = path.split(os.pathsep)
    normalised = [os.path.normpath(folder) for folder in folders]
    python_folder = os.path.dirname(sys.executable)
    if python_folder in normalised:
        folders.insert(normalised.index(python_folder), shim_folder())
    else:
        folders.append(shim_folder())
    return os.pathsep.join(folders)


def _run_and_report(
    process_index: int,
    command: list[str],
    environment: dict[str, str],
    stdout: int | None,
    output: int,
) -> None:
    has_got_sigterm = False
    forked = None

    def on_sigterm(number: int, _frame: object) -> None:
        nonlocal has_got_sigterm
        has_got_sigterm = True
        if forked:
            forked.pass_on(number)

    signal.signal(signal.SIGTERM, on_sigterm)
    channel = Channel(process_index)
    channel.send(Launched(process_index))
    try:
        if server := fork_server_of(process_index):
            forked = Forked(server, command, environment, {1: stdout or 1, 2: output})
    except RefusedError as reason:
        channel.send(Cold(process_index, str(reason)))
    try:
        child = forked or subprocess.Popen(
            command, env=environment, stdout=stdout, stderr=output, close_fds=False
        )
    except OSError as error:
        os.write(output, os.fsencode(f"{command[0]}: command not found ({error.strerror})\n"))
        status = _COMMAND_NOT_FOUND
    else:
        _raise_oom_score(child.pid)
        status = child.wait()
    exited = Exited(process_index, status, by_launcher=has_got_sigterm and status < 0)
    if status > 0:
        # Imported late: only a failure needs it.
        from ..shell_failures import tolerates_every_python

        exited = exited._replace(tolerates_pythons=tolerates_every_python(command))
    # While a keeper waits here, the launcher leaves the other ranks alone.
    channel.send(exited)


def _raise_oom_score(pid: int) -> None:
    """Make the kernel kill the test process, and not the agent, when memory runs out."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write("500")
