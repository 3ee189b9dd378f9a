"""`harness doctor`: say which jobs can run, and exit as a run would if all its tests passed."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.app.context import open_context
from harness.app.forecast import Forecaster, JobForecast, status_of, unserved_selections
from harness.app.planning import plan_for
from harness.backends.local.engine_limits import EngineLimits
from harness.backends.local.machine import Machine, inspect_machine
from harness.backends.local.placement import Placement
from harness.builders.checks import GIB, Check, check_found, check_program
from harness.builders.docker.builder import DockerBuilder
from harness.builders.docker.engine import connect
from harness.builders.virtualenv.builder import VenvBuilder
from harness.config.cell import Cell
from harness.execution.context import Context
from harness.pins.check import Checker
from harness.pins.pinned import system_version
from harness.plan.jobs import Job, Plan
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.results.obligations import Obligation, Shortfall, exit_status_of
from harness.util.concurrency import Cancel
from harness.util.errors import ExitStatus, Misconfigured, Unavailable
from harness.util.text import count_of

_OLDEST_PYTHON = (3, 8)
_DOCKER_SHM_BYTES = 64 << 20


@dataclass(frozen=True)
class Examination:
    """What `doctor` found. Its fields are the keys of `doctor --json`."""

    runtime: str
    items: list[Check]
    # Each job, and why it cannot run here, or None if it can.
    jobs: dict[str, str | None]
    # A job could run here, but for something that can be repaired.
    is_broken: bool
    exit_status: ExitStatus


def examine(request: RunRequest, console: Console) -> Examination:
    plan = plan_for(request)
    # A run would stop at an unsupported Compose key. Here it is listed with all else.
    lenient = replace(plan, cells=tuple(replace(cell, unsupported_keys=()) for cell in plan.cells))
    with open_context(lenient, request, console, is_dry=True) as context:
        doctor = _Doctor(plan, context)
        forecasts = {job.name: doctor.forecast(job) for job in plan.jobs}
        context.cancel.check()
    checks = doctor.backend_checks + doctor.machine_checks
    refused = []
    for refusal in _refusals(plan):
        checks.append(Check("configuration", "missing", refusal))
        refused.append(Obligation("run", refusal, Shortfall.REFUSED, "broken"))
    for selection in unserved_selections(plan, forecasts):
        checks.append(Check("jobs", "missing", f"no job of {selection.name} can run"))
    return Examination(
        runtime=context.builder.runtime,
        items=checks,
        jobs={name: forecast.why_not for name, forecast in forecasts.items()},
        is_broken=any(forecast.obstacle == "machine" for forecast in forecasts.values()),
        exit_status=exit_status_of(refused) or status_of(plan, forecasts),
    )


def _refusals(plan: Plan) -> Iterator[str]:
    """Yield what would keep a run from starting at all."""
    if not plan.project.settings.suites:
        yield f"{plan.project.config}: no suites. Add a [suites.NAME] table."
    yield from plan.unsupported_keys()


class _Doctor:
    """Adds to a forecast what a run learns only by building a cell, or by starting a job.

    Making one checks the backend and this machine. Then ask it about each job.
    """

    def __init__(self, plan: Plan, context: Context) -> None:
        self._plan = plan
        self._context = context
        self._forecaster = Forecaster(context)
        self._checker = None if context.request.no_check else Checker(plan.project)
        self.backend_checks = list(context.backend.checks())
        self.machine_checks = _check_machine(plan, context)
        self._missing = {check.name for check in self.machine_checks if check.status == "missing"}

    def forecast(self, job: Job) -> JobForecast:
        if unsupported_keys := replace(self._plan, cells=(job.cell,)).unsupported_keys():
            return self._forecaster.not_run(job, Misconfigured(unsupported_keys[0]))
        if conflict := self._conflict_of_pins(job):
            return _red(job, conflict)
        for check in self.backend_checks:
            if check.status == "missing":
                return self._forecaster.not_run(job, Unavailable(check.detail))
        forecast = self._forecaster.forecast(job)
        if forecast.why_not:
            return forecast
        for known in job.expectations:
            if known.build and known.strict:
                return replace(forecast, why_not=f"its build is known to fail: {known.reason}")
        if why := self._why_it_cannot_start(job):
            return self._forecaster.not_run(job, Unavailable(why))
        if why := self._why_it_would_fail(job):
            return _red(job, why)
        return forecast

    def _conflict_of_pins(self, job: Job) -> str | None:
        if not self._checker:
            return None
        errors = self._checker.errors(job.cell, self._context.replaced_in(job.cell))
        if not errors:
            return None
        return f"{errors[0].message} [{errors[0].rule}]"

    def _why_it_cannot_start(self, job: Job) -> str | None:
        """Say what the build or the allocation would find missing."""
        builder = self._context.builder
        backend = self._context.backend
        packages = self._context.packages_of(job.cell)
        requirements = job.suite.requirements
        missing = [name for name in builder.checks_needed_by(job.cell) if name in self._missing]
        if missing and (requirements or not builder.is_built(job.cell, packages)):
            return f"it needs {missing[0]}"
        if why := builder.why_not_pullable(job.cell):
            return why
        (resources,) = backend.resources_for([job])
        preview = builder.preview(job.cell, packages, requirements)
        return backend.why_never(preview, resources) or backend.why_no_room(preview, resources)

    def _why_it_would_fail(self, job: Job) -> str | None:
        """Say what would make the job red, whatever its tests do."""
        python = system_version(job.cell, "python")
        if python and python.release < _OLDEST_PYTHON:
            return f"its Python is {python}, and a cell needs 3.8 or later"
        return self._context.builder.why_job_would_fail(job)


def _red(job: Job, why: str) -> JobForecast:
    return JobForecast(Obligation("job", job.name, Shortfall.RED, "broken"), why)


def _check_machine(plan: Plan, context: Context) -> list[Check]:
    builder = context.builder
    if not context.backend.shares_this_machine:
        # This machine only builds.
        return builder.checks(plan.cells)
    machine = inspect_machine(os.environ)
    placement = Placement(machine.inventory, Checker(plan.project), builder.runtime)
    free = f"{machine.cores} cores, {machine.memory / GIB:.0f} GiB free"
    checks = [Check("cores and memory", "ok", free)]
    if builder.installs:
        # Both runtimes are checked, whichever was chosen, to show what the other would need.
        checks += _check_docker(plan.cells, machine, context.cancel)
        checks += _check_gpus(plan, placement)
        checks += _check_shared_memory(plan.cells)
        checks += VenvBuilder(plan.project, os.environ, context.cancel).checks(plan.cells)
    else:
        checks += builder.checks(plan.cells)
        checks += _check_gpus(plan, placement)
        checks += _check_shared_memory(cells_in_containers=())
        checks.append(check_program("git"))
    return checks


def _check_docker(cells: Sequence[Cell], machine: Machine, cancel: Cancel) -> Iterator[Check]:
    toolkit = None
    try:
        client = connect(os.environ)
    except Unavailable as reason:
        fix = "GPU cells need one: install Docker, start it, and join its group"
        yield Check("Docker engine", "missing", str(reason), fix)
    else:
        yield from DockerBuilder(client, os.environ, cancel, registry=None).checks(cells)
        limits = EngineLimits(client)
        yield from _check_ulimits(cells, limits)
        first_gpu = machine.gpus[0] if machine.gpus else "0"
        if limits.has_toolkit(first_gpu):
            toolkit = "the engine has it"
    fix = "GPU cells need it: install nvidia-container-toolkit, and restart Docker"
    yield check_found("NVIDIA Container Toolkit", toolkit, fix)


def _check_ulimits(cells: Sequence[Cell], limits: EngineLimits) -> Iterator[Check]:
    names = []
    for cell in cells:
        names += [ulimit.name for ulimit in limits.refused_ulimits(cell)]
    for name in dict.fromkeys(names):
        yield Check("Docker engine", "warning", f"being rootless, it cannot raise {name}")


def _check_gpus(plan: Plan, placement: Placement) -> Iterator[Check]:
    inventory = placement.inventory
    if inventory.fault:
        yield Check("NVIDIA driver", "missing", inventory.fault)
    else:
        fix = "GPU cells need one: install 545 or later"
        yield check_found("NVIDIA driver", inventory.driver, fix)
    models = Counter(f"{gpu.name} ({gpu.capability_text})" for gpu in inventory.gpus)
    detail = ", ".join(f"{count} x {model}" for model, count in models.items())
    if not detail:
        detail = "unknown" if inventory.fault else "none"
    most = max((job.gpus_needed for job in plan.jobs), default=0)
    if most > len(inventory.gpus):
        yield Check("GPUs", "missing", detail, f"the largest job needs {count_of(most, 'GPU')}")
    else:
        yield Check("GPUs", "ok", detail)
    for cell in plan.cells:
        if cell.gpu and inventory.gpus:
            yield from _check_cell_on_gpus(cell, placement)


def _check_cell_on_gpus(cell: Cell, placement: Placement) -> list[Check]:
    """Give one line for each rule that is against the cell on some model of GPU."""
    by_model = {gpu.name: gpu for gpu in placement.inventory.gpus}
    by_message = {}
    for gpu in by_model.values():
        for finding in placement.findings(cell, gpu):
            message = finding.message
            if not finding.is_red:
                check = Check(cell.name, "warning", message)
            elif placement.fit_for(cell):
                check = Check(cell.name, "warning", f"it will not use the {gpu.name}. {message}")
            else:
                check = Check(cell.name, "missing", message)
            by_message[message] = check
    if not by_message:
        return [Check(cell.name, "ok", "no rule is against this driver and these GPUs")]
    return list(by_message.values())


def _check_shared_memory(cells_in_containers: Sequence[Cell]) -> Iterator[Check]:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    yield Check("shared memory", "ok", f"{free / GIB:.1f} GiB free in /dev/shm")
    for cell in cells_in_containers:
        size = cell.container.shm_size or _DOCKER_SHM_BYTES
        if cell.container.ipc == "host":
            size = free
        if cell.gpu and size < GIB:
            detail = f"{size >> 20} MiB of shared memory is too little for NCCL"
            yield Check(cell.name, "warning", detail, "set shm_size: 1gb or more")
