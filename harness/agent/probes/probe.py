"""Report what a test process really has. This imports none of the libraries that it describes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from typing import Callable

from ..child import record
from ..clock import monotonic
from ..encoding import print_event
from ..importing import after_import
from ..layout import TESTS_FOLDER, in_root
from ..protocol import Event, Probed, World
from ..spec import ProbeSpec
from . import native
from .frameworks import (
    HOROVOD,
    MPI4PY,
    PETSC4PY,
    PYTORCH,
    TENSORFLOW,
    Facts,
)

FRAMEWORKS = (HOROVOD, MPI4PY, PETSC4PY, PYTORCH, TENSORFLOW)

_SECONDS_BETWEEN_UPDATES = 1
_MAY_LINK_LIBRARIES = ("horovod.tensorflow", "horovod.torch", "torch")

_listeners: list[Callable[[str, int], None]] = []


class Probe:
    """Reports what one process has loaded. Call `update` between tests, and `finish` at the end."""

    def __init__(
        self,
        gpu_libraries: dict[str, str] | None,
        process_index: int,
        send: Callable[[Event], None],
    ) -> None:
        self._gpu_libraries = gpu_libraries
        self._process_index = process_index
        self._send = send
        self._next_update = 0.0
        self._sent: list[dict[str, str]] | None = None

    def update(self, urgent: bool) -> None:
        """Report what is new, in case the process does not live to finish."""
        if urgent or monotonic() > self._next_update:
            self._report(_facts(), final=False)
            self._next_update = monotonic() + _SECONDS_BETWEEN_UPDATES

    def finish(self) -> None:
        """Report for the last time. Only now is it safe to load libraries and to start CUDA."""
        facts = _facts()
        if self._gpu_libraries is not None:
            _try(_add_gpus, facts)
            _try(native.add_unused_libraries, facts, self._gpu_libraries)
        self._report(facts, final=True)

    def _report(self, facts: Facts, final: bool) -> None:
        packages: dict[str, str] = {}
        if self._sent is None:
            _try(_add_packages, packages)
        found = [facts, _imported_modules(), _local_modules()]
        new = []
        for now, sent in zip(found, self._sent or [{}, {}, {}]):
            new.append({} if now == sent else now)
        self._sent = found
        if any(new) or final:
            facts, imported, local = new
            self._send(Probed(self._process_index, final, facts, imported, packages, local))


def watch_worlds(process_index: int, send: Callable[[World], None]) -> None:
    """Report each library's worlds as they start. A script may shut one down and start another."""
    reported: dict[str, set[int]] = {}
    rank_pid = os.getpid()

    def report(library: str, size: int) -> None:
        sizes = reported.setdefault(library, set())
        # A rank that has its world may fork a helper that is alone.
        if not sizes or (size not in sizes and os.getpid() == rank_pid):
            sizes.add(size)
            send(World(process_index, library, size))

    _listeners[:] = [report]
    hook_worlds()


@functools.lru_cache(maxsize=None)
def hook_worlds() -> None:
    """Hook the libraries, once. A fork server does so before there is anyone to listen."""

    def report(library: str, size: int, get_rank: Callable[[], int]) -> None:
        for listener in _listeners:
            listener(library, size)
        # Last, since a wrong world has to be reported even if this fails.
        if size > 1 and record.is_child():
            record.note("joined", int(get_rank()))

    for framework in FRAMEWORKS:
        for module, watch in framework.world_hooks.items():
            after_import(module, functools.partial(watch, report))


def _facts() -> Facts:
    facts = {"python": ".".join(map(str, sys.version_info[:3]))}
    _try(native.add_libraries, facts)
    for framework in FRAMEWORKS:
        if framework.add_facts:
            _try(framework.add_facts, facts)
    return facts


def _try(add: Callable[..., object], *arguments: object) -> None:
    """Call a function and ignore its errors, so that a mocked library does not fail the tests."""
    with contextlib.suppress(Exception):
        add(*arguments)


def _add_packages(packages: dict[str, str]) -> None:
    from importlib.metadata import distributions

    for distribution in distributions():
        metadata = distribution.metadata
        if metadata and metadata["Name"]:
            # Of two copies, the one earlier on the path is the one imported.
            packages.setdefault(metadata["Name"], str(metadata["Version"]))


def _imported_modules() -> dict[str, str]:
    versions = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and type(module) is type(sys):
            version = vars(module).get("__version__")
            if isinstance(version, str):
                versions[name] = version
    return versions


def _local_modules() -> dict[str, str]:
    """Map each top-level module that came from the copy of the project to its file."""
    home = in_root(TESTS_FOLDER, "")
    files = {
        name: str(vars(module).get("__file__"))
        for name, module in sys.modules.copy().items()
        if "." not in name and type(module) is type(sys)
    }
    return {name: file[len(home) :] for name, file in files.items() if file.startswith(home)}


def _add_gpus(facts: Facts) -> None:
    names = native.cuda_gpus()
    facts["gpus"] = ", ".join(names) or "none"
    if not names:
        return
    for framework in FRAMEWORKS:
        with contextlib.suppress(Exception):
            if framework.sees_a_gpu and not framework.sees_a_gpu():
                facts["gpus"] = "none"
                facts["gpus.unused"] = ", ".join(names)


def _add_linked_libraries(facts: Facts) -> None:
    """Ask the frameworks for each library that has no file. They may have it linked in."""
    for module in _MAY_LINK_LIBRARIES:
        missing = [name for name in ("cuda", "cudnn", "nccl") if facts.get(name) == native.MISSING]
        if not missing:
            return
        _try(importlib.import_module, module)
        linked = _facts()
        for name in linked.keys() & missing:
            facts[name] = linked[name]
            facts[f"{name}.from"] = f"{linked[f'{name}.from']} {native.NOT_LOADED}"


def main(_arguments: list[str]) -> int:
    """Probe a cell with a process of our own, where no test process can tell."""
    spec = ProbeSpec.load()
    files = dict(spec.wanted_libraries)
    launcher = files.pop("mpi", None)
    # First, since to load a library may be the end of this process.
    Probe(None, 0, print_event).update(urgent=True)
    facts: Facts = {}
    if spec.has_gpus:
        _try(_add_gpus, facts)
    if launcher:
        _try(native.add_mpi_of_launcher, facts, launcher)
    _try(native.add_unused_libraries, facts, files)
    print_event(Probed(0, True, facts, {}, {}, {}))
    _add_linked_libraries(facts)
    print_event(Probed(0, True, facts, {}, {}, {}))
    return 0
