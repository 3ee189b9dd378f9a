"""A sweep's cells: every combination of its axes, around a base cell."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from harness.config.cell import Cell
from harness.config.project import Project, learn_secrets_of
from harness.config.settings import Expectation, Settings
from harness.config.suite import Suite
from harness.config.suite_names import aliases_of, has_listed_ranks, plain_name, without_ranks
from harness.config.sweep import MAX_RANKS, RANKS, SweepSettings, label_of, settings_of, split_kind
from harness.config.toml_file import place_of
from harness.util.cache import digest
from harness.util.errors import ConfigError, suggest
from harness.util.patterns import matches

_MAX_NAME = 120


def swept(project: Project, name: str) -> Project:
    """Put a sweep's cells and suites in place of the matrix's."""
    settings = project.settings
    sweep = _checked_sweep(project, name)
    cells_by_name = {cell.name: cell for cell in project.cells}
    labelled_cells = span(name, sweep, cells_by_name[sweep.base], project.cells)
    cells = tuple(cell for cell, _ in labelled_cells)
    suites = _named_suites(settings, sweep) or settings.suites
    if any(cell.ranks for cell in cells):
        suites = _without_lists_of_ranks(suites, name, cells)
    references = _reference_cells(suites, cells_by_name)
    cells += references
    learn_secrets_of(settings, cells)
    expectations = _expectations(settings, name, [cell.name for cell in references])
    # A sweep expects red cells, and is there to show every result, so it holds nothing back.
    changes = {"suites": suites, "expect": expectations, "hold": []}
    return replace(
        project,
        settings=settings.model_copy(update=changes),
        cells=cells,
        labels={cell.name: labels for cell, labels in labelled_cells},
        matrix=project,
    )


def _reference_cells(suites: Mapping[str, Suite], matrix: Mapping[str, Cell]) -> tuple[Cell, ...]:
    """Each `reference_cell` joins the sweep, for the suites that name it. It is on no axis."""
    names: dict[str, list[str]] = {}
    for name, suite in suites.items():
        if suite.reference_cell:
            names.setdefault(suite.reference_cell, []).append(plain_name(name))
    cells = []
    for reference, its_suites in names.items():
        cell = matrix[reference]
        labels = {**cell.labels, "harness.suites": " ".join(dict.fromkeys(its_suites))}
        cells.append(replace(cell, profiles=(), labels=labels))
    return tuple(cells)


def _named_suites(settings: Settings, sweep: SweepSettings) -> dict[str, Suite]:
    """A suite that the sweep names runs whatever its profiles are."""
    suites = {}
    for named in sweep.suites:
        for name, suite in settings.suites.items():
            if named in aliases_of(name):
                suites[name] = suite.model_copy(update={"profiles": []})
    return suites


def _without_lists_of_ranks(
    suites: Mapping[str, Suite], sweep_name: str, cells: Sequence[Cell]
) -> dict[str, Suite]:
    """An axis of ranks takes the place of each list, and the cell's name has the count."""
    listed = [name for name in suites if has_listed_ranks(name)]
    unset = [cell.name for cell in cells if not cell.ranks]
    if listed and unset:
        raise ConfigError(
            f"sweeps.{sweep_name}.axes: they replace the list of `ranks` of "
            f"{plain_name(listed[0])}, but give {unset[0]} none. Add `ranks` to every value."
        )
    return {without_ranks(name): suite for name, suite in suites.items()}


