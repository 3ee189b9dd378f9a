"""The command and the environment that start a node's processes."""

from __future__ import annotations

import json
import os

from .. import layout
from ..gpus import visible_gpus
from ..launchers import default_environment, find_launcher
from ..spec import AttemptSpec
from ..wrappers import witnessed_script

_DEFAULT_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # Parameters taken from a set must come in the same order on every rank.
    "PYTHONHASHSEED": "0",
    # Without it, NCCL's errors name no cause.
    "NCCL_DEBUG": "WARN",
    # The most that CUDA allows. Its default is too small for TensorFlow's compiled PTX.
    "CUDA_CACHE_MAXSIZE": str(4 << 30),
}


def launch_command(spec: AttemptSpec, sources: str | None) -> tuple[list[str], dict[str, str]]:
    """`sources` is a folder to import from, after those that the suite names."""
    program = witnessed_script(spec) if spec.script else layout.agent_command("rank.runner")
    argv, launcher = [*spec.wrapper, *program], find_launcher(spec.launcher)
    environment = _environment(spec, default_environment(spec, launcher))
    if sources:
        paths = filter(None, [environment.get("PYTHONPATH"), sources])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    if spec.ranks is None:
        # Workers take the first slots, and their controller the one after.
        return layout.keeper_command(spec.workers or 0, argv), environment
    keeper = layout.keeper_command(launcher.rank_variable, [])
    environment[layout.COMMAND_VARIABLE] = json.dumps(argv)
    return [*launcher.argv(spec.ranks), *keeper], environment


def _environment(spec: AttemptSpec, launcher_s: dict[str, str]) -> dict[str, str]:
    """Return the launcher's environment.

    The cell's and the suite's variables override our defaults.
    """
    defaults = {**_DEFAULT_VARIABLES, **launcher_s}
    if 0 < len(visible_gpus(os.environ)) < spec.test_processes:
        # TensorFlow would take all of a GPU's memory from the process that shares it.
        defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    # A Unix socket's path has at most 107 bytes, so this has to be short. A container has its own.
    own = "/tmp" if os.access("/tmp", os.W_OK) else layout.in_root(layout.SCRATCH_FOLDER)
    temporary = os.environ.get(layout.TMPDIR_VARIABLE) or own
    environment = {**defaults, **os.environ, "TMPDIR": temporary}
    if spec.script:
        hooks = layout.in_root(layout.AGENT_FOLDER, "rank", "script_site")
        paths = filter(None, [hooks, environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment
