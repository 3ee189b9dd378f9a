"""Commands that only read: large matrices, many JUnit files, a long log, a long history."""

import json
import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.make_junit_set import write_set
from benchmarks.tools import HARNESS, REPOSITORY, Row, Timing, medians, timed
from harness.history.database import opened
from harness.results.model import JobResult, Part, Results
from harness.results.outcomes import Run, Test
from harness.results.store import to_json

_PARSE = "import glob, xml.etree.ElementTree as E\nfor f in glob.glob('set/*.xml'): E.parse(f)"


def report(folder: Path) -> Iterator[Row]:
    counts = write_set(folder / "set", 10)
    ours = partial(_cpu_timed, [HARNESS, "report", "--json", "set"], folder)
    first = ours()
    assert json.loads(first.output)["counts"] == counts
    seconds, parsing = medians(ours, partial(_cpu_timed, [sys.executable, "-c", _PARSE], folder))
    yield (
        f"`report --json` on {counts['files']:,} JUnit files",
        f"{seconds:.1f} s of CPU time, {first.megabytes:.0f} MB",
        f"parsing alone: {parsing:.1f} s",
        f"{seconds / parsing:.2f} times its time",
    )


def _cpu_timed(argv: Sequence[object], folder: Path) -> Timing:
    before = os.times()
    timing = timed(argv, folder)
    after = os.times()
    user = after.children_user - before.children_user
    return replace(timing, seconds=user + after.children_system - before.children_system)


def write_large_matrix(folder: Path, size: int) -> None:
    """Make the subfolder `size`, with that many cells more than the shipped matrix has."""
    timed([HARNESS, "init", size], folder)
    with (folder / f"{size}/docker-compose.test.yml").open("a") as compose:
        for number in range(size):
            compose.write(
                f"  c{number}: {{extends: cpu-tf2.15, build: {{args: {{N: '{number}'}}}}}}\n"
            )


def plan(folder: Path) -> Iterator[Row]:
    for size in (100, 1000):
        write_large_matrix(folder, size)
    for command in ("list", "pipeline"):
        argv = [HARNESS, command, "--cell=c*", "--suite=*-stack"]
        small, large = medians(
            partial(timed, argv, folder / "100"), partial(timed, argv, folder / "1000")
        )
        ratio = f"{large / small:.1f} times its time"
        yield f"`{command}` on 1,000 cells", f"{large:.2f} s", f"100 cells: {small:.2f} s", ratio
    for command in ("list", "check"):
        (seconds,) = medians(partial(timed, [HARNESS, command], REPOSITORY))
        yield f"`{command}` on the shipped matrix", f"{seconds:.2f} s", "", ""


def diagnose(folder: Path) -> Iterator[Row]:
    logs = REPOSITORY / "tests/data/logs"
    rng = random.Random(0)
    noise = (logs / "35-healthy-nccl-and-mpi-noise.log").read_text()
    with (folder / "big.log").open("w") as log:
        while log.tell() < 200e6:
            log.write(f"{noise}[1,1]<stdout>:step {rng.random()} at {rng.getrandbits(64):#x}\n")
        log.write((logs / "32-ragged-rank6-of-8.log").read_text())
    run = timed([HARNESS, "diagnose", "--json", "big.log"], folder)
    assert json.loads(run.output)["rank"] == 6
    yield "`diagnose` on a 200 MB log", f"{run.seconds:.1f} s, {run.megabytes:.0f} MB", "", ""


def history(folder: Path) -> Iterator[Row]:
    seconds = time_a_report_after_a_year(folder)
    size = f"a database of {(folder / 'h.db').stat().st_size / 1e6:.0f} MB"
    yield "A night's report after a year of 50 cells by 500 tests", f"{seconds:.1f} s", "", size


def time_a_report_after_a_year(folder: Path) -> float:
    """Every cell has a test that has failed all year, and a flaky one that differs each night."""
    rng = random.Random(0)
    passed = [Test(f"tests/test_module.py::Case::test_{n}", "passed") for n in range(500)]
    # With --fail-on new, a night is green only if some test really ran.
    failed = Test(passed[0].id, "failed", runs=(Run(1, None, "failed"),))

    def night(number: int) -> Results:
        def job(cell: int) -> JobResult:
            tests = [failed, *passed[1:]]
            flaky = rng.randrange(1, 500)
            tests[flaky] = Test(passed[flaky].id, "flaky")
            part = Part(86_400 * number, "finished", collected=(failed.id,), finished=(failed.id,))
            return JobResult(f"cell{cell}", "suite", "failed", tests=tuple(tests), parts=(part,))

        return Results(86_400 * number, jobs=tuple(map(job, range(50))))

    with opened(folder / "h.db") as database:
        for number in range(1, 366):
            database.record(night(number))
    (folder / "results.json").write_bytes(to_json(night(366)))
    argv = [HARNESS, "report", "results.json", "--history=h.db", "--fail-on=new", "--out=out"]
    return timed(argv, folder).seconds
