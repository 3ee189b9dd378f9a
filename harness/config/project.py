"""A project: harness.toml and the cells of the Compose file that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.config.cell import Cell
from harness.config.compose import read_compose
from harness.config.floating import refreshed
from harness.config.settings import Settings
from harness.config.sweep import MAX_RANKS, span
from harness.config.toml_file import place_of, read_table
from harness.config.typos import likely_typos
from harness.errors import ConfigError, suggest
from harness.masking import learn_secrets

DEFAULT_CONFIG = Path("harness.toml")


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    cells: tuple[Cell, ...]
    warnings: tuple[str, ...]
    # When the cells are a sweep's: each one's label on each axis.
    labels: Mapping[str, dict[str, str]] = field(default_factory=dict)
    # When the cells are a sweep's: the project whose cells and suites they replace.
    matrix: "Project | None" = None
    # As the user named it, for messages.
    config: Path = DEFAULT_CONFIG

    @property
    def config_files(self) -> set[Path]:
        return {self.root / self.config.name, self.root / self.settings.compose}


def load_project(config: Path, environ: Mapping[str, str]) -> Project:
    if not config.exists():
        raise ConfigError(
            f"{config}: no such file. Go to the folder that holds harness.toml, "
            "or pass --config FILE."
        )
    settings = read_table(config, Settings)
    for name, suite in settings.suites.items():
        if suite.source and suite.source not in settings.sources:
            raise ConfigError(
                f"{place_of(config, 'suites', name, 'source')}: no [sources.{suite.source}] "
                f"table. {suggest(suite.source, settings.sources)}"
            )
    compose = read_compose(config.parent / settings.compose, environ)
    _learn_secrets_of(settings, compose.cells)
    warnings = (*compose.warnings, *likely_typos(config, settings, compose.cells))
    return Project(config.parent.absolute(), settings, compose.cells, warnings, config=config)


def load_bare_compose(path: Path, environ: Mapping[str, str]) -> Project:
    compose = read_compose(path, environ)
    _learn_secrets_of(Settings(), compose.cells)
    return Project(path.parent.absolute(), Settings(), compose.cells, compose.warnings)


def _learn_secrets_of(settings: Settings, cells: Sequence[Cell]) -> None:
    variables = [own for cell in cells for own in (cell.args, cell.environment)]
    variables += [suite.env for suite in settings.suites.values()]
    variables += [{"git": source.git or ""} for source in settings.sources.values()]
    for name, value in {pair for own in variables for pair in own.items()}:
        learn_secrets({name: value})


def swept(project: Project, name: str, refresh: str = "") -> Project:
    """Put a sweep's cells and suites in place of the matrix's."""
    settings, by_name = project.settings, {cell.name: cell for cell in project.cells}
    if name not in settings.sweeps:
        raise ConfigError(f"No [sweeps.{name}] table. {suggest(name, settings.sweeps)}")
    sweep = settings.sweeps[name]
    if sweep.base not in by_name:
        raise ConfigError(
            f"sweeps.{name}.base: no cell '{sweep.base}'. {suggest(sweep.base, by_name)}"
        )
    if unknown := next((suite for suite in sweep.suites if suite not in settings.suites), None):
        raise ConfigError(
            f"sweeps.{name}.suites: no suite '{unknown}'. {suggest(unknown, settings.suites)}"
        )
    if bad := sweep.bad_ranks():
        raise ConfigError(
            f"{place_of(project.config, 'sweeps', name, 'axes', *bad.keys)}: '{bad.value}' is not "
            f"a number of ranks. Write a whole number from 1 to {MAX_RANKS}."
        )
    suites = {s: settings.suites[s].model_copy(update={"profiles": []}) for s in sweep.suites}
    # A glob written for the matrix must not excuse a sweep's cell by accident.
    expect = [
        one.model_copy(update={"cell": own})
        for one in settings.expect
        if (own := [glob for glob in one.cell if glob == "*" or glob.startswith(f"{name}-")])
    ]
    spanned = span(name, sweep, by_name[sweep.base], project.cells)
    _learn_secrets_of(settings, [cell for cell, _ in spanned])
    return replace(
        project,
        settings=settings.model_copy(
            update={"suites": suites or settings.suites, "expect": expect}
        ),
        cells=tuple(refreshed(cell, refresh) for cell, _ in spanned),
        labels={cell.name: labels for cell, labels in spanned},
        matrix=project,
    )
