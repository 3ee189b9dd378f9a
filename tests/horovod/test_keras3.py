"""The shipped `model.fit` script asserts nothing, yet the checks tell Keras 3 from Keras 2."""

import json
import os

from support.project import Project

from harness.util.cache import cache_root

KERAS_2 = "cpu-tf2.16-keras2"
KERAS_3 = "cpu-tf2.16-keras3"
# The shipped suites declare the fault. These do not.
SUITES = f"""
[suites.plain]
extends = "keras-fit"
verify = ["replicas"]

[suites.compared]
extends = "keras-fit"
verify = []
reference_cell = "{KERAS_2}"
"""


def test_keras_3_is_red_and_bisect_names_the_difference(tmp_path):
    project = Project(tmp_path, cache_root(os.environ))
    project.harness("init", "--matrix", save=False)
    with (project.root / "harness.toml").open("a") as config:
        config.write(SUITES)
    cells = ["--cell", KERAS_2, "--cell", KERAS_3]
    # This may have to compile, which takes longer than the helpers wait.
    assert project.start("build", *cells, save=False, stdout=None, stderr=None).wait() == 0

    for suite in ("plain", "compared"):
        run = project.run(*cells, "--suite", suite, save=False)
        assert run.statuses == {f"{KERAS_2}/{suite}": "passed", f"{KERAS_3}/{suite}": "failed"}
        (test,) = run.jobs[f"{KERAS_3}/{suite}"]["tests"]
        assert test["cause"]["category"] == "divergence"
        assert "step 1" in test["message"]
        assert "average" in test["message"]

    arguments = ("bisect", KERAS_2, KERAS_3, "--suite", "plain", "--json")
    with project.start(*arguments, save=False, stderr=None) as bisection:
        found = json.load(bisection.stdout)
    assert found["culprits"] == ["TF_USE_LEGACY_KERAS"]
