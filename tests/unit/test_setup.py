"""Every field of a request, suite, cell and cluster counts in a setup, or is listed as not."""

from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from model.options import VALUES

from harness.config.cell import Build, Cell, Container, Location
from harness.config.clusters import Kubernetes, Slurm
from harness.config.project import Project
from harness.config.settings import Settings
from harness.config.suite import Suite
from harness.execution import inputs
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest, Selection
from harness.results import setup as compared

CELL = Cell("a", Location(Path("compose.yml"), 1))
SUITE = {"source": "up", "paths": ["tests"], "ranks": 2}
# A change for each key that counts.
SUITE_KEYS = {
    "source": "other",
    "paths": ["more"],
    "exclude": ["x"],
    "files": [],
    "project_files": ["x"],
    "requirements": ["six"],
    "setup": "x",
    "cwd": "x",
    "pytest_args": "-x",
    "wrapper": "x",
    "must_print": "x",
    "must_not_print": "x",
    "measure": {"x": "(x)"},
    "verify": "replicas",
    "local_weights": "x",
    "reference_cell": "a",
    "artifacts": "x",
    "artifact_limit": "1MB",
    "launcher": "gloo",
    "isolation": "job",
    "gpus": 1,
    "preload": "x",
    "env": {"A": "1"},
    "services": [{"command": "x", "port": 1}],
    "isolated": True,
    "memory": "1GB",
    "skips": [],
    "timeout": 1,
    "startup_timeout": 1,
    "grace": 1,
    "retries": 1,
    "max_relaunches": 1,
}
OF_OTHER_SUITES = {
    "workers": ({"paths": ["tests"]}, 2),
    "command": ({"command": "x"}, "y"),
    "variants": ({"command": "x"}, {"v": ""}),
    "junit": ({"command": "x"}, "out.xml"),
}
CELL_FIELDS = {
    "args": {"A": "1"},
    "environment": {"A": "1"},
    "gpu": True,
    "is_default": True,
    "image": "other",
    "container": Container(shm_size=1),
}
SLURM_KEYS = {
    "queue_timeout_minutes": 1,
    "partition": "x",
    "gpu_partition": "x",
    "account": "x",
    "constraint": "x",
    "gpu_constraint": "x",
    "gpu_type": "a100",
    "time_limit_minutes": 1,
    "options": ["--qos=x"],
    "containers": "pyxis",
    "scratch": "/x",
}
KUBERNETES_KEYS = {
    "queue_timeout_minutes": 1,
    "context": "x",
    "namespace": "x",
    "node_selector": {"a": "x"},
    "tolerations": [{"key": "x"}],
    "labels": {"a": "x"},
    "gpu_resource": "x",
    "pod_template_patch": {"spec": {"hostIPC": True}},
    "cuda_cache_claim": "x",
    "repair_seconds": 5,
    "reconnect_seconds": 5,
}


def setup_of(request=RunRequest(), suite=SUITE, cell=CELL):  # noqa: B008
    sources = {"up": {"path": "up"}, "other": {"path": "other"}}
    settings = Settings.model_validate({"suites": {"unit": suite}, "sources": sources})
    project = Project(Path.cwd(), settings, (cell,), ())
    (job,) = make_plan(project, request.selection).jobs
    return inputs.setup_of(job, request, project)


def setup_on(cluster, keys):
    settings = Settings.model_validate({"suites": {"unit": {"paths": ["tests"]}}, cluster: keys})
    project = Project(Path.cwd(), settings, (CELL,), ())
    (job,) = make_plan(project, Selection()).jobs
    backend = SimpleNamespace(name=cluster, shares_this_machine=False)
    return inputs.with_machine({}, job, SimpleNamespace(backend=backend, project=project))


def request_with(name):
    value = VALUES[name][0]
    if hasattr(Selection, name):
        return RunRequest().selecting(**{name: value})
    return RunRequest(**{name: value})


