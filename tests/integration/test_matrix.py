"""Cells by suites: selection, what cannot run, parallel jobs, and the reports."""

import os
import pty
import shlex
import signal
import subprocess
from contextlib import suppress

import pytest

PASSES = "def test_a(): pass\ndef test_b(): pytest.skip('why')"


@pytest.fixture
def matrix(project):
    project.cell("cell", {"TFRA_PACKAGE": "None"})
    project.cell("gpu", gpus="all")
    project.cell("late", profiles=["nightly"])
    project.add("sweeps", "s", base="cell", axes={"TFRA_PACKAGE": ["tfra==1"]})
    project.suite(PASSES)
    project.suite(PASSES, name="tfra", needs=[{"condition": "tfra", "reason": "no wheel fits"}])
    project.suite(PASSES, name="slow", profiles=["nightly"])
    return project


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--cell cel", "Did you mean 'cell'?"),
        ("--cell cell -k absent", "matches no test"),
        ("--cell cell --test test_suite.py::absent", "matches no test"),
        ("--cell cell --test test_suite.py --test absent.py", "absent.py matches no test"),
    ],
)
def test_bad_usage_is_exit_two(matrix, arguments, words):
    run = matrix.run(*shlex.split(arguments))
    assert run.status == 2
    assert words in run.text


def test_what_cannot_run_is_shown_and_never_counts_as_passed(matrix):
    run = matrix.run()
    assert run.status == 0
    assert run.statuses == {
        "cell/suite": "passed",
        "cell/tfra": "not-applicable",
        "gpu/suite": "not-run",
        "gpu/tfra": "not-applicable",
    }
    for words in ("PARTIAL", "NOT RUN in 1 cell", "this machine has no GPU", "no wheel fits"):
        assert words in run.stdout
    suites = {suite.get("name"): suite for suite in run.junit}
    assert list(suites) == ["cell/suite", "gpu/suite"]
    assert [suites["cell/suite"].get(key) for key in ("tests", "skipped")] == ["2", "1"]
    assert suites["gpu/suite"].find("*/skipped").get("message").startswith("NOT RUN")


@pytest.mark.parametrize(
    "arguments", ["--strict", "--cell gpu", "--cell cell --cell gpu", "--suite tfra"]
)
def test_not_running_what_was_asked_for_is_exit_three(matrix, arguments):
    assert matrix.run(*arguments.split()).status == 3


def test_a_missing_python_is_not_run(project):
    project.cell("cell", {"PYTHON_VERSION": "3.99"})
    project.suite(PASSES)
    run = project.run()
    assert (run.status, run.job["status"]) == (3, "not-run")
    assert "Python 3.99" in run.job["reason"]


def test_a_failed_build_fails_only_its_own_cell(anywhere):
    anywhere.cell("broken", {"REQUIREMENTS": "pytest==0.0.404"})
    anywhere.suite(PASSES)
    run = anywhere.run()
    assert (run.status, run.statuses) == (1, {"cell/suite": "passed", "broken/suite": "failed"})
    (build,) = run.jobs["broken/suite"]["tests"]
    assert (build["id"], build["cause"]["category"]) == ("(build)", "build")
    assert "0.0.404" in build["message"]


def test_two_jobs_overlap(anywhere):
    """Neither test is let go until both have started."""
    anywhere.cell("other")
    code = """
        def test_meets():
            seen = []
            signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
            print("listening")
            while not seen:
                time.sleep(0.01)
    """
    anywhere.suite(code, timeout=9999)
    process = anywhere.start("run")
    for job in ("cell/suite", "other/suite"):
        anywhere.wait_for_log("listening\n", job)
    assert len(anywhere.containers()) == (2 if anywhere.runtime == "docker" else 0)
    for found in anywhere.processes():
        if found.cmdline()[-1:] == ["rank.runner"] and "rank.keeper" not in found.cmdline():
            found.send_signal(signal.SIGUSR1)
    assert anywhere.finish(process).status == 0


def test_tests_start_before_another_cell_is_built(project):
    flag = project.root / "tested"
    script = f'#!/bin/sh\n[ -z "$SLOW" ] || until [ -e {flag} ]; do sleep 0.05; done'
    project.write("cell/install.sh", script)
    project.services.clear()
    project.cell("slow", {"SLOW": "1"})
    project.cell("quick")
    project.script("", command=["touch", str(flag)])
    assert project.run().status == 0


def test_jobs_flag_runs_one_at_a_time(project):
    project.cell("other")
    project.suite("def test_a(): pass")
    first, second = sorted(project.run("--jobs", 1).jobs.values(), key=lambda job: job["started"])
    rounding = 0.001
    assert first["started"] + first["seconds"] <= second["started"] + rounding


def test_the_printed_command_reruns_just_that_test(project):
    code = (
        "@pytest.mark.parametrize('v', ['fine', '$(a) \\'b\\''])\ndef test_a(v): assert v == 'fine'"
    )
    project.suite(code, ranks=2)
    project.suite(PASSES, name="other")
    (command,) = [
        line for line in project.run("--ranks", 3).stdout.splitlines() if "rerun: " in line
    ]
    rerun = project.run(*shlex.split(command)[3:])
    assert (rerun.status, len(rerun.tests), rerun.job["ranks"]) == (1, 1, 3)


def test_a_keyword_may_leave_some_jobs_empty(project):
    project.suite(PASSES)
    project.suite("def test_other(): pass", name="second", workers=2)
    run = project.run("-k", "test_a")
    assert (run.status, run.statuses) == (0, {"cell/suite": "passed", "cell/second": "deselected"})


def test_auto_says_which_runtime_it_took(anywhere):
    if anywhere.runtime == "venv":
        anywhere.environment["DOCKER_HOST"] = f"unix://{anywhere.root}/absent.sock"
    anywhere.suite(PASSES)
    run = anywhere.run("--runtime", "auto")
    assert run.stdout.startswith(f"runtime: {anywhere.runtime}, since ")
    assert run.results["runtime"] == anywhere.runtime


def test_docker_asked_for_and_absent_is_exit_three(project):
    project.environment["DOCKER_HOST"] = f"unix://{project.root}/absent.sock"
    project.suite(PASSES)
    assert project.run("--runtime", "docker").status == 3


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_live_table(project, no_color):
    flag = project.root / "shown"
    project.suite(
        f"def test_waits():\n    while not os.path.exists('{flag}'): time.sleep(0.02)", timeout=60
    )
    project.environment.update(TERM="xterm", COLUMNS="120", NO_COLOR=no_color)
    leader, follower = pty.openpty()
    process = project.start("run", stdout=follower, stderr=subprocess.DEVNULL)
    os.close(follower)
    shown = b""
    with open(leader, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
            if b"test_suite.py::test_waits" in shown:
                flag.touch()
    assert process.wait() == 0
    assert b"1 to go" in shown
    assert b"test_suite.py::test_waits" in shown
    assert (b"\x1b[32m" in shown) == (not no_color)
