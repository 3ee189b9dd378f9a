"""Run the agent in a cell, and turn its output back into events."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from harness.agent import layout
from harness.agent.spec import AttemptSpec
from harness.builders.protocol import Command, Exit, Prepared, Runtime
from harness.util.processes import LineSplitter
from harness.verdicts.journal import Event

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


@dataclass(frozen=True)
class Site:
    """Where, and with what, a job's commands run."""

    runtime: Runtime
    prepared: Prepared
    files: Mapping[str, Path] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    isolated: bool = False

    def command(self, argv: Sequence[str], files: Mapping[str, Path | bytes]) -> Command:
        environment = {
            **self.prepared.cell.environment,
            **self.environment,
            # UUIDs mean the same in and out of a container, and hold in a privileged one.
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
        }
        tests = {f"{layout.TESTS_FOLDER}/{name}": path for name, path in self.files.items()}
        return Command(argv, {**tests, **files}, environment, self.gpus, self.isolated)


def run_agent(site: Site, role: str, spec: AttemptSpec, on_event: Callable[[Event], None]) -> Exit:
    argv = ["sh", "-c", _PYTHON, "sh", f"{layout.AGENT_FOLDER}/__main__.py", role]
    # The empty pytest.ini ends pytest's search before it leaves our folder.
    files = {**_agent_files(), layout.SPEC_FILE: spec.dumps().encode(), "pytest.ini": b"[pytest]\n"}
    # The supervisor enforces the timeouts. This only catches a supervisor that is itself frozen.
    silence = spec.timeout + spec.startup_timeout + spec.grace + _SILENCE_MARGIN_SECONDS
    command = replace(site.command(argv, files), max_silence=silence)
    lines = LineSplitter(lambda line: on_event(_parse(line)), _MAX_EVENT_BYTES)
    ending = site.runtime.run(site.prepared, command, lines.feed)
    lines.close()
    return ending


def _parse(line: str) -> Event:
    _, prefix, payload = line.partition(layout.EVENT_PREFIX + "{")
    try:
        event: Event = json.loads("{" + payload) if prefix else {}
    except ValueError:
        event = {}
    return event if "kind" in event else {"kind": "output", "slot": None, "text": f"{line}\n"}


@cache
def _agent_files() -> dict[str, Path | bytes]:
    home = Path(layout.__file__).parent
    return {
        f"{layout.AGENT_FOLDER}/{file.relative_to(home)}": file.read_bytes()
        for file in home.rglob("*.py")
    }
