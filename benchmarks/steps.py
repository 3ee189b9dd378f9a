"""What the check `replicas` adds to 1,000 steps of a model with 4 million weights."""

import re
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tools import HARNESS, REPOSITORY, Row, timed

_ROUNDS = 3
_CELLS = {"PyTorch": ("cpu-torch2.13", "torchrun"), "Keras": ("cpu-tf2.15", "mpi")}
_SUITE = """
[suites.{suite}]
command = "python train.py {name}"
files = ["train.py"]
ranks = 2
launcher = "{launcher}"
timeout = 900
"""


def cost(folder: Path) -> Iterator[Row]:
    timed([HARNESS, "init"], folder)
    shutil.copy(REPOSITORY / "tests/data/steps/train.py", folder)
    for framework, (cell, launcher) in _CELLS.items():
        name = framework.lower()
        # The PyTorch cell takes only suites with such a name.
        suite = f"{name.removeprefix('py')}-steps"
        with (folder / "harness.toml").open("a") as config:
            config.write(_SUITE.format(suite=suite, name=name, launcher=launcher))
        argv = [HARNESS, "run", "--runtime=venv", f"--cell={cell}", f"--suite={suite}"]
        log = folder / "harness-results/jobs" / cell / suite / "job.log"
        plain = []
        checked = []
        for _ in range(_ROUNDS):
            plain.append(_training_seconds(argv, folder, log))
            checked.append(_training_seconds([*argv, "--verify=replicas"], folder, log))
        ours = statistics.median(checked)
        baseline = statistics.median(plain)
        work = f"1,000 steps of 4.2 million weights in {framework}, on 2 ranks"
        more = f"{ours / baseline - 1:+.1%}"
        yield work, f"With `replicas`: {ours:.1f} s", f"Without: {baseline:.1f} s", more


def _training_seconds(argv: list[str], folder: Path, log: Path) -> float:
    timed(argv, folder)
    return max(map(float, re.findall(r"trained in ([\d.]+) s", log.read_text())))
