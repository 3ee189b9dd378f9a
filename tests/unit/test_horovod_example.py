"""examples/horovod-ci on made-up cells. tests/upstream holds it against Horovod's own."""

import shutil

import yaml
from support.project import REPOSITORY

from harness.config.project import load_project
from harness.plan.pairing import make_plan
from harness.plan.request import Selection

BASELINE = "test-cpu-gloo-py3_8-tf2_12_0-any"
# For each cell: its MPI_KIND, its PYTHON_VERSION, and whether it has a GPU.
CELLS = {
    BASELINE: ("None", "3.8", False),
    "cpu-tf2_10_1": ("None", "3.8", False),
    "cpu-mxnethead-any": ("OpenMPI", "3.8", False),
    "cpu-tf1_15": ("None", "3.7", False),
    "oneccl": ("ONECCL", "3.8", False),
    "gpu": ("OpenMPI", "3.8", True),
}


def write_example(folder):
    services = {}
    for name, (mpi, python, has_gpu) in CELLS.items():
        flags = "HOROVOD_WITHOUT_GLOO=1" if mpi == "ONECCL" else "HOROVOD_WITH_GLOO=1"
        args = {"MPI_KIND": mpi, "PYTHON_VERSION": python, "HOROVOD_BUILD_FLAGS": flags}
        services[name] = {"build": {"context": ".", "args": args}}
        if has_gpu:
            services[name]["runtime"] = "nvidia"
    (folder / "docker-compose.test.yml").write_text(yaml.safe_dump({"services": services}))
    shutil.copy(REPOSITORY / "examples/horovod-ci/harness.toml", folder)


def test_it_plans_nothing_in_the_cells_that_it_leaves_out(project):
    write_example(project.root)
    listed = project.harness("list", "--json", save=False)
    assert (listed.status, listed.stderr) == (0, "")
    assert {job["cell"] for job in listed.json["jobs"]} == set(CELLS) - {"cpu-tf1_15", "oneccl"}


def test_gpus_wait_for_cpus_and_their_examples_for_their_unit_tests(tmp_path):
    write_example(tmp_path)
    holds = make_plan(load_project(tmp_path / "harness.toml", {}), Selection()).holds
    names = [f"{BASELINE}/example-mnist@gloo", "gpu/unit-parallel@mpi", "gpu/example-mnist@gloo"]
    assert [holds.stage_of(name) for name in names] == [0, 1, 2]
