"""How far correct runs on several ranks are from one on a single rank."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tools import HARNESS, REPOSITORY, Row, timed
from harness.results.store import load_results
from harness.results.verification import Comparison

_SUITE = """
[suites.torch-noise]
paths = ["test_noise.py"]
files = []
needs = ["torch"]
launcher = "torchrun"
ranks = [2, 3]
verify = ["one-rank"]
"""


def between_ranks(folder: Path) -> Iterator[Row]:
    timed([HARNESS, "init"], folder)
    shutil.copy(REPOSITORY / "tests/data/noise/test_noise.py", folder)
    with (folder / "harness.toml").open("a") as config:
        config.write(_SUITE)
    argv = [HARNESS, "run", "--runtime=venv", "--cell=cpu-torch2.13", "--suite=torch-noise"]
    timed(argv, folder, statuses=(0, 1))
    by_kind: dict[str, list[Comparison]] = {}
    for job in load_results(folder / "harness-results").jobs:
        for comparison in job.parts[0].comparisons:
            precision, optimizer, *_ = comparison.test.partition("[")[2].split("-")
            by_kind.setdefault(f"{precision}, {optimizer}", []).append(comparison)
    for kind, comparisons in by_kind.items():
        agreeing = [one for one in comparisons if one.outcome == "agrees"]
        gradient = max((one.gradient_error for one in agreeing), default=0)
        weights = max((one.weight_error for one in agreeing), default=0)
        errors = f"gradient norm {gradient:.1e}, weights {weights:.1e}"
        yield (
            f"Noise of `one-rank`: {kind}",
            errors,
            "",
            f"{len(agreeing)} of {len(comparisons)} agree",
        )
