"""Compare what a job's test processes really had with the cell's pins."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from harness.config.cell import Cell
from harness.config.pins import SYSTEM_ARGS, Pin, arg_value, parse_version, pins_of, system_version
from harness.results import names
from harness.results.model import Loaded, Test
from harness.results.verdicts import error_test, turned_red
from harness.text import printable

# How many parts of the version the library itself reports.
_SYSTEM = {"python": ("Python", 3), "cuda": ("CUDA", 2), "cudnn": ("cuDNN", 3), "nccl": ("NCCL", 3)}
_PIN_ADVICE = (
    "The build did not install the pin, or something shadows it. "
    "Read the build's log, or look with `harness shell CELL`."
)
_GPU_ADVICE = (
    "Run `harness doctor`, and look in the job's log for a CUDA library that did not load."
)


class LoadedRecord:
    """Gathers the probes of every process, and checks each, since ranks may differ."""

    def __init__(self, cell: Cell, replaced: Collection[str] = ()) -> None:
        self.loaded = Loaded()
        # Each difference in words, and the build arg that it is a difference from.
        self.differences: dict[str, str] = {}
        self.is_complete = False
        self._cell = cell
        overridden = {canonicalize_name(name) for name in replaced}
        self._pins = [p for p in pins_of(cell) if not overridden & {p.name, p.distribution}]
        self._lacked_gpu = False

    def add(self, probe: dict[str, Any]) -> None:
        facts, modules = _clean(probe.get("facts", {})), _clean(probe.get("modules", {}))
        found = _clean(probe.get("packages", {}))
        packages = {str(canonicalize_name(name)): version for name, version in found.items()}
        self.is_complete |= probe["final"]
        self._lacked_gpu |= facts.get("gpus") == "none"
        self.loaded.facts.update(facts)
        self.loaded.modules.update(modules)
        self.loaded.packages.update(packages)
        self.differences.update(self._system_differences(facts))
        for pin in self._pins:
            if difference := _package_difference(pin, packages, modules):
                self.differences[difference] = pin.arg

    def judge(self, tests: Sequence[Test]) -> list[Test]:
        judged = list(tests)
        problems = list(self.differences)
        if self._lacked_gpu:
            problems.append("this is a GPU cell, but its test processes saw no GPU")
            message = "Ran without a GPU, in a GPU cell"
            judged = [
                turned_red(test, message, _GPU_ADVICE)
                if test.verdict in ("passed", "flaky")
                else test
                for test in tests
            ]
        if problems:
            advice = _PIN_ADVICE if self.differences else _GPU_ADVICE
            test = error_test(names.ENVIRONMENT, "; ".join(problems), advice)
            judged.append(
                replace(test, cause=test.cause and replace(test.cause, deterministic=True))
            )
        return judged

    def _system_differences(self, facts: dict[str, str]) -> Iterator[tuple[str, str]]:
        for name, (title, parts) in _SYSTEM.items():
            pinned, actual = system_version(self._cell, name), facts.get(name)
            if pinned is None or actual is None:
                continue
            wanted = [str(part) for part in pinned.release[:parts]]
            claim = f"{title} {'.'.join(wanted)} is pinned"
            if actual == "missing":
                yield f"{claim}, but cannot be loaded", SYSTEM_ARGS[name]
            elif actual.split(".")[: len(wanted)] != wanted:
                origin = f" from {facts[f'{name}.from']}" if f"{name}.from" in facts else ""
                yield f"{claim}, but the tests had {actual}{origin}", SYSTEM_ARGS[name]
        kind, mpi = arg_value(self._cell, "MPI_KIND"), facts.get("mpi", "")
        if kind == "OpenMPI" and mpi[:1].isalpha() and "Open MPI" not in mpi:
            yield f"Open MPI is pinned, but the tests had {mpi}", "MPI_KIND"


def gpu_library_files(cell: Cell) -> dict[str, str] | None:
    """Name the files of the pinned CUDA runtime and cuDNN, as TensorFlow asks for them."""
    if not cell.gpu:
        return None
    files = {}
    if cuda := system_version(cell, "cuda"):
        files["cuda"] = f"libcudart.so.{cuda.major}" + (".0" if cuda.major == 11 else "")
    if cudnn := system_version(cell, "cudnn"):
        files["cudnn"] = f"libcudnn.so.{cudnn.major}"
    return files


def _package_difference(pin: Pin, packages: dict[str, str], modules: dict[str, str]) -> str | None:
    if not (pin.distribution and pin.specifier):
        return None
    pinned = f"{pin.distribution}{pin.specifier} is pinned"
    installed = packages.get(pin.distribution)
    if packages and installed is None:
        return f"{pinned}, but is not installed"
    version = parse_version(installed or "")
    if version and not pin.specifier.contains(version, prereleases=True):
        return f"{pinned}, but the tests had {installed}"
    # Another distribution or folder may provide the module, whatever is installed.
    module = pin.distribution.removesuffix("-gpu").removesuffix("-cpu").replace("-", "_")
    imported = parse_version(modules.get(module, ""))
    if imported and pin.version and _release(imported.release) != _release(pin.version.release):
        return f"{pinned}, but the tests had {modules[module]}"
    return None


def _release(parts: tuple[int, ...]) -> tuple[int, ...]:
    return (*parts, 0, 0)[:3]


def _clean(values: dict[str, str]) -> dict[str, str]:
    return {printable(name): printable(value) for name, value in values.items()}
