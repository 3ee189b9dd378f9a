"""Pair the selected cells and suites into the jobs of a plan."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from harness.config.cell import Cell
from harness.config.metrics import Metric
from harness.config.private import learn_private_values
from harness.config.project import Project
from harness.config.settings import Expectation
from harness.config.suite import CONDITIONAL_KEYS, Suite
from harness.config.suite_names import (
    aliases_of,
    has_listed_ranks,
    matches_suite,
    with_ranks,
    without_ranks,
)
from harness.config.toml_file import place_of
from harness.pins.conditions import (
    Resolved,
    awaits_a_build,
    expectations_of,
    holds,
    names_cell,
)
from harness.pins.pinned import pins_of
from harness.plan.applicability import may_apply, why_inapplicable
from harness.plan.jobs import Job, Plan
from harness.plan.request import Selection
from harness.plan.sweeps import swept
from harness.util.errors import ConfigError, suggest
from harness.util.masking import is_masked, learn_secrets
from harness.util.patterns import keyword_matches, matches


def make_plan(project: Project, selection: Selection) -> Plan:
    # This refuses a -k that is not an expression.
    keyword_matches(selection.keyword or "", "")
    if selection.sweep:
        project = swept(project, selection.sweep)
    suites = project.settings.suites
    if selection.ranks:
        _refuse_ranks_axis(project)
        suites = _with_one_rank_count(suites, selection.ranks)
    cell_profiles = {cell.name: cell.profiles for cell in project.cells}
    suite_profiles = {name: suite.profiles for name, suite in suites.items()}
    profiles = _active_profiles(selection, [*cell_profiles.values(), *suite_profiles.values()])
    cell_names = _select("cell", selection.cells, cell_profiles, profiles, lambda name: [name])
    suite_names = _select("suite", selection.suites, suite_profiles, profiles, aliases_of)
    cells = tuple(cell for cell in project.cells if cell.name in cell_names)
    env = dict(_read_env_option(given) for given in selection.env)
    grid = []
    for cell in cells:
        for name, suite in suites.items():
            if name in suite_names:
                grid.append(_job(project, selection, cell, name, suite, env))
    _refuse_options_without_effect(selection, grid)
    _refuse_metrics_without_a_suite(project, suite_names)
    return Plan(project, selection, cells, tuple(grid))


def _with_one_rank_count(suites: Mapping[str, Suite], ranks: int) -> dict[str, Suite]:
    """Put --ranks in the place of each list, so that a job's name always has its true count."""
    renamed = {}
    for name, suite in suites.items():
        renamed[with_ranks(name, ranks) if has_listed_ranks(name) else name] = suite
    return renamed


def _refuse_ranks_axis(project: Project) -> None:
    for cell in project.cells:
        if cell.ranks:
            raise ConfigError(
                f"--ranks: {cell.name} takes its ranks from its sweep's axis. Leave out --ranks, "
                "and choose among the sweep's cells."
            )


def _refuse_options_without_effect(selection: Selection, grid: Sequence[Job]) -> None:
    if selection.pytest_args and all(job.suite.command for job in grid):
        raise ConfigError(
            "What follows -- is for pytest, and every selected suite runs a `command`. Give a "
            "command its flags with `variants`."
        )
    if selection.after and not any(job.after for job in grid):
        raise ConfigError(
            "--after needs a pytest suite whose tests share a process, and every selected suite "
            'has a `command` or isolation = "test".'
        )
    if (selection.nodes or 1) > 1 and grid and not any(job.suite.ranks for job in grid):
        raise ConfigError("--nodes spreads ranks, and no selected suite has `ranks`.")
    if "one-rank" in selection.verify and grid and not any(job.suite.ranks for job in grid):
        raise ConfigError(
            "--verify one-rank compares several ranks with one, and no selected suite has `ranks`."
        )


def _refuse_metrics_without_a_suite(project: Project, selected: set[str]) -> None:
    """Refuse a metric that no suite must give, since its absence would never be red.

    A selection that leaves out one of the default suites is let through.
    """
    default_suites = {name for name, suite in project.settings.suites.items() if not suite.profiles}
    if not set(map(without_ranks, default_suites)) <= set(map(without_ranks, selected)):
        return
    for metric, suites in project.metric_suites.items():
        if not suites:
            raise ConfigError(
                f"{place_of(project.config, 'metrics', metric)}: cannot tell which suite gives it, "
                'as no `measure` and no test file names it. Add suites = ["NAME"].'
            )


def _read_env_option(given: str) -> tuple[str, str]:
    """Return the name and value of one --env, and have the value masked if it is private."""
    name, has_value, value = given.partition("=")
    if name.split() != [name]:
        raise ConfigError(f"--env: {name!r} is not a variable's name. Write --env NAME=VALUE.")
    if not (has_value or name in os.environ):
        raise ConfigError(f"--env {name}: that variable is not set. Write --env {name}=VALUE.")
    if is_masked(value):
        raise ConfigError(f"--env {name}: its value is a secret, and was not kept. Give it again.")
    from_shell = []
    if not has_value:
        value = os.environ[name]
        from_shell.append(name)
    learn_secrets({name: value})
    learn_private_values({name: value}, from_shell)
    return name, value


