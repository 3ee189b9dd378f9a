"""The connection to a Docker engine."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from docker.errors import APIError, DockerException
from requests import RequestException

import docker
from harness.util.errors import InfrastructureError, Unavailable

LOST_ENGINE = "Lost the Docker engine. Check that it runs, then retry."

_PING_SECONDS = 5
_CALL_SECONDS = 120
_MAX_CONNECTIONS = 256


def connect(environ: Mapping[str, str]) -> docker.DockerClient:
    if not shutil.which("docker", path=environ.get("PATH")):
        raise Unavailable("the docker command is not installed")
    try:
        client = docker.from_env(
            environment=dict(environ), timeout=_PING_SECONDS, max_pool_size=_MAX_CONNECTIONS
        )
        client.ping()
    except (DockerException, RequestException) as error:
        if "Permission denied" in str(error):
            raise Unavailable("this user may not use the Docker engine's socket") from error
        raise Unavailable("no Docker engine answers") from error
    client.api.timeout = _CALL_SECONDS
    return client


def snap_folder(environ: Mapping[str, str]) -> Path | None:
    """Name a folder that the docker command can read, if it is a snap.

    A snap has a /tmp of its own, and may not read hidden folders in the user's home.
    """
    command = shutil.which("docker", path=environ.get("PATH")) or ""
    is_snap = "/snap/bin/" in command or os.path.basename(os.path.realpath(command)) == "snap"
    return Path(environ.get("HOME") or Path.home(), "snap/docker/common") if is_snap else None


@contextmanager
def engine_errors() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise InfrastructureError(f"The Docker engine failed: {error.explanation}") from error
    except (DockerException, RequestException, ConnectionError) as error:
        raise InfrastructureError(LOST_ENGINE) from error
