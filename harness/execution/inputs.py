"""Record all that a job's result depends on. `results/setup.py` compares two such records."""

import os
import platform
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path

from pydantic import BaseModel

import harness
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.config.private import private_values, shown, shown_environment
from harness.config.project import Project
from harness.execution.context import Context
from harness.history.database import DEFAULT_HISTORY
from harness.pins.pinned import pins_of
from harness.plan.jobs import Job
from harness.plan.request import (
    JUDGING,
    LOCATING,
    PER_RUN,
    RANDOM_PER_RUN,
    SELECTING,
    RunRequest,
    args_affecting_results,
)
from harness.results.model import JobResult
from harness.results.parts import encloses
from harness.results.setup import Setup
from harness.sources.checkouts import ask_git
from harness.sources.workload import Workload
from harness.util.cache import digest, digest_file, digest_files
from harness.util.fingerprints import fingerprint
from harness.util.masking import MASK, masked_variables

# What does not count, of a request, a suite and a cell. Every other field does.
OPTIONS_LEFT_OUT = (*SELECTING, *JUDGING, *PER_RUN, *LOCATING, *RANDOM_PER_RUN)
# These only choose the job or cut it up, or they are recorded with the options.
SUITE_KEYS_LEFT_OUT = ("profiles", "needs", "shards", "ranks", "nodes")
CELL_FIELDS_LEFT_OUT = (
    # Where it is written, and when it is chosen.
    *("name", "location", "arg_locations", "environment_locations", "labels", "profiles"),
    *("unsupported_keys", "machine_args", "machine_environment"),
    # Recorded with the options, and as the key of what was built.
    *("ranks", "build"),
)
# Machines that differ in their files and builds compare these instead. They add nothing to those.
_STAND_INS = ("commit", "code", "tracked code")
# A longer secret needs no key, so machines that share only a store of passes agree on it.
_UNGUESSABLE_LENGTH = 24


def setup_of(job: Job, request: RunRequest, project: Project) -> Setup:
    """Record what the command line and the configuration say of a job."""
    cell = job.cell
    suite = job.suite
    # Shards have to agree in these on any machine, and they are in the cell's key anyway.
    args = masked_variables(cell.args)
    environment = shown_environment(cell)
    of_shell = {name: environment[name] for name in environment if name in cell.machine_environment}
    of_shell |= shown(private_values(job.env, job.shell_env), job.shell_env)
    keys = suite.model_dump(mode="json", exclude={*SUITE_KEYS_LEFT_OUT}, exclude_defaults=True)
    keys["env"] = _written(suite.env, job)
    if job.table_name in project.host_launchers:
        # It follows from the host and the files, and the machine that merges may find another.
        del keys["launcher"]
    if suite.source:
        keys["source"] = _plain(project.settings.sources[suite.source])
    return {
        "options": _options(job, request),
        "paths": dict(_paths(job, request, project)),
        "args from the shell": _hashed({n: args[n] for n in args if n in cell.machine_args}),
        "variables from the shell": _hashed(of_shell),
        "selection": _hashed(
            {"tests": [job.keyword, sorted(job.tests), job.after, job.pytest_options]}
        ),
        "suite": _hashed(keys),
        "cell": _hashed({**_declared(cell, args, environment), "recipe": _recipe(cell, project)}),
        "rules": _hashed(_rules(job)),
        **_commit(project, request),
    }


def with_code(setup: Setup, job: Job, workload: Workload, root: Path, project: Project) -> Setup:
    """Add the files that are copied into the cell. `root` is the folder of the job's tests."""
    # What the two files say of this job is in the setup, and the rest is about other jobs.
    settings = project.config_files
    files = {n: digest_file(path) for n, path in workload.files.items() if path not in settings}
    python = {name: content for name, content in files.items() if name.endswith(".py")}
    problems = workload.problem, workload.unmatched_paths
    setup = {**setup, "files": _hashed({"all": [files, problems]})}
    setup["code"] = _hashed({"python files": python})
    if listing := ask_git(root, "ls-files", "-z"):
        # Every checkout has these alike, whatever else lies in it.
        tracked = set(listing.split("\0"))
        shared = {name: python[name] for name in python if name in tracked or _is_a_test(name, job)}
        setup["tracked code"] = _hashed({"python files": shared})
    return setup


def with_machine(setup: Setup, job: Job, context: Context) -> Setup:
    backend = context.backend
    site = None if backend.shares_this_machine else getattr(context.project.settings, backend.name)
    machine = {
        "architecture": platform.machine(),
        "harness": _own_version(),
        "gpus": job.cell.gpu and [sorted(set(backend.gpu_models)), backend.gpu_driver],
        "cluster": _plain(site),
        "container": repr(asdict(job.cell.container)),
    }
    return {**setup, "machine": _hashed(machine)}


def with_build(setup: Setup, prepared: Prepared) -> Setup:
    return {**setup, "build": _hashed({"key": prepared.key, "identity": prepared.identity})}


def with_floating_pins(setup: Setup, cell: Cell, installed: Mapping[str, str]) -> Setup:
    """Each shard's machine looks these up by itself, and may get another version."""
    floating = (pin.distribution for pin in pins_of(cell) if not pin.version)
    versions = {name: installed[name] for name in floating if name and name in installed}
    return {**setup, "installed": versions} if versions else setup


