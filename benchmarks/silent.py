"""How many of the faults in tests/silent_faults the checks of `verify` catch."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tools import HARNESS, REPOSITORY, Row, tests_of, timed

_SUITES = """
[suites.torch-silent]
paths = ["test_pytorch.py"]
files = []
needs = ["torch"]
launcher = "torchrun"
ranks = 2
verify = ["replicas", "one-rank", "collectives"]

[suites.keras-silent]
paths = ["test_keras.py"]
files = []
needs = ["horovod"]
ranks = 2
verify = ["replicas", "one-rank"]
"""
_SELECTION = ["--cell=cpu-tf2.15", "--cell=cpu-torch2.13", "--suite=*-silent"]


def faults(folder: Path) -> Iterator[Row]:
    timed([HARNESS, "init"], folder)
    shutil.copytree(REPOSITORY / "tests/silent_faults", folder, dirs_exist_ok=True)
    with (folder / "harness.toml").open("a") as config:
        config.write(_SUITES)
    timed([HARNESS, "run", "--runtime=venv", *_SELECTION], folder, statuses=(0, 1))
    faulty = {}
    alarms = []
    for test in tests_of(folder):
        name = test["id"].partition("::")[2] or test["id"]
        if name.endswith("[faulty]"):
            faulty[name.removesuffix("[faulty]")] = (test["cause"] or {}).get("category")
        elif "[faulty]" not in name and test["verdict"] != "passed":
            alarms.append(name)
    missed = [name for name in faulty if faulty[name] not in ("divergence", "mismatch")]
    caught = f"{len(faulty) - len(missed)} of {len(faulty)} caught"
    yield (
        "Silent faults from public reports",
        caught,
        "pytest: none",
        f"missed: {', '.join(missed)}",
    )
    yield "The same programs, fixed", f"{len(alarms)} false alarms", "", ", ".join(alarms)
