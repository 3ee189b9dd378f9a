"""Run the agent in a job's allocation, and turn its output back into events."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.agent import layout
from harness.agent.protocol import Output, Stamped, from_line
from harness.agent.spec import AttemptSpec
from harness.backends.protocol import Allocation, Command, Exit, Handle
from harness.config.cell import Cell
from harness.config.suite import Suite
from harness.util.concurrency import Cancel
from harness.util.processes import LineSplitter, relay

# The agent's programs, by their modules.
SUPERVISOR, PROBE, COMBINE = "supervisor", "probes.probe", "combine"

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
        self._handle: Handle | None = None

    def answer(self, line: str) -> None:
        """Send the user's line to the program that is running."""
        assert self._handle
        self._handle.write(f"{json.dumps(line)}\n".encode())

    def run(
        self,
        program: str,
        spec: AttemptSpec,
        on_event: Callable[[Stamped], None],
        more_files: Mapping[str, Path] | None = None,
        kept_by: ExitStack | None = None,
    ) -> Exit:
        """Until `kept_by` closes, later programs start from the files that this one leaves."""
        argv = ["sh", "-c", _PYTHON, "sh", f"{layout.AGENT_FOLDER}/__main__.py", program]
        # The empty pytest.ini ends pytest's search before it leaves our folder.
        own = {layout.SPEC_FILE: spec.dumps().encode(), "pytest.ini": b"[pytest]\n"}
        files = {**self._base.files, **_agent_files(), **own, **(more_files or {})}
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
        command = replace(self._base, argv=argv, files=files)
        handle = self._handle = self._allocation.start(node, command)
        try:
            relay(handle.read, lines.feed, self._cancel, None if spec.pdb else silence)
            lines.close()
            ending = handle.wait()
            if kept_by is not None:
                snapshot = kept_by.enter_context(handle.snapshot())
                self._base = replace(self._base, files={}, snapshot=snapshot)
            return ending
        finally:
            handle.stop()


@cache
def _agent_files() -> dict[str, bytes]:
    home = Path(layout.__file__).parent
    return {
        f"{layout.AGENT_FOLDER}/{file.relative_to(home)}": file.read_bytes()
        for file in home.rglob("*.py")
    }
