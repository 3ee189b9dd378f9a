"""The two ends of a bisection, and the cells between them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path

from harness.config.cell import Cell
from harness.config.project import Project
from harness.config.sweep import RANKS
from harness.history.database import opened
from harness.history.environment import as_recorded
from harness.plan.jobs import Plan
from harness.plan.pairing import make_plan, must_give
from harness.plan.request import Selection
from harness.plan.sweeps import swept
from harness.util.errors import ConfigError, suggest

# Stands for a cell's name. Two nights of one cell have the same.
GOOD_END = "the good end"


@dataclass(frozen=True)
class End:
    cell: Cell
    # The project that the cell belongs to: the matrix, or one of its sweeps.
    project: Project
    # What a cell of an earlier night really had.
    environment: Mapping[str, str] | None = None


def find_end(project: Project, spec: str, history: Path) -> End:
    """Find CELL, or for CELL@WHEN its last run up to that day or moment, in UTC."""
    name, _, when = spec.partition("@")
    sweeps = [sweep for sweep in project.settings.sweeps if name.startswith(f"{sweep}-")]
    projects = [swept(project, sweep) for sweep in sweeps] + [project]
    ends = {}
    for home in projects:
        for cell in home.cells:
            ends[cell.name] = End(cell, home)
    if name not in ends:
        raise ConfigError(f"No cell '{name}'. {suggest(name, ends)}")
    end = ends[name]
    if not when:
        return end
    environment = _recorded(name, when, history)
    return End(as_recorded(end.cell, environment), end.project, environment)


def plan_in_cell(project: Project, bad: End, cell: Cell, selection: Selection) -> Plan:
    """Plan the bad end's suites in one cell. A known failure is still a failure here.

    The good end takes the place of a `reference_cell`, whose pins may have moved since.
    """
    suites = dict(bad.project.settings.suites)
    for name, suite in suites.items():
        if suite.reference_cell:
            suites[name] = suite.model_copy(update={"reference_cell": GOOD_END})
    settings = bad.project.settings.model_copy(update={"expect": [], "suites": suites})
    others = [other for other in project.cells if other.name != cell.name]
    widened = replace(project, settings=settings, cells=(cell, *others))
    return make_plan(widened, replace(selection, cells=(cell.name,)))


def for_metric(end: End, metric: str, selection: Selection) -> tuple[End, Selection]:
    """Select the suites that give a metric, and judge none, so that a trial measures once."""
    project = end.project
    settings = end.project.settings
    if metric not in project.metric_suites:
        raise ConfigError(
            f"--metric: no metric '{metric}'. {suggest(metric, project.metric_suites)}"
        )
    measuring = tuple(suite for suite in settings.suites if must_give(project, suite, metric))
    unjudged = {}
    for name, declared in settings.metrics.items():
        no_bounds = {"better": declared.direction, "min": None, "max": None, "tolerance": None}
        unjudged[name] = declared.model_copy(update=no_bounds)
    project = replace(project, settings=settings.model_copy(update={"metrics": unjudged}))
    return replace(end, project=project), replace(selection, suites=selection.suites or measuring)


def differences(good: Cell, bad: Cell) -> list[str]:
    """Name the build args and variables that differ. A name that is both counts once."""
    names = _differing(good.args, bad.args) + _differing(good.environment, bad.environment)
    if good.ranks != bad.ranks:
        names.append(_name_of_ranks(good, bad))
    return list(dict.fromkeys(names))


def _differing(good: Mapping[str, str], bad: Mapping[str, str]) -> list[str]:
    return [name for name in {**good, **bad} if good.get(name) != bad.get(name)]


def values_of(name: str, good: Cell, bad: Cell) -> list[str]:
    """Return what each end has for one of their differences."""
    if name == _name_of_ranks(good, bad):
        return [str(cell.ranks or "the suite's own") for cell in (good, bad)]
    return [{**cell.args, **cell.environment}.get(name, "unset") for cell in (good, bad)]


def between(good: Cell, bad: Cell, taken: Collection[str], name: str) -> Cell:
    """Return the good cell, with the bad one's value, or lack of one, for each name taken."""

    def mixed(of_good: Mapping[str, str], of_bad: Mapping[str, str]) -> dict[str, str]:
        kept = {key: value for key, value in of_good.items() if key not in taken}
        return kept | {key: value for key, value in of_bad.items() if key in taken}

    args = mixed(good.args, bad.args)
    environment = mixed(good.environment, bad.environment)
    ranks = bad.ranks if _name_of_ranks(good, bad) in taken else good.ranks
    return replace(good, name=name, args=args, environment=environment, ranks=ranks)


def _name_of_ranks(*ends: Cell) -> str:
    """Name the difference in ranks, apart from any build arg or variable called `ranks`."""
    is_taken = any(RANKS in cell.args or RANKS in cell.environment for cell in ends)
    return "number of ranks" if is_taken else RANKS


def _recorded(cell: str, when: str, path: Path) -> dict[str, str]:
    if not path.is_file():
        raise ConfigError(f"{path}: no such file. CELL@DATE needs the --history of those nights.")
    with opened(path) as history:
        entries = history.entries(cell, None, _moment(when))
        if not entries:
            days = {_day(entry.started) for entry in history.entries(cell, None, math.inf)}
            raise ConfigError(f"{path}: no run of {cell} up to {when}. {suggest(when, days)}")
        return history.environment(entries[0])


def _moment(when: str) -> float:
    try:
        if "T" in when:
            moment = datetime.fromisoformat(when.removesuffix("Z"))
        else:
            moment = datetime.combine(date.fromisoformat(when) + timedelta(days=1), time())
    except (ValueError, OverflowError):
        raise ConfigError(
            f"'{when}' is not a date. Write CELL@2026-01-31, or add T23:30."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _day(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, timezone.utc).date().isoformat()
