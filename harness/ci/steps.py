"""The steps of a CI build, for any provider: a pin check, image builds, tests, and a report."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path
from typing import Literal

from harness.ci.grouping import jobs_by_step
from harness.config.cell import Cell
from harness.config.project import Project
from harness.config.suite_names import without_ranks
from harness.plan.holds import Holds
from harness.plan.jobs import Job, Plan
from harness.plan.request import DEFAULT_OUT, RunRequest, Selection
from harness.plan.shards import frozen
from harness.util.cache import digest
from harness.verdicts.job.baselines import BAD_VALUES

REPORT_FOLDER = DEFAULT_OUT / "report"
HISTORY_ARTIFACT = str(REPORT_FOLDER / "history.db")

Kind = Literal["check", "build", "test", "report", "upload"]


@dataclass(frozen=True)
class Step:
    kind: Kind
    key: str
    label: str
    # The arguments of its one call of the harness.
    argv: Sequence[str]
    # The keys of the steps that it waits for.
    needs: Sequence[str] = ()
    # The folder that it writes, which is to be kept as artifacts.
    out: Path | None = None
    # How many jobs it runs.
    jobs: int = 0
    # Whether it may have to build a cell.
    builds: bool = False
    gpus: int = 0
    # Whether it may be red without failing the build.
    may_fail: bool = False
    # The keys of the test steps that a [[hold]] makes it wait for, besides `needs`.
    gates: Sequence[str] = ()
    # How many rounds of such steps come before it.
    stage: int = 0


@dataclass(frozen=True)
class Pipeline:
    project: Project
    # With this request, `harness pipeline` generates the same steps again.
    request: RunRequest
    # Two pipelines may be uploaded into one build, and this keeps their keys and folders apart.
    scope: str
    # Each comes after those that it needs.
    steps: Sequence[Step] = ()
    # Whether a job has a metric with a tolerance, which only a history can judge.
    has_tolerance: bool = False

    @property
    def carries_history(self) -> bool:
        """Say whether the report's history is handed from each build to the next."""
        if self.request.selection.sweep:
            return True
        return self.has_tolerance and not self.own_history

    @property
    def own_history(self) -> Path | None:
        """Return the --history that a tolerance is judged by. The user has to keep that file."""
        if self.has_tolerance and not self.request.selection.sweep:
            return self.request.history
        return None

    @property
    def results_folder(self) -> Path:
        return DEFAULT_OUT / f"steps-{self.scope}"

    def key(self, kind: Kind, name: str) -> str:
        """Make a key without dots or slashes. The hash keeps apart names that differ in them."""
        safe_name = re.sub(r"[^A-Za-z0-9_-]", "-", name)[:80]
        return f"{kind}-{safe_name}-{digest(self.scope, name)[:8]}"


def pipeline_of(
    plan: Plan, request: RunRequest, max_steps: int, step_for_each_job: bool
) -> Pipeline:
    scope = digest(RunRequest(request.selection, request.config).argv())[:6]
    pipeline = Pipeline(plan.project, request, scope, has_tolerance=_has_tolerance(plan.jobs))
    # A sweep expects conflicts, and has been pruned by the same rules.
    steps = [] if request.selection.sweep else [_check_step(pipeline)]
    check_keys = [step.key for step in steps]

    build_keys: dict[str, list[str]] = {}
    # Without a registry a build cannot leave its agent, so the test steps build for themselves.
    local_builds: dict[str, int] = {}
    for number, cells in enumerate(_cells_by_build(plan, request)):
        if request.registry:
            step = _build_step(pipeline, cells, check_keys)
            steps.append(step)
            build_keys.update({cell.name: [step.key] for cell in cells})
        else:
            local_builds.update({cell.name: number for cell in cells})

    shared_builds = {} if step_for_each_job else local_builds
    pairs = [(job.cell, job.suite_name) for job in plan.jobs]
    holds = Holds(plan.project, pairs, plan.selection.ranks)
    groups = jobs_by_step(plan.jobs, holds, max_steps - len(steps), shared_builds)
    shared_steps = Counter(jobs[0].cell.name for jobs in groups if len(jobs) > 1)
    tests = []
    for jobs in groups:
        cell = jobs[0].cell.name
        name = _name_of(jobs, is_the_cell_s_only=shared_steps[cell] == 1)
        needs = build_keys.get(cell, check_keys)
        tests.append(_test_step(pipeline, name, jobs, needs, builds=cell in local_builds))
    steps += _with_gates(tests, groups, holds)

    steps.append(_report_step(pipeline, [step.key for step in steps]))
    return replace(pipeline, steps=steps)