def digest_of(setup: Setup, job: Job) -> str:
    """Hash a whole setup, with the secrets that it does not show."""
    whole = {group: values for group, values in setup.items() if group not in _STAND_INS}
    variables = {**job.cell.environment, **job.suite.env}
    hidden = shown(variables, {*job.cell.machine_environment, *job.shell_env})
    for name, value in variables.items():
        if hidden[name] != value and len(value) < _UNGUESSABLE_LENGTH:
            variables[name] = fingerprint(value)
    return digest(whole, dict(job.cell.args), variables)


def as_of_this_commit(kept: JobResult, now: Setup) -> JobResult:
    """A result that is kept has the same inputs, and so holds for this commit too."""
    if "commit" not in now:
        return kept
    parts = []
    for part in kept.parts:
        if part.inputs == kept.inputs:
            part = replace(part, setup={**part.setup, "commit": now["commit"]})
        parts.append(part)
    return replace(kept, parts=tuple(parts))


def why_never_kept(job: Job, request: RunRequest) -> str | None:
    """Say what a job's result depends on that no setup records."""
    if request.pdb:
        return "the debugger can change its result"
    if request.repeat:
        return "--repeat asks for new runs"
    for volume in job.cell.container.volumes:
        if volume.source and volume.kind != "tmpfs":
            return f"it can read the volume at {volume.target}"
    return None


def _options(job: Job, request: RunRequest) -> dict[str, str]:
    given = {name: value for name, value in request.given().items() if name not in OPTIONS_LEFT_OUT}
    # Of these, only what applies to this job counts.
    given["backend"] = request.cluster
    given["ranks"] = job.suite.ranks
    given["nodes"] = job.suite.nodes > 1 and job.suite.nodes
    given["verify"] = " ".join(sorted(set(request.selection.verify)))
    given["env"] = job.env and digest(_written(job.env, job))
    given["sources"] = job.suite.source in dict(request.sources)
    given["packages"] = " ".join(sorted(request.replaced))
    given["pytest_args"] = " ".join(args_affecting_results(job.pytest_args))
    return {name: str(value) for name, value in given.items() if value}


def _written(variables: Mapping[str, str], job: Job) -> dict[str, str]:
    """Leave out the values that are recorded as the shell's."""
    return masked_variables(variables) | dict.fromkeys(private_values(job.env, job.shell_env), MASK)


def _paths(job: Job, request: RunRequest, project: Project) -> Iterator[tuple[str, str]]:
    for name, path in request.sources:
        if name == job.suite.source:
            yield f"--source {name}", os.path.relpath(path, project.root)
    for name, path in request.packages:
        yield f"--package {name}", os.path.relpath(path, project.root)


def _declared(cell: Cell, args: dict[str, str], environment: dict[str, str]) -> dict[str, object]:
    names = [field.name for field in fields(cell) if field.name not in CELL_FIELDS_LEFT_OUT]
    values = {name: getattr(cell, name) for name in names}
    values["args"] = {name: args[name] for name in args if name not in cell.machine_args}
    values["environment"] = {
        name: value for name, value in environment.items() if name not in cell.machine_environment
    }
    # Each machine has a volume's source at a path of its own.
    volumes = [(volume.kind, volume.target, volume.read_only) for volume in cell.container.volumes]
    values["container"] = {**asdict(cell.container), "volumes": volumes}
    return values


def _rules(job: Job) -> dict[str, object]:
    expected = [
        entry.model_dump(mode="json", exclude={"cell", "suite"}) for entry in job.expectations
    ]
    metrics = {name: _plain(metric) for name, metric in job.metrics.items()}
    return {"expect": expected, "metrics": [metrics, job.required_metrics]}


def _recipe(cell: Cell, project: Project) -> object:
    """A plan knows no build's key, but it can tell whether these have been edited."""
    venv = project.settings.venv
    files = []
    if cell.build:
        files.append(cell.build.dockerfile)
    commands = []
    if venv and isinstance(venv.install, str) and os.path.isfile(project.root / venv.install):
        files.append(project.root / venv.install)
    elif venv:
        commands.append(digest(venv.install))
    return [digest_file(file)[0] for file in files if file.is_file()] + commands


def _commit(project: Project, request: RunRequest) -> Setup:
    """This covers what a build takes from the project, and the files that are not Python."""
    root = project.root
    tree = ask_git(root, "rev-parse", "--verify", "HEAD:./")
    if not tree:
        return {}
    listing = ask_git(
        root, "--no-optional-locks", "diff", "--name-only", "--relative", "-z", "HEAD"
    )
    # The settings are recorded job by job, and a run writes to the history itself.
    histories = root / DEFAULT_HISTORY, (request.history or root / DEFAULT_HISTORY).resolve()
    edited = {name: root / name for name in (listing or "").split("\0") if name}
    edits = {
        name: file.is_file() and digest_file(file)
        for name, file in edited.items()
        if file not in (*project.config_files, *histories)
    }
    return {"commit": {"of the project": tree, "with its uncommitted edits": digest(edits)}}


def _is_a_test(name: str, job: Job) -> bool:
    return any(encloses(path, name) for path in job.suite.paths if path != ".")


def _plain(model: BaseModel | None) -> object:
    return model and model.model_dump(mode="json", exclude_defaults=True)


def _hashed(values: Mapping[str, object]) -> dict[str, str]:
    return {name: digest(value) for name, value in values.items()}


@cache
def _own_version() -> str:
    """Hash our own code, since a checkout changes while its version number does not."""
    home = Path(harness.__file__).parent
    code = [*home.rglob("*.py"), *home.rglob("*.toml")]
    return digest_files({str(file.relative_to(home)): file for file in code})
