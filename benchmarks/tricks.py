"""Each shortcut that the harness takes for speed, beside the same work without it."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.make_junit_set import write_set
from benchmarks.reading import write_large_matrix
from benchmarks.tools import HARNESS, REPOSITORY, Row, medians, timed, venv_of

_WITHOUT = """
import gc
gc.{} = lambda *_: None
from harness.cli.main import main
main()
"""
_IN_A_RANK = """
import contextlib, runpy, sys
tuning = runpy.run_path(sys.argv[1])
with tuning["collecting_rarely"]() if "collector" in sys.argv else contextlib.nullcontext():
    import tensorflow as tf

def train():
    for _ in range(10):
        model = tf.keras.Sequential([tf.keras.layers.Dense(2) for _ in range(3)])
        model.compile("adam", "mse")
        model.train_on_batch(tf.ones((2, 2)), tf.ones((2, 2)))

if "train" in sys.argv:
    tuning["on_a_roomy_stack"](train) if "stack" in sys.argv else train()
"""


def tricks(folder: Path) -> Iterator[Row]:
    def row(work: str, ours: list[object], plain: list[object], **variables: str) -> Row:
        runs = (partial(timed, argv, folder, variables) for argv in (ours, plain))
        fast, slow = medians(*runs, rounds=7)
        return work, f"{fast:.2f} s", f"without: {slow:.2f} s", f"{1 - fast / slow:.0%} less time"

    write_large_matrix(folder, 1000)
    listing = ["list", "--config=1000/harness.toml", "--cell=c*", "--suite=*-stack"]
    for work, function in [
        ("Collecting garbage rarely", "set_threshold"),
        ("No last pass", "freeze"),
    ]:
        ours, plain = (
            [sys.executable, "-c", _WITHOUT.format(f), *listing] for f in ("_", function)
        )
        yield row(f"{work}: `list` on 1,000 cells", [*ours], [*plain])

    write_set(folder / "set", 10)
    report: list[object] = [HARNESS, "report", "set"]
    yield row("Only counting: `report --json` beside `report`", [*report, "--json"], report)

    cell = venv_of("cpu-tf2.15", folder, REPOSITORY / "harness.toml")
    rank: list[object] = ["python", "-c", _IN_A_RANK, REPOSITORY / "harness/agent/rank/tuning.py"]
    work = "Collecting garbage rarely: importing TensorFlow"
    yield row(work, [*rank, "collector"], rank, **cell)
    work = "One large block of stack: training ten small Keras models"
    yield row(work, [*rank, "train", "stack"], [*rank, "train"], **cell)
