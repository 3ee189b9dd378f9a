"""Buildkite as a CI provider. docs/guides/buildkite.md has the limits that shape this."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from harness.ci.steps import REPORT_FOLDER, Pipeline, Step, lost_history
from harness.config.settings import Buildkite, Settings
from harness.plan.request import DEFAULT_OUT, RunRequest
from harness.util.errors import ConfigError, ExitStatus
from harness.util.text import count_of

_MAX_JOBS_PER_UPLOAD = 500
# One job of each upload is the step that uploads the next part.
_STEPS_PER_PART = _MAX_JOBS_PER_UPLOAD - 1
_MAX_JOBS_PER_BUILD = 4000
# Room for the report, and for the steps that generate and upload the others.
_SPARE_JOBS = 20
# The timeout of a step that neither builds nor tests.
_SHORT_MINUTES = 20
_FREE_PLAN_MINUTES = 240
# The names that Buildkite's agent takes for secrets, and a few like them.
_SECRET_NAME = re.compile(
    r"(^|_)(PASSW(OR)?D|SECRET|TOKEN|(API|PRIVATE|ACCESS|SECRET|SSH)_KEY|CONNECTION_STRING)$",
    re.IGNORECASE,
)
# The agent takes a shorter value for a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1.
_MIN_SECRET_LENGTH = 6
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s$][^/\s]*@")
_REFERENCE = re.compile(r"\$+(\w+|\{\w+\})")
_DOWNLOAD_LOG = DEFAULT_OUT / "download.log"
_RETRY = int(ExitStatus.INFRASTRUCTURE)
_RETRIES = [
    {"exit_status": _RETRY, "limit": 2},
    # A timeout can report -1 too, but with the reason `cancel`.
    {"exit_status": -1, "signal_reason": "none", "limit": 2},
    {"signal_reason": "agent_stop", "limit": 2},
]


def history_key(sweep: str | None) -> str:
    """Name the meta-data by which a build says that it has kept a sweep's or a matrix's history."""
    return f"harness-history-{sweep}" if sweep else "harness-history"


def history_job_key(scope: str) -> str:
    """Name the meta-data that holds the id of the job with one matrix pipeline's history."""
    return f"harness-history:{scope}"


class BuildkiteProvider:
    # Well below its limit for a build, since retries count against that too.
    max_steps = 3000

    def accept(self, request: RunRequest, settings: Settings) -> RunRequest:
        has_no_images = request.runtime == "host" or (request.cluster and request.runtime == "venv")
        if request.registry or has_no_images:
            return request
        return replace(request, registry=(settings.buildkite or Buildkite()).registry)

    def step_for_each_job(self, settings: Settings) -> bool:
        return (settings.buildkite or Buildkite()).step_for_each_job

    def render(self, pipeline: Pipeline, part: int) -> str:
        """Return one upload. If more steps remain, its last step uploads the next part."""
        _refuse_secrets(pipeline)
        count = len(pipeline.steps) - 1
        if count > _MAX_JOBS_PER_BUILD - _SPARE_JOBS:
            raise ConfigError(
                f"{count:,} steps are more than Buildkite's {_MAX_JOBS_PER_BUILD:,} jobs per "
                "build. Split the matrix over builds with --cell."
            )
        # All are rendered, so that a fault in a later part is found before the first is uploaded.
        all_steps = [_render_step(pipeline, step) for step in pipeline.steps]
        steps = all_steps[(part - 1) * _STEPS_PER_PART :]
        if not steps:
            raise ConfigError(f"The pipeline has no part {part}. Leave --part out.")
        if len(steps) > _MAX_JOBS_PER_UPLOAD:
            if pipeline.request.history:
                raise ConfigError(
                    f"--history: {count:,} steps take several uploads, whose agents could split a "
                    "job differently. Leave it out, or split the matrix with --cell."
                )
            steps = steps[:_STEPS_PER_PART]
            steps.append(_render_step(pipeline, _upload_step(pipeline, part + 1)))
        upload: dict[str, object] = {"steps": steps}
        # Only the first part has them, since each upload adds its notifications to the build's.
        notify = _settings(pipeline).notify
        if notify and part == 1:
            upload["notify"] = notify
        return str(yaml.dump(upload, Dumper=_Dumper, sort_keys=False, width=1 << 20))

    def requirements(self, pipeline: Pipeline) -> list[str]:
        settings = _settings(pipeline)
        queue_by_gpus = {step.gpus: _queue(settings, step) for step in pipeline.steps}
        gpu_counts = sorted(queue_by_gpus)
        most_gpus = {queue_by_gpus[gpus]: gpus for gpus in gpu_counts}
        step_counts = Counter(queue_by_gpus[step.gpus] for step in pipeline.steps)

        heading = "The pipeline needs these queues."
        if any(queue_by_gpus.values()):
            heading += " Buildkite rejects it if one does not exist."
        lines = [heading]
        for queue, gpus in most_gpus.items():
            name = queue or "the pipeline's default queue"
            line = f"  {name}: {count_of(step_counts[queue], 'step')}"
            if gpus:
                line += f", on agents with {count_of(gpus, 'GPU')}"
            lines.append(line)
        default_queue_needs_gpus = most_gpus.get(None, 0) > 0
        if default_queue_needs_gpus:
            names = " and ".join(f"gpu-{gpus}" for gpus in gpu_counts if gpus)
            lines.append(
                f"To send only the GPU steps to GPU agents, create {names}, and set "
                'gpu_queue = "gpu-{gpus}" under [buildkite] in harness.toml.'
            )
        if pipeline.has_tolerance and pipeline.carries_history:
            lines.append("A metric has a tolerance, so the report step needs BUILDKITE_API_TOKEN.")
        if long := sum(_minutes(settings, step) > _FREE_PLAN_MINUTES for step in pipeline.steps):
            lines.append(
                f"Buildkite's Free plan stops a step after 4 hours, and {count_of(long, 'step')} "
                "may take longer. For shorter ones, set step_for_each_job or a registry under "
                "[buildkite], or lower its timeouts."
            )
        return lines


