"""Names that match nothing. They are no error, as one config may serve several matrices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.config.cell import Cell
from harness.config.conditions import packages_in
from harness.config.pins import find_pin, package_args
from harness.config.settings import Settings
from harness.config.toml_file import place_of
from harness.errors import suggest
from harness.globs import matches


def likely_typos(config: Path, settings: Settings, cells: Sequence[Cell]) -> Iterator[str]:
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