def _with_gates(tests: Sequence[Step], groups: Sequence[Sequence[Job]], holds: Holds) -> list[Step]:
    """Let each test step wait for the steps that have its jobs' gates, and put it after them."""
    keys_by_job: dict[str, list[str]] = {}
    for step, jobs in zip(tests, groups, strict=True):
        for job in jobs:
            keys_by_job.setdefault(job.name, []).append(step.key)
    gates: dict[str, list[str]] = {}
    for step, jobs in zip(tests, groups, strict=True):
        barriers = dict.fromkeys(chain.from_iterable(holds.before(job.name) for job in jobs))
        names = chain.from_iterable(barrier.gates for barrier in barriers)
        keys = dict.fromkeys(chain.from_iterable(keys_by_job[name] for name in names))
        gates[step.key] = [key for key in keys if key != step.key]
    stages: dict[str, int] = {}
    for key in TopologicalSorter(gates).static_order():
        stages[key] = max((stages[gate] + 1 for gate in gates[key]), default=0)
    held = [replace(step, gates=gates[step.key], stage=stages[step.key]) for step in tests]
    return sorted(held, key=lambda step: step.stage)


def lost_history(file: Path) -> str:
    """Return the error of a report step that lacks the pipeline's `own_history`."""
    return (
        f"{file}: no such history, so no tolerance can be judged. Keep it where every build finds "
        "it, starting with an empty file. Or leave out --history, and the pipeline keeps its own."
    )


def _has_tolerance(jobs: Sequence[Job]) -> bool:
    return any(job.has_tolerance for job in jobs)


def _check_step(pipeline: Pipeline) -> Step:
    given = pipeline.request.selection
    request = RunRequest(Selection(given.cells, profiles=given.profiles), pipeline.request.config)
    request = _with_host_runtime(request, pipeline)
    return Step("check", pipeline.key("check", "pins"), "Check pins", ["check", *request.argv()])


def _cells_by_build(plan: Plan, request: RunRequest) -> list[list[Cell]]:
    """Group the cells that have the same build, and leave out those with nothing to build."""
    # Imported late: only `pipeline` needs the builders.
    from harness.builders.docker.recipe import floats, image_key
    from harness.builders.packages import applies_to

    def must_be_pushed(cell: Cell) -> bool:
        """A floating tag may move during the CI build, so one step pushes what the others test."""
        if not request.registry:
            return False
        return any(floats(cell, job.suite.requirements) for job in plan.jobs if job.cell is cell)

    if request.runtime == "host":
        return []
    groups: dict[tuple[str, tuple[str, ...]], list[Cell]] = {}
    for cell in plan.cells_with_jobs:
        # A --package may not exist yet, so its name stands for its content.
        packages = [name for name in request.replaced if applies_to(name, cell, plan.project.cells)]
        if request.runtime == "venv":
            key = digest(dict(cell.args))
        elif cell.build or packages or must_be_pushed(cell):
            key = image_key(cell)
        else:
            continue
        groups.setdefault((key, tuple(packages)), []).append(cell)
    return list(groups.values())


