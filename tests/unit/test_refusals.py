"""A command that is refused, or fails, leaves no older green file in its place."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest
from support.commands import status_of
from support.project import REPOSITORY

from harness.reports.files import write_reports, write_results
from harness.results import model, outcomes
from harness.results.folder import REPORTS, locked_folder, mark_as_ours
from harness.results.store import load_results

JOB = model.JobResult("cell", "s", "passed", tests=(outcomes.Test("test_a.py::test_a", "passed"),))
GREEN = model.Results(1, jobs=(JOB,), sweep=model.Sweep("s", (model.SweepCell("cell", {}),)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def green(name="harness-results", is_a_run=True):
    mark_as_ours(out := Path(name))
    if is_a_run:
        (out / "jobs").mkdir()
    write_reports(GREEN, out)
    return out


def files_of(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def assert_refused(out, why=""):
    (case,) = ElementTree.parse(out / "junit.xml").iter("testcase")
    assert why in case.find("error").text
    assert (out / "summary.md").read_text().startswith("## REFUSED")
    assert "<title>REFUSED" in (out / "report.html").read_text()
    assert list(out.glob("compatibility.*")) == []
    assert status_of("report", out) != 0


@pytest.mark.parametrize(
    "line",
    [
        "run",
        "run --oops",
        "run --ranks",
        "run --failed",
        "run --failed --reuse",
        "run -- --out elsewhere --dry-run",
        "rnu",
        "--oops run",
        "--cell cpu run",
        "--config list run",
        "sweep",
        "build --push",
        "build --push --registry localhost/cells",
        "report absent --out harness-results",
        "report --out=harness-results",
        "report absent --baseline harness-results --out harness-results",
    ],
)
def test_a_refused_command_marks_its_folder_and_keeps_the_results(line):
    out = green()
    junit = (out / "junit.xml").read_bytes()
    for _ in range(2):
        assert status_of(*line.split()) == 2
        assert_refused(out)
        assert [job.tests for job in load_results(out).jobs] == [JOB.tests]
        assert (out / "junit.xml.earlier").read_bytes() == junit


@pytest.mark.parametrize(
    "line",
    [
        "run --dry-run",
        "run --out elsewhere",
        "sweep s --compose",
        "build",
        "bisect a b",
        "lst --suite run",
        "--oops list",
        "report absent",
        "report harness-results --out harness-results --oops",
        "report ./harness-results/ absent --out harness-results",
        "report harness-results/junit.xml absent --out harness-results",
        "report . absent --out harness-results",
        "report absent --baseline harness-results/junit.xml --out harness-results",
    ],
)
def test_a_folder_that_it_would_not_write_or_that_it_reads_is_left_alone(line):
    before = files_of(green())
    assert status_of(*line.split()) == 2
    assert files_of(Path()) == before


def test_a_merged_report_below_its_input_is_marked_until_it_is_written_again():
    run = green()
    merged = green("harness-results/merged", is_a_run=False)
    assert status_of("report", run, "--against-plan", "--out", merged) == 2
    assert_refused(merged, "harness.toml")
    assert status_of("report", run, "--out", merged) == 0
    assert sorted(os.listdir(merged)) == sorted([".gitignore", ".harness-run", *REPORTS])


def test_a_report_with_no_sweep_removes_an_older_table():
    out = green(is_a_run=False)
    Path("a.xml").write_text('<testsuite><testcase name="a"><failure/></testcase></testsuite>')
    assert status_of("report", "a.xml", "--out", out) == 1
    assert (load_results(out).refused, list(out.glob("compatibility.*"))) == (None, [])


@pytest.mark.parametrize("content", [None, "{", '{"schema": 999}'])
def test_a_folder_without_readable_results_is_marked_too(content):
    results = green() / "results.json"
    results.unlink()
    if content:
        results.write_text(content)
    assert status_of("run") == 2
    assert_refused(results.parent)
    assert (results.read_text() if results.exists() else None) == content


def test_a_folder_that_is_not_ours_or_is_in_use_is_left_alone():
    Path("theirs").mkdir()
    Path("theirs/junit.xml").write_text("<testsuite/>")
    other = green("other")
    out = green()
    before = files_of(Path())
    assert status_of("run", "--out", "theirs") == 2
    with locked_folder(out):
        assert (status_of("run"), status_of("report", other, "--out", out)) == (2, 2)
    assert files_of(Path()) == before


@pytest.mark.parametrize(
    ("error", "why"),
    [
        (KeyboardInterrupt(), "Interrupted by SIGINT"),
        (KeyError("bug"), "KeyError('bug')"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_so_does_a_crash_or_ctrl_c_before_the_folder_is_claimed(monkeypatch, error, why):
    Path("harness.toml").touch()

    def fail(*_):
        raise error

    monkeypatch.setattr("harness.cli.run.run", fail)
    out = green()
    with pytest.raises((type(error), click.Abort)):
        status_of("run")
    assert_refused(out, why)


def test_so_does_sigterm(monkeypatch):
    Path("harness.toml").touch()
    monkeypatch.setattr("harness.cli.run.run", lambda *_: signal.raise_signal(signal.SIGTERM))
    out = green()
    assert status_of("run") == 143
    assert_refused(out, "SIGTERM")


def test_so_does_a_status_without_results(monkeypatch):
    monkeypatch.setattr("harness.cli.cells.build", lambda *_: 3)
    out = green()
    assert status_of("build", "--push", "--registry", "localhost/cells") == 3
    assert_refused(out, "exit status 3")


def test_a_command_that_wrote_some_files_leaves_only_those(monkeypatch):
    def fail(request, *_):
        write_results(model.Results(2), request.out)
        return 1

    monkeypatch.setattr("harness.cli.cells.build", fail)
    out = green()
    assert status_of("build", "--push", "--registry", "localhost/cells") == 1
    assert sorted(path.name for path in out.glob("[!.]*.*")) == ["junit.xml", "results.json"]
    assert load_results(out) == model.Results(2)


def test_a_refused_bisection_marks_the_earlier_trials_unless_they_are_in_use():
    mark_as_ours(home := Path("harness-results/bisect"))
    trial = green(home / "jobs/1-cell")
    with locked_folder(home):
        assert status_of("bisect", "a", "b") == 2
    assert load_results(trial).refused is None
    assert status_of("bisect", "a", "b") == 2
    assert_refused(trial)


def test_a_refused_plan_withdraws_the_earlier_outputs():
    outputs = Path("outputs")
    outputs.write_text("theirs=1\n")
    plan = ["pipeline", "--provider", "github", "--outputs", outputs]
    config = ["--config", REPOSITORY / "harness.toml", "--profile", "nightly"]
    assert status_of(*plan, *config, "--cell", "cpu-tf2.15") == 0
    assert "matrix=" in outputs.read_text()
    assert status_of(*plan, *config, "--cell", "absent") == 2
    assert outputs.read_text() == "theirs=1\n"


@pytest.mark.parametrize("target", ["test-matrix", "sweep"])
def test_make_leaves_nothing_green_when_it_cannot_install_the_harness(target):
    shutil.copytree(REPOSITORY / "requirements", "requirements")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, name)
    Path("requirements/bootstrap.py").write_text("raise SystemExit('no network')")
    out = green("our results")
    make = ["make", target, f"PYTHON={sys.executable}", "ARGS=-k a --out 'our results'"]
    assert subprocess.run(make, env={"PATH": os.environ["PATH"]}).returncode != 0
    assert [name for name in REPORTS if (out / name).exists()] == ["results.json"]
    assert (status_of("report", out), load_results(out).jobs) == (2, GREEN.jobs)