def _job(
    project: Project,
    selection: Selection,
    cell: Cell,
    name: str,
    suite: Suite,
    env: Mapping[str, str],
) -> Job:
    if env:
        suite = suite.model_copy(update={"env": {**suite.env, **env}})
    ranks = cell.ranks or selection.ranks
    if suite.ranks and ranks:
        suite = suite.model_copy(update={"ranks": ranks})
    if suite.ranks and selection.nodes:
        suite = suite.model_copy(update={"nodes": selection.nodes})
    if selection.verify:
        added = [check for check in selection.verify if suite.ranks or check != "one-rank"]
        suite = suite.model_copy(update={"verify": sorted({*suite.verify, *added})})
    required = tuple(metric for metric in project.metric_suites if must_give(project, name, metric))
    metrics = {}
    for metric_name in project.metric_suites:
        metric = project.settings.metrics.get(metric_name, Metric())
        # Any pytest suite may give a metric that names no suites.
        if metric_name in required or (suite.paths and not metric.suites):
            metrics[metric_name] = metric
    return Job(
        cell=cell,
        suite_name=name,
        suite=suite,
        expectations=_of_suite(name, expectations_of(project, cell)),
        keyword=selection.keyword,
        tests=selection.tests,
        after=selection.after if suite.shares_a_process else (),
        inapplicable=why_inapplicable(project, cell, name, suite),
        markers=selection.markers,
        pytest_args=() if suite.command else selection.pytest_args,
        env=env,
        shell_env=frozenset(env).intersection(selection.env),
        metrics=metrics,
        required_metrics=required,
        is_provisional=_is_provisional(project, cell, name, suite),
    )


def _is_provisional(project: Project, cell: Cell, name: str, suite: Suite) -> bool:
    if all(pin.version for pin in pins_of(cell)):
        return False
    conditions = [condition for _, condition in suite.conditions()]
    for entry in project.settings.expect:
        if entry.when and names_cell(entry, cell) and matches_suite(name, entry.suite):
            conditions.append(entry.when)
    is_open = any(awaits_a_build(condition, cell) for condition in conditions)
    return is_open and may_apply(project, cell, name, suite)


def settled(project: Project, job: Job, resolved: Resolved) -> Job:
    """Answer a provisional job's conditions by what its cell's floating pins resolved to."""
    cell = job.cell
    holding = {}
    for key in CONDITIONAL_KEYS:
        if entries := getattr(job.suite, key):
            kept = [entry for entry in entries if holds(entry.when, cell, resolved)]
            holding[key] = [entry.model_copy(update={"when": None}) for entry in kept]
    inapplicable = why_inapplicable(project, cell, job.suite_name, job.suite, resolved)
    if inapplicable and resolved:
        inapplicable += f" ({describe_resolved(resolved)})"
    return replace(
        job,
        suite=job.suite.model_copy(update=holding),
        expectations=_of_suite(job.suite_name, expectations_of(project, cell, resolved)),
        inapplicable=inapplicable,
        is_provisional=False,
        resolved=resolved,
    )


def describe_resolved(resolved: Resolved) -> str:
    return ", ".join(f"{arg} resolved to {version}" for arg, version in resolved.items())


def _of_suite(name: str, expectations: Sequence[Expectation]) -> tuple[Expectation, ...]:
    return tuple(entry for entry in expectations if matches_suite(name, entry.suite))


def must_give(project: Project, suite: str, metric: str) -> bool:
    """A suite that --ranks or a sweep has put in the place of a list owes what the list owed."""
    owing = project.metric_suites[metric]
    if has_listed_ranks(suite) and suite in project.settings.suites:
        return suite in owing
    return without_ranks(suite) in map(without_ranks, owing)


def _active_profiles(selection: Selection, declared: list[Sequence[str]]) -> set[str]:
    known: set[str] = set()
    for profiles in declared:
        known.update(profiles)
    active = set()
    for pattern in selection.profiles:
        matching = [profile for profile in known if matches(profile, pattern)]
        if not matching and pattern != "*":
            raise ConfigError(f"--profile '{pattern}' names no profile. {suggest(pattern, known)}")
        active.update(matching)
    return active


def _select(
    kind: str,
    patterns: Sequence[str],
    profiles: Mapping[str, Sequence[str]],
    active: set[str],
    aliases: Callable[[str], list[str]],
) -> set[str]:
    """Return the names that the patterns select. `profiles` has those of each cell or suite.

    As in Compose, what is in an inactive profile is selected only by its exact name.
    """
    enabled = set()
    for name, its_profiles in profiles.items():
        if not its_profiles or active.intersection(its_profiles):
            enabled.add(name)
    if not patterns:
        return enabled
    selected = set()
    for pattern in patterns:
        found = []
        for name in profiles:
            if any(matches(alias, pattern) for alias in aliases(name)):
                found.append(name)
        if not found:
            raise ConfigError(
                f"--{kind} '{pattern}' matches no {kind}. {suggest(pattern, profiles)}"
            )
        usable = [name for name in found if name in enabled or pattern in aliases(name)]
        if not usable:
            raise ConfigError(
                f"--{kind} '{pattern}' matches only {kind}s in another profile. "
                f"Add --profile {profiles[found[0]][0]}."
            )
        selected.update(usable)
    return selected
