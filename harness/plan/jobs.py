"""The jobs of a selection: the one plan that every command works from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from harness.agent.shard import Shard
from harness.config.cell import Cell, UnsupportedKey
from harness.config.metrics import Metric
from harness.config.project import Project
from harness.config.settings import Expectation
from harness.config.suite import Suite
from harness.config.suite_names import (
    has_listed_ranks,
    plain_name,
)
from harness.pins.conditions import (
    has_horovod,
)
from harness.pins.pinned import find_pin, uses_mpi
from harness.plan.applicability import why_inapplicable
from harness.plan.holds import Holds
from harness.plan.order import RunOrder
from harness.plan.request import RunRequest, Selection
from harness.plan.unused_axes import unused_axes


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
