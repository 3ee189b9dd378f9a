"""Shards with real processes: by hand, from a pipeline, and fanned out over a cluster."""

import json
import shlex
from dataclasses import replace

import pytest
import yaml
from support.places import each
from support.project import PLUGINS

from harness.app import context
from harness.app.run import run
from harness.history.database import opened
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results import model, outcomes

TWO_TESTS = "def test_one(): print('said {0}')\ndef test_two(): open('{0}.out', 'w').close()\n"


def ids_in(folder):
    (job,) = json.loads((folder / "results.json").read_text())["jobs"]
    return {test["id"]: test["verdict"] for test in job["tests"]}


def report(project, *arguments):
    return project.harness("report", *arguments, "--out", "harness-results")


@pytest.fixture
def two_files(project):
    for name in "ab":
        project.write(f"t/test_{name}.py", TWO_TESTS.format(name))
    keys = {"must_print": ["said a", "said b"], "artifacts": ["*.out"]}
    project.add("suites", "suite", paths=["t"], ranks=2, shards=2, **keys)
    return project


@pytest.mark.quick
def test_a_frozen_split_runs_each_test_once_and_a_missing_shard_is_red(two_files):
    project = two_files
    project.write("t/test_b.py", TWO_TESTS.format("b") + "def test_bad(): assert 0\n")
    for index in (1, 2):
        project.run("--shard", f"{index}/2", "--history", "h.db", "--out", f"even/{index}")
    assert sorted(len(ids_in(project.root / f"even/{index}")) for index in (1, 2)) == [2, 3]
    whole = report(project, "even", "--history", "h.db")
    verdicts = ids_in(whole.out)
    assert (whole.status, list(verdicts.values()).count("passed"), len(verdicts)) == (1, 4, 5)

    planned = project.harness("pipeline", "--runtime", "venv", "--history", "h.db").stdout
    steps = [step for step in yaml.safe_load(planned)["steps"] if "shard" in step["label"]]
    commands = [shlex.split(step["command"].splitlines()[-1])[1:] for step in steps]
    assert [command[command.index("--split") + 1] != "even" for command in commands] == [True] * 2
    # The split knows neither of these, and the agents have no history.
    (project.root / "h.db").unlink()
    project.write("t/test_b.py", TWO_TESTS.format("b") + "def test_new(): pass\n")
    project.write("t/test_0.py", "def test_new(): pass\n")
    for index, command in enumerate(commands):
        assert project.harness(*command, "--out", f"timed/{index}").status == 0
    first, second = (ids_in(project.root / f"timed/{index}") for index in (0, 1))
    assert (len(first) + len(second), len(first | second)) == (6, 6)
    merged = report(project, "timed", "--against-plan")
    assert (merged.status, len(merged.job["tests"])) == (0, 6)
    folder = merged.out / merged.job["artifacts_folder"]
    files = [folder / artifact["name"] for artifact in merged.job["artifacts"]]
    assert [file.exists() for file in files] == [True, True]

    lacking = report(project, "timed/0")
    assert lacking.status == 1
    assert "Shard 2 of 2 left no results" in lacking.text


@pytest.mark.parametrize("keys", [{"ranks": 1}, {"workers": 1}])
def test_with_a_history_the_longest_file_starts_first(project, keys):
    tests = {
        f"t/test_{name}.py::test_it": seconds
        for name, seconds in zip("abc", (2, 1, 3), strict=True)
    }
    for test in tests:
        project.write(test.partition("::")[0], "def test_it(): pass")
    project.add("suites", "suite", paths=["t"], **keys)
    part = model.Part(1, "finished", finished=tuple(tests))
    timed = tuple(outcomes.Test(test, "passed", seconds) for test, seconds in tests.items())
    with opened(project.root / "h.db") as history:
        job = model.JobResult("cell", "suite", "passed", tests=timed, parts=(part,))
        history.record(model.Results(1, jobs=(job,)))
    ran = project.run("--history", "h.db")
    assert list(ids_in(ran.out)) == sorted(tests, key=tests.get, reverse=True)
    assert (ran.status, len(ran.job["attempts"])) == (0, 3 if "ranks" in keys else 1)


def test_github_gets_a_job_for_each_shard_and_a_script_is_split_by_its_variants(project):
    project.script("assert sys.argv[1] != 'b'", variants={"a": "a", "b": "b"}, shards=5)
    project.suite("def test_it(): pass")
    options = ["--provider", "github", "--runtime", "venv", "--reuse"]
    first, second, whole = project.harness("pipeline", *options).json["include"]
    assert (second["name"], whole["name"]) == ("cell/script shard 2/2", "cell/suite")
    assert "--reuse" in whole["argv"]
    for step, verdicts in ((first, {"a": "passed"}), (second, {"b": "failed"})):
        project.harness(*step["argv"])
        assert ids_in(project.root / step["folder"]) == verdicts


def test_a_coverage_floor_is_held_against_all_shards_together(project):
    project.cell("cell", {"REQUIREMENTS": PLUGINS})
    project.write(
        "lib.py", "def a():\n    return 1\ndef b():\n    return 2\ndef c():\n    return 3"
    )
    code = "import lib\ndef test_a(): lib.a()\ndef test_b(): lib.b()\n"
    project.suite(code, pytest_args="--cov=lib --cov-fail-under=80")
    for index in (1, 2, 3):
        assert project.run("--shard", f"{index}/3", "--out", f"shards/{index}").status == 0
    merged = report(project, "shards")
    assert (merged.status, merged.job["coverage"]["shown"]) == (0, "83")
    assert merged.results["coverage"]["shown"] == "83.3"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shard", "0/2"], "I counts from 1"),
        (["--shard", "1/2", "--split", "eNqL"], "not a split"),
    ],
)
def test_a_wrong_shard_is_refused(two_files, arguments, words):
    refused = two_files.run(*arguments)
    assert (refused.status, words in refused.text) == (2, True)


def assert_fanned_out(out):
    (job,) = json.loads((out / "results.json").read_text())["jobs"]
    assert (job["status"], len(job["tests"])) == ("passed", 4)
    shards = sorted((part["shard"]["index"], len(part["finished"])) for part in job["parts"])
    assert shards == [(1, 2), (2, 2)]
    assert len(list(out.glob("jobs/cell/suite@*/job.log"))) == 2
    return job


def test_a_backend_for_a_cluster_gets_one_allocation_for_each_shard(two_files, monkeypatch):
    """This machine stands in for the cluster."""
    choose = context.choose_runtime
    allocations = []

    def choose_local(request, *others):
        builder, backend, why = choose(replace(request, backend=None), *others)
        backend.name = "slurm"
        backend.shares_this_machine = False
        allocate = backend.allocate
        backend.allocate = lambda *given: allocations.append(given) or allocate(*given)
        return builder, backend, why

    two_files.save()
    monkeypatch.setattr(context, "choose_runtime", choose_local)
    monkeypatch.setattr("os.environ", two_files.environment)
    monkeypatch.chdir(two_files.root)
    request = RunRequest(runtime="venv", backend="slurm", reuse=True)
    for is_reused in (False, True):
        assert run(request, Console()) == 0
        job = assert_fanned_out(two_files.root / request.out)
        assert (len(allocations), bool(job["reused_from"])) == (2, is_reused)


@each("slurm", "kubernetes")
def test_a_cluster_runs_each_shard_as_a_job_of_its_own(place, two_files):
    outcome = place.run()
    assert outcome.status == 0
    assert_fanned_out(outcome.out)
