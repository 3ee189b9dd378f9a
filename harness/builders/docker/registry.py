"""Put a cell's image where a cluster's nodes can get it: in a registry, or in a shared file."""

import shutil
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.builders.docker.builder import DockerBuilder
from harness.builders.docker.recipe import (
    floats,
    image_key,
    images_of,
    key_for_token,
    key_of,
    key_with_requirements,
)
from harness.builders.enroot import for_enroot
from harness.builders.packages import Package
from harness.builders.protocol import Builder, BuildError, BuildRequest, Prepared, Stored
from harness.config.cell import Cell
from harness.pins.floating import is_moving
from harness.util.cache import cache_root, digest, locked, mark_used
from harness.util.concurrency import Cancel, Once
from harness.util.errors import Misconfigured, Unavailable
from harness.util.processes import OnOutput, stream_process

_NO_REGISTRY = "its image has to reach the cluster through a registry. Pass --registry"
_NO_TOKEN = (
    "it has a floating pin, which cannot be looked up without an engine. Give `build --push` and "
    "this command the same --refresh TOKEN"
)


class RegistryBuilder(Builder):
    """Builds each cell with the engine, and pushes it once in a command.

    Without an engine, as on a login node, it names the image that `build --push` has pushed.
    """

    runtime = "docker"

    def __init__(
        self, engine: DockerBuilder | None, registry: str | None, refresh: str = ""
    ) -> None:
        self._engine = engine
        self._registry = registry
        self._refresh = refresh
        # Only the nodes look up a moving tag, so this stands for its content in an identity.
        self._moving_tag_id = refresh or uuid.uuid4().hex
        self._pushed: Once[Prepared] = Once()

    def why_not_runnable(self, cell: Cell) -> Unavailable | None:
        if not (cell.build or cell.image):
            return Misconfigured("the service has no `build` and no `image`")
        if cell.build and not self._registry:
            return Misconfigured(_NO_REGISTRY)
        return None

    def key(self, cell: Cell, packages: Sequence[Package]) -> str:
        return key_for_token(image_key(cell, packages), cell, (), self._refresh)

    def is_built(self, cell: Cell, packages: Sequence[Package]) -> bool:
        return bool(self._engine and self._engine.is_built(cell, packages))

    def images(self, cell: Cell) -> list[str]:
        return images_of(cell)

    def _expected_location(
        self, cell: Cell, packages: Sequence[Package], requirements: Sequence[str]
    ) -> str:
        if cell.image and not (cell.build or packages or requirements):
            return cell.image
        key = key_with_requirements(image_key(cell, packages), requirements)
        return f"{self._registry}:{key_for_token(key, cell, requirements, self._refresh)}"

    def prepare(self, request: BuildRequest) -> Prepared:
        cell = request.cell
        engine = self._engine
        key = key_of(request, self._refresh)
        name = f"{self._registry}:{key}"
        needs_build = cell.build or request.packages or request.requirements
        ready_image = None if needs_build else cell.image
        is_floating = floats(cell, request.requirements)
        if ready_image and not self._needs_copy(ready_image):
            identity = digest(ready_image, self._moving_tag_id) if is_floating else ready_image
            return Prepared(cell, key, ready_image, cached=True, identity=identity)
        if not self._registry:
            raise Misconfigured(_NO_REGISTRY)
        needs_look_up = is_floating and not self._refresh
        if not engine:
            if needs_look_up:
                raise Misconfigured(_NO_TOKEN)
            return Prepared(cell, key, name, cached=True, identity=name)
        # The key of a ready image covers only its name, and a local one can be replaced.
        is_local_image = bool(ready_image) and not is_floating
        may_be_stale = needs_look_up or is_local_image
        pushed = self._pushed.get(key, lambda: self._push(engine, request, key, may_be_stale))
        return replace(pushed, cell=cell)

    def stored(self) -> Iterator[Stored]:
        return self._engine.stored() if self._engine else iter(())

    def _needs_copy(self, image: str) -> bool:
        """Say whether an image that a cell names has to go through our registry."""
        if not (self._registry and self._engine):
            return False
        return bool(self._refresh and is_moving(image)) or self._engine.is_only_here(image)

    def _push(
        self, engine: DockerBuilder, request: BuildRequest, key: str, may_be_stale: bool
    ) -> Prepared:
        """Build and push, unless the registry has an image of this key that cannot be stale."""
        was_cached = True
        published = None if may_be_stale else engine.published_digest(key)
        if not published:
            built = engine.prepare(request)
            engine.publish(built)
            was_cached = built.cached
            published = engine.published_digest(key)
        location = f"{self._registry}:{key}"
        if published:
            # With the digest, a node cannot use an older image that it has under the same tag.
            location += f"@{published}"
        return Prepared(request.cell, key, location, was_cached, location)