@pytest.mark.parametrize("name", sorted(VALUES.keys() - {*inputs.OPTIONS_LEFT_OUT}))
def test_each_option_counts_or_is_left_out(name):
    found = compared.differences(
        setup_of(), setup_of(request_with(name)), compared.CHANGED_BY_A_FIX
    )
    assert f"options {name}" in found


def test_what_is_left_out_is_a_field():
    request = {field.name for record in (RunRequest, Selection) for field in fields(record)}
    assert {*inputs.OPTIONS_LEFT_OUT} <= request


def test_each_key_of_a_suite_counts_or_is_left_out():
    # What `extends` brings counts as the suite's own keys.
    left_out = {*inputs.SUITE_KEYS_LEFT_OUT, "extends"}
    assert {*SUITE_KEYS, *OF_OTHER_SUITES, *left_out} == Suite.model_fields.keys()
    changes = {**{key: (SUITE, value) for key, value in SUITE_KEYS.items()}, **OF_OTHER_SUITES}
    for key, (suite, value) in changes.items():
        before, after = setup_of(suite=suite), setup_of(suite={**suite, key: value})
        assert f"suite {key}" in compared.differences(before, after, compared.UNKNOWN_TO_A_PLAN)
        assert compared.differences(before, after, compared.CHANGED_BY_A_FIX) == []


@pytest.mark.parametrize("key", ["ranks", "nodes"])
def test_a_suite_s_ranks_and_nodes_count_as_the_options_do(key):
    changed = setup_of(suite={**SUITE, "ranks": 4, key: 3})
    assert f"options {key}" in compared.differences(setup_of(), changed, compared.CHANGED_BY_A_FIX)


def test_each_field_of_a_cell_counts_or_is_left_out():
    assert {*CELL_FIELDS, *inputs.CELL_FIELDS_LEFT_OUT} == {field.name for field in fields(Cell)}
    for name, value in CELL_FIELDS.items():
        changed = setup_of(cell=replace(CELL, **{name: value}))
        assert compared.differences(setup_of(), changed, ()) == [f"cell {name}"]


@pytest.mark.parametrize(
    ("cluster", "table", "keys"),
    [("slurm", Slurm, SLURM_KEYS), ("kubernetes", Kubernetes, KUBERNETES_KEYS)],
)
def test_each_key_of_a_cluster_counts_as_part_of_the_machine(cluster, table, keys):
    assert keys.keys() == table.model_fields.keys()
    before = setup_on(cluster, {})
    for key, value in keys.items():
        after = setup_on(cluster, {key: value})
        assert compared.differences(before, after, ()) == ["machine cluster"], key
        assert compared.differences(before, after, compared.CHANGED_BY_A_FIX) == []


def test_another_checkout_of_the_project_has_the_same_setup():
    cells = (replace(CELL, build=Build(Path(top), Path(top, "Dockerfile"))) for top in "ab")
    assert setup_of(cell=next(cells)) == setup_of(cell=next(cells))


@pytest.mark.parametrize("name", ["sources", "packages"])
def test_another_checkout_or_wheel_is_another_setup(name):
    one, other = (setup_of(RunRequest(**{name: (("up", Path(path)),)})) for path in ("pr", "main"))
    assert compared.differences(one, other, compared.CHANGED_BY_A_FIX)


def test_a_pin_from_the_shell_is_no_fix():
    cells = (replace(CELL, args={"TF": v}, machine_args=frozenset(["TF"])) for v in ("1", "2"))
    one, other = (setup_of(cell=cell) for cell in cells)
    assert compared.differences(one, other, compared.CHANGED_BY_A_FIX) == ["args from the shell TF"]
    assert compared.differences(one, other, compared.DIFFERS_BETWEEN_SHARDS)
    assert compared.differences(one, other, compared.UNKNOWN_TO_A_PLAN) == []


def test_another_tool_s_results_are_like_no_run():
    assert compared.differences({}, setup_of(), compared.CHANGED_BY_A_FIX) == [
        "options ranks",
    ]
