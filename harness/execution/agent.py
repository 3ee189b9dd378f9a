"""Run the agent in a job's allocation, and turn its output back into events."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.agent import layout
from harness.agent.protocol import Output, Stamped, from_line
from harness.agent.spec import AttemptSpec
from harness.backends.protocol import Allocation, Command, Exit
from harness.config.cell import Cell
from harness.config.suite import Suite
from harness.util.concurrency import Cancel
from harness.util.processes import LineSplitter, relay

# The agent's programs, by their modules.
SUPERVISOR, PROBE = "supervisor", "probes.probe"

_PYTHON = """\
python=$(command -v python || command -v python3) || {
    echo "python: command not found. A cell needs Python 3.8 or later." >&2
    exit 127
}
exec "$python" "$@"
"""
# The list of a large suite's tests is one event.
_MAX_EVENT_BYTES = 64 << 20
_SILENCE_MARGIN_SECONDS = 120


def command_in(
    cell: Cell, suite: Suite | None, files: Mapping[str, Path], argv: Sequence[str] = ()
) -> Command:
    """Make a command that has a suite's files and variables, on top of the cell's."""
    tests = {f"{layout.TESTS_FOLDER}/{name}": path for name, path in files.items()}
    environment = {**cell.environment, **(suite.env if suite else {})}
    return Command(argv, tests, environment, isolated=bool(suite and suite.isolated))


class Agent:
    def __init__(self, allocation: Allocation, base: Command, cancel: Cancel) -> None:
        """Each of the agent's programs gets the files and variables of `base`."""
        self._allocation, self._base, self._cancel = allocation, base, cancel

    def run(self, program: str, spec: AttemptSpec, on_event: Callable[[Stamped], None]) -> Exit:
        argv = ["sh", "-c", _PYTHON, "sh", f"{layout.AGENT_FOLDER}/__main__.py", program]
        # The empty pytest.ini ends pytest's search before it leaves our folder.
        own = {layout.SPEC_FILE: spec.dumps().encode(), "pytest.ini": b"[pytest]\n"}
        files = {**self._base.files, **_agent_files(), **own}
        # The coordinator enforces the timeouts. This only catches an agent that is itself frozen.
        silence = spec.timeout + spec.startup_timeout + spec.grace + _SILENCE_MARGIN_SECONDS
        time = 0.0

        def on_line(line: str) -> None:
            nonlocal time
            stamped = from_line(line) or Stamped(Output(None, f"{line}\n"), 0, time)
            time = stamped.time
            on_event(stamped)

        lines = LineSplitter(on_line, _MAX_EVENT_BYTES)
        (node,) = self._allocation.nodes
        self._cancel.check()
        handle = self._allocation.start(node, replace(self._base, argv=argv, files=files))
        try:
            relay(handle.read, lines.feed, self._cancel, silence)
            lines.close()
            return handle.wait()
        finally:
            handle.stop()


@cache
def _agent_files() -> dict[str, bytes]:
    home = Path(layout.__file__).parent
    return {
        f"{layout.AGENT_FOLDER}/{file.relative_to(home)}": file.read_bytes()
        for file in home.rglob("*.py")
    }
