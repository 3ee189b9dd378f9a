"""The matrix and the workflow file are valid, and keep clear of GitHub's limits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.github import WORKFLOW
from support.needs import need_command
from support.project import REPOSITORY

GITHUB = ("pipeline", "--provider", "github")
GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}


def entries_of(project, *arguments):
    matrix = project.harness(*GITHUB, *arguments).json
    assert list(matrix) == ["include"]
    keys = [entry["key"] for entry in matrix["include"]]
    assert len({key.lower() for key in keys if re.fullmatch(r"[\w-]+", key)}) == len(keys)
    return {entry["name"]: entry for entry in matrix["include"]}


def values_of(flag, argv):
    return [argv[at + 1] for at, word in enumerate(argv) if word == flag]


@pytest.mark.parametrize("folder", [".", "ci", "it's #1: ours"])
def test_the_workflow_passes_actionlint(project, folder):
    need_command("actionlint", "--version")
    subprocess.run(["git", "init", "--quiet", project.root], check=True)
    assert project.harness("init", "--github", folder).status == 0
    # With shellcheck on PATH, actionlint checks the scripts too.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    linted = subprocess.run(
        ["actionlint", WORKFLOW],
        cwd=project.root,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert (linted.returncode, linted.stdout) == (0, "")


def test_init_adds_only_the_workflow_to_a_project_and_overwrites_nothing(project):
    assert "Wrote 2 files" in project.harness("init", "--github").stdout
    assert "--cell" not in (project.root / WORKFLOW).read_text().partition("harness pipeline")[2]
    mine = project.write(WORKFLOW, "# mine")
    again = project.harness("init", "--github")
    assert (again.status, mine.read_text()) == (0, "# mine")
    assert f"kept {mine}" in again.stdout


def test_init_brings_the_shipped_matrix_and_selects_its_cpu_cells(project):
    (project.root / ".git").mkdir()
    project.harness("init", "--github", "ci")
    assert "--config ci/harness.toml --cell 'cpu-*'\n" in (project.root / WORKFLOW).read_text()
    shipped = project.harness(*GITHUB, "--config", "ci/harness.toml", "--cell", "cpu-*")
    assert (shipped.status, "GPU" in shipped.stderr) == (0, False)
    assert 'NIGHTLY_SWEEP: "tfra"' in (project.root / WORKFLOW).read_text()
    nightly = project.harness(*GITHUB, "--config", "ci/harness.toml", "--sweep", "tfra")
    assert (nightly.status, "GPU" in nightly.stderr) == (0, False)


@pytest.mark.parametrize("folder", ["${{ github.token }}", "two\nlines"])
def test_init_refuses_a_folder_that_a_workflow_cannot_name(project, folder):
    (project.root / ".git").mkdir()
    result = project.harness("init", "--github", folder)
    assert (result.status, "Rename the folder" in result.stderr) == (2, True)
    assert not (project.root / folder).exists()


def test_the_matrix_has_each_job_of_the_shipped_plan_once(project):
    options = ["--config", REPOSITORY / "harness.toml", "--profile", "*"]
    calls = [entry["argv"] for entry in entries_of(project, *options).values()]
    jobs = project.harness("list", "--json", *options).json["jobs"]
    assert jobs
    for job in jobs:
        with_cell = [argv for argv in calls if job["cell"] in values_of("--cell", argv)]
        with_both = [argv for argv in with_cell if job["suite"] in values_of("--suite", argv)]
        assert len(with_both) == 1


def test_runners_and_timeouts_follow_the_settings(project):
    project.cell("gpu", deploy=GPU)
    project.suite("", name="a", ranks=4)
    project.suite("", name="b")
    project.config["buildkite"] = {"registry": "example.com/cells", "step_for_each_job": True}
    project.config["github"] = {
        "runner": "big",
        "gpu_runner": ["self-hosted", "gpu-{gpus}"],
        "test_timeout_minutes": 7,
    }
    found = {name: (e["runner"], e["minutes"]) for name, e in entries_of(project).items()}
    assert found == {"cell": (["big"], 104), "gpu": (["self-hosted", "gpu-4"], 104)}


@pytest.mark.parametrize(
    ("head", "trust", "is_kept_off"),
    [
        ({"full_name": "them/it"}, "false", True),
        (None, "false", True),
        ({"full_name": "them/it"}, "true", False),
        ({"full_name": "us/it"}, "false", False),
    ],
)
def test_a_fork_gets_neither_our_runners_nor_our_registry(project, head, trust, is_kept_off):
    project.cell("gpu", {"OTHER": "build"}, deploy=GPU)
    project.suite("")
    project.config["github"] = {"runner": "ubuntu-24.04-arm", "gpu_runner": "ubuntu-gpu"}
    sides = {"head": {"repo": head}, "base": {"repo": {"full_name": "us/it"}}}
    event = project.write("../event.json", json.dumps({"pull_request": sides}))
    project.environment.update(GITHUB_EVENT_PATH=str(event), HARNESS_TRUST_FORKS=trust)
    cpu, gpu = entries_of(project, "--registry", "example.com/team/cells").values()
    assert cpu["runner"] == ["ubuntu-24.04-arm"]
    expected = (["ubuntu-latest"], None) if is_kept_off else (["ubuntu-gpu"], "example.com")
    assert (gpu["runner"], gpu.get("registry")) == expected


def test_the_plan_says_what_will_not_work(project):
    project.cell("cell", deploy=GPU)
    project.suite("")
    project.environment["GITHUB_SERVER_URL"] = "https://git.example.com"
    said = project.harness(*GITHUB).stderr
    assert ("Set gpu_runner" in said, "Enterprise Server" in said) == (True, True)


def test_a_large_matrix_shares_runners_and_then_is_refused(project):
    project.config["github"] = {"step_for_each_job": True}
    for name in "ab":
        project.suite("", name=name)
    for count, expected in ((128, 256), (129, 129), (256, 256)):
        for number in range(1, count):
            project.cell(f"cell{number}")
        assert len(entries_of(project)) == expected
    project.cell("one-more")
    result = project.harness(*GITHUB)
    assert (result.status, result.stdout, "GitHub's 256" in result.stderr) == (2, "", True)


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ([*GITHUB, "--outputs", "absent/file"], {}, "absent/file: No such file"),
        (["pipeline", "--outputs", "file"], {}, "--outputs is for --provider github"),
        (["pipeline", "--provider", "gitlab"], {}, "'buildkite', 'github'"),
        (GITHUB, {"runner": "cpu-{gpus}"}, "only `gpu_runner`"),
        (GITHUB, {"runer": "big"}, "Did you mean 'runner'?"),
        (["github", "step"], {}, "HARNESS_STEP holds no step"),
    ],
)
def test_what_cannot_work_is_refused(project, words, settings, message):
    project.suite("")
    project.add("sweeps", "modes", base="cell", axes={"env.MODE": ["a", "b"]})
    project.config["github"] = settings
    result = project.harness(*words)
    assert (result.status, result.stdout, message in result.stderr) == (2, "", True)
