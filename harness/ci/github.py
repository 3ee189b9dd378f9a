"""GitHub Actions as a CI provider: a pipeline as the outputs of the workflow's plan job."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.ci.github_event import is_enterprise_server, is_untrusted
from harness.ci.logs import defused_json
from harness.ci.steps import Pipeline, Step
from harness.config.settings import Github, Settings
from harness.plan.request import RunRequest
from harness.util.cache import digest
from harness.util.errors import ConfigError
from harness.util.text import count_of

_MAX_MATRIX = 256
# The workflow has a pair of jobs for each round of held steps.
_MAX_STAGES = 2
# A line that `outputs_of` writes.
_OUTPUT = re.compile(
    rb'(?m)^((matrix|builds)={"include":|(check|report|release\d)={"kind":'
    rb"|history=harness-(history|sweep)-).*\n"
)
# The labels of GitHub's standard Linux runners. Any other may be a self-hosted runner's.
_HOSTED = re.compile(r"ubuntu-(latest|slim|\d\d\.\d\d(-arm)?)")
FORK_NOTICE = (
    "This pull request is from a fork, so its jobs get only GitHub's own runners, which have no "
    "GPU. To test it on yours, review it and push it to a branch of this repository."
)


class GithubProvider:
    # The check of the pins is a step too, but is not in the matrix.
    max_steps = _MAX_MATRIX + 1

    def accept(self, request: RunRequest, settings: Settings) -> RunRequest:
        if is_untrusted(os.environ):
            # A fork gets no secrets to log in with, and must not push what others will test.
            return replace(request, registry=None)
        return request

    def step_for_each_job(self, settings: Settings) -> bool:
        return (settings.github or Github()).step_for_each_job

    def render(self, pipeline: Pipeline, part: int) -> str:
        if part != 1:
            raise ConfigError(f"The matrix has no part {part}. Leave --part out.")
        _refuse_what_does_not_fit(pipeline)
        return _as_json(_matrix(pipeline, _tests(pipeline))) + "\n"

    def requirements(self, pipeline: Pipeline) -> list[str]:
        settings = _settings(pipeline)
        tests = _tests(pipeline)
        counts = Counter(", ".join(_runner(settings, step)) for step in tests)
        lines = ["The matrix needs runners with these labels."]
        lines += [f"  {labels}: {count_of(count, 'job')}" for labels, count in counts.items()]
        if _keeps_fork_off(pipeline):
            lines.append(FORK_NOTICE)
        elif any(step.gpus for step in tests) and not settings.gpu_runner:
            lines.append(
                f"The GPU jobs are red unless {', '.join(settings.runner)} has GPUs. Set "
                "gpu_runner under [github] in harness.toml, or select the CPU cells with --cell."
            )
        if held := sum(bool(step.gates) for step in tests):
            lines.append(
                f"A [[hold]] keeps back {count_of(held, 'job')}. In one matrix all start at once, "
                "so that takes the workflow of `harness init --github`."
            )
        if is_enterprise_server(os.environ):
            lines.append(
                "GitHub Enterprise Server does not support the workflow's upload-artifact and "
                "download-artifact. Run `harness run` in one job of your own."
            )
        return lines


def outputs_of(pipeline: Pipeline) -> str:
    """Return the lines for GITHUB_OUTPUT. They give the workflow's other steps their options."""
    first = pipeline.steps[0]
    builds = _builds(pipeline)
    report = pipeline.steps[-1]
    own_history = str(pipeline.own_history) if pipeline.own_history else None
    stages = max(step.stage for step in pipeline.steps)
    outputs: dict[str, object] = {
        "matrix": _matrix(pipeline, steps_of_stage(pipeline, 0)),
        "report": {
            "kind": report.kind,
            "argv": report.argv,
            "folder": str(pipeline.results_folder),
            "config": str(pipeline.request.config),
            "carries_history": pipeline.carries_history,
            "own_history": own_history,
            "has_holds": stages > 0,
            "has_builds": bool(builds),
            "keeps_fork_off": _keeps_fork_off(pipeline),
        },
    }
    # A sweep has no check of the pins.
    if first.kind == "check":
        outputs["check"] = {"kind": first.kind, "argv": first.argv}
    if builds:
        outputs["builds"] = _matrix(pipeline, builds)
    for stage in range(1, stages + 1):
        # It plans again, since its steps could be too long for an environment variable.
        argv = ["github", "release", "--stage", str(stage), *pipeline.request.argv()]
        outputs[f"release{stage}"] = {"kind": "release", "argv": argv}
    lines = [f"{name}={_as_json(value)}\n" for name, value in outputs.items()]
    # The start of the keys under which the workflow caches the history.
    if sweep := pipeline.request.selection.sweep:
        # Not its scope, which is new each night.
        lines.append(f"history=harness-sweep-{digest(sweep, str(pipeline.request.config))[:8]}\n")
    elif pipeline.carries_history:
        lines.append(f"history=harness-history-{pipeline.scope}\n")
    return "".join(lines)


