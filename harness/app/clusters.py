"""Choose the builder and the backend for a cluster."""

import os
import shlex
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from harness.app.planning import cluster_runtime
from harness.backends.cluster.backend import ClusterBackend
from harness.backends.slurm.backend import SlurmBackend
from harness.backends.slurm.cells import converter_for
from harness.builders.host import HostBuilder
from harness.builders.protocol import Builder
from harness.builders.virtualenv.builder import VenvBuilder
from harness.ci.github_files import without_runner_files
from harness.config.clusters import Kubernetes, Slurm
from harness.config.project import Project
from harness.plan.request import RunRequest
from harness.util.concurrency import Cancel
from harness.util.errors import ConfigError, Unavailable

# The extra `kubernetes` of pyproject.toml: each module, and the requirement that brings it.
KUBERNETES_EXTRA = {"kubernetes": "kubernetes>=37", "websocket": "websocket-client>=1.8"}


def choose_cluster(
    request: RunRequest, project: Project, cancel: Cancel
) -> tuple[Builder, ClusterBackend, str]:
    """Return the builder, the backend, and a phrase that says where the jobs run."""
    settings = project.settings
    environ = without_runner_files(os.environ)
    if request.cluster == "kubernetes" and project.runtime_for("auto") != "auto":
        raise ConfigError(
            "Kubernetes runs only images, and no cell has one. Give a service in the Compose file "
            "an `image`, or a `build` with a Dockerfile."
        )
    request = replace(request, runtime=cluster_runtime(request, settings))
    if request.cluster == "kubernetes":
        _require_kubernetes_client()
        # Imported late: its client is optional, and slow to load.
        from harness.backends.kubernetes.backend import KubernetesBackend

        builder, remark = _image_builder(request, cancel, converter=None)
        backend = KubernetesBackend(settings.kubernetes or Kubernetes(), environ, request, cancel)
        return builder, backend, f"on Kubernetes{remark}"
    slurm = settings.slurm or Slurm()
    if request.runtime == "docker":
        builder, remark = _image_builder(request, cancel, converter_for(slurm, environ))
        why = f"on Slurm with {str(slurm.containers).title()}{remark}"
        return builder, SlurmBackend(slurm, None, environ, request, cancel), why
    venv = VenvBuilder(project, environ, cancel, for_slurm=True, refresh=request.selection.refresh)
    python = HostBuilder(environ) if request.runtime == "host" else venv
    return python, SlurmBackend(slurm, python.environment, environ, request, cancel), "on Slurm"


def _require_kubernetes_client() -> None:
    if not all(find_spec(module) for module in KUBERNETES_EXTRA):
        raise ConfigError(
            "--backend kubernetes needs the harness's extra `kubernetes`. Install it with: "
            + shlex.join(_command_to_install_client())
        )


def _command_to_install_client() -> list[str]:
    checkout = Path(__file__).resolve().parents[2]
    if Path(sys.prefix).resolve() == checkout / ".venv":
        # make installs the pinned versions.
        return ["make", "-C", str(checkout), "install", "EXTRA=kubernetes"]
    # Not harness[kubernetes], since a package index may have another project of that name.
    requirements = KUBERNETES_EXTRA.values()
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", *requirements]
    # uv and pipx make virtualenvs without pip. The harness itself depends on uv.
    return [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, *requirements]


def _image_builder(
    request: RunRequest, cancel: Cancel, converter: str | None
) -> tuple[Builder, str]:
    """Return the builder, and a remark if it has no engine and so cannot build."""
    # Imported late: Docker's SDK is slow to load.
    from harness.builders.docker.builder import DockerBuilder
    from harness.builders.docker.engine import connect
    from harness.builders.docker.registry import ApptainerBuilder, EnrootBuilder, RegistryBuilder

    engine = None
    remark = ""
    refresh = request.selection.refresh
    try:
        engine = DockerBuilder(connect(os.environ), os.environ, cancel, request.registry, refresh)
    except Unavailable as reason:
        remark = f", from images that are pushed already, since {reason}"
    if converter:
        builder = ApptainerBuilder if converter == "apptainer" else EnrootBuilder
        return builder(engine, request.registry, os.environ, cancel, refresh), remark
    return RegistryBuilder(engine, request.registry, refresh), remark
