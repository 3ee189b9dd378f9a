"""The commands that reports give to rerun a test or a job."""

import shlex
from pathlib import Path

import pytest

from harness.app.report import report
from harness.app.rerun import portable_command
from harness.plan.request import RunRequest, Selection
from harness.reports.rerun import Rerun, rerun_command
from harness.results import model, outcomes
from harness.results.discovery import Found
from harness.results.store import load_results, to_json
from harness.util import masking
from harness.verdicts.job.merging import merge

SELECTION = ("--cell", "c", "--suite", "s")


def job(*rerun, status="failed", **fields):
    return model.JobResult("c", "s", status, rerun=rerun, **fields)


@pytest.mark.parametrize(
    ("config", "source", "options"),
    [
        ("harness.toml", "{here}/../lib", "--source lib=../lib"),
        ("ci/harness.toml", "{here}/lib", "--config ci/harness.toml --source lib=lib"),
        ("{here}/ci/harness.toml", "lib", "--source lib=../lib"),
        ("../other/gpu.toml", "../other/lib", "--config gpu.toml --source lib=lib"),
    ],
)
def test_a_stored_command_has_no_absolute_path(config, source, options):
    config, source = (Path(path.format(here=Path.cwd())) for path in (config, source))
    request = RunRequest(config=config, sources=(("lib", source),), out=Path("/out"))
    assert shlex.join(portable_command(request)) == f"harness run {options}"


def test_a_secret_comes_from_the_readers_own_environment(monkeypatch):
    monkeypatch.setattr(masking, "_secrets", masking._Secrets())
    masking.learn_secrets({"API_TOKEN": "hunter2-hunter2"})
    request = RunRequest(Selection(env=("API_TOKEN=hunter2-hunter2", "A=1")))
    assert portable_command(request)[2:] == ["--env", "API_TOKEN", "--env", "A=1"]


@pytest.mark.parametrize("program", [["/home/me/bin/harness"], ["/bin/python", "-m", "harness"]])
def test_the_program_of_an_earlier_release_loses_its_path(program):
    assert rerun_command(job(*program, "run", *SELECTION)) == "harness run --cell c --suite s"


def test_the_test_goes_before_pytests_options_and_the_terminal_has_its_own_program():
    stored = job("harness", "run", *SELECTION, "--", "--slow")
    test = outcomes.Test("a.py::b[ ]", "failed")
    assert (
        rerun_command(stored, test, [".venv/bin/harness", "run"])
        == ".venv/bin/harness run --cell c --suite s --test 'a.py::b[ ]' -- --slow"
    )


def test_a_merge_keeps_the_command_of_the_run_that_failed():
    def run(started, ranks, status):
        tests = (outcomes.Test("a.py::b", status),)
        command = ("harness", "run", "--ranks", str(ranks), *SELECTION)
        part = model.Part(started, "finished", setup={"options": {"ranks": str(ranks)}})
        result = job(*command, status=status, started=started, tests=tests, parts=(part,))
        return model.Results(started, jobs=(result,))

    (merged,) = merge([run(1, 4, "failed"), run(2, 2, "passed")]).jobs
    assert "--ranks 4" in rerun_command(merged)


def test_a_job_that_left_no_results_has_a_command_like_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docker-compose.test.yml").write_text("services: {c: {image: a}, lost: {image: a}}")
    Path("harness.toml").write_text("suites.s.paths = '.'")
    ran = job("harness", "run", "--runtime", "host", *SELECTION)
    Path("results.json").write_bytes(to_json(model.Results(1, jobs=(ran,))))
    found = Found(runs={"results.json": "."}, junit={})
    _, lost = report(RunRequest(), found, None, None, against_plan=True).results.jobs
    assert rerun_command(lost) == "harness run --runtime host --cell lost --suite s"


def test_an_option_for_pytest_is_not_taken_for_one_of_ours():
    stored = job("harness", "run", *SELECTION, "--", "--history", "--cell", "x")
    command = Rerun.of(stored)
    assert (command.setup, command.selection) == (("harness", "run"), SELECTION)
    assert not command.has_option("--history")
    assert command.argv == stored.rerun


def test_the_command_of_each_test_ends_as_the_test_did(project):
    project.suite("def test_a(): pass\ndef test_b(): pytest.skip()\ndef test_c(): pass")
    project.run()
    (ran,) = load_results(project.root / "harness-results/results.json").jobs
    commands = [shlex.split(rerun_command(ran, test)) for test in ran.tests]
    assert ["--test" in command for command in commands] == [True, False, True]
    assert [project.run(*command[2:]).status for command in commands] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["floor", "output"])
def test_a_passed_test_is_not_rerun_alone_if_it_takes_all_the_tests_to_meet_a_check(kind):
    stored = job("harness", "run", *SELECTION, checks=(model.Check(kind, "90", "met"),))
    assert "--test" not in rerun_command(stored, outcomes.Test("a.py::b", "passed"))
    assert "--test" in rerun_command(stored, outcomes.Test("a.py::b", "failed"))
