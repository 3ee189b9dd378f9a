"""Run the agent in a job's allocation, and turn its output back into events."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from harness.agent import layout
from harness.agent.orders import Answer, order_to_line
from harness.agent.spec import AttemptSpec, Spec
from harness.backends.protocol import Allocation, Command, Exit, Files, Handle
from harness.config.cell import Cell
from harness.config.suite import Suite
from harness.execution.intake import Intake
from harness.execution.streams import OnEvent, follow_nodes, follow_one
from harness.execution.warm_starts import WarmStarts, program_argv
from harness.util.concurrency import Cancel

_SILENCE_MARGIN_SECONDS = 120
_NODES_AT_ONCE = 16


def command_in(
    cell: Cell, suite: Suite | None, files: Mapping[str, Path], argv: Sequence[str] = ()
) -> Command:
    """Make a command that has a suite's files and variables, on top of the cell's."""
    tests = {f"{layout.TESTS_FOLDER}/{name}": path for name, path in files.items()}
    environment = {**cell.environment, **(suite.env if suite else {})}
    if environment.get("TMPDIR"):
        environment[layout.OWN_TMPDIR_VARIABLE] = "1"
    return Command(argv, tests, environment, isolated=bool(suite and suite.isolated))


class AgentClient:
    """Runs the agent's programs in one job's allocation, one at a time.

    Each gets the files and variables of `base`, and after a `setup` the files which that has left.
    When a node is lost, the job calls `move_to` with its new allocation.
    """

    def __init__(
        self,
        allocation: Allocation,
        base: Command,
        cancel: Cancel,
        warm_starts: WarmStarts | None = None,
    ) -> None:
        self.warm_starts = warm_starts
        self._base = base
        self._tests = {name: file for name, file in base.files.items() if isinstance(file, Path)}
        self._cancel = cancel
        self._handles: dict[int, Handle] = {}
        self.move_to(allocation)

    @property
    def node_names(self) -> list[str]:
        return [node.name for node in self._allocation.nodes]

    def move_to(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._snapshots: dict[int, str] = {}

    def answer(self, node: int, line: str) -> None:
        """Send the user's line to the attempt that is running."""
        self._handles[node].write(order_to_line(Answer(line)).encode())

    def run_attempt(
        self, spec: AttemptSpec, on_event: OnEvent, kept_by: ExitStack | None = None
    ) -> tuple[int, Exit]:
        """Run the supervisor on all the spec's nodes. Return how it ended, and on which node.

        Until `kept_by` closes, later programs start from the files that this one leaves.
        """
        spec = replace(spec, addresses=[node.address for node in self._allocation.nodes])
        handles: dict[int, Handle] = {}
        self._handles = handles

        def start(node: int) -> None:
            # Only tests are worth an import.
            may_preload = spec.setup_of is None
            handles[node] = self._start(replace(spec, node=node), node, {}, may_preload)

        intake = Intake(on_event)
        try:
            _for_each(start, range(len(spec.nodes)))
            node, ending = self._follow(spec, intake.feed)
            if kept_by is not None and not ending.status:
                for number, handle in handles.items():
                    self._snapshots[number] = kept_by.enter_context(handle.snapshot())
            return node, ending
        finally:
            _for_each(lambda number: handles[number].stop(), list(handles))
            intake.flush()

    def run_program(
        self, spec: Spec, node: int, on_event: OnEvent, seconds: float, files: Files | None = None
    ) -> None:
        """Run a program that starts no tests. It may be silent for `seconds`, and a margin."""
        intake = Intake(on_event)
        handle = self._start(spec, node, files or {}, may_preload=False)
        try:
            follow_one(handle, intake.feed, self._cancel, self._silence(seconds), has_files=False)
        finally:
            handle.stop()
            intake.flush()

    def _start(self, spec: Spec, number: int, more_files: Files, may_preload: bool) -> Handle:
        self._cancel.check()
        node = self._allocation.nodes[number]
        files: Files = {**spec.as_files(), **more_files}
        command = self._command(spec.program, number, files)
        if self.warm_starts:
            tests = {} if command.snapshot else self._tests
            open_session = partial(self._allocation.open_session, node, command)
            handle = self.warm_starts.start(
                number, spec.program, files, tests, open_session if may_preload else None
            )
            if handle:
                return handle
        return self._allocation.start(node, command)

    def _follow(self, spec: AttemptSpec, on_event: OnEvent) -> tuple[int, Exit]:
        handles = [self._handles[node] for node in range(len(spec.nodes))]
        if spec.is_across_nodes:
            reconnect_seconds = self._allocation.reconnect_seconds
            return follow_nodes(handles, spec, on_event, self._cancel, reconnect_seconds)
        # The coordinator enforces the timeouts. This only catches an agent that is itself frozen.
        limit = self._silence(spec.timeout + spec.startup_timeout + spec.grace)
        max_silence = None if spec.pdb else limit
        return 0, follow_one(handles[0], on_event, self._cancel, max_silence, has_files=True)

    def _silence(self, seconds: float) -> float:
        return seconds + _SILENCE_MARGIN_SECONDS + self._allocation.reconnect_seconds

    def _command(self, program: str, node: int, program_files: Files) -> Command:
        snapshot = self._snapshots.get(node)
        tests = {} if snapshot else self._tests
        # The empty pytest.ini ends pytest's search before it leaves our folder.
        files = {**tests, **_agent_files(), "pytest.ini": b"[pytest]\n", **program_files}
        return replace(self._base, argv=program_argv(program), files=files, snapshot=snapshot)


def _for_each(work: Callable[[int], None], nodes: Sequence[int]) -> None:
    if len(nodes) == 1:
        work(nodes[0])
        return
    with ThreadPoolExecutor(_NODES_AT_ONCE) as threads:
        # Not `map`, which would drop the remaining nodes at the first error.
        futures = [threads.submit(work, node) for node in nodes]
    for future in futures:
        future.result()


@cache
def _agent_files() -> dict[str, bytes]:
    home = Path(layout.__file__).parent
    return {
        f"{layout.AGENT_FOLDER}/{file.relative_to(home)}": file.read_bytes()
        for file in home.rglob("*.py")
    }
