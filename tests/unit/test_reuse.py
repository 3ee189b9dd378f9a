"""What --reuse keeps, and that a change to each kind of input defeats it. No process starts."""

import os
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from support.project import Project

from harness.app.context import open_context
from harness.app.planning import plan_for
from harness.app.sharding import with_times_and_shard
from harness.builders.host import HostBuilder
from harness.builders.protocol import BuildRequest, Prepared
from harness.builders.virtualenv.builder import VenvBuilder
from harness.execution import inputs
from harness.execution.cells import Cells
from harness.execution.reuse import Reuse
from harness.pins.floating import floating_pins
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results import model, outcomes
from harness.util.errors import ConfigError

PASSED = model.JobResult(
    "cell", "suite", "passed", started=1, inputs="i", parts=(model.Part(1, "finished", inputs="i"),)
)


class Agent(Project):
    """A machine whose builder computes real keys, and only pretends to build."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, folder / "cache")
        self.patch, self.identity, self.is_built, self.gpus = monkeypatch, "built", True, {}
        self.request = RunRequest(runtime="venv", reuse=True, reuse_store=self.root / "store")
        self.suite("def test_it(): pass", ranks=2)
        self.write("data.txt", "1")
        self.write("../library/pyproject.toml", '[project]\nname = "horovod"\nversion = "1"\n')
        monkeypatch.chdir(self.root)
        monkeypatch.setenv("HARNESS_CACHE", str(folder / "cache"))
        monkeypatch.setattr(VenvBuilder, "is_built", lambda *_: self.is_built)
        monkeypatch.setattr(VenvBuilder, "prepare", lambda *given: self._prepare(*given))

    def _prepare(self, builder, request):
        assert self.is_built
        return Prepared(
            request.cell, builder.key(request.cell, request.packages), "", True, self.identity
        )

    def ask(self, **changes):
        self.request = replace(self.request, **changes)

    def select(self, **changes):
        self.request = self.request.selecting(**changes)

    def set(self, **keys):
        self.config["suites"]["suite"].update(keys)

    @contextmanager
    def running(self):
        self.save()
        plan = with_times_and_shard(plan_for(self.request), self.request)
        with open_context(plan, self.request, Console()) as context:
            for name, value in self.gpus.items():
                self.patch.setattr(type(context.backend), name, value)
            yield Reuse(context, Cells(context, print), print), plan.jobs[0]

    def finish_with(self, result):
        with self.running() as (reuse, job):
            reuse.find(job)
            reuse.learn(job, result)

    def reuses(self):
        with self.running() as (reuse, job):
            return bool(reuse.find(job))


@pytest.fixture
def agent(tmp_path, monkeypatch):
    return Agent(tmp_path, monkeypatch)


CHANGES = {
    "a test": lambda a: a.write("test_suite.py", "def test_it(): assert 0"),
    "a data file": lambda a: a.write("data.txt", "2"),
    "a new file": lambda a: a.write("conftest.py", ""),
    "a removed file": lambda a: (a.root / "data.txt").unlink(),
    "a file's mode": lambda a: (a.root / "data.txt").chmod(0o755),
    "a pin": lambda a: a.cell("cell", {"NUMPY_PACKAGE": "numpy==1.26.4"}),
    "what was built": lambda a: setattr(a, "identity", "rebuilt"),
    "the cell's variables": lambda a: a.cell("cell", environment={"A": "1"}),
    "the container": lambda a: a.cell("cell", shm_size="1g"),
    "the suite": lambda a: a.set(timeout=1),
    "its requirements": lambda a: a.set(requirements=["six==1.16.0"]),
    "its launcher": lambda a: a.set(launcher="gloo"),
    "an expectation": lambda a: a.expect(message="boom"),
    "--env": lambda a: a.select(env=("A=1",)),
    "--ranks": lambda a: a.select(ranks=3),
    "--nodes": lambda a: a.select(nodes=2),
    "--runtime": lambda a: a.patch.setattr(VenvBuilder, "runtime", "other"),
    "the harness": lambda a: a.patch.setattr(inputs, "_own_version", lambda: "newer"),
    "the processor": lambda a: a.patch.setattr("platform.machine", lambda: "other"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_each_kind_of_input_defeats_reuse(agent, change):
    agent.finish_with(PASSED)
    assert agent.reuses()
    CHANGES[change](agent)
    assert not agent.reuses()


def with_a_source(agent):
    agent.add("sources", "other", path="cell")
    agent.write("../checkout/test_suite.py", "")
    agent.set(source="other")
    agent.ask(sources=(("other", Path("../checkout")),))


def with_a_package(agent):
    agent.cell("cell", {"HOROVOD_PACKAGE": "horovod==0.28.1"})
    agent.ask(packages=(("horovod", Path("../library")),))


def with_gpus(agent):
    agent.cell("cell", runtime="nvidia")
    agent.gpus = {"gpu_models": ["A100"], "gpu_driver": "550"}


@pytest.mark.parametrize(
    ("arrange", "change"),
    [
        (lambda a: a.set(files=[]), lambda a: a.write("cell/install.sh", "true")),
        (with_a_source, lambda a: a.write("../checkout/test_suite.py", "1")),
        (with_a_package, lambda a: a.write("../library/code.py", "1")),
        (with_gpus, lambda a: a.gpus.update(gpu_models=["H100"])),
        (with_gpus, lambda a: a.gpus.update(gpu_driver="560")),
    ],
    ids=["the install script", "--source", "--package", "the GPU", "the driver"],
)
def test_a_change_to_an_input_outside_the_project_s_files_defeats_reuse(agent, arrange, change):
    arrange(agent)
    agent.finish_with(PASSED)
    assert agent.reuses()
    change(agent)
    assert not agent.reuses()


def test_on_the_host_an_edit_deep_in_an_importable_package_is_a_change(agent):
    def identity():
        builder = HostBuilder({**os.environ, "PYTHONPATH": str(agent.root)})
        return builder.prepare(BuildRequest(cell, (), None)).identity

    agent.write("package/__init__.py", "")
    edited = agent.write("package/inner/__init__.py", "")
    agent.save()
    cell = plan_for(agent.request).cells[0]
    before = identity()
    os.utime(edited, (1, 1))
    assert identity() != before


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a: a.cell("cell", volumes=["./data.txt:/data.txt:ro"]),
        lambda a: a.cell("cell", {"TENSORFLOW_PACKAGE": "tf-nightly"}),
        lambda a: a.set(requirements=["six>=1"]),
        lambda a: a.select(keyword="it"),
        lambda a: a.select(markers="slow"),
        lambda a: a.ask(shard=(1, 2)),
        lambda a: a.ask(reuse=False),
        lambda a: (with_gpus(a), a.gpus.update(gpu_models=[])),
    ],
)
def test_some_jobs_are_never_reused(agent, arrange):
    arrange(agent)
    agent.finish_with(PASSED)
    assert not agent.reuses()


@pytest.mark.parametrize(
    "result",
    [
        replace(PASSED, status="unfinished", tests=(outcomes.Test("t", "failed"),)),
        replace(PASSED, tests=(outcomes.Test("t", "flaky"),)),
    ],
)
def test_a_failure_with_the_same_inputs_ends_reuse_even_in_a_narrower_run_without_it(agent, result):
    agent.finish_with(PASSED)
    whole = agent.request
    agent.request = replace(whole, reuse=False).selecting(keyword="it")
    agent.finish_with(result)
    agent.request = whole
    assert not agent.reuses()


@pytest.mark.parametrize("status", ["failed", "unfinished", "infrastructure", "not-run"])
def test_only_a_pass_is_kept(agent, status):
    agent.finish_with(replace(PASSED, status=status))
    assert not agent.reuses()


def test_a_pass_is_not_kept_if_a_file_was_edited_while_it_ran(agent):
    with agent.running() as (reuse, job):
        reuse.find(job)
        agent.write("data.txt", "2")
        reuse.learn(job, PASSED)
    assert not agent.reuses()
    agent.write("data.txt", "1")
    assert not agent.reuses()


def test_another_agent_reuses_without_building_unless_the_entry_is_damaged(agent):
    agent.finish_with(PASSED)
    agent.is_built = False
    agent.add("suites", "unrelated", command="true")
    assert agent.reuses()
    (record,) = agent.root.glob("store/*/pass.json")
    record.write_bytes(record.read_bytes()[:-9])
    assert not agent.reuses()


def test_an_old_pass_is_not_reused_though_nothing_newer_was_stored(agent):
    agent.finish_with(PASSED)
    (entry,) = (agent.root / "store").glob("pass-*")
    for days, is_reused in ((29, True), (31, False)):
        os.utime(entry, (time.time() - days * 86400,) * 2)
        assert agent.reuses() == is_reused


def test_a_folder_with_other_files_is_no_store(agent):
    agent.ask(reuse_store=Path("cell"))
    with pytest.raises(ConfigError, match="holds other files"):
        agent.reuses()


def test_an_image_floats_unless_it_has_a_version_or_a_digest(agent):
    agent.save()
    floating = ["ubuntu", "host:5000/a", "a:latest-gpu", "a:nightly"]
    images = [*floating, "ubuntu:22.04", "a:latest@sha256:0", "host:5000/a:1"]
    assert floating_pins(plan_for(agent.request).cells[0], ["six==1.16.0"], images) == floating


@pytest.mark.parametrize("strict", [True, False])
def test_known_failures_count_as_a_pass_only_if_they_always_happen(agent, strict):
    rules = model.Rules(expected=(model.Expected("a fault", ("boom",), strict=strict),))
    agent.finish_with(replace(PASSED, status="known", rules=rules))
    assert agent.reuses() == strict
