"""The generated steps are valid, and keep clear of Buildkite's limits and traps."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.needs import need_command
from support.project import REPOSITORY

VALIDATOR = str(Path(sys.executable).with_name("check-jsonschema"))


def assert_valid(*files):
    need_command(VALIDATOR, "--version")
    subprocess.run([VALIDATOR, "--builtin-schema", "vendor.buildkite", *files], check=True)


def steps_of(project, *arguments):
    """Follow the chain of uploads, and check what the schema cannot."""
    steps = []
    files = []
    words = ["pipeline", *arguments]
    while words:
        result = project.harness(*words)
        assert result.status == 0
        files.append(project.root.parent / f"part-{len(files)}.yml")
        files[-1].write_text(result.stdout)
        part = yaml.load(result.stdout, yaml.CSafeLoader)["steps"]
        assert len(part) <= 500
        steps += part
        is_chained = part[-1]["key"].startswith("upload")
        words = shlex.split(part[-1]["command"].partition(" > ")[0])[1:] if is_chained else None
    seen = set()
    for step in steps:
        assert step["key"] not in seen
        assert set(step.get("depends_on", [])) <= seen
        assert step["command"]
        seen.add(step["key"])
    assert_valid(*files[-2:])
    return {step["label"]: step for step in steps}


def words_of(step):
    return shlex.split(step["command"].splitlines()[-1])


def test_the_shipped_matrix(project):
    config = ["--config", REPOSITORY / "harness.toml"]
    steps = steps_of(project, *config, "--registry", "example.com/cells", "--profile", "*")
    listed = project.harness("list", "--json", *config, "--profile", "*").json["jobs"]

    assert [label for label in steps if "/" in label] == [
        f"{j['cell']}/{j['suite']}" for j in listed
    ]
    assert "Build bad-cpu-keras3" not in steps
    shared = [steps["Build cpu-tf2.16-keras3"]["key"]]
    assert steps["bad-cpu-keras3/tfra-stack"]["depends_on"] == shared
    gpu = "gpu-cuda12.3-cudnn8.9-tf2.15"
    assert steps[f"Build {gpu}"]["depends_on"] == [steps["Check pins"]["key"]]
    assert not [step for step in steps.values() if "agents" in step]
    assert not [step for step in steps.values() if "$" in step["command"]]
    assert_valid(*(REPOSITORY / "buildkite").glob("*.yml"))


def test_awkward_names_and_arguments(project):
    names = [
        "a.b",
        "a-b",
        "a_b",
        "A.B",
        "1.10",
        "no",
        "x" * 120,
        "x" * 121,
        "123e4567-e89b-12d3-a456-426614174000",
    ]
    for name in names:
        project.cell(name, {"UNIQUE": name})
    project.add("sources", "up", git="http://127.0.0.1:1/up")
    project.suite("", name="s.1", source="up")
    nasty = "dir with 'quotes' $(x); `y`"
    steps = steps_of(
        project, "-k", "a or b", "--source", f"up={nasty}", "--package", "lib=dist/x.whl"
    )
    for name in names:
        words = words_of(steps[f"{name}/s.1"])
        options = dict(zip(words[3::2], words[4::2], strict=False))
        assert words[:3] == ["harness", "run", "--strict"]
        assert (options["--cell"], options["-k"], options["--source"]) == (
            name,
            "a or b",
            f"up={nasty}",
        )
        assert options["--package"] == "lib=dist/x.whl"
    folders = []
    for step in steps.values():
        folders += step.get("artifact_paths", [])
    assert len(set(folders)) == len(folders)
    assert all(re.fullmatch(r"[\w:-]{1,100}", step["key"]) for step in steps.values())


def test_retries_soft_failures_queues_and_timeouts(project):
    project.cell("gpu", gpus="all", labels={"harness.experimental": "true"})
    project.suite("", ranks=3)
    queues = {"cpu_queue": "cheap", "gpu_queues": {"2": "small", "4": "large", "8": "huge"}}
    project.config["buildkite"] = {**queues, "test_timeout_minutes": 7}
    steps = steps_of(project)

    plain = steps["cell/suite"]
    soft = steps["gpu/suite"]
    assert (plain["agents"], soft["agents"]) == ({"queue": "cheap"}, {"queue": "large"})
    assert (plain.get("soft_fail"), soft["soft_fail"]) == (None, [{"exit_status": 1}])
    assert plain["timeout_in_minutes"] == 7 + 90
    rules = [
        (rule.get("exit_status"), rule.get("signal_reason")) for rule in plain["retry"]["automatic"]
    ]
    assert rules == [(3, None), (-1, "none"), (None, "agent_stop")]
    assert steps["Report"]["allow_dependency_failure"]
    assert project.harness("pipeline", "--ranks", 9).status == 2


@pytest.mark.parametrize(
    ("settings", "queues", "message"),
    [
        ({}, [None, None, None], "create gpu-1 and gpu-4, and set gpu_queue"),
        ({"cpu_queue": "cpu"}, ["cpu", "gpu-1", "gpu-4"], "gpu-4: 1 step, on agents with 4 GPUs"),
        ({"gpu_queue": "big"}, [None, "big", "big"], "big: 2 steps, on agents with 4 GPUs"),
        ({"agents": {"queue": "all"}}, ["all"] * 3, "all: 4 steps, on agents with 4 GPUs"),
    ],
)
def test_only_queues_that_were_asked_for_are_named_and_all_are_listed(
    project, settings, queues, message
):
    project.services = {"gpu": {"image": "x", "gpus": "all"}}
    project.suite("", name="shared", ranks=2, gpus=1)
    project.suite("", name="wide", gpus=4)
    project.config["buildkite"] = settings
    steps = steps_of(project)
    named = [steps[label].get("agents", {}) for label in ("Report", "gpu/shared", "gpu/wide")]
    assert [agents.get("queue") for agents in named] == queues
    assert message in project.harness("pipeline").stderr


def test_plugins_variables_tags_and_notifications_pass_through(project):
    project.services = {f"c{number}": {"image": "x"} for number in range(510)}
    project.suite("")
    plugins = ["cache#v1.0.0", {"docker-login#v3.0.0": {"username": "ci", "retries": 2}}]
    notify = [{"slack": "#training", "if": 'build.state == "failed"'}]
    given = {"env": {"A": "$no: [x", "N": 1}, "agents": {"docker": True}, "cpu_queue": "q"}
    project.config["buildkite"] = {"plugins": plugins, "notify": notify, **given}
    for step in steps_of(project).values():
        assert (step["plugins"], step["env"]) == (plugins, {"A": "$no: [x", "N": "1"})
        assert step["agents"] == {"docker": "true", "queue": "q"}
    parts = [yaml.safe_load(file.read_text()) for file in sorted(project.root.parent.glob("part*"))]
    assert [part.get("notify") for part in parts] == [notify, None]


def test_without_a_registry_each_image_is_built_by_one_step(project):
    project.cell("twin", environment={"ONLY": "differs here"})
    project.cell("other", {"UNIQUE": "1"})
    project.services["pulled"] = {"image": "x"}
    for name in "ab":
        project.suite("", name=name)
    steps = {k: step for k, step in steps_of(project).items() if step["key"].startswith("test")}
    minutes = {label: step["timeout_in_minutes"] for label, step in steps.items()}
    assert minutes == {"cell and 1 more": 330, "other": 210, "pulled/a": 60, "pulled/b": 60}
    assert "--cell cell --cell twin --suite a --suite b" in steps["cell and 1 more"]["command"]


def test_a_failed_install_is_retried(tmp_path):
    shutil.copytree(REPOSITORY / "buildkite", tmp_path / "buildkite")
    variables = {"HARNESS_REQUIREMENT": str(tmp_path / "absent.whl"), "PIP_NO_INDEX": "1"}
    done = subprocess.run([tmp_path / "buildkite/harness"], env={**os.environ, **variables})
    assert done.returncode == 3


@pytest.mark.parametrize(("cells", "test_steps"), [(110, 550), (650, 650)])
def test_a_large_matrix_is_uploaded_in_parts_within_the_limit_of_a_build(
    project, cells, test_steps
):
    project.services = {f"c{number}": {"image": "x"} for number in range(cells)}
    for name in "abcde":
        project.suite("", name=name)
    steps = steps_of(project)
    assert sum(step["key"].startswith("test") for step in steps.values()) == test_steps
    assert len(steps["Report"]["depends_on"]) == test_steps + 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_steps_that_the_disk_cuts_short_are_exit_three(project, unbuffered):
    project.suite("")
    project.environment["PYTHONUNBUFFERED"] = unbuffered
    with open(project.root / "steps.yml", "w") as steps:
        result = project.harness_with_little_room("pipeline", stdout=steps)
    assert (result.status, "File too large" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("line", "key"),
    [('gpu_queue = "gpu-{gpu}"', "gpu_queue"), ("plugins = [{a = {at = 07:30:00}}]", "plugins")],
)
def test_a_setting_that_buildkite_cannot_take_is_refused(project, line, key):
    project.suite("def test_a(): pass")
    project.harness("list")
    text = (project.root / "harness.toml").read_text()
    config = project.write("other.toml", f"{text}\n[buildkite]\n{line}\n")
    run = project.harness("pipeline", "--config", str(config))
    assert (run.status, key in run.stderr, run.stdout) == (2, True, "")


@pytest.mark.parametrize(
    ("name", "value", "is_refused"),
    [
        ("HF_TOKEN", "hf_hunter2", True),
        ("WANDB_API_KEY", "hunter2", True),
        ("PIP_INDEX_URL", "https://ci:hunter2@example.com/simple", True),
        ("HF_TOKEN", "$FROM_THE_AGENT", False),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", True, False),
        ("HF_TOKEN_PATH", "/run/secrets/token", False),
    ],
)
def test_a_literal_secret_is_refused(project, name, value, is_refused):
    project.suite("")
    project.config["buildkite"] = {"env": {name: value}}
    result = project.harness("pipeline")
    assert (result.status, "hunter2" in result.text) == (2 if is_refused else 0, False)
    assert (f"buildkite.env.{name} holds a secret" in result.stderr) == is_refused


def test_a_step_that_may_outlast_the_free_plan_is_named(project):
    project.suite("")
    for minutes, is_named in ((150, False), (151, True)):
        project.config["buildkite"] = {"test_timeout_minutes": minutes}
        assert ("4 hours, and 1 step may" in project.harness("pipeline").stderr) == is_named
