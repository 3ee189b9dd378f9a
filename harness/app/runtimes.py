"""Choose a runtime."""

from collections.abc import Mapping

from harness.builders.protocol import Runtime
from harness.builders.venv.builder import VenvRuntime
from harness.config.project import Project
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable


def choose_runtime(
    wanted: str,
    project: Project,
    environ: Mapping[str, str],
    cancel: Cancel,
    registry: str | None = None,
) -> tuple[Runtime, str]:
    """Return the runtime and why it was taken."""
    if wanted == "venv":
        return VenvRuntime(project, environ, cancel), "as asked"

    from harness.builders.docker.builder import DockerRuntime

    try:
        runtime = DockerRuntime(environ, cancel, registry)
    except Unavailable as reason:
        if wanted == "docker":
            raise InfrastructureError(
                f"Cannot use Docker: {reason}. Start an engine, set DOCKER_HOST, "
                "or pass --runtime venv."
            ) from reason
        return VenvRuntime(project, environ, cancel), f"since {reason}"
    return runtime, "as asked" if wanted == "docker" else "since an engine answers"
