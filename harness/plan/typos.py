"""Notice names in harness.toml that are probably mistyped."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.config.cell import Cell
from harness.config.fields import packages_in
from harness.config.project import Project
from harness.config.settings import Settings
from harness.config.toml_file import place_of
from harness.pins.pinned import find_pin, package_args, pins_of
from harness.util.errors import suggest
from harness.util.patterns import matches

# Shorter names are one letter apart by design: A and B, MODE and MODEL.
_MIN_LENGTH = 5
_MIN_LIKENESS = 0.8


def likely_typos(project: Project) -> Iterator[str]:
    config, settings, cells = project.config, project.settings, project.cells
    if not project.on_host or all(map(pins_of, cells)):
        yield from _in_needs(config, settings, cells)
    yield from _in_labels(settings, cells)
    yield from _in_expectations(config, settings, cells)


def _in_needs(config: Path, settings: Settings, cells: Sequence[Cell]) -> Iterator[str]:
    packages = {name for cell in cells for name in package_args(cell)}
    for name, suite in settings.suites.items():
        for package in (found for need in suite.needs for found in packages_in(need.condition)):
            if canonicalize_name(package) in packages or any(find_pin(c, package) for c in cells):
                continue
            yield (
                f"{place_of(config, 'suites', name, 'needs')}: no cell pins '{package}'. "
                f"{suggest(package, [*packages, 'cpu', 'gpu', 'mpi'])}"
            )


def _in_labels(settings: Settings, cells: Sequence[Cell]) -> Iterator[str]:
    for cell in cells if settings.suites else ():
        for pattern in cell.suites:
            if not any(matches(name, pattern) for name in settings.suites):
                yield (
                    f"{cell.location}: '{pattern}', in the label harness.suites of {cell.name}, "
                    f"matches no suite. {suggest(pattern, settings.suites)}"
                )


def _in_expectations(config: Path, settings: Settings, cells: Sequence[Cell]) -> Iterator[str]:
    names = {"cell": [cell.name for cell in cells], "suite": list(settings.suites)}
    of_sweeps = tuple(f"{name}-" for name in settings.sweeps)
    for index, expectation in enumerate(settings.expect):
        for key, patterns in (("cell", expectation.cell), ("suite", [expectation.suite])):
            for pattern in patterns:
                is_exempt = pattern == "*" or pattern.startswith(of_sweeps)
                if not is_exempt and not any(matches(name, pattern) for name in names[key]):
                    yield (
                        f"{place_of(config, 'expect', index, key)}: '{pattern}' matches no "
                        f"{key}. {suggest(pattern, names[key])}"
                    )


def mistyped(name: str, known: Iterable[str]) -> str | None:
    """Find the known name that differs only in case, or by one slip of the keyboard."""
    return next((one for one in sorted(known) if _is_slip(name.upper(), one.upper())), None)


def misremembered(name: str, known: Iterable[str]) -> str | None:
    """Find the known name that is much like this one, or has all its words and more."""
    words = set(name.upper().split("_"))
    likeness = {one: SequenceMatcher(None, name.upper(), one.upper()).ratio() for one in known}
    close = (
        one
        for one in sorted(likeness)
        if likeness[one] >= _MIN_LIKENESS or words <= set(one.upper().split("_"))
    )
    return max(close, key=likeness.__getitem__, default=None)


def _is_slip(one: str, other: str) -> bool:
    if min(len(one), len(other)) < _MIN_LENGTH:
        return one == other
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return max(len(one), len(other)) <= 1 or (len(one) == 2 and one == other[::-1])
