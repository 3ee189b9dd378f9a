"""Compare what a job's test processes really had with the cell's pins."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from harness.config.cell import Cell
from harness.pins.loaded import SYSTEM_LIBRARIES, package_difference
from harness.pins.pinned import SYSTEM_ARGS, arg_value, pins_of, system_version
from harness.results import names
from harness.results.model import Loaded, Run, Test
from harness.util.text import name_ranks, printable
from harness.verdicts.judging import error_test, turned_red

_PIN_ADVICE = (
    "The build did not install the pin, or something shadows it. "
    "Read the build's log, or look with `harness shell CELL`."
)
_WORLD_ADVICE = (
    "The library was built for another launcher than the one that started the ranks, such as "
    "MPICH under Open MPI's mpirun. Install the one that fits, or correct the suite's `launcher`."
)
_STALE_ADVICE = (
    "Build the cell from the project's files: list them in `inputs` under [venv], or COPY them "
    "in the Dockerfile. Or pass --package NAME=. to install the project over the cell's copy."
)
_GPU_ADVICE = (
    "Run `harness doctor`, and look in the job's log for a CUDA library that did not load."
)


class LoadedRecord:
    """Gathers the probes of every process, and checks each, since ranks may differ."""

    def __init__(
        self,
        cell: Cell,
        replaced: Collection[str] = (),
        ranks: int | None = None,
        launcher: str = "mpi",
    ) -> None:
        self.loaded = Loaded()
        # Each difference in words, and the build arg that it is a difference from.
        self.differences: dict[str, str] = {}
        self.is_complete = False
        self._cell = cell
        overridden = {canonicalize_name(name) for name in replaced}
        self._pins = [p for p in pins_of(cell) if not overridden & {p.name, p.distribution}]
        self._lacked_gpu = False
        self._ranks, self._launcher = ranks, launcher
        # For each library, the ranks that it put in a world of each size.
        self._worlds: dict[str, dict[int, set[int]]] = {}
        self._stale: dict[str, str] = {}
        self._imported_from_project: set[str] = set()

    def add_world(self, rank: int, library: str, size: int) -> None:
        self._worlds.setdefault(library, {}).setdefault(size, set()).add(rank)

    def add_stale(self, packages: dict[str, str]) -> None:
        self._stale.update(_clean(packages))

    def add(self, probe: dict[str, Any]) -> None:
        facts, modules = _clean(probe.get("facts", {})), _clean(probe.get("modules", {}))
        found = _clean(probe.get("packages", {}))
        packages = {str(canonicalize_name(name)): version for name, version in found.items()}
        self.is_complete |= probe["final"]
        self._imported_from_project.update(probe.get("local", ()))
        self._lacked_gpu |= facts.get("gpus") == "none"
        self.loaded.facts.update(facts)
        self.loaded.modules.update(modules)
        self.loaded.packages.update(packages)
        self.differences.update(self._system_differences(facts))
        for pin in self._pins:
            if difference := package_difference(pin, packages, modules):
                self.differences[difference] = pin.arg

    def judge(self, tests: Sequence[Test]) -> list[Test]:
        """Add the job's `(environment)` error. A pass in the wrong place is no pass."""
        problems = dict.fromkeys(self.differences, _PIN_ADVICE)
        for name, file in self._stale.items():
            if name not in self._imported_from_project:
                message = f"the cell has its own copy of {name}, which differs from {file}"
                problems[message] = _STALE_ADVICE
        voiding = None
        if worlds := list(self._wrong_worlds()):
            problems.update(dict.fromkeys(worlds, _WORLD_ADVICE))
            voiding = f"Did not run in a world of {self._ranks} ranks", _WORLD_ADVICE
        if self._lacked_gpu:
            problems["this is a GPU cell, but its test processes saw no GPU"] = _GPU_ADVICE
            voiding = "Ran without a GPU, in a GPU cell", _GPU_ADVICE
        judged = [
            turned_red(test, *voiding) if voiding and test.verdict in ("passed", "flaky") else test
            for test in tests
        ]
        return [*judged, _environment_error(problems)] if problems else judged

    def _wrong_worlds(self) -> Iterator[str]:
        for library, sizes in self._worlds.items():
            # Under Gloo, MPI has no launcher, so Horovod's world is the one that counts.
            if library == "MPI" and self._launcher == "gloo" and "Horovod" in self._worlds:
                continue
            for size, ranks in sizes.items():
                if size != self._ranks:
                    mpi = self.loaded.facts.get("mpi", library) if library == "MPI" else library
                    yield (
                        f"{self._ranks} ranks were launched, but {mpi} put {name_ranks(ranks)} "
                        f"in a world of {size}"
                    )

    def _system_differences(self, facts: dict[str, str]) -> Iterator[tuple[str, str]]:
        for name, (title, parts) in SYSTEM_LIBRARIES.items():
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


def _environment_error(problems: dict[str, str]) -> Test:
    """`problems` maps each to its advice."""
    test = error_test(names.ENVIRONMENT, "; ".join(problems), next(iter(problems.values())))
    assert test.cause
    cause = replace(test.cause, deterministic=True)
    # One run for each, so that an [[expect]] for one problem does not excuse another.
    runs = tuple(Run(0, None, "error", message=problem, cause=cause) for problem in problems)
    return replace(test, cause=cause, runs=runs if len(runs) > 1 else ())


def _clean(values: dict[str, str]) -> dict[str, str]:
    return {printable(name): printable(value) for name, value in values.items()}
