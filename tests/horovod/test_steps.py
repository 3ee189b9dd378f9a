"""The record of steps, with each Keras and real Horovod, in the shipped cells."""

import os
import shutil

import pytest
from support.project import DATA, Project
from support.steps import (
    AVERAGE,
    START,
    assert_faults,
    first_step,
    ids_that_ran,
    notice,
    of_test,
    printed_figures,
)

from harness.util.cache import cache_root

SUITE = """
[suites.steps]
paths = ["{file}"]
files = []
ranks = 2
verify = ["replicas"]
local_weights = ["train_baseline()"]
preload = ["{module}"]
"""
IN_EVERY_KERAS = {
    "test_eager_late_drift": (1, "from one of steps 17 to 19", "first/kernel. They agreed"),
    "test_no_broadcast": (1, "from step 1", START),
    "test_xla_without_average": (1, "from step 1", AVERAGE),
    "test_steps_per_execution_without_average": (1, "from one of steps 1 to 4", AVERAGE),
    "test_session[local]": (1, "from step 1: weight."),
    "test_session_without_average[sparse]": (1, "from step 1: weight."),
    "test_session_without_average[callable]": (1, "from step 1: weight."),
    "test_session_without_average[condition]": (1, "from step 1: weight."),
    "test_tensorflows_own_optimizers[v1-local]": (1, "from step 1: weight.", AVERAGE),
    "test_tensorflows_own_optimizers[copy-local]": (1, "from step 1: weight.", AVERAGE),
    "test_frozen_weights_differ": (1, "first/bias.", START),
}
IN_KERAS_2 = {
    "test_legacy_optimizer_without_average": (1, "from step 1", AVERAGE),
    "test_fit_in_a_session[local]": (1, "from step 1: first/kernel"),
}
IN_KERAS_3 = {"test_fit": (1, "from step 1", "Horovod does not average them under Keras 3")}


def run_in(cell, folder, file, module):
    project = Project(folder, cache_root(os.environ))
    project.harness("init", "--matrix", save=False)
    shutil.copy(DATA / "steps" / file, project.root)
    with (project.root / "harness.toml").open("a") as config:
        config.write(SUITE.format(file=file, module=module))
    # One of the cells runs only the suites that its label names.
    compose = project.root / "docker-compose.test.yml"
    compose.write_text(compose.read_text().replace('harness.suites: "', 'harness.suites: "steps '))
    return project.run("--cell", cell, "--suite", "steps", save=False)


@pytest.mark.parametrize("cell", ["cpu-tf2.15", "cpu-tf2.16-keras2", "cpu-tf2.16-keras3"])
def test_right_and_wrong_training_in_keras(tmp_path, cell):
    run = run_in(cell, tmp_path, "test_keras.py", "horovod.tensorflow.keras")
    expected = IN_EVERY_KERAS | (IN_KERAS_3 if "keras3" in cell else IN_KERAS_2)
    assert_faults(run, expected, unseen={"test_partial_run": "in a partial run"})
    assert {one["test"] for one in run.job["parts"][0]["evidence"]} == ids_that_ran(run)
    assert notice(run, "test_figures") == ""
    assert "the same batches" in notice(run, "test_loss_scale_and_same_batch")

    step = first_step(run, "test_figures", rank=1)
    assert [step["loss"], step["gradient_norm"]] == pytest.approx(printed_figures(run, 1), 1e-5)
    # Its steps run inside one call of a compiled function.
    inside = first_step(run, "test_steps_per_execution_without_average", rank=1)
    assert [inside["loss"], inside["batch"]] == pytest.approx([step["loss"], step["batch"]])
    in_order = first_step(run, "test_labels[in-order]")
    backwards = first_step(run, "test_labels[reversed]")
    assert in_order["batch"] == backwards["batch"]
    assert in_order["labels"] != pytest.approx(backwards["labels"], 1e-3)
    (scaled,) = of_test(run, "trainings", "test_loss_scale_and_same_batch")
    assert scaled["precision"] == "float16"
    assert scaled["series"][0]["steps"][1]["loss"] < 10


def test_horovods_pytorch_optimizer(tmp_path):
    run = run_in("cpu-tf2.15-torch2.0", tmp_path, "test_horovod_pytorch.py", "horovod.torch")
    assert_faults(run, {"test_no_broadcast": (1, START)})
    norm = first_step(run, "test_figures", rank=1)["gradient_norm"]
    assert norm == pytest.approx(printed_figures(run, 1)[1], 1e-5)