class FileBuilder(RegistryBuilder):
    """Converts each image once, here, into a file that all nodes read."""

    program: str
    _suffix: str
    _reads_the_engine: bool

    @abstractmethod
    def _conversion(self, image: str, file: Path) -> list[str]:
        """Return the command that writes the file."""

    def __init__(
        self,
        engine: DockerBuilder | None,
        registry: str | None,
        environ: Mapping[str, str],
        cancel: Cancel,
        refresh: str = "",
    ) -> None:
        super().__init__(engine, registry, refresh)
        self._environ = environ
        self._cancel = cancel
        # The engine, if images go from there to the program without a registry.
        self._direct = engine if self._reads_the_engine else None
        self._home = cache_root(environ) / self.program

    def why_not_runnable(self, cell: Cell) -> Unavailable | None:
        if not shutil.which(self.program, path=self._environ.get("PATH")):
            return Unavailable(f"{self.program} is not on PATH")
        if self._direct:
            return self._direct.why_not_runnable(cell)
        return super().why_not_runnable(cell)

    def _expected_location(
        self, cell: Cell, packages: Sequence[Package], requirements: Sequence[str]
    ) -> str:
        return str(self._home / f"CELL{self._suffix}")

    def prepare(self, request: BuildRequest) -> Prepared:
        image = self._direct.prepare(request) if self._direct else super().prepare(request)
        entry = self._home / digest(image.identity)
        file = entry.with_suffix(self._suffix)
        with locked(entry, self._cancel):
            mark_used(entry)
            was_cached = file.exists()
            if not was_cached:
                with request.turn() as log:
                    self._convert(_with_tag(image.location), file, log)
        return replace(image, location=str(file), cached=image.cached and was_cached)

    def _convert(self, image: str, file: Path, log: OnOutput) -> None:
        unfinished = file.with_suffix(".part")
        unfinished.unlink(missing_ok=True)
        argv = self._conversion(image, unfinished)
        if status := stream_process(argv, self._environ, log, self._cancel):
            raise BuildError(f"{self.program} exited with code {status}")
        unfinished.rename(file)

    def stored(self) -> Iterator[Stored]:
        yield from super().stored()
        for file in self._home.glob(f"*{self._suffix}"):
            yield Stored(file.with_suffix(""), file.stat().st_size, file.unlink)


class ApptainerBuilder(FileBuilder):
    program = "apptainer"
    _suffix = ".sif"
    _reads_the_engine = True

    def _conversion(self, image: str, file: Path) -> list[str]:
        source = f"docker-daemon:{image}" if self._direct else f"docker://{image}"
        return [self.program, "build", "--disable-cache", str(file), source]


class EnrootBuilder(FileBuilder):
    """Pyxis would otherwise import the image in every job, and within that job's memory."""

    program = "enroot"
    _suffix = ".sqsh"
    # From an engine, it cannot import an image that has no command.
    _reads_the_engine = False

    def _conversion(self, image: str, file: Path) -> list[str]:
        return [self.program, "import", "--output", str(file), f"docker://{for_enroot(image)}"]


def _with_tag(image: str) -> str:
    has_tag = ":" in image.rpartition("/")[2]
    return image if has_tag else f"{image}:latest"
