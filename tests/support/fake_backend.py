"""A backend and a builder that start no process, so that the real run loop runs in milliseconds.

A *player* takes the place of the agent. It is given a `Call`, and yields the events of that
program: recorded ones, or made-up ones. It may raise NodeLost, or end without `Ended`.
"""

import json
from collections.abc import Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.agent import layout
from harness.agent.encoding import to_line
from harness.agent.orders import End, order_to_line
from harness.agent.protocol import Stamped
from harness.agent.spec import AttemptSpec, CombineSpec, HardwareSpec, ProbeSpec, Spec
from harness.app import context as app_context
from harness.backends.local.machine import GpuInventory, Machine
from harness.backends.protocol import Exit, Node, Resources
from harness.builders.protocol import Builder, Prepared
from harness.config.cell import Cell
from harness.execution.context import Context
from harness.plan.request import RunRequest
from harness.util.cache import digest

SPECS = {spec.program: spec for spec in (AttemptSpec, CombineSpec, HardwareSpec, ProbeSpec)}


@dataclass(frozen=True)
class Call:
    """One start of one of the agent's programs."""

    program: str
    spec: Spec
    job: str
    cell: Cell
    # What the harness was asked, after --failed has added to it.
    request: RunRequest
    environment: Mapping[str, str]
    files: Mapping[str, Path | bytes]
    cancel: object

    def copied(self, name):
        return self.files[f"{layout.TESTS_FOLDER}/{name}"].read_text()


class FakeMachine:
    """What lasts from one command to the next. A test replaces the methods that it cares about."""

    def __init__(self, player=None):
        self.built = set()
        self.calls = []
        if player:
            self.play = player

    def play(self, call):
        raise NotImplementedError

    def why_not_runnable(self, job, request):
        return None

    def recipe(self, cell):
        """Return what a build reads besides the cell's args."""
        return ""

    def build(self, cell, log):
        """Raise BuildError to fail."""

    def allocate(self, job):
        """Raise NodeLost to fail."""

    def install(self, monkeypatch, in_order=True):
        """Put this machine under every command. With `in_order`, one job runs after another."""
        machine = Machine(2, 8 << 30, GpuInventory())
        monkeypatch.setattr(app_context, "inspect_machine", lambda _: machine)
        monkeypatch.setattr(app_context, "choose_runtime", self._choose_runtime)
        if in_order:
            inline = partial(Context, in_background=lambda _name, work: work())
            monkeypatch.setattr(app_context, "Context", inline)

    def _choose_runtime(self, request, _project, _machine, cancel):
        runtime = "venv" if request.runtime == "auto" else request.runtime
        return FakeBuilder(self, runtime), FakeBackend(self, request, cancel), "as a fake"


class FakeBuilder(Builder):
    def __init__(self, machine, runtime):
        self._machine = machine
        self.runtime = runtime

    def why_not_runnable(self, cell):
        return None

    def key(self, cell, packages):
        recipe = self._machine.recipe(cell)
        return digest(self.runtime, dict(cell.args), recipe, [one.digest for one in packages])

    def is_built(self, cell, packages):
        return self.key(cell, packages) in self._machine.built

    def prepare(self, request):
        key = self.key(request.cell, request.packages)
        is_cached = key in self._machine.built
        if not is_cached:
            with request.turn() as log:
                self._machine.build(request.cell, log)
            self._machine.built.add(key)
        return Prepared(request.cell, key, "nowhere", is_cached, key)


class FakeBackend:
    gpu_driver = None
    gpu_models = ("Stand-in",)

    def __init__(self, machine, request, cancel):
        self.machine = machine
        self.request = request
        self.cancel = cancel
        self.name = request.cluster or "local"
        self.shares_this_machine = not request.cluster

    def why_not_runnable(self, job):
        return self.machine.why_not_runnable(job, self.request)

    def checks(self):
        return ()

    def why_never(self, prepared, resources):
        return None

    def why_no_room(self, prepared, resources):
        return None

    def warnings(self, job):
        return []

    def resources_for(self, jobs):
        return [Resources(name=job.name) for job in jobs]

    def batch(self):
        return nullcontext()

    @contextmanager
    def allocate(self, prepared, resources, on_wait=None):
        self.cancel.check()
        self.machine.allocate(resources.name)
        yield _Allocation(self, prepared.cell, resources.name)

    def clear_leftovers(self):
        return 0


class _Allocation:
    nodes = (Node(name="node"),)
    reconnect_seconds = 0

    def __init__(self, backend, cell, job):
        self._backend = backend
        self._cell = cell
        self._job = job

    def open_session(self, node, command):
        raise NotImplementedError("A warm start needs real processes")

    def start(self, node, command):
        given = json.loads(command.files[layout.SPEC_FILE])
        spec = SPECS[command.argv[-1]].from_dict(given)
        backend = self._backend
        call = Call(
            command.argv[-1],
            spec,
            self._job,
            self._cell,
            backend.request,
            command.environment,
            command.files,
            backend.cancel,
        )
        backend.machine.calls.append(call)
        return _Handle(backend.machine.play(call))


class _Handle:
    """Asks for each event only when the one before has been taken in."""

    def __init__(self, events):
        self._events = iter(events)

    def read(self, seconds):
        event = next(self._events, None)
        if event is None:
            return b""
        return to_line(event if isinstance(event, Stamped) else Stamped(event, 0, 0)).encode()

    def write(self, data):
        if data.decode() == order_to_line(End()):
            self._events = iter(())

    def wait(self):
        return Exit(0)

    def snapshot(self):
        return nullcontext("snapshot")

    def stop(self):
        pass
