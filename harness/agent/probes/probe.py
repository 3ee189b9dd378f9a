"""Records what a test process really has. It imports none of the libraries that it describes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any, Callable

from ..clock import monotonic
from ..layout import EVENT_PREFIX, TESTS_FOLDER, in_root
from ..spec import AttemptSpec

_SECONDS_BETWEEN_GLANCES = 1
_HOROVOD_FEATURES = ("mpi", "gloo", "nccl", "cuda", "rocm", "ccl", "ddl")


class Probe:
    def __init__(self, spec: AttemptSpec, send: Callable[..., None]) -> None:
        self._gpu_libraries, self._send = spec.gpu_libraries, send
        self._next_glance = 0.0
        self._sent: dict[str, dict[str, str]] = {}

    def glance(self, urgent: bool) -> None:
        """Report what is new, in case the process does not live to conclude."""
        if urgent or monotonic() > self._next_glance:
            self._report({}, final=False)
            self._next_glance = monotonic() + _SECONDS_BETWEEN_GLANCES

    def conclude(self) -> None:
        """Also do what could have disturbed a test: load libraries, and start CUDA."""
        facts: dict[str, str] = {}
        if self._gpu_libraries is not None:
            _try(_add_gpus, facts)
            _try(_add_unused_libraries, facts, self._gpu_libraries)
        self._report(facts, final=True)

    def _report(self, facts: dict[str, str], final: bool) -> None:
        facts["python"] = ".".join(map(str, sys.version_info[:3]))
        for add in (_add_libraries, _add_horovod, _add_keras):
            _try(add, facts)
        found = {"facts": facts, "modules": _imported_modules(), "local": _local_modules()}
        if not self._sent:
            found["packages"] = {}
            _try(_add_packages, found["packages"])
        news = {key: value for key, value in found.items() if value != self._sent.get(key)}
        self._sent.update(found)
        if news or final:
            self._send("probe", final=final, **news)


def _try(add: Callable[..., None], *arguments: object) -> None:
    """A half-imported or mocked library is the tests' business, and must not fail them here."""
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
    for name, module in list(sys.modules.items()):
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
        for name, module in list(sys.modules.items())
        if "." not in name and type(module) is type(sys)
    }
    return {name: file[len(home) :] for name, file in files.items() if file.startswith(home)}


def _add_libraries(facts: dict[str, str]) -> None:
    from .libraries import loaded_libraries, version_of

    for name, path in loaded_libraries().items():
        facts[name] = version_of(name, path)
        facts.setdefault(f"{name}.from", path)


def _add_unused_libraries(facts: dict[str, str], file_names: dict[str, str]) -> None:
    from .libraries import loaded_libraries, try_to_load

    used = loaded_libraries()
    for name, file_name in file_names.items():
        if name not in used:
            try_to_load(file_name)
            if path := loaded_libraries().get(name):
                facts[f"{name}.from"] = f"{path} (on the library path; no test loaded it)"
            else:
                facts[name] = "missing"


def _add_horovod(facts: dict[str, str]) -> None:
    from .libraries import nccl_version

    horovod = sys.modules.get("horovod.tensorflow") or sys.modules["horovod.torch"]
    built = {name: getattr(horovod, f"{name}_built")() for name in _HOROVOD_FEATURES}
    facts["horovod.built"] = " ".join(name for name in built if built[name])
    # TensorFlow may load a libnccl of its own, but a static Horovod does not use that one.
    if built["nccl"] > 1 and not _links_shared_nccl(horovod):
        facts["nccl"], facts["nccl.from"] = nccl_version(built["nccl"]), "linked into Horovod"


def _links_shared_nccl(horovod: Any) -> bool:
    folder = os.path.dirname(horovod.__file__)
    name = next(name for name in os.listdir(folder) if name.startswith("mpi_lib"))
    with open(os.path.join(folder, name), "rb") as file:
        # The names of the libraries that it needs are near its start.
        return b"\0libnccl.so." in file.read(8 << 20)


def _add_keras(facts: dict[str, str]) -> None:
    if "keras" in sys.modules or "tf_keras" in sys.modules:
        from importlib.metadata import version

        package = sys.modules["tensorflow"].keras.layers.Layer.__module__.partition(".")[0]
        number = getattr(sys.modules[package], "__version__", None) or version(package)
        facts["tf.keras"] = f"{package} {number}"


def _add_gpus(facts: dict[str, str]) -> None:
    from .libraries import cuda_gpus

    names = cuda_gpus()
    facts["gpus"] = ", ".join(names) or "none"
    # With a CUDA library missing, TensorFlow goes on without the GPUs that the driver shows.
    tensorflow = sys.modules.get("tensorflow")
    if names and tensorflow and not tensorflow.config.list_physical_devices("GPU"):
        facts["gpus"] = "none"
        facts["gpus.unused"] = ", ".join(names)


def main(_arguments: list[str]) -> int:
    """Probe a cell with a process of our own, where no test process can tell."""

    def send(kind: str, **fields: object) -> None:
        print(EVENT_PREFIX + json.dumps({"kind": kind, "slot": 0, **fields}))

    Probe(AttemptSpec.load(), send).conclude()
    return 0
