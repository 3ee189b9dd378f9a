"""Open the project and make the plan. Every command plans here, so that they cannot disagree."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.app.no_files import fitted_to_host, project_without_files
from harness.config.cell import Cell
from harness.config.project import Project, load_bare_compose, load_project
from harness.config.settings import Settings
from harness.plan.jobs import Plan
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest
from harness.plan.validation import likely_typos, mistakes_in
from harness.reports.console import warn
from harness.results.model import Sweep, SweepCell
from harness.util.errors import ConfigError


def open_project(request: RunRequest, compose: Path | None = None) -> Project:
    """Read harness.toml or a bare Compose file. Print its warnings, and refuse its mistakes."""
    if compose:
        project = load_bare_compose(compose, os.environ)
    elif request.test_paths:
        project = project_without_files(request)
    else:
        project = load_project(request.config, os.environ)
    project = replace(project, on_host=project.runtime_for(request.runtime) == "host")
    if project.on_host and project.has_default_cell:
        project = fitted_to_host(project, os.environ)
    warn([*project.warnings, *likely_typos(project)])
    mistakes = mistakes_in(project)
    if compose:
        # It may be another project's file, and nothing is run from it.
        warn(mistakes)
    elif mistakes:
        raise ConfigError("\n".join(mistakes))
    return project


def plan_for(request: RunRequest, compose: Path | None = None) -> Plan:
    """Plan the selected jobs. For a sweep, `plan_sweep` then leaves out what `check` rules out."""
    return make_plan(open_project(request, compose), request.selection)


def plan_sweep(plan: Plan, request: RunRequest) -> Plan:
    """In a sweep, note the cells that `check` rules out, and leave them out unless --no-prune."""
    if not request.selection.sweep:
        return plan
    # Imported late: a plain `list` has no use for the checker, which is slow to load.
    from harness.pins.check import Checker

    checker = Checker(plan.project)
    reasons = {}
    for cell in plan.cells:
        if errors := checker.errors(cell, request.replaced):
            reasons[cell.name] = " ".join(f"{error.message} [{error.rule}]" for error in errors)
    return plan.ruling_out(reasons, prune=not request.no_prune)


def sweep_of(plan: Plan) -> Sweep:
    """Describe a sweep's plan for its results."""
    labels = plan.project.labels
    selection = plan.selection
    # A `reference_cell` is on no axis, and so has no row.
    names = [cell.name for cell in plan.cells if cell.name in labels]
    cells = [SweepCell(name, labels[name], plan.ruled_out.get(name)) for name in names]
    return Sweep(selection.sweep or "", tuple(cells), selection.refresh)


def refuse_unsupported(plan: Plan) -> None:
    """Refuse a plan with a Compose key or a sweep's axis that would have no effect."""
    problems = list(plan.unused_axes())
    if keys := plan.unsupported_keys():
        problems += keys
        problems.append(
            "To run without such a key, add it to `ignore_compose_keys` in harness.toml."
        )
    if problems:
        raise ConfigError("\n".join(problems))


def refuse_builds_on_host(request: RunRequest, compared: Sequence[Cell] = ()) -> None:
    """Refuse what needs a build. `compared` are the cells that a sweep or a bisection compares."""
    if request.runtime != "host":
        return
    if request.packages or request.registry:
        option = "--package" if request.packages else "--registry"
        raise ConfigError(
            f"{option} needs a build, and --runtime host builds nothing. Leave {option} out, and "
            "install what you want to test."
        )
    for cell in compared:
        first = compared[0].args
        names = cell.args.keys() | first.keys()
        differing = sorted(name for name in names if cell.args.get(name) != first.get(name))
        if differing:
            raise ConfigError(
                f"The cells differ in {', '.join(differing)}, but --runtime host builds nothing, "
                "so all would run the same stack. Use --runtime docker or venv."
            )


def cluster_runtime(request: RunRequest, settings: Settings) -> str:
    """Return the runtime of the cells on a cluster, and refuse one that it cannot have."""
    runtime = request.runtime
    containers = settings.slurm and settings.slurm.containers
    if request.cluster == "kubernetes":
        if runtime not in ("auto", "docker"):
            raise ConfigError(f"Kubernetes runs only images. Leave out --runtime {runtime}.")
        return "docker"
    if runtime == "docker" and not containers:
        raise ConfigError(
            'To run images on Slurm, set containers = "pyxis" or "apptainer" under [slurm] in '
            "harness.toml. Or pass --runtime venv."
        )
    if runtime != "auto":
        return runtime
    return "docker" if containers else "venv"
