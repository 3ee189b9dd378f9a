"""Run a command as a process on this machine, in a virtualenv or the host's own Python."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from harness.agent.layout import TMPDIR_VARIABLE
from harness.backends.protocol import Command, Exit
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.util.files import write_tree
from harness.util.leftovers import clear_host_leftovers, scratch_folder, short_folder
from harness.util.processes import HostProcess


class ProcessRunner:
    can_isolate = False

    def __init__(self, environment_of: Callable[[Prepared, Mapping[str, str]], dict[str, str]]):
        """`environment_of` gives a process's whole environment in a cell, with some variables."""
        self._environment_of = environment_of

    def obstacle(self, cell: Cell, gpus: Sequence[str]) -> None:
        return None

    def warnings(self, cell: Cell) -> Sequence[str]:
        return ()

    def start(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> "_Process":
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(scratch_folder())
            temporary = {TMPDIR_VARIABLE: str(cleanup.enter_context(short_folder()))}
            write_tree(command.files, folder)
            environment = {**self._environment_of(prepared, command.environment), **temporary}
            process = HostProcess(command.argv, environment, folder, ends_with_stdin=True)
            cleanup.callback(process.stop)
            return _Process(process, cleanup.pop_all())

    def interact(self, prepared: Prepared, command: Command, gpus: Sequence[str]) -> int:
        environment = self._environment_of(prepared, command.environment)
        with scratch_folder() as folder:
            write_tree(command.files, folder)
            status = subprocess.call(command.argv, env=environment, cwd=folder)
        # A death by signal, as a shell or Docker would give it.
        return 128 - status if status < 0 else status

    def clear_leftovers(self) -> int:
        return clear_host_leftovers()


class _Process:
    def __init__(self, process: HostProcess, cleanup: ExitStack) -> None:
        self._process, self._cleanup = process, cleanup

    def read(self, seconds: float) -> bytes | None:
        return self._process.read(seconds)

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def wait(self) -> Exit:
        return Exit(self._process.wait())

    def stop(self) -> None:
        self._cleanup.close()