def _build_step(pipeline: Pipeline, cells: Sequence[Cell], needs: Sequence[str]) -> Step:
    names = tuple(cell.name for cell in cells)
    key = pipeline.key("build", names[0])
    request = _step_request(pipeline, key)
    request = replace(request, sources=(), backend=None, reuse=False, reuse_store=None)
    # Without --ranks, a count that it gave would name no suite.
    suites = tuple(map(without_ranks, request.selection.suites))
    request = request.selecting(
        cells=names, suites=suites, keyword=None, tests=(), ranks=None, nodes=None, verify=()
    )
    return Step(
        kind="build",
        key=key,
        label=f"Build {names[0]}",
        argv=["build", "--push", *request.argv()],
        needs=needs,
        out=request.out,
        builds=True,
        may_fail=_may_fail(pipeline, cells),
    )


def _name_of(jobs: Sequence[Job], is_the_cell_s_only: bool) -> str:
    first = jobs[0]
    if len(jobs) == 1:
        return first.title
    return first.cell.name if is_the_cell_s_only else f"{first.name}, ..."


def _test_step(
    pipeline: Pipeline, name: str, jobs: Sequence[Job], needs: Sequence[str], builds: bool
) -> Step:
    first = jobs[0]
    cells = {job.cell.name: job.cell for job in jobs}
    suites = tuple(dict.fromkeys(job.suite_name for job in jobs))
    label = name if len(cells) == 1 else f"{name} and {len(cells) - 1} more"
    key = pipeline.key("test", name)
    request = replace(_step_request(pipeline, key), strict=True)
    request = request.selecting(cells=tuple(cells), suites=suites, profiles=())
    if shard := first.shard:
        request = replace(request, shard=(shard.index, shard.count), split=frozen(shard))
    if _has_tolerance(jobs):
        # Only the report step has the history, and it cannot measure a suspect metric again.
        request = replace(request, measurements=BAD_VALUES)
    argv = ["run", *request.argv()]
    if first.is_narrowed or any(job.is_provisional for job in jobs):
        # The selected tests may all be in other steps, or the build may show that none applies.
        argv.append("--allow-deselected")
    # With a backend the GPUs are the cluster's, and the step's agent needs none.
    gpus = 0 if request.cluster else max(job.gpus_needed for job in jobs)
    return Step(
        kind="test",
        key=key,
        label=label,
        argv=argv,
        needs=needs,
        out=request.out,
        jobs=len(jobs),
        builds=builds,
        gpus=gpus,
        may_fail=_may_fail(pipeline, list(cells.values())),
    )


def _report_step(pipeline: Pipeline, needs: Sequence[str]) -> Step:
    given = pipeline.request
    history = Path(HISTORY_ARTIFACT) if pipeline.carries_history else given.history
    request = RunRequest(given.selection, given.config, history=history, out=REPORT_FOLDER)
    if given.selection.sweep:
        request = replace(request, fail_on=given.fail_on, no_prune=given.no_prune)
    request = _with_host_runtime(request, pipeline)
    argv = ["report", str(pipeline.results_folder), "--against-plan", *request.argv()]
    return Step("report", pipeline.key("report", "all"), "Report", argv, needs, REPORT_FOLDER)


def _with_host_runtime(request: RunRequest, pipeline: Pipeline) -> RunRequest:
    """Pass on --runtime host, which changes the plan: there a suite applies to more cells."""
    if pipeline.request.runtime == "host":
        return replace(request, runtime="host")
    return request


def _step_request(pipeline: Pipeline, key: str) -> RunRequest:
    """Return the request of a step that builds or tests."""
    given = pipeline.request
    # Each step has a folder of its own, or a download would keep only one step's files.
    out = pipeline.results_folder / key
    # A step reads no history, so that what it runs does not depend on its agent.
    request = replace(given, history=None, fail_on="any", out=out)
    return replace(request, no_check=given.no_prune, no_prune=False)


def _may_fail(pipeline: Pipeline, cells: Sequence[Cell]) -> bool:
    # A sweep expects red cells, and its report decides the build's result.
    if pipeline.request.selection.sweep:
        return True
    return all(cell.experimental for cell in cells)
