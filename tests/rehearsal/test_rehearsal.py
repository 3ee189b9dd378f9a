"""Build the shipped GPU images on stand-in bases, and probe them. `make rehearse-gpu` runs this."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OUT = HERE.parents[1] / "harness-results/rehearsal"
REPOSITORY = "harness-rehearsal-cuda"
TAGS = {"cuda11": "11.8.0-devel-ubuntu22.04", "cuda12": "12.3.2-devel-ubuntu22.04"}
NVCC = "12.2.140"
NVCC_PARTS = (
    "nvcc-tools",
    "nvvm-tools",
    "nvvm-impl",
    "crt-tools",
    "cudart-static_linux-64",
    "driver-dev_linux-64",
)


def harness(command, cell, *arguments):
    options = ["--config", HERE / "harness.toml", "--runtime", "docker", "--out", OUT / cell]
    argv = [sys.executable, "-m", "harness", command, "--cell", cell, *arguments, *options]
    environment = {**os.environ, "HARNESS_GPU_REPOSITORY": REPOSITORY, "HARNESS_GPU_BASE": ""}
    return subprocess.run(argv, env=environment, stdout=subprocess.PIPE, text=True)


def build(cell):
    built = harness("build", cell, "--no-check")
    assert built.returncode == 0, built.stdout
    return built.stdout.rpartition(f"{cell}: ")[2].split()[0]


def import_nvcc():
    image = f"harness-rehearsal-toolkit:{NVCC}"
    if subprocess.check_output(["docker", "images", "--quiet", image]):
        return
    with tempfile.TemporaryDirectory() as folder:
        packages = [f"cuda-{part}={NVCC}" for part in NVCC_PARTS]
        create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--channel=conda-forge"]
        subprocess.run([*create, f"--prefix={folder}/nvcc", *packages], check=True)
        subprocess.run(["tar", "-C", "nvcc", "-cf", "nvcc.tar", "."], cwd=folder, check=True)
        subprocess.run(["docker", "import", "nvcc.tar", image], cwd=folder, check=True)


@functools.cache
def make_base(cuda):
    if cuda == "cuda12":
        import_nvcc()
    stand_in = build(f"stand-in-{cuda}")
    subprocess.run(["docker", "tag", stand_in, f"{REPOSITORY}:{TAGS[cuda]}"], check=True)


@functools.cache
def job_in(cell):
    if cell != "torch":
        make_base("cuda12" if cell in ("cuda12", "cudnn9", "sok") else "cuda11")
    run = harness("run", cell, "--without-gpus")
    print(run.stdout)
    assert run.returncode == 1, run.stdout
    jobs = json.loads((OUT / cell / "results.json").read_text())["jobs"]
    (job,) = [job for job in jobs if job["tests"]]
    return job


def environment_error(job):
    return next(test["message"] for test in job["tests"] if test["id"] == "(environment)")


@pytest.mark.parametrize(
    ("cell", "versions"),
    [
        ("cuda11", ("11.8", "8.6.0", "2.15.5")),
        ("cuda12", ("12.3", "8.9.6", "2.19.3")),
        ("torch", ("12.8", "9.10.2", "2.27.5")),
    ],
)
def test_the_image_has_what_is_pinned(cell, versions):
    facts = job_in(cell)["loaded"]["facts"]
    assert (facts["cuda"][:4], facts["cudnn"], facts["nccl"]) == versions
    assert "cuda" in facts["torch.built" if cell == "torch" else "horovod.built"].split()
    assert "pinned" not in environment_error(job_in(cell))


@pytest.mark.parametrize("cell", ["cuda11", "cuda12", "torch"])
def test_with_no_gpu_the_tests_run_and_none_passes(cell):
    *tests, _ = job_in(cell)["tests"]
    assert "saw no GPU" in environment_error(job_in(cell))
    assert {test["message"] for test in tests} == {"Ran without a GPU, in a GPU cell"}


def test_cudnn9_is_installed_for_the_image_s_cuda_and_so_are_its_headers():
    job = job_in("cudnn9")
    assert job["loaded"]["facts"]["cudnn"] == "9.3.0"
    assert "pinned" not in environment_error(job)
    # As SOK's layer does.
    script = "bash /opt/stack/cudnn/install.sh --dev && cat /usr/include/cudnn_version.h"
    pins = ["--env=CUDNN_VERSION=9.3.0.75-1", f"--env=CUDA_DOCKER_VERSION={TAGS['cuda12']}"]
    run = ["docker", "run", "--rm", "--network=none", *pins, build("cudnn9"), "sh", "-c", script]
    assert "#define CUDNN_MINOR 3" in subprocess.check_output(run, text=True)


def test_sok_compiles_and_imports():
    job = job_in("sok")
    assert [test["message"] for test in job["tests"][:-1]] == ["Ran without a GPU, in a GPU cell"]
    assert "pinned" not in environment_error(job)


def test_a_planted_cudnn_is_red_and_both_versions_are_named():
    assert "cuDNN 8.6.0 is pinned, but the tests had 8.5.0" in environment_error(job_in("planted"))


def test_a_change_of_cudnn_keeps_the_layer_with_horovod():
    def layers(cell):
        inspect = ["docker", "image", "inspect", "--format={{json .RootFS.Layers}}", build(cell)]
        return json.loads(subprocess.check_output(inspect))

    make_base("cuda11")
    # The last five are cuDNN's, SOK's two, the user's and the working directory's.
    pinned, changed = layers("cuda11"), layers("without-cudnn")
    assert pinned[:-5] == changed[:-5]
    assert pinned[-5] != changed[-5]
