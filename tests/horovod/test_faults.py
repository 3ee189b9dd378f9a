"""Faults under real Horovod, with both launchers. Compiling it is too slow for `make test`."""

import os

import pytest
from support.project import HEADER, Project

from harness.util.cache import cache_root

FAULTS = """
import horovod.tensorflow as hvd
import numpy, tensorflow
hvd.init()
one = numpy.ones(1)
def test_fails():
    assert hvd.rank() != 1, "on rank one"
    hvd.allreduce(one)
def test_crashes():
    if hvd.rank() == 1:
        ctypes.string_at(0)
    hvd.allreduce(one)
def test_hangs():
    if hvd.rank() == 1:
        time.sleep(9999)
    hvd.allreduce(one)
def test_last():
    assert hvd.allreduce(one, op=hvd.Sum) == 2
    drawn = hvd.allgather(tensorflow.random.uniform([1]))
    assert drawn[0] != drawn[1]
"""


@pytest.mark.parametrize("cell", ["cpu-tf2.15", "cpu-tf2.15-gloo"])
@pytest.mark.parametrize("options", [[], ["--cold"]], ids=["warm", "cold"])
def test_each_fault_is_charged_to_its_rank(tmp_path, cell, options):
    project = Project(tmp_path, cache_root(os.environ))
    project.harness("init", "--matrix", save=False)
    project.write("test_faults.py", HEADER + FAULTS)
    with (project.root / "harness.toml").open("a") as config:
        config.write(
            '[suites.faults]\npaths = ["test_faults.py"]\nranks = 2\ntimeout = 8\ngrace = 99\n'
            'preload = ["horovod.tensorflow"]'
        )
    # This run may have to compile, which takes longer than the helpers wait.
    assert project.start("build", "--cell", cell, save=False, stdout=None, stderr=None).wait() == 0
    run = project.run("--cell", cell, "--suite", "faults", *options, save=False)

    assert "start cold" not in run.stdout
    assert list(run.verdicts.values()) == ["failed", "failed", "failed", "passed"]
    assert [test["cause"]["rank"] for test in run.job["tests"][:3]] == [1, 1, 1]
    assert "on rank one" in run.tests["test_fails"]["message"]
    assert "will not join" in run.tests["test_fails"]["runs"][1]["message"]
    assert "SIGSEGV" in run.tests["test_crashes"]["message"]
    assert "rank 1 was elsewhere" in run.tests["test_hangs"]["message"]
    assert "hvd.allreduce(one)" in run.tests["test_hangs"]["runs"][1]["details"]
    # With Gloo, Horovod prints no such warning even under a plain horovodrun.
    assert "Horovod was missing" in run.tests["test_hangs"]["cause"]["error"] or cell.endswith(
        "gloo"
    )
