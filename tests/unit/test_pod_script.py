"""Which GPUs a pod takes for its own, by what each kind of device plugin tells it."""

import os
import subprocess

import pytest
from support.project import REPOSITORY

SCRIPT = (REPOSITORY / "harness/backends/kubernetes/pod.sh").read_text()


@pytest.fixture
def start(tmp_path):
    """The node has four GPUs."""
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia3", "nvidiactl", "own/GPU-a", "own/GPU-b"):
        (tmp_path / name).mkdir(parents=True)
    script = SCRIPT.replace("find /dev/", "find .")

    def start(given, gpus, is_privileged, cache=""):
        argv = ["sh", "-c", script, "pod.sh", "home", str(gpus), is_privileged, cache]
        argv += ["printenv", "CUDA_VISIBLE_DEVICES"]
        variables = {"PATH": os.environ["PATH"], "NVIDIA_VISIBLE_DEVICES": given}
        return subprocess.run(argv, env=variables, cwd=tmp_path, capture_output=True, text=True)

    return start


@pytest.mark.parametrize(
    ("given", "gpus", "is_privileged", "visible"),
    [
        ("GPU-c,GPU-d", 2, "yes", "GPU-c,GPU-d"),
        ("MIG-c,MIG-d", 2, "no", "MIG-c,MIG-d"),
        ("own", 2, "yes", "GPU-a,GPU-b"),
        ("2,3", 2, "yes", "2,3"),
        ("2,3", 2, "no", "0,1"),
        ("all", 2, "no", "0,1"),
        ("", 4, "yes", "0,1,2,3"),
        ("void", 0, "yes", ""),
    ],
)
def test_a_pod_uses_the_gpus_that_it_was_given(start, given, gpus, is_privileged, visible):
    assert start(given, gpus, is_privileged).stdout == f"{visible}\n"


@pytest.mark.parametrize("given", ["", "all", "void"])
def test_a_privileged_pod_does_not_guess(start, given):
    pod = start(given, 2, "yes")
    assert (pod.returncode, pod.stdout, "sees all 4 GPUs" in pod.stderr) == (1, "", True)


def test_a_cache_that_cannot_be_written_is_named(start, tmp_path):
    (tmp_path / "file").touch()
    pod = start("", 1, "no", cache="file")
    assert (pod.returncode, "cuda_cache_claim" in pod.stderr) == (1, True)
