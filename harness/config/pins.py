"""The Python packages that a cell pins: the build arg TFRA_PACKAGE pins `tfra`."""

import re
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness.config.cell import Cell

_SUFFIX = "_PACKAGE"


@dataclass(frozen=True)
class Pin:
    name: str
    arg: str
    distribution: str | None
    # None unless the pin allows one version only.
    version: Version | None


def arg_value(cell: Cell, arg: str) -> str | None:
    """Return a build arg, unless it is empty or `None`, Horovod's way to leave one out."""
    value = cell.args.get(arg, "").strip()
    return None if value in ("", "None") else value


def uses_mpi(cell: Cell) -> bool:
    return cell.args.get("MPI_KIND", "").strip() != "None"


def package_args(cell: Cell) -> dict[str, str]:
    """Map each name that the cell could pin to its build arg."""
    return {
        canonicalize_name(arg.removesuffix(_SUFFIX)): arg
        for arg in cell.args
        if arg.endswith(_SUFFIX)
    }


def pins_of(cell: Cell) -> list[Pin]:
    return [
        Pin(name, arg, *parse_requirement(value))
        for name, arg in package_args(cell).items()
        if (value := arg_value(cell, arg))
    ]


def find_pin(cell: Cell, name: str) -> Pin | None:
    """Find a pin by its short name or by its distribution's."""
    wanted = canonicalize_name(name)
    return next((pin for pin in pins_of(cell) if wanted in (pin.name, pin.distribution)), None)


def parse_requirement(text: str) -> tuple[str | None, Version | None]:
    try:
        if text.endswith(".whl"):
            return parse_wheel_filename(re.split(r"[/\s]", text)[-1])[:2]
        requirement = Requirement(text)
    except (InvalidRequirement, InvalidWheelFilename, InvalidVersion):
        return None, None
    exact = [one.version for one in requirement.specifier if one.operator in ("==", "===")]
    return canonicalize_name(requirement.name), parse_version(exact[0]) if exact else None


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
