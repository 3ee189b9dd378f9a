"""How a step gets into a cell: a Python on the shared file system, Pyxis or Apptainer."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from harness.agent.layout import CELL_PYTHON
from harness.backends.cluster.allocation import after_entrypoint, entrypoint_variables
from harness.backends.slurm.commands import without_job_variables
from harness.builders.enroot import for_enroot
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.config.clusters import Slurm
from harness.sources.volumes import volumes_among_files

EnvironmentOf = Callable[[Prepared, Mapping[str, str]], dict[str, str]]

# These describe the login node, or the allocation that we are in. Slurm gives each step its own.
_OF_THIS_HOST = ("TMPDIR", "HOSTNAME", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# As under Docker, an image gets none of the user's variables but those that start it.
_FOR_AN_IMAGE = re.compile(r"PATH|HOME|USER|LOGNAME|XDG_.*|(SLURM|ENROOT|PYXIS|APPTAINER)_.*")
_CUDA_CACHE_VARIABLE = "CUDA_CACHE_PATH"


@dataclass(frozen=True)
class StepCommand:
    # What follows srun's own options. It ends with a Python.
    argv: list[str]
    environment: Mapping[str, str]
    # Completes the variables of a command.
    variables: Callable[[Mapping[str, str]], Mapping[str, str]]
    links: Mapping[str, str]
    # What to try if the step finds no program or file.
    advice: str
    cell: Cell
    is_a_container: bool = False


def converter_for(settings: Slurm, environ: Mapping[str, str]) -> str | None:
    """Name the program that makes an image into a shared file. Some sites keep Enroot to nodes."""
    if settings.containers == "apptainer":
        return "apptainer"
    return "enroot" if shutil.which("enroot", path=environ.get("PATH")) else None


def on_shared_files(
    prepared: Prepared, environment_of: EnvironmentOf, is_venv: bool, cuda_cache: str | None
) -> StepCommand:
    """`cuda_cache` is the folder for compiled kernels. Only a job with GPUs has one."""
    usual = environment_of(prepared, {})

    def variables(given: Mapping[str, str]) -> dict[str, str]:
        whole = environment_of(prepared, given)
        return {
            name: value
            for name, value in whole.items()
            if name in given or value != usual.get(name)
        }

    python = prepared.location
    if is_venv:
        # With its full path, a node that cannot see the cell fails, and takes no other Python.
        python = os.path.join(prepared.location, "bin/python")
    advice = f"The nodes must see {python}"
    if is_venv:
        advice += ", so put HARNESS_CACHE on a shared file system"
    volumes = volumes_among_files(prepared.cell)
    kept = {k: v for k, v in without_job_variables(usual).items() if k not in _OF_THIS_HOST}
    if cuda_cache:
        kept.setdefault(_CUDA_CACHE_VARIABLE, cuda_cache)
    return StepCommand(
        [python],
        kept,
        variables,
        {place: str(volume.source) for place, volume in volumes.items()},
        advice,
        prepared.cell,
    )


def in_container(
    prepared: Prepared, settings: Slurm, cuda_cache: str | None, environ: Mapping[str, str]
) -> StepCommand:
    """`cuda_cache` is the folder for compiled kernels. Only a job with GPUs has one."""
    cell = prepared.cell
    has_gpus = cuda_cache is not None
    kept = {k: v for k, v in without_job_variables(environ).items() if _FOR_AN_IMAGE.fullmatch(k)}
    own = entrypoint_variables(cell)
    folders = [settings.scratch]
    if cuda_cache:
        own.setdefault(_CUDA_CACHE_VARIABLE, cuda_cache)
        folders.append(cuda_cache)
    binds = _binds(cell, folders)
    variables: Callable[[Mapping[str, str]], Mapping[str, str]]
    if settings.containers == "pyxis":
        argv = _pyxis_options(prepared, binds)
        kept |= _driver_variables(has_gpus) | own
        # A login shell reads /etc/profile, and Debian's replaces the image's PATH.
        kept["ENROOT_LOGIN_SHELL"] = "n"
        variables = dict
    else:
        argv = _apptainer_command(prepared, binds, has_gpus)
        # Apptainer takes only variables with its prefix in place of the image's own.
        for name, value in own.items():
            kept[f"APPTAINERENV_{name}"] = value
        variables = partial(after_entrypoint, cell)
    argv += [*(cell.container.entrypoint or ()), *CELL_PYTHON]
    links = {place: volume.target for place, volume in volumes_among_files(cell).items()}
    needed = ", ".join([prepared.location, *folders])
    advice = f"The nodes need {str(settings.containers).title()}, and must see {needed}"
    return StepCommand(argv, kept, variables, links, advice, cell, is_a_container=True)


def _driver_variables(has_gpus: bool) -> dict[str, str]:
    """Enroot's hook mounts the driver only if these ask for it, and they win over the image's.

    All GPUs are then in the container, and CUDA_VISIBLE_DEVICES picks the job's, as outside one.
    """
    if not has_gpus:
        return {"NVIDIA_VISIBLE_DEVICES": "void"}
    return {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}


def _pyxis_options(prepared: Prepared, binds: list[str]) -> list[str]:
    has_own_entrypoint = prepared.cell.container.entrypoint is not None
    return [
        f"--container-image={for_enroot(prepared.location)}",
        "--no-container-mount-home",
        "--container-writable",
        "--no-container-entrypoint" if has_own_entrypoint else "--container-entrypoint",
        f"--container-mounts={','.join(binds)}",
    ]


def _apptainer_command(prepared: Prepared, binds: list[str], has_gpus: bool) -> list[str]:
    action = "run" if prepared.cell.container.entrypoint is None else "exec"
    argv = ["apptainer", "--quiet", action, "--no-eval", "--no-home", "--writable-tmpfs"]
    if has_gpus:
        argv.append("--nv")
    argv += [f"--bind={bind}" for bind in binds]
    return [*argv, prepared.location]


def _binds(cell: Cell, folders: list[str]) -> list[str]:
    """Bind the node's own folders where they are, and then the cell's volumes."""
    targets = {volume.target for volume in cell.container.volumes}
    binds = [f"{folder}:{folder}" for folder in folders if folder not in targets]
    for volume in cell.container.volumes:
        bind = f"{volume.source}:{volume.target}"
        binds.append(f"{bind}:ro" if volume.read_only else bind)
    return binds
