"""Report ranks or workers that were bound to fewer cores than their job holds."""

from harness.agent.protocol import Bound, Event
from harness.agent.spec import AttemptSpec
from harness.util.text import count_of, name_nodes

_ADVICE = (
    "That slows the tests and their metrics. Look for CPU binding by the scheduler, the launcher, "
    "a `wrapper` or OMP_PROC_BIND."
)


class Bindings:
    """One is made for each job. Each attempt calls `begin_attempt`, and then `feed`.

    A node counts only if all its ranks or workers are bound, and then by their cores together.
    """

    def __init__(self) -> None:
        # How many cores the job holds on each node.
        self.held = 0
        # The running attempt's processes on each node, and the cores of those that are bound.
        self._processes: dict[str, list[int]] = {}
        self._cores: dict[int, list[int]] = {}
        self._earlier: dict[str, int] = {}

    def begin_attempt(self, spec: AttemptSpec) -> None:
        self._earlier = self._too_few()
        self._cores = {}
        self._processes = {}
        for node, processes in zip(spec.nodes, spec.processes_by_node(), strict=True):
            # An xdist controller runs no test.
            self._processes[node] = [index for index in processes if index < spec.test_processes]

    def feed(self, event: Event) -> None:
        if isinstance(event, Bound):
            self._cores[event.process_index] = event.cores

    def notices(self) -> list[str]:
        too_few = self._too_few()
        if not too_few:
            return []
        cores = count_of(min(too_few.values()), "core")
        return [
            f"On {name_nodes(sorted(too_few))} it had {self.held} cores, but its processes were "
            f"bound to {cores}. {_ADVICE}"
        ]

    def _too_few(self) -> dict[str, int]:
        too_few = dict(self._earlier)
        for node, processes in self._processes.items():
            if not processes or any(index not in self._cores for index in processes):
                continue
            used = set().union(*(self._cores[index] for index in processes))
            # An attempt with fewer ranks than the job may have a core for each.
            if len(used) < min(self.held, len(processes)):
                too_few[node] = len(used)
        return too_few
