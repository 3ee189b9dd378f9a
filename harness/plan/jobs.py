"""Cells by suites, narrowed by the selection: the one plan that every command works from."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from harness.agent.shard import Shard
from harness.config.cell import Cell, UnsupportedKey
from harness.config.metrics import Metric
from harness.config.private import learn_private_values
from harness.config.project import Project
from harness.config.settings import Expectation
from harness.config.suite import CONDITIONAL_KEYS, Suite
from harness.config.suite_names import (
    aliases_of,
    has_listed_ranks,
    matches_suite,
    plain_name,
    with_ranks,
    without_ranks,
)
from harness.config.toml_file import place_of
from harness.pins.conditions import (
    Resolved,
    awaits_a_build,
    expectations_of,
    has_horovod,
    holds,
    names_cell,
)
from harness.pins.pinned import find_pin, pins_of, uses_mpi
from harness.plan.applicability import may_apply, why_inapplicable
from harness.plan.holds import Holds
from harness.plan.order import RunOrder
from harness.plan.request import RunRequest, Selection
from harness.plan.sweeps import swept
from harness.plan.unused_axes import unused_axes
from harness.util.errors import ConfigError, suggest
from harness.util.masking import is_masked, learn_secrets
from harness.util.patterns import keyword_matches, matches


@dataclass(frozen=True)
class Job:
    cell: Cell
    suite_name: str
    suite: Suite
    expectations: tuple[Expectation, ...] = ()
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    # Why the suite does not apply to the cell, if it does not.
    inapplicable: str | None = None
    markers: str | None = None
    # What the command line adds to the suite's `pytest_args` and `env`.
    pytest_args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # The names in `env` whose values come from the harness's environment.
    shell_env: frozenset[str] = frozenset()
    shard: Shard | None = None
    # What each test last took, if there is a history.
    times: Mapping[str, float] = field(default_factory=dict)
    # The metrics that it is judged by if it gives them, and those that it must give.
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    required_metrics: tuple[str, ...] = ()
    # `--failed` has chosen its `tests`. The rules about the whole job held when the rest ran.
    is_rerun: bool = False
    # The orders in which its tests failed in the last run. Only a pass in those clears them.
    orders: tuple[RunOrder, ...] = ()
    # What is to run before its `tests` in their process, and more files for that to import.
    after: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    hash_seed: int | None = None
    # Whether it applies, or a `when` of it holds, depends on what a floating pin resolves to.
    is_provisional: bool = False
    # What those pins did resolve to, once that is known.
    resolved: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.cell.name}/{self.suite_name}"

    @property
    def table_name(self) -> str:
        """Return the NAME of its [suites.NAME], which the jobs of a list share."""
        return plain_name(self.suite_name)

    @property
    def title(self) -> str:
        return f"{self.name} shard {self.shard}" if self.shard else self.name

    @property
    def launcher(self) -> str:
        if self.suite.launcher:
            return self.suite.launcher
        if uses_mpi(self.cell):
            return "mpi"
        if find_pin(self.cell, "torch") and not has_horovod(self.cell):
            return "torchrun"
        return "gloo"

    @property
    def is_narrowed(self) -> bool:
        return bool(self.keyword or self.tests or self.pytest_options)

    @property
    def has_tolerance(self) -> bool:
        """Say whether it may give a metric that only a history can judge."""
        return any(metric.tolerance is not None for metric in self.metrics.values())

    @property
    def reference_cell(self) -> str | None:
        """Name the cell that it is compared with. The reference itself has none."""
        reference = self.suite.reference_cell
        return None if reference == self.cell.name else reference

    @property
    def checks(self) -> tuple[str, ...]:
        """Name the checks that it owes. The one rank of a list has no other to be compared with."""
        checks: list[str] = list(dict.fromkeys(self.suite.verify))
        if self.suite.ranks == 1 and has_listed_ranks(self.suite_name):
            checks = []
        return (*checks, "reference_cell") if self.suite.reference_cell else tuple(checks)

    @property
    def pytest_options(self) -> tuple[str, ...]:
        """Return the command line's options for pytest, besides -k."""
        if self.markers:
            return ("-m", self.markers, *self.pytest_args)
        return self.pytest_args

    @property
    def argv(self) -> list[str]:
        """Return the options that select this job. A test may need its -m or its pytest options."""
        selection = Selection(
            (self.cell.name, self.reference_cell) if self.reference_cell else (self.cell.name,),
            (self.suite_name,),
            markers=self.markers,
            pytest_args=self.pytest_args,
        )
        return RunRequest(selection, hash_seed=self.hash_seed).argv()

    @property
    def gpus_needed(self) -> int:
        """Count the fewest GPUs that it can run with. By default each rank or worker has one."""
        if not self.cell.gpu:
            return 0
        workers = self.suite.workers if isinstance(self.suite.workers, int) else 1
        return self.suite.gpus or self.suite.ranks or workers


