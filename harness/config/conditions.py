"""Conditions on a cell: `gpu`, `cpu`, `mpi`, `tfra` or `tfra<0.8`, joined by `or`."""

from collections.abc import Callable

from packaging.requirements import InvalidRequirement, Requirement

from harness.config.cell import Cell
from harness.config.pins import find_pin, uses_mpi

_TRAITS: dict[str, Callable[[Cell], bool]] = {
    "gpu": lambda cell: cell.gpu,
    "cpu": lambda cell: not cell.gpu,
    "mpi": uses_mpi,
}


def check_condition(condition: str) -> str:
    try:
        packages_in(condition)
    except InvalidRequirement:
        raise ValueError(
            f"{condition!r} is not a condition. Write gpu, cpu, mpi, a pin such as tfra or "
            "tfra<0.8, or several joined by 'or'"
        ) from None
    return condition


def packages_in(condition: str) -> list[str]:
    return [Requirement(term).name for term in _terms(condition) if term not in _TRAITS]


def holds(condition: str | None, cell: Cell) -> bool:
    return condition is None or any(_term_holds(term, cell) for term in _terms(condition))


def _terms(condition: str) -> list[str]:
    return [term.strip() for term in condition.split(" or ")]


def _term_holds(term: str, cell: Cell) -> bool:
    if term in _TRAITS:
        return _TRAITS[term](cell)
    requirement = Requirement(term)
    pin = find_pin(cell, requirement.name)
    if pin is None:
        return False
    # With a floating pin we cannot tell, and a suite that runs is safer than one that vanishes.
    return pin.version is None or requirement.specifier.contains(pin.version, prereleases=True)