def _refuse_secrets(pipeline: Pipeline) -> None:
    for name, value in _as_text(_settings(pipeline).env).items():
        is_literal = len(value) >= _MIN_SECRET_LENGTH and not _REFERENCE.fullmatch(value)
        if (is_literal and _SECRET_NAME.search(name)) or _URL_PASSWORD.search(value):
            raise ConfigError(
                f"{pipeline.request.config}: buildkite.env.{name} holds a secret, which all who "
                "can see the build could read. Remove it, and set it in the agent's environment "
                "hook or with a secrets plugin."
            )


def _minutes(settings: Buildkite, step: Step) -> int:
    minutes = settings.test_timeout_minutes * step.jobs
    if step.builds:
        minutes += settings.build_timeout_minutes
    return minutes or _SHORT_MINUTES


def _render_step(pipeline: Pipeline, step: Step) -> dict[str, Any]:
    settings = _settings(pipeline)
    rendered: dict[str, Any] = {
        "label": step.label,
        "key": step.key,
        "command": "\n".join(_script(pipeline, step, settings)),
        "timeout_in_minutes": _minutes(settings, step),
    }
    agents = _as_text(settings.agents)
    if queue := _queue(settings, step):
        agents["queue"] = queue
    if agents:
        rendered["agents"] = agents
    if settings.env:
        rendered["env"] = _as_text(settings.env)
    if settings.plugins:
        rendered["plugins"] = settings.plugins
    # A retry of an upload could send the same keys twice.
    if step.kind != "upload":
        rendered["retry"] = {"automatic": _RETRIES}
    if step.out:
        rendered["artifact_paths"] = [f"{step.out}/**/*"]
        rendered["depends_on"] = [*step.needs, *step.gates]
    if step.may_fail:
        rendered["soft_fail"] = [{"exit_status": int(ExitStatus.RED)}]
    if step.kind == "report":
        rendered["allow_dependency_failure"] = True
    return rendered


def _script(pipeline: Pipeline, step: Step, settings: Buildkite) -> list[str]:
    call = f"{settings.command} {shlex.join(step.argv)}"
    if step.kind == "upload":
        # Through a file, so that a generator that fails also fails the step.
        return [f"{call} > part.yml", "buildkite-agent pipeline upload --no-interpolation part.yml"]
    if step.kind == "report":
        return _report_script(pipeline, call, settings)
    if step.kind == "test":
        call += " --buildkite-step"
    if step.out:
        return [f"rm -rf {DEFAULT_OUT}", call]
    return [call]


def _report_script(pipeline: Pipeline, call: str, settings: Buildkite) -> list[str]:
    results = pipeline.results_folder
    lines = [
        f"rm -rf {DEFAULT_OUT} && mkdir -p {results}",
        f"if ! buildkite-agent artifact download '{results}/*' . > {_DOWNLOAD_LOG} 2>&1; then",
        f"  cat {_DOWNLOAD_LOG}",
        # The agent fails when nothing matches. Carry on, so that every job is reported as missing.
        f"  grep -qi 'no artifacts found' {_DOWNLOAD_LOG} || exit {_RETRY}",
        "fi",
    ]
    lines += _history_lines(pipeline, settings)
    # The step ends with the report's own status, and is annotated whatever that is.
    on_failure = f"{_annotate_command(pipeline, 'error')} || true"
    lines += [
        f"trap {shlex.quote(on_failure)} EXIT",
        f"{call} || exit",
        "trap - EXIT",
        f"{_annotate_command(pipeline, 'success')} || exit {_RETRY}",
    ]
    return lines


def _annotate_command(pipeline: Pipeline, style: str) -> str:
    options = f"--context harness-{pipeline.scope} --style {style}"
    return f"buildkite-agent annotate {options} < {REPORT_FOLDER}/summary.md"


def _history_lines(pipeline: Pipeline, settings: Buildkite) -> list[str]:
    if history := pipeline.own_history:
        fail = f"echo {shlex.quote(lost_history(history))}; exit {int(ExitStatus.USAGE)};"
        return [f"test -f {shlex.quote(str(history))} || {{ {fail} }}"]
    if not pipeline.carries_history:
        return []
    sweep = pipeline.request.selection.sweep
    argv = ["fetch-history"]
    if sweep:
        argv.append(sweep)
    else:
        argv += ["--scope", pipeline.scope]
    if pipeline.has_tolerance:
        argv.append("--required")
    lines = [f"{settings.command} {shlex.join(argv)} || exit"]
    set_metadata = "buildkite-agent meta-data set"
    if not sweep:
        # printenv avoids a dollar sign, which an upload without --no-interpolation would expand.
        key = history_job_key(pipeline.scope)
        lines.append(f"printenv BUILDKITE_JOB_ID | xargs {set_metadata} {key} || exit {_RETRY}")
    lines.append(f"{set_metadata} {shlex.quote(history_key(sweep))} kept || exit {_RETRY}")
    return lines


def _upload_step(pipeline: Pipeline, part: int) -> Step:
    argv = ["pipeline", *pipeline.request.argv(), "--part", str(part)]
    return Step("upload", pipeline.key("upload", str(part)), f"Upload part {part}", argv)


def _settings(pipeline: Pipeline) -> Buildkite:
    return pipeline.project.settings.buildkite or Buildkite()


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    texts = {}
    for name, value in values.items():
        texts[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return texts


def _queue(settings: Buildkite, step: Step) -> str | None:
    """Return None unless the settings ask for a queue. Buildkite rejects one that is missing."""
    default = _as_text(settings.agents).get("queue")
    if not step.gpus:
        return settings.cpu_queue or default
    if settings.gpu_queues:
        return _smallest_gpu_queue(settings, step)
    if pattern := settings.gpu_queue or default:
        return pattern.replace("{gpus}", str(step.gpus))
    if settings.cpu_queue:
        return f"gpu-{step.gpus}"
    return None


def _smallest_gpu_queue(settings: Buildkite, step: Step) -> str:
    queues = {int(size): queue for size, queue in settings.gpu_queues.items()}
    large_enough = [size for size in queues if size >= step.gpus]
    if not large_enough:
        raise ConfigError(
            f"{step.label} needs {step.gpus} GPUs. Add such a queue to buildkite.gpu_queues."
        )
    return queues[min(large_enough)]


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes no YAML anchors, and writes a script as a literal block."""

    def ignore_aliases(self, _data: object) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