@dataclass(frozen=True)
class Plan:
    project: Project
    selection: Selection
    cells: tuple[Cell, ...]
    # Every selected cell by every selected suite, whether or not it applies.
    grid: tuple[Job, ...]
    # In a sweep, why `check` rules a cell out, by the cell's name.
    ruled_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def jobs(self) -> list[Job]:
        return [job for job in self.grid if job.inapplicable is None]

    @property
    def possible_jobs(self) -> list[Job]:
        """Return `jobs`, and those that apply only if a floating pin is older than expected."""
        return [job for job in self.grid if job.inapplicable is None or job.is_provisional]

    @cached_property
    def holds(self) -> Holds:
        """A job waits only for jobs that are selected too."""
        jobs = [(job.cell, job.suite_name) for job in self.possible_jobs]
        return Holds(self.project, jobs, self.selection.ranks)

    def unsupported_keys(self) -> list[str]:
        """Name each Compose key that would change a selected cell's run, but is not applied."""
        ignored = self.project.settings.ignore_compose_keys
        # Cells that inherit a key share its line, which is named once.
        keys: list[UnsupportedKey] = []
        for cell in self.cells:
            keys += cell.unsupported_keys
        return [
            f"{found.location}: the harness does not honour `{found.key}`. {found.advice}"
            for found in dict.fromkeys(keys)
            if found.key not in ignored
        ]

    def unused_axes(self) -> list[str]:
        """Name each axis of the sweep that would change nothing, whatever is selected of it."""
        matrix = self.project.matrix
        sweep = self.selection.sweep
        if not (matrix and sweep):
            return []
        project = self.project
        selected = {job.suite_name for job in self.grid}
        suites = []
        for name, suite in project.settings.suites.items():
            if suite.profiles and name not in selected:
                continue
            reasons = [why_inapplicable(project, cell, name, suite) for cell in project.cells]
            if None in reasons:
                suites.append(suite)
        return unused_axes(matrix, sweep, suites)

    @property
    def cells_with_jobs(self) -> list[Cell]:
        return list({job.cell.name: job.cell for job in self.jobs}.values())

    def ruling_out(self, reasons: Mapping[str, str], prune: bool) -> "Plan":
        """Note why some cells are ruled out. With `prune`, their jobs no longer apply."""
        grid = []
        for job in self.grid:
            if prune and job.cell.name in reasons:
                grid.append(replace(job, inapplicable="ruled out by `check`", is_provisional=False))
            else:
                grid.append(job)
        return replace(self, grid=tuple(grid), ruled_out=reasons)

    def owing(self, orders_by_job: Mapping[str, tuple[RunOrder, ...]]) -> "Plan":
        """Give each job the orders in which its tests failed in the last run."""
        grid = (replace(job, orders=orders_by_job.get(job.name, ())) for job in self.grid)
        return replace(self, grid=tuple(grid))

    def narrowed_to(self, tests_by_job: Mapping[str, Sequence[str]]) -> "Plan":
        """Keep the named jobs, each with the given tests or, given none, with all its tests."""
        tests_by_job = self._with_references(tests_by_job)
        grid = []
        for possible in self.possible_jobs:
            # It did apply in the last run, and the build will say whether it still does.
            job = replace(possible, inapplicable=None)
            if tests := tests_by_job.get(job.name):
                grid.append(replace(job, tests=tuple(tests), is_rerun=True))
            elif job.name in tests_by_job:
                grid.append(job)
        cell_names = {job.cell.name for job in grid}
        cells = tuple(cell for cell in self.cells if cell.name in cell_names)
        return replace(self, cells=cells, grid=tuple(grid))

    def _with_references(
        self, tests_by_job: Mapping[str, Sequence[str]]
    ) -> dict[str, Sequence[str]]:
        """Have each job's reference run the same tests, or they could not be compared."""
        widened = dict(tests_by_job)
        for job in self.possible_jobs:
            if not (job.reference_cell and job.name in tests_by_job):
                continue
            reference = f"{job.reference_cell}/{job.suite_name}"
            tests = tests_by_job[job.name]
            own = widened.get(reference, tests)
            widened[reference] = list(dict.fromkeys([*own, *tests])) if own and tests else []
        return widened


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
