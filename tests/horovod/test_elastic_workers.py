"""Faults in a worker of elastic training, which a test starts with horovodrun."""

import os

from support.project import HEADER, Project

from harness.util.cache import cache_root

TRAIN = """\
import ctypes, os, sys, time, torch
import horovod.torch as hvd
hvd.init()

@hvd.elastic.run
def train(state):
    while state.step < 6:
        if state.step == 1 and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
            raise RuntimeError("lost on purpose")
        if state.step == 4 and hvd.rank() == 1:
            if sys.argv[1] == "raises": raise ValueError("the batch is empty")
            if sys.argv[1] == "crashes": ctypes.string_at(0)
            if sys.argv[1] == "hangs": time.sleep(9999)
        hvd.allreduce(torch.ones(1))
        state.step += 1
        state.commit()

train(hvd.elastic.TorchState(step=0))
"""
# Training first survives the loss of a third worker, which must not be blamed.
TESTS = """
@pytest.mark.parametrize("fault", ["raises", "crashes", "hangs", "none"])
def test_it(fault):
    launch = "horovodrun -np 3 --min-np 2 -H localhost:2,127.0.0.1:1 --network-interface lo"
    subprocess.run([*launch.split(), "python", "train.py", fault], check=True)
"""


def test_each_fault_of_a_worker_is_blamed_on_it(tmp_path):
    project = Project(tmp_path, cache_root(os.environ))
    project.harness("init", "--matrix", save=False)
    project.write("train.py", TRAIN)
    project.write("test_faults.py", HEADER + TESTS)
    with (project.root / "harness.toml").open("a") as config:
        config.write('[suites.faults]\npaths = ["test_faults.py"]\ntimeout = 45\nisolated = true\n')
    compose = project.root / "docker-compose.test.yml"
    compose.write_text(
        compose.read_text().replace('"horovod-parallel ', '"faults horovod-parallel ')
    )
    cell = ["--cell", "cpu-tf2.15-torch2.0"]
    # This run may have to compile, which takes longer than the helpers wait.
    assert project.start("build", *cell, save=False, stdout=None, stderr=None).wait() == 0
    *failed, passed = project.run(*cell, "--suite", "faults", save=False).job["tests"]

    causes = [(test["cause"]["category"], test["cause"]["rank"]) for test in failed]
    assert causes == [("user-code", 1), ("crash", 1), ("stall", 1)]
    assert [test["runs"][0]["line"] for test in failed] == [11, 12, 13]
    assert passed["verdict"] == "passed"
    assert "died of RuntimeError: lost on purpose" in str(passed["runs"][0]["notices"])