def steps_of_stage(pipeline: Pipeline, stage: int) -> list[Step]:
    return [step for step in _tests(pipeline) if step.stage == stage]


def matrix_output(pipeline: Pipeline, steps: Sequence[Step]) -> str:
    """Return the line for GITHUB_OUTPUT. GitHub refuses an empty matrix, so that gives none."""
    return f"matrix={_as_json(_matrix(pipeline, steps))}\n" if steps else ""


def withdraw_outputs(file: Path) -> None:
    """Take an earlier plan's lines out of a file, so that no job follows them after a refusal."""
    if not file.is_file():
        return
    content = file.read_bytes()
    if _OUTPUT.search(content):
        file.write_bytes(_OUTPUT.sub(b"", content))


def _refuse_what_does_not_fit(pipeline: Pipeline) -> None:
    tests = _tests(pipeline)
    runners = max(len(_builds(pipeline)), *Counter(step.stage for step in tests).values())
    if runners > _MAX_MATRIX:
        raise ConfigError(
            f"{runners:,} runners are more than GitHub's {_MAX_MATRIX} for a matrix. "
            "Split the cells over several workflows with --cell."
        )
    last = tests[-1]
    if last.stage > _MAX_STAGES:
        raise ConfigError(
            f"{last.label} waits for {last.stage} rounds of other jobs, and the GitHub workflow "
            f"has room for {_MAX_STAGES}. Join or remove a [[hold]]."
        )


def _matrix(pipeline: Pipeline, tests: Sequence[Step]) -> dict[str, Any]:
    return {"include": [_matrix_entry(pipeline, step) for step in tests]}


def _matrix_entry(pipeline: Pipeline, step: Step) -> dict[str, Any]:
    settings = _settings(pipeline)
    minutes = settings.test_timeout_minutes * step.jobs
    # If a build job fails, its test jobs try for themselves, and so report the cause.
    if step.builds or pipeline.request.registry:
        minutes += settings.build_timeout_minutes
    name = f"{step.label} (may fail)" if step.may_fail else step.label
    entry = {
        "name": name,
        "key": step.key,
        "runner": _runner(settings, step),
        "minutes": minutes,
        "kind": step.kind,
        "argv": step.argv,
        "folder": str(step.out),
        "may_fail": step.may_fail,
    }
    if registry := pipeline.request.registry:
        entry["registry"] = _server_of(registry)
    if pipeline.request.cluster == "kubernetes":
        # The workflow installs the harness with this extra.
        entry["extra"] = "kubernetes"
    return entry


def _server_of(repository: str) -> str:
    """Tell a registry's host from a user of Docker Hub, as `docker login` needs it."""
    first, _, rest = repository.partition("/")
    is_a_host = rest and (first == "localhost" or "." in first or ":" in first)
    return first if is_a_host else "docker.io"


def _runner(settings: Github, step: Step) -> list[str]:
    labels = _wanted_runner(settings, step)
    if _is_hosted(labels) or not is_untrusted(os.environ):
        return labels
    return ["ubuntu-latest"]


def _keeps_fork_off(pipeline: Pipeline) -> bool:
    settings = _settings(pipeline)
    runners = (_wanted_runner(settings, step) for step in _tests(pipeline))
    return is_untrusted(os.environ) and not all(map(_is_hosted, runners))


def _is_hosted(labels: Sequence[str]) -> bool:
    return all(map(_HOSTED.fullmatch, labels))


def _wanted_runner(settings: Github, step: Step) -> list[str]:
    labels = settings.runner
    if step.gpus and settings.gpu_runner:
        labels = settings.gpu_runner
    return [label.replace("{gpus}", str(step.gpus)) for label in labels]


def _tests(pipeline: Pipeline) -> list[Step]:
    return [step for step in pipeline.steps if step.kind == "test"]


def _builds(pipeline: Pipeline) -> list[Step]:
    return [step for step in pipeline.steps if step.kind == "build"]


def _settings(pipeline: Pipeline) -> Github:
    return pipeline.project.settings.github or Github()


def _as_json(content: object) -> str:
    return defused_json(json.dumps(content, separators=(",", ":")))