def _checked_sweep(project: Project, name: str) -> SweepSettings:
    settings = project.settings
    if name not in settings.sweeps:
        raise ConfigError(f"No [sweeps.{name}] table. {suggest(name, settings.sweeps)}")
    sweep = settings.sweeps[name]
    cell_names = [cell.name for cell in project.cells]
    if sweep.base not in cell_names:
        raise ConfigError(
            f"sweeps.{name}.base: no cell '{sweep.base}'. {suggest(sweep.base, cell_names)}"
        )
    for suite in sweep.suites:
        if not any(suite in aliases_of(known) for known in settings.suites):
            raise ConfigError(
                f"sweeps.{name}.suites: no suite '{suite}'. {suggest(suite, settings.suites)}"
            )
    if bad := sweep.bad_ranks():
        raise ConfigError(
            f"{place_of(project.config, 'sweeps', name, 'axes', *bad.keys)}: '{bad.value}' is not "
            f"a number of ranks. Write a whole number from 1 to {MAX_RANKS}."
        )
    return sweep


def _expectations(
    settings: Settings, sweep_name: str, references: Sequence[str]
) -> list[Expectation]:
    """Drop the globs that were written for the matrix, which could excuse a sweep's cell."""
    kept = []
    for expectation in settings.expect:
        globs = [
            glob for glob in expectation.cell if glob == "*" or glob.startswith(f"{sweep_name}-")
        ]
        for name in references:
            if any(matches(name, glob) for glob in expectation.cell):
                globs.append(name)
        if globs:
            kept.append(expectation.model_copy(update={"cell": globs}))
    return kept


def refresh_token() -> str:
    """Make a new value for --refresh, so that floating pins are looked up again."""
    return datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%f")[:-3]


def span(
    name: str, sweep: SweepSettings, base: Cell, known: Sequence[Cell]
) -> list[tuple[Cell, dict[str, str]]]:
    """Return each cell with its label on each axis. A cell's name depends on its labels only."""
    known_args: set[str] = set()
    known_variables: set[str] = set()
    for cell in known:
        known_args.update(cell.args)
        known_variables.update(cell.environment)
    labelled_cells = []
    for values in itertools.product(*sweep.axes.values()):
        settings = {}
        labels = {}
        for axis, value in zip(sweep.axes, values, strict=True):
            settings.update(settings_of(axis, value))
            labels[axis] = label_of(value)
        ranks = settings.pop(RANKS, None)
        args, variables = _split_by_kind(settings, known_args, known_variables)
        slugs = "-".join(_slug(label) for label in labels.values())
        cell = replace(
            base,
            name=f"{name}-{slugs}"[:_MAX_NAME],
            profiles=(),
            args={**base.args, **args},
            environment={**base.environment, **variables},
            machine_args=base.machine_args.difference(args),
            machine_environment=base.machine_environment.difference(variables),
            ranks=int(ranks) if ranks else None,
        )
        labelled_cells.append((cell, labels))
    return _with_distinct_names(labelled_cells)


def _split_by_kind(
    settings: Mapping[str, str], known_args: set[str], known_variables: set[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that are build args, and those that are variables.

    A name without an `arg.` or `env.` prefix has the kind that the matrix's cells give it. If they
    give it both or neither, it is set as both.
    """
    args = {}
    variables = {}
    for written, value in settings.items():
        kind, name = split_kind(written)
        if kind is None and (name in known_args) != (name in known_variables):
            kind = "arg" if name in known_args else "env"
        if kind != "env":
            args[name] = value
        if kind != "arg":
            variables[name] = value
    return args, variables


def _with_distinct_names(
    labelled_cells: list[tuple[Cell, dict[str, str]]],
) -> list[tuple[Cell, dict[str, str]]]:
    """Add a digest of the labels to each name that several cells have."""
    counts = Counter(cell.name for cell, _ in labelled_cells)
    distinct = []
    for cell, labels in labelled_cells:
        if counts[cell.name] > 1:
            renamed = replace(cell, name=f"{cell.name}-{digest(labels)[:6]}")
            distinct.append((renamed, labels))
        else:
            distinct.append((cell, labels))
    return distinct


def _slug(label: str) -> str:
    """Make a label fit for a cell's name. Of an exact pin, only the version is kept."""
    without_packages = re.sub(r"[\w.-]+==", "", label)
    return re.sub(r"[^A-Za-z0-9.]+", "_", without_packages).strip("_") or "x"
