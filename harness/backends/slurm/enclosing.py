"""The allocation that the harness itself runs in, under `salloc` or `sbatch`."""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property

from harness.backends.cluster.backend import QueueWait
from harness.backends.slurm.commands import Commands
from harness.backends.slurm.partitions import gpus_in
from harness.util.errors import InfrastructureError
from harness.util.text import count_of

_NODES_AND_GRES = re.compile(r"^\s*Nodes=(\S+) .*\bGRES=(\S*)", re.MULTILINE)


class Enclosing:
    """Lends its whole nodes to one job after another, for as long as the backend lives."""

    def __init__(self, commands: Commands, job: str) -> None:
        self.job = job
        self._commands = commands
        self._taken: set[str] = set()
        self._lost: set[str] = set()
        self._mutex = threading.Lock()

    @cached_property
    def gpus_by_node(self) -> dict[str, int]:
        found = self._commands.state_of(self.job)
        if not (found and found.state == "RUNNING"):
            raise InfrastructureError(
                f"SLURM_JOB_ID names job {self.job}, which is not running. Unset it"
            )
        gpus = dict.fromkeys(self._commands.host_names(found.nodes), 0)
        details = self._commands.run("scontrol", "--details", "show", "job", self.job)
        for nodes, gres in _NODES_AND_GRES.findall(details):
            if count := gpus_in(gres):
                gpus |= dict.fromkeys(self._commands.host_names(nodes), count)
        return gpus

    def why_too_small(self, count: int, gpus: int) -> str | None:
        found = len(self._having(gpus))
        if found >= count:
            return None
        needs = count_of(count, "node")
        if gpus:
            needs += f" with {count_of(gpus, 'GPU')}"
        return (
            f"it needs {needs}, and Slurm job {self.job} has {found or 'none'}. "
            "Allocate more, or unset SLURM_JOB_ID"
        )

    @contextlib.contextmanager
    def share(self, count: int, gpus: int, wait: QueueWait) -> Iterator[tuple[str, list[str]]]:
        """Take whole nodes, all at once, so that two jobs never each hold half."""
        while True:
            with self._mutex:
                alive = [node for node in self._having(gpus) if node not in self._lost]
                if len(alive) < count:
                    raise InfrastructureError(f"Slurm job {self.job} has too few nodes left")
                nodes = [node for node in alive if node not in self._taken][:count]
                if len(nodes) == count:
                    self._taken.update(nodes)
                    break
            wait.pause(f"other jobs have the nodes of Slurm job {self.job}", 0.1)
        try:
            yield self.job, nodes
        finally:
            with self._mutex:
                self._taken.difference_update(nodes)

    def lose(self, nodes: Iterable[str]) -> None:
        with self._mutex:
            self._lost.update(nodes)

    def _having(self, gpus: int) -> list[str]:
        return [node for node, count in self.gpus_by_node.items() if count >= gpus]
