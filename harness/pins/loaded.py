"""Compare a cell's pins with the versions that its tests really loaded."""

from harness.config.cell import Cell
from harness.pins.pinned import Pin, parse_version, system_version

# How many parts of the version the library itself reports.
SYSTEM_LIBRARIES = {
    "python": ("Python", 3),
    "cuda": ("CUDA", 2),
    "cudnn": ("cuDNN", 3),
    "nccl": ("NCCL", 3),
}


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


def package_difference(pin: Pin, packages: dict[str, str], modules: dict[str, str]) -> str | None:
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
