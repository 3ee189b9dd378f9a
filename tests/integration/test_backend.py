"""The local backend, through the interface that every backend offers."""

from functools import partial

import pytest

from harness.app.context import open_context
from harness.app.planning import open_project
from harness.backends.protocol import Command, Resources
from harness.builders.protocol import BuildRequest
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest
from harness.reports.console import Console


@pytest.fixture
def allocation(anywhere, monkeypatch):
    anywhere.suite("def test_a(): pass")
    assert anywhere.harness("build").status == 0
    for name, value in anywhere.environment.items():
        monkeypatch.setenv(name, value)
    request = RunRequest(config=anywhere.root / "harness.toml", runtime=anywhere.runtime)
    plan = make_plan(open_project(request), request.selection)
    with open_context(plan, request, Console()) as context:
        prepared = context.builder.prepare(BuildRequest(plan.jobs[0].cell, (), turn=pytest.fail))
        with context.backend.allocate(prepared, Resources(half_cores=1)) as allocation:
            yield allocation
    assert anywhere.leftovers() == []


def test_an_allocation_runs_one_command_after_another_and_talks_to_each(allocation):
    (node,) = allocation.nodes
    argv = ["sh", "-c", 'read line; echo "$line $(cat file) $NAME"; exit 4']
    for word in (b"first", b"second"):
        handle = allocation.start(node, Command(argv, {"file": b"copied"}, {"NAME": "set"}))
        try:
            handle.write(word + b"\n")
            output = b"".join(filter(None, iter(partial(handle.read, 1), b"")))
            assert (output, handle.wait().status) == (word + b" copied set\n", 4)
        finally:
            handle.stop()
