"""Examine the machine: what it has, what it lacks, and which jobs it can run."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.app.context import choose_runtime
from harness.app.planning import plan_for
from harness.backends.local.machine import Machine, inspect_machine
from harness.builders.docker.engine import connect, engine_errors
from harness.builders.protocol import Builder
from harness.config.cell import Cell
from harness.execution.obstacles import obstacle_to
from harness.pins.check import Checker
from harness.pins.pinned import arg_value, find_pin
from harness.plan.jobs import Job, Plan
from harness.plan.request import RunRequest
from harness.util.cache import cache_root
from harness.util.concurrency import Cancel
from harness.util.errors import ConfigError, Unavailable
from harness.util.text import count_of

_GIB = 1 << 30
# Rough sizes of one built cell.
_DISK_PER_CELL = {False: 3 * _GIB, True: 15 * _GIB}
_ANSWER_SECONDS = 20


@dataclass(frozen=True)
class Item:
    name: str
    status: Literal["ok", "warning", "missing"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Examination:
    runtime: str
    items: list[Item]
    # Each job, and why it cannot run here, or None if it can.
    jobs: dict[str, str | None]


def examine(request: RunRequest) -> Examination:
    plan, environ = plan_for(request), os.environ
    machine, checker = inspect_machine(environ), Checker(plan.project)
    builder, backend, _ = choose_runtime(request, plan.project, machine, Cancel())
    cpu_cells = [cell for cell in plan.cells if not cell.gpu]
    items = [
        Item(
            "cores and memory", "ok", f"{machine.cores} cores, {machine.memory / _GIB:.0f} GiB free"
        ),
        *_docker(environ, plan),
        *_gpus(machine, plan, checker),
        *_shared_memory(plan),
        _disk("disk for virtualenvs", cache_root(environ), cpu_cells),
        *_build_tools(environ, cpu_cells, checker),
        *map(_python, sorted({v for c in cpu_cells if (v := arg_value(c, "PYTHON_VERSION"))})),
    ]
    missing = {item.name for item in items if item.status == "missing"}
    jobs = {
        job.name: obstacle_to(job, builder, backend)
        or _missing_recipe(job, builder)
        or next(
            (f"it needs {need}" for need in _needs(job, builder.runtime) if need in missing), None
        )
        for job in plan.jobs
    }
    return Examination(builder.runtime, items, jobs)


def _missing_recipe(job: Job, builder: Builder) -> str | None:
    try:
        builder.key(job.cell, ())
    except ConfigError as error:
        return str(error)
    return None


def _needs(job: Job, runtime: str) -> Iterator[str]:
    if job.suite.source:
        yield "git"
    if runtime == "docker":
        yield from ["BuildKit"] if job.cell.build else []
        yield from ["NVIDIA Container Toolkit"] if job.cell.gpu else []
    else:
        yield f"Python {arg_value(job.cell, 'PYTHON_VERSION')}"
        yield from ["C++ compiler", "make"] if find_pin(job.cell, "horovod") else []


def _docker(environ: Mapping[str, str], plan: Plan) -> Iterator[Item]:
    try:
        with engine_errors():
            engine = connect(environ).info()
    except Unavailable as reason:
        fix = "GPU cells need one: install Docker, start it, and join its group"
        yield Item("Docker engine", "missing", str(reason), fix)
        engine = {}
    else:
        yield Item("Docker engine", "ok", engine["ServerVersion"])
        usage = _output("env", "DOCKER_BUILDKIT=1", "docker", "build", "--help")
        yield _present("BuildKit", "--secret" in usage and "works", "install the buildx plugin")
        if os.path.isdir(engine["DockerRootDir"]):
            yield _disk("disk for images", Path(engine["DockerRootDir"]), list(plan.cells))
    version = _output("nvidia-ctk", "--version").partition("\n")[0]
    is_registered = "nvidia" in engine.get("Runtimes", {})
    found = version or shutil.which("nvidia-container-runtime-hook") or (is_registered and "in use")
    fix = "GPU cells need it: install nvidia-container-toolkit, and restart Docker"
    yield _present("NVIDIA Container Toolkit", found, fix)


def _gpus(machine: Machine, plan: Plan, checker: Checker) -> Iterator[Item]:
    inventory = machine.inventory
    yield _present("NVIDIA driver", inventory.driver, "GPU cells need one: install 545 or later")
    names = [
        f"{g.name} ({g.compute_capability[0]}.{g.compute_capability[1]})" for g in inventory.gpus
    ]
    detail = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)) or "none"
    most = max((job.gpus_needed for job in plan.jobs), default=0)
    if most > len(names):
        yield Item("GPUs", "missing", detail, f"the largest job needs {count_of(most, 'GPU')}")
    else:
        yield Item("GPUs", "ok", detail)
    for cell in plan.cells if names else ():
        if cell.gpu:
            findings = checker.on_machine(cell, machine.gpu_facts)
            for finding in findings:
                yield Item(cell.name, "missing" if finding.is_red else "warning", finding.message)
            if not findings:
                yield Item(cell.name, "ok", "no rule is against this driver and these GPUs")


def _shared_memory(plan: Plan) -> Iterator[Item]:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    yield Item("shared memory", "ok", f"{free / _GIB:.1f} GiB free in /dev/shm")
    for cell in plan.cells:
        size = free if cell.container.ipc == "host" else cell.container.shm_size or 64 << 20
        if cell.gpu and size < _GIB:
            detail = f"{size >> 20} MiB of shared memory is too little for NCCL"
            yield Item(cell.name, "warning", detail, "set shm_size: 1gb or more")


def _disk(name: str, folder: Path, cells: list[Cell]) -> Item:
    existing = next(path for path in (folder, *folder.parents) if os.access(path, os.R_OK))
    free, wanted = shutil.disk_usage(existing).free, sum(_DISK_PER_CELL[c.gpu] for c in cells)
    detail = f"{free / _GIB:.0f} GiB free in {folder}"
    if free >= wanted:
        return Item(name, "ok", detail)
    return Item(name, "warning", detail, f"building all of them takes about {wanted // _GIB} GiB")


def _build_tools(environ: Mapping[str, str], cells: list[Cell], checker: Checker) -> Iterator[Item]:
    banner = _output(*environ.get("CXX", "c++").split(), "--version")
    yield _present("C++ compiler", banner.partition("\n")[0], "the venv runtime needs g++")
    if "Free Software Foundation" in banner and (gcc := re.search(r"\) (\d+\.\d+)", banner)):
        found = (f for cell in cells for f in checker.on_machine(cell, {"gcc": gcc[1]}))
        for message in dict.fromkeys(finding.message for finding in found):
            yield Item("C++ compiler", "warning", message)
    for tool in ("make", "git"):
        yield _present(tool, _output(tool, "--version").partition("\n")[0], f"install {tool}")


def _python(version: str) -> Item:
    from uv import find_uv_bin

    path = _output(find_uv_bin(), "python", "find", "--no-project", "--system", "--", version)
    fix = f"the venv runtime needs python{version} on PATH, unless uv can download it"
    return _present(f"Python {version}", path, fix)


def _present(name: str, detail: object, fix: str) -> Item:
    return Item(name, "ok", str(detail)) if detail else Item(name, "missing", "not found", fix)


def _output(*argv: str) -> str:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()
