"""Build the shipped GPU image on a stand-in base, and probe it. `make rehearse-gpu` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OUT = HERE.parents[1] / "harness-results/rehearsal"


def harness(*arguments, **variables):
    options = ["--config", HERE / "harness.toml", "--runtime", "docker", "--out", OUT]
    argv = [sys.executable, "-m", "harness", *arguments, *options]
    return subprocess.run(argv, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True)


def build(cell, **variables):
    built = harness("build", "--cell", cell, **variables)
    assert built.returncode == 0, built.stdout
    return built.stdout.rpartition(f"{cell}: ")[2].split()[0]


@pytest.fixture(scope="module")
def base():
    return build("stand-in")


@pytest.fixture(scope="module")
def jobs(base):
    run = harness("run", "--without-gpus", HARNESS_GPU_BASE=base)
    print(run.stdout)
    assert run.returncode == 1, run.stdout
    return {job["cell"]: job for job in json.loads((OUT / "results.json").read_text())["jobs"]}


def environment_error(job):
    return next(test["message"] for test in job["tests"] if test["id"] == "(environment)")


def test_the_image_has_what_is_pinned(jobs):
    facts = jobs["as-pinned"]["loaded"]["facts"]
    assert "nccl" in facts["horovod.built"].split()
    assert (facts["cuda"][:4], facts["cudnn"], facts["nccl"]) == ("11.8", "8.6.0", "2.15.5")
    assert "pinned" not in environment_error(jobs["as-pinned"])


def test_a_planted_cudnn_is_red_and_both_versions_are_named(jobs):
    assert "cuDNN 8.6.0 is pinned, but the tests had 8.5.0" in environment_error(jobs["planted"])


def test_with_no_gpu_no_test_passes(jobs):
    assert "saw no GPU" in environment_error(jobs["as-pinned"])
    assert len(jobs["as-pinned"]["tests"]) > 1
    assert {test["verdict"] for test in jobs["as-pinned"]["tests"]} == {"failed", "error"}


def test_a_change_of_cudnn_keeps_the_layer_with_horovod(base):
    def layers(cell):
        image = build(cell, HARNESS_GPU_BASE=base)
        inspect = ["docker", "image", "inspect", "--format={{json .RootFS.Layers}}", image]
        return json.loads(subprocess.check_output(inspect))

    # The last two are cuDNN's and the working directory's.
    pinned, changed = layers("as-pinned"), layers("without-cudnn")
    assert pinned[:-2] == changed[:-2]
    assert pinned[-2] != changed[-2]
