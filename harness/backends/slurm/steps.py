"""The steps of a Slurm job: one on each node, which runs the node server there."""

import contextlib
import os
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from harness.agent.layout import VISIBLE_GPUS_VARIABLE, visible_gpus
from harness.backends.cluster.allocation import (
    QUIET_SECONDS,
    SILENCE_SECONDS,
    ClusterAllocation,
    server_arguments,
)
from harness.backends.cluster.backend import QueueWait
from harness.backends.protocol import Node, NodeLost
from harness.backends.server import ServerClient
from harness.backends.slurm.cells import StepCommand
from harness.backends.slurm.commands import Commands, Refusal
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable
from harness.util.text import count_of, name_nodes

# A node server's stdin closes when we die. This is for when our whole host does.
_SERVER_TIMEOUT_SECONDS = 120
_START_TIMEOUT_SECONDS = 30 * 60
# After one step has ended, Slurm gets this long to end the others and to note why.
_SETTLE_SECONDS = 2
_NODE_FAILURE = re.compile(r"node failure|DUE TO PREEMPTION|Communication connection", re.I)
_NOT_FOUND = re.compile(r"No such file|not found|unrecognized option|pyxis")
_ADVICE = {"TIMEOUT": ". Raise `time_limit_minutes` under [slurm]"}


def srun_options(job: str, node: str, gpu_options: Sequence[str]) -> list[str]:
    """A step takes all that the job has on its node. The launcher sets up MPI, so srun does not."""
    return [
        *(f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap"),
        # A site may bind each task to one core, and this one is the parent of all the ranks.
        *("--whole", "--cpu-bind=none"),
        *("--mpi=none", "--chdir=/", "--job-name=harness"),
        *gpu_options,
    ]


class _Step:
    """One `srun`, from its start until `end`. Two threads carry its link and read its stderr."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        self.server = ServerClient()
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            argv, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._carry, self._listen)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def has_ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        # At SIGTERM, srun has its step killed.
        for stop in (self._process.terminate, self._process.kill):
            with contextlib.suppress(subprocess.TimeoutExpired):
                stop()
                self._process.wait(0.2)

    def _carry(self) -> None:
        stdin = self._process.stdin
        stdout = self._process.stdout
        assert stdin
        assert stdout

        def write(data: bytes) -> None:
            with contextlib.suppress(ValueError):
                stdin.write(data)
                stdin.flush()

        with stdout, contextlib.suppress(OSError), stdin:
            self.server.link.carry(
                partial(os.read, stdout.fileno(), 1 << 16), write, self.server.note_output
            )

    def _listen(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                self.server.note_output(line)


class Steps:
    """The steps of one allocation, which run while `started` is entered.

    Afterwards, `lost` names the nodes that died, so that they are not used again.
    """

    def __init__(
        self, commands: Commands, job: str, step_command: StepCommand, scratch: str, cancel: Cancel
    ) -> None:
        self._commands = commands
        self._job = job
        self._step_command = step_command
        self._cancel = cancel
        self._home = os.path.join(scratch, f"h{secrets.token_hex(4)}")
        self._steps: dict[str, _Step] = {}
        self.lost: Sequence[str] = ()

    @contextlib.contextmanager
    def started(
        self, nodes: Sequence[str], gpus: int, gpu_options: Sequence[str], wait: QueueWait
    ) -> Iterator[ClusterAllocation]:
        """Each node needs `gpus`, and its step asks for them with `gpu_options`."""
        step_command = self._step_command
        srun = self._commands.path("srun")
        program = [*step_command.argv, *server_arguments(self._home, _SERVER_TIMEOUT_SECONDS, True)]
        hidden = {} if gpus else {VISIBLE_GPUS_VARIABLE: ""}

        def variables(given: Mapping[str, str]) -> dict[str, str]:
            wanted = dict(step_command.variables(given))
            # Only Slurm knows which of a node's GPUs are the job's.
            wanted.pop(VISIBLE_GPUS_VARIABLE, None)
            return wanted | hidden

        try:
            for node in nodes:
                argv = [srun, *srun_options(self._job, node, gpu_options), *program]
                self._steps[node] = _Step(argv, step_command.environment)
            addresses = self._commands.addresses(nodes)
            self._await_servers(wait)
            self._check_gpus(gpus)
            servers = {
                Node(name=node, address=addresses[node]): step.server
                for node, step in self._steps.items()
            }
            with ClusterAllocation(
                servers,
                0,
                self._cancel,
                variables,
                step_command.links,
                step_command.cell,
                step_command.is_a_container,
            ) as allocation:
                allocation.watch(self._find_loss)
                yield allocation
        finally:
            for step in self._steps.values():
                step.server.link.send("quit")
            deadline = time.monotonic() + (0.8 if self._cancel.requested else 10)
            for step in self._steps.values():
                step.end(0 if step.server.silence > QUIET_SECONDS else deadline)

    def _await_servers(self, wait: QueueWait) -> None:
        deadline = wait.seconds + _START_TIMEOUT_SECONDS
        while True:
            missing = [node for node, step in self._steps.items() if not step.server.has_greeted()]
            if not missing:
                return
            ended = [node for node in missing if self._steps[node].has_ended]
            output = self._steps[(ended or missing)[0]].server.last_output
            if ended or wait.seconds > deadline:
                raise self._start_error(missing, output)
            detail = f" ({output})" if output else ""
            wait.pause(f"Slurm job {self._job} is starting{detail}", 0.02)

    def _check_gpus(self, needed: int) -> None:
        """Ranks that had to share a GPU would fail in NCCL, for no fault of the tests."""
        for node, step in self._steps.items():
            given = len(visible_gpus(step.server.gpu_variables))
            # Slurm lists them only where it knows their device files.
            if 0 < given < needed:
                raise Unavailable(
                    f"it needs {count_of(needed, 'GPU')} on {node}, and Slurm gave it {given}. "
                    "Take the GPUs out of `options` under [slurm], or lower the suite's `gpus`"
                )

    def _start_error(self, nodes: list[str], output: str) -> InfrastructureError:
        if _NODE_FAILURE.search(output):
            self.lost = nodes
            return NodeLost(f"Lost {name_nodes(nodes)}: {output}")
        advice = f". {self._step_command.advice}" if _NOT_FOUND.search(output) else ""
        return InfrastructureError(
            f"Slurm job {self._job} cannot start on {name_nodes(nodes)}: {output}{advice}"
        )

    def _find_loss(self) -> str | None:
        steps = self._steps
        if not any(s.has_ended or s.server.silence > SILENCE_SECONDS for s in steps.values()):
            return None
        time.sleep(_SETTLE_SECONDS)
        # When a node dies, Slurm ends the steps on the others too. The dead one fell silent first.
        longest = max(step.server.silence for step in steps.values())
        threshold = max(longest - QUIET_SECONDS, _SETTLE_SECONDS)
        silent = [node for node, step in steps.items() if step.server.silence > threshold]
        ended = [node for node, step in steps.items() if step.has_ended]
        self.lost = silent or ended
        if not self.lost:
            return None
        why = steps[self.lost[0]].server.last_output or f"no word from there for {longest:.0f} s"
        return f"Lost {name_nodes(self.lost)}: {why.rstrip('.')}{self._job_state()}"

    def _job_state(self) -> str:
        with contextlib.suppress(Refusal):
            if found := self._commands.state_of(self._job):
                return f". Slurm job {self._job} is {found.state}{_ADVICE.get(found.state, '')}"
        return ""
