"""The Docker runtime."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from docker.errors import APIError

from harness.backends.local.docker import OWNER_LABEL, attached, created, relay, remove
from harness.builders.docker.engine import LOST_ENGINE, connect, engine_errors
from harness.builders.docker.images import Images
from harness.builders.docker.recipe import image_key
from harness.builders.packages import Package
from harness.builders.protocol import BuildRequest, Command, Exit, Prepared, Stored
from harness.config.cell import Cell
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable
from harness.util.leftovers import clear_host_leftovers, is_abandoned
from harness.util.processes import OnOutput

_REFUSALS = {
    "could not select device driver": "the Docker engine lacks the NVIDIA Container Toolkit",
    "unsatisfied condition: cuda>=": "the NVIDIA driver is too old for the cell's CUDA",
}


class DockerRuntime:
    name = "docker"

    def __init__(
        self, environ: Mapping[str, str], cancel: Cancel, registry: str | None = None
    ) -> None:
        self._client = connect(environ)
        self._environ, self._cancel = environ, cancel
        self._images = Images(self._client, environ, cancel, registry)

    def obstacle(self, cell: Cell, isolated: bool) -> str | None:
        return None if cell.build or cell.image else "the service has no `build` and no `image`"

    def clear_leftovers(self) -> int:
        with engine_errors():
            ours = self._client.api.containers(all=True, filters={"label": OWNER_LABEL})
        abandoned = [one["Id"] for one in ours if is_abandoned(one["Labels"][OWNER_LABEL])]
        for container in abandoned:
            remove(self._client, container)
        return len(abandoned) + clear_host_leftovers()

    def look_up(self, cell: Cell, packages: Sequence[Package]) -> tuple[str, bool]:
        key = image_key(cell, packages)
        with engine_errors():
            return key, self._images.has(key)

    def stored(self) -> Iterator[Stored]:
        with engine_errors():
            yield from self._images.stored()

    def is_published(self, cell: Cell, packages: Sequence[Package]) -> bool:
        with engine_errors():
            return self._images.is_published(image_key(cell, packages))

    def publish(self, prepared: Prepared) -> None:
        with engine_errors():
            self._images.publish(prepared)

    def prepare(self, request: BuildRequest) -> Prepared:
        with engine_errors():
            return self._images.prepare(request)

    def run(self, prepared: Prepared, command: Command, on_output: OnOutput) -> Exit:
        self._cancel.check()
        with (
            engine_errors(),
            created(self._client, prepared, command) as container,
            attached(self._client, container) as connection,
        ):
            self._start(container)
            relay(connection, on_output, self._cancel, command.max_silence)
            status = self._client.api.wait(container, timeout=30)["StatusCode"]
            state = self._client.api.inspect_container(container)["State"]
            if status:
                self._require_engine()
        return Exit(status, state["OOMKilled"])

    def interact(self, prepared: Prepared, command: Command) -> int:
        tty = sys.stdin.isatty() and sys.stdout.isatty()
        with engine_errors(), created(self._client, prepared, command, tty) as container:
            argv = ["docker", "start", "--attach", "--interactive", container]
            return subprocess.call(argv, env=self._environ)

    def _start(self, container: str) -> None:
        try:
            self._client.api.start(container)
        except APIError as error:
            for words, reason in _REFUSALS.items():
                if words in str(error):
                    raise Unavailable(reason) from error
            raise

    def _require_engine(self) -> None:
        """An engine that shuts down stops its containers first, and takes no new connection."""
        try:
            connect(self._environ).close()
        except Unavailable as error:
            raise InfrastructureError(LOST_ENGINE) from error
