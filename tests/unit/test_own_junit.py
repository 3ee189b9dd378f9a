"""A run's junit.xml, read alone, gives the status that the run had, with or without --json."""

from dataclasses import replace

import pytest
from support.commands import status_of

from harness.junit.writer import to_junit
from harness.results import model, outcomes
from harness.results.obligations import exit_status

PASSES = outcomes.Test("test_a.py::test_a", "passed")
FAILS = outcomes.Test("test_a.py::test_b", "failed", message="KeyError: 7")
KNOWN = outcomes.Test("test_a.py::test_c", "known", known_because="Keras 3: no such call")
FLAKY = outcomes.Test("test_a.py::test_d", "flaky", message="once")
GREEN = model.JobResult("cpu", "s", "passed", tests=(PASSES,))
RED = model.JobResult("red", "s", "failed", tests=(FAILS,))
NO_GPU = model.JobResult("gpu", "s", "not-run", "this machine has no GPU", obstacle="hardware")
CUT = model.JobResult("cut", "s", "unfinished", "interrupted", tests=(PASSES,))


def run_of(*jobs, **facts):
    return model.Results(1, jobs=jobs, **facts)


RUNS = {
    "green": (run_of(GREEN), 0),
    "red": (run_of(GREEN, RED, NO_GPU), 1),
    "no GPU": (run_of(GREEN, NO_GPU), 0),
    "no GPU, strict": (run_of(GREEN, NO_GPU, strict=True), 3),
    "no engine": (run_of(GREEN, replace(NO_GPU, obstacle="machine")), 3),
    "wrong ref": (run_of(GREEN, replace(NO_GPU, obstacle="configuration")), 2),
    "nothing ran": (run_of(NO_GPU), 3),
    "only known": (run_of(replace(GREEN, status="known", tests=(KNOWN,))), 0),
    "only flaky": (run_of(replace(GREEN, tests=(FLAKY,))), 0),
    "unfinished": (run_of(GREEN, CUT), 3),
    "infrastructure": (run_of(GREEN, replace(CUT, status="infrastructure", tests=())), 3),
    "stopped": (run_of(replace(NO_GPU, tests=(PASSES,)), GREEN, strict=True), 3),
    "refused": (run_of(GREEN, RED, refused="No such option"), 2),
    "interrupted": (run_of(GREEN, CUT, interrupted="SIGINT"), 130),
    "interrupted after the last job": (run_of(GREEN, interrupted="SIGTERM"), 143),
    "unmatched": (run_of(GREEN, unmatched=("test_a.py::test_gone",)), 2),
    "unserved": (run_of(GREEN, NO_GPU, unserved=("--cell gpu",)), 3),
}


@pytest.mark.parametrize("name", RUNS)
def test_every_way_of_reading_it_gives_the_run_s_status(tmp_path, name):
    results, status = RUNS[name]
    file = tmp_path / "junit.xml"
    file.write_bytes(to_junit(results))
    assert exit_status(results) == status
    for options in ([], ["--json"], ["--json", "--out", tmp_path / "out"]):
        assert status_of("report", file, *options) == status
    assert status_of("report", tmp_path / "out") == status
    assert status_of("report", tmp_path / "out/junit.xml") == status


def test_it_keeps_the_reasons(tmp_path, capsys):
    known = replace(GREEN, status="known", tests=(PASSES, KNOWN))
    (tmp_path / "junit.xml").write_bytes(to_junit(run_of(known, NO_GPU)))
    status_of("report", tmp_path)
    output = capsys.readouterr().out
    assert "PARTIAL: 2 jobs (1 passed, 1 NOT RUN); tests: 1 passed, 1 known" in output
    assert "NOT RUN in 1 cell: this machine has no GPU" in output
    assert "1  Keras 3: no such call" in output


@pytest.mark.parametrize(("tests", "status"), [((PASSES,), 0), ((FAILS,), 1)])
def test_a_machine_that_ran_the_job_decides(tmp_path, tests, status):
    (tmp_path / "laptop.xml").write_bytes(to_junit(run_of(NO_GPU, strict=True)))
    (tmp_path / "server.xml").write_bytes(to_junit(run_of(replace(GREEN, cell="gpu", tests=tests))))
    assert status_of("report", tmp_path) == status


@pytest.mark.parametrize("name", ["(not-run)", "a"])
def test_another_tool_s_skips_are_only_skips(tmp_path, name):
    case = f'<testcase name="{name}"><skipped type="known"/></testcase>'
    (tmp_path / "a.xml").write_text(f'<testsuite name="harness">{case}</testsuite>')
    assert status_of("report", tmp_path, "--json") == 1
