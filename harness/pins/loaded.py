"""Compare a cell's pins with the versions that its tests really loaded."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from packaging.utils import canonicalize_name

from harness.config.cell import Cell
from harness.pins.pinned import SYSTEM_ARGS, Pin, arg_value, parse_version, pins_of, system_version

# How many parts of the version the library itself reports.
_SYSTEM_LIBRARIES = {
    "python": ("Python", 3),
    "cuda": ("CUDA", 2),
    "cudnn": ("cuDNN", 3),
    "nccl": ("NCCL", 3),
}
# What the library of each MPI_KIND calls itself.
_MPI_NAMES = {"OpenMPI": "Open MPI", "MPICH": "MPICH"}


def pins_in_force(cell: Cell, replaced: Collection[str]) -> list[Pin]:
    """Return the cell's pins, less those that a --package replaces."""
    overridden = {canonicalize_name(name) for name in replaced}
    return [pin for pin in pins_of(cell) if not overridden & {pin.name, pin.distribution}]


def differences(
    cell: Cell,
    pins: Sequence[Pin],
    facts: Mapping[str, str],
    packages: Mapping[str, str],
    modules: Mapping[str, str],
    is_built: bool = True,
) -> dict[str, str]:
    """Map each difference, in words, to the build arg that it is a difference from."""
    found = dict(_system_differences(cell, facts))
    for pin in pins:
        # Only a build can vouch for a URL or a path.
        if not is_built and not (pin.specifier or _is_bare_name(cell, pin)):
            found[f"{pin.arg} is not one name and version to compare with the host"] = pin.arg
        elif difference := _package_difference(pin, packages, modules, is_built):
            found[difference] = pin.arg
    return found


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


def _system_differences(cell: Cell, facts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, (title, parts) in _SYSTEM_LIBRARIES.items():
        pinned, actual = system_version(cell, name), facts.get(name)
        if pinned is None or actual is None:
            continue
        wanted = [str(part) for part in pinned.release[:parts]]
        claim = f"{title} {'.'.join(wanted)} is pinned"
        if actual == "missing":
            yield f"{claim}, but cannot be loaded", SYSTEM_ARGS[name]
        elif actual.split(".")[: len(wanted)] != wanted:
            origin = f" from {facts[f'{name}.from']}" if f"{name}.from" in facts else ""
            yield f"{claim}, but the tests had {actual}{origin}", SYSTEM_ARGS[name]
    kind, mpi = arg_value(cell, "MPI_KIND"), facts.get("mpi", "")
    if (named := _MPI_NAMES.get(kind or "")) and mpi[:1].isalpha() and named not in mpi:
        yield f"{named} is pinned, but the tests had {mpi}", "MPI_KIND"


def _is_bare_name(cell: Cell, pin: Pin) -> bool:
    return bool(pin.distribution) and "@" not in cell.args[pin.arg]


def _package_difference(
    pin: Pin, packages: Mapping[str, str], modules: Mapping[str, str], is_built: bool
) -> str | None:
    # A build may read a bare name in its own way, as Horovod's does with torch-nightly.
    if not pin.distribution or (is_built and not pin.specifier):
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
