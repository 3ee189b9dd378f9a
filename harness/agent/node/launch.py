"""The command and the environment that start a node's processes."""

from __future__ import annotations

import json
import os

from .. import layout
from ..launchers import Hosts, default_environment, find_launcher, network_environment
from ..layout import VISIBLE_GPUS_VARIABLE, visible_gpus
from ..spec import AttemptSpec
from ..wrappers import wrapped
from .imports import ImportPaths
from .remote_shell import install_remote_shell
from .script_hooks import prepare_hooks, site_folder

_DEFAULT_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # Without it, NCCL's errors name no cause.
    "NCCL_DEBUG": "WARN",
    # The most that CUDA allows. Its default is too small for TensorFlow's compiled PTX.
    "CUDA_CACHE_MAXSIZE": str(4 << 30),
}
# Some launchers copy the first node's variables to the others. A keeper puts these back.
_PER_NODE_VARIABLES = (
    layout.SOCKET_VARIABLE,
    VISIBLE_GPUS_VARIABLE,
    "NVIDIA_VISIBLE_DEVICES",
    "HOSTNAME",
    "PATH",
    "GLOO_SOCKET_IFNAME",
    "HOROVOD_GLOO_IFACE",
    "NCCL_SOCKET_IFNAME",
    "FI_TCP_IFACE",
)


class NodeLaunch:
    """How one attempt is started on this node.

    Making it writes the wrapper's stubs and our hooks, and sets `environment`. The node
    agent then calls one of the two `command_` methods, once, and starts what that returns.
    """

    def __init__(self, spec: AttemptSpec, imports: ImportPaths, socket: str) -> None:
        self._spec = spec
        self._program = wrapped(spec, spec.script or layout.agent_command("rank.runner"))
        prepare_hooks(spec)
        self._launcher = find_launcher(spec.launcher)
        self.environment = _environment(spec, default_environment(spec, self._launcher))
        self.environment[layout.SOCKET_VARIABLE] = socket
        if imports.folders:
            inherited = self.environment.get("PYTHONPATH", "")
            self.environment["PYTHONPATH"] = _search_path(inherited, *imports.folders)
        if imports.puts_cwd_last:
            self.environment[layout.CWD_LAST_VARIABLE] = "1"
        if spec.hash_seed and "PYTHONHASHSEED" not in self.environment:
            self.environment[layout.HASH_SEED_VARIABLE] = str(spec.hash_seed)
        if spec.ranks:
            self.environment[layout.COMMAND_VARIABLE] = json.dumps(self._program)

    def command_on_one_node(self) -> list[str]:
        """Return the command of a node that has no ranks elsewhere."""
        spec = self._spec
        if spec.ranks is None:
            # Under xdist this is the controller, whose index comes after the workers'.
            return layout.keeper_command(spec.local_processes[-1], self._program)
        return self._launcher.argv(spec.ranks) + self._keeper_command()

    def command_across_nodes(self, hosts: Hosts) -> list[str] | None:
        """Return this node's command, or None if the first node's launcher starts its ranks."""
        environment = {**network_environment(hosts), **self.environment}
        self.environment = environment
        per_node = {name: environment[name] for name in _PER_NODE_VARIABLES if name in environment}
        with open(layout.node_variables_file(), "w", encoding="utf-8") as file:
            json.dump(per_node, file)
        # Open MPI's daemons look for it too.
        install_remote_shell()
        if hosts.node != 0 and not self._launcher.starts_on_each_node:
            return None
        shell_folder = os.path.dirname(layout.remote_shell())
        environment["PATH"] = shell_folder + os.pathsep + environment.get("PATH", os.defpath)
        assert self._launcher.argv_across
        return self._launcher.argv_across(hosts) + self._keeper_command()

    def _keeper_command(self) -> list[str]:
        return layout.keeper_command(self._launcher.rank_variable, [])


def _environment(spec: AttemptSpec, launcher_defaults: dict[str, str]) -> dict[str, str]:
    """Return the launcher's environment.

    The cell's and the suite's variables override our defaults.
    """
    defaults = {**_DEFAULT_VARIABLES, **launcher_defaults}
    gpu_users = len(spec.local_processes)
    if spec.workers:
        # The xdist controller uses none.
        gpu_users -= 1
    if 0 < len(visible_gpus(os.environ)) < gpu_users:
        # TensorFlow would take all of a GPU's memory from the process that shares it.
        defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    environment = {**defaults, **os.environ}
    if layout.OWN_TMPDIR_VARIABLE not in environment:
        environment["TMPDIR"] = _temporary_folder()
    environment.pop(layout.PARENT_INDEX_VARIABLE, None)
    environment["PYTHONPATH"] = _search_path(site_folder(), environment.get("PYTHONPATH", ""))
    return environment


def _temporary_folder() -> str:
    """Choose a short path for TMPDIR, since a Unix socket's path has at most 107 bytes."""
    if given := os.environ.get(layout.TMPDIR_VARIABLE):
        return given
    # We are in a container, which has a /tmp of its own.
    if os.access("/tmp", os.W_OK):
        return "/tmp"
    return layout.in_root(layout.SCRATCH_FOLDER)


def _search_path(*entries: str) -> str:
    return os.pathsep.join(entry for entry in entries if entry)
