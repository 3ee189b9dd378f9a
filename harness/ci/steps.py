"""The steps of a build: a pin check, image builds, tests, and a report."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.backends.resources import gpus_needed
from harness.builders.docker.recipe import image_key
from harness.builders.packages import applies_to
from harness.config.cell import Cell
from harness.config.settings import Buildkite
from harness.plan.jobs import Job, Plan
from harness.plan.request import Selection
from harness.util.cache import digest
from harness.util.errors import ConfigError, ExitStatus

Step = dict[str, Any]

HISTORY_ARTIFACT = "harness-results/report/history.db"
_STEPS, _REPORT = "harness-results/steps", "harness-results/report"
_MAX_JOBS_PER_BUILD = 4000
# Beyond this a cell's suites share a step, since retries count against the limit too.
_MAX_SEPARATE_STEPS = 3000
_SHORT_MINUTES = 20


@dataclass(frozen=True)
class Request:
    """What every step is told."""

    settings: Buildkite
    config: Sequence[str]
    runtime: str
    # --source and --package, as given.
    sources: Sequence[str]
    packages: Sequence[tuple[str, str]]
    no_prune: bool = False
    fail_on: str = "any"


def history_mark(sweep: str) -> str:
    return f"harness-history-{sweep}"


class Steps:
    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request, self._settings = plan, request, request.settings
        self._sweep = plan.selection.sweep
        # Two pipelines may be uploaded into one build, and keys are unique across it.
        self._scope = digest(plan.selection.words(), request.config)[:6]
        self._package_words = [w for n, p in request.packages for w in ("--package", f"{n}={p}")]

    def all(self) -> list[Step]:
        """Each comes after those that it depends on."""
        # A sweep expects conflicts, and has been pruned by the same rules.
        gate = [] if self._sweep else [self._check()]
        after_gate = [step["key"] for step in gate]
        images = self._images() if self._settings.registry else []
        builds = [self._build(cells, after_gate) for cells in images]
        needs = {
            cell.name: [step["key"]]
            for cells, step in zip(images, builds, strict=True)
            for cell in cells
        }
        groups = self._groups(len(builds))
        tests = [self._test(jobs, needs.get(jobs[0].cell.name, after_gate)) for jobs in groups]
        steps = [*gate, *builds, *tests]
        if len(steps) > _MAX_JOBS_PER_BUILD - 20:
            raise ConfigError(
                f"{len(steps):,} steps are more than Buildkite's {_MAX_JOBS_PER_BUILD:,} jobs per "
                "build. Split the matrix over builds with --cell."
            )
        return [*steps, self._report([step["key"] for step in steps])]

    def upload(self, part: int, options: Sequence[str]) -> Step:
        generate = self.command("pipeline", *options, "--part", str(part))
        # Through a file, so that a generator that fails also fails the step.
        lines = [
            f"{generate} > part.yml",
            "buildkite-agent pipeline upload --no-interpolation part.yml",
        ]
        step = self._step("upload", str(part), f"Upload part {part}", lines, _SHORT_MINUTES)
        # A retry could upload the same keys twice.
        del step["retry"]
        return step

    def command(self, verb: str, *words: str) -> str:
        return f"{self._settings.command} {shlex.join([verb, *self._request.config, *words])}"

    def _check(self) -> Step:
        selection = self._plan.selection
        words = Selection(selection.cells, profiles=selection.profiles).words()
        return self._step(
            "check", "pins", "Check pins", [self.command("check", *words)], _SHORT_MINUTES
        )

    def _images(self) -> list[list[Cell]]:
        by_content: dict[object, list[Cell]] = {}
        for cell in {job.cell.name: job.cell for job in self._plan.jobs}.values():
            # A wheel may not exist yet, but it is the same one for every cell.
            names = [
                n
                for n, _ in self._request.packages
                if applies_to(n, cell, self._plan.project.cells)
            ]
            if cell.build or names:
                by_content.setdefault((image_key(cell), *names), []).append(cell)
        return list(by_content.values())

    def _build(self, cells: Sequence[Cell], depends_on: list[str]) -> Step:
        names = tuple(cell.name for cell in cells)
        selection = replace(self._plan.selection, cells=names, keyword=None, tests=(), ranks=None)
        words = ["build", "--push", *selection.words(), *self._cell_inputs()]
        minutes = self._settings.build_timeout_minutes
        step = self._working_step("build", names[0], f"Build {names[0]}", words, minutes)
        return self._softened(step, cells) | {"depends_on": depends_on}

    def _groups(self, other_steps: int) -> Iterator[list[Job]]:
        jobs = self._plan.jobs
        is_crowded = other_steps + len(jobs) > _MAX_SEPARATE_STEPS
        groups: dict[str, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.cell.name if is_crowded else job.name, []).append(job)
        return iter(groups.values())

    def _test(self, jobs: Sequence[Job], depends_on: list[str]) -> Step:
        cell, suites = jobs[0].cell, tuple(job.suite_name for job in jobs)
        name = jobs[0].name if len(jobs) == 1 else cell.name
        selection = replace(self._plan.selection, cells=(cell.name,), suites=suites, profiles=())
        words = [
            "run",
            "--strict",
            *selection.words(),
            *self._request.sources,
            *self._cell_inputs(),
        ]
        if jobs[0].is_narrowed:
            # Another step may have the tests that this one lacks.
            words.append("--allow-deselected")
        step = self._working_step(
            "test", name, name, words, self._settings.test_timeout_minutes * len(jobs)
        )
        queue = self._queue(max(map(gpus_needed, jobs)), name)
        return self._softened(step, [cell]) | {"agents": {"queue": queue}, "depends_on": depends_on}

    def _cell_inputs(self) -> list[str]:
        registry = ["--registry", self._settings.registry] if self._settings.registry else []
        no_check = ["--no-check"] if self._request.no_prune else []
        return ["--runtime", self._request.runtime, *registry, *self._package_words, *no_check]

    def _queue(self, gpus: int, job: str) -> str:
        if not gpus:
            return self._settings.cpu_queue
        queues = {int(size): queue for size, queue in self._settings.gpu_queues.items()}
        if not queues:
            return self._settings.gpu_queue.replace("{gpus}", str(gpus))
        if gpus > max(queues):
            raise ConfigError(f"{job} needs {gpus} GPUs. Add such a queue to buildkite.gpu_queues.")
        return queues[min(size for size in queues if size >= gpus)]

    def _report(self, depends_on: list[str]) -> Step:
        selection = replace(self._plan.selection, ranks=None)
        steps, report = f"{_STEPS}-{self._scope}", _REPORT
        words = [steps, "--against-plan", *selection.words(), "--out", report]
        lines = [
            f"rm -rf harness-results && mkdir -p {steps}",
            # Matching nothing is an error to the agent. To us it is a plan's worth of missing jobs.
            f"buildkite-agent artifact download '{steps}/*' . || echo 'Nothing was found.'",
        ]
        if self._sweep:
            words += ["--history", HISTORY_ARTIFACT, "--fail-on", self._request.fail_on]
            words += ["--no-prune"] if self._request.no_prune else []
            lines += [
                f"{self._settings.command} fetch-history {shlex.quote(self._sweep)}",
                f"buildkite-agent meta-data set {shlex.quote(history_mark(self._sweep))} kept",
            ]
        annotate = f"buildkite-agent annotate --context harness-{self._scope} --style"
        lines += [
            f"if {self.command('report', *words)}; then",
            f"  {annotate} success < {report}/summary.md",
            "else",
            f"  {annotate} error < {report}/summary.md",
            "  exit 1",
            "fi",
        ]
        return self._step("report", "all", "Report", lines, _SHORT_MINUTES) | {
            "artifact_paths": [f"{report}/**/*"],
            "depends_on": depends_on,
            "allow_dependency_failure": True,
        }

    def _working_step(
        self, kind: str, name: str, label: str, words: list[str], minutes: int
    ) -> Step:
        # Each step has a folder of its own, or a download would keep only one step's files.
        out = f"{_STEPS}-{self._scope}/{self._key(kind, name)}"
        lines = ["rm -rf harness-results", self.command(*words, "--out", out)]
        return self._step(kind, name, label, lines, minutes) | {"artifact_paths": [f"{out}/**/*"]}

    def _step(self, kind: str, name: str, label: str, lines: list[str], minutes: int) -> Step:
        return {
            "label": label,
            "key": self._key(kind, name),
            "command": "\n".join(lines),
            "agents": {"queue": self._settings.cpu_queue},
            "timeout_in_minutes": minutes,
            "retry": {
                "automatic": [
                    {"exit_status": int(ExitStatus.INFRASTRUCTURE), "limit": 2},
                    # A timeout can report -1 too, but with the reason `cancel`.
                    {"exit_status": -1, "signal_reason": "none", "limit": 2},
                    {"signal_reason": "agent_stop", "limit": 2},
                ]
            },
        }

    def _softened(self, step: Step, cells: Sequence[Cell]) -> Step:
        """In a sweep red cells are an answer, and the report decides the build's result."""
        is_soft = self._sweep or all(cell.experimental for cell in cells)
        return step | {"soft_fail": [{"exit_status": int(ExitStatus.RED)}]} if is_soft else step

    def _key(self, kind: str, name: str) -> str:
        """Dots and slashes are not allowed, and the hash keeps apart names that differ in them."""
        return f"{kind}-{re.sub(r'[^A-Za-z0-9_-]', '-', name)[:80]}-{digest(self._scope, name)[:8]}"
