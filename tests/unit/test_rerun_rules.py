"""What a later run or a merge keeps of an earlier run, on the fake backend."""

import pytest


@pytest.fixture
def two_files(project):
    project.write("t/test_a.py", "def test_ok(): pass\ndef test_other(): pass")
    project.write("t/test_b.py", "def test_b(): pass")
    project.add("suites", "suite", paths=["t"])
    return project


CHANGES = {
    "a test": lambda p: p.write("t/test_b.py", "def test_b(): assert 0"),
    "a data file": lambda p: p.write("data.txt", ""),
    "the install script": lambda p: p.write("cell/install.sh", "#!/bin/sh\nexit 1"),
    "a setting": lambda p: p.config["suites"]["suite"].update(timeout=99),
    "an expectation": lambda p: p.expect(test="*::test_b", message="old"),
    "a secret": lambda p: p.cell("cell", environment={"API_TOKEN": "another-value"}),
}


@pytest.mark.parametrize("change", [*CHANGES, "the selection", "nothing"])
def test_resume_keeps_a_job_only_if_its_inputs_are_unchanged(two_files, change):
    two_files.cell("cell", environment={"API_TOKEN": "first-value"})
    two_files.add("sweeps", "s", base="cell", axes={"env.A": ["a"]})
    first = two_files.harness(
        "sweep", "s", *(["-k", "ok"] if change == "the selection" else [])
    ).job
    CHANGES.get(change, id)(two_files)
    second = two_files.harness("sweep", "s", "--resume").job
    assert (second["started"] == first["started"]) == (change == "nothing")


@pytest.mark.parametrize("out", ["parts", "parts/2", "parts/merged"])
def test_a_merged_report_hides_no_folder(project, out):
    project.suite("def test_ok(): pass\ndef test_bad(): assert 0")
    project.run("-k", "test_ok", "--out", "parts/1")
    assert project.harness("report", "parts", "--out", out).status == 0
    project.run("-k", "test_bad", "--out", "parts/2")
    assert [project.harness("report", "parts", "--out", out).status for _ in range(2)] == [1, 1]


def test_a_failed_test_that_is_skipped_in_the_rerun_stays_red(project):
    project.suite("def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): assert 0")
    project.run()
    project.suite("def test_a(): pass\ndef test_b(): pytest.skip('later')\ndef test_c(): pass")
    rerun = project.run("--failed")
    assert (rerun.status, rerun.verdicts) == (1, {"test_b": "failed", "test_c": "passed"})
    assert "was skipped now: later" in rerun.tests["test_b"]["message"]


def test_failed_runs_only_the_failures_that_are_named(project):
    project.suite("def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): assert 0")
    project.run()
    project.suite("def test_a(): pass\ndef test_b(): pass\ndef test_c(): assert 0")
    assert project.run("--failed", "--test", "test_suite.py::test_a").status == 2
    rerun = project.run("--failed", "--test", "test_suite.py::test_b")
    assert (rerun.status, rerun.verdicts) == (0, {"test_b": "passed"})
    assert project.run("--failed").verdicts == {"test_c": "failed"}


def test_a_selection_that_matches_no_test_keeps_the_earlier_results(project):
    project.suite("def test_a(): assert 0")
    project.run()
    assert project.run("-k", "typo").status == 2
    assert project.run("--failed").verdicts == {"test_a": "failed"}


def test_failed_forgets_nothing_that_it_did_not_run(project):
    project.suite("def test_a(): assert 0\ndef test_b(): assert 0")
    project.run()
    project.suite("def test_a(): pass\ndef test_b(): assert 0")
    assert project.run("--failed", "-k", "test_a").status == 0
    assert project.run("--failed").verdicts == {"test_b": "failed"}
    project.suite("def test_a(): pass\ndef test_renamed(): assert 0")
    gone = project.run("--failed")
    assert (gone.status, "test_b matches no test" in gone.stdout) == (2, True)
    assert project.run("-k", "typo").status == project.run("--failed").status == 2


def test_an_option_for_display_does_not_narrow_failed(project):
    project.cell("cell", environment={"MODE": "${MODE}"})
    project.suite("def test_a(): assert os.environ['MODE'] == 'good'")
    for mode, options in (("bad", []), ("good", ["--failed"]), ("good", ["--failed", "--", "-v"])):
        project.environment["MODE"] = mode
        assert project.run(*options).status == 1
