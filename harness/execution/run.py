"""Run a plan's jobs side by side, and tell an observer as they start and end."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from harness.backends.local.gpus import GpuLocks, lease_folder
from harness.backends.local.machine import Machine
from harness.backends.local.pool import Pool, Priority
from harness.backends.resources import Demand, demands_of, priority_of
from harness.builders.packages import Package
from harness.builders.protocol import Runtime
from harness.config.cell import Cell
from harness.execution.cells import Cells
from harness.execution.jobs import QUEUED, JobRun, Shared, ended, first_result
from harness.execution.obstacles import obstacle_to, unmatched_tests, unserved_selectors
from harness.history.database import DEFAULT_HISTORY
from harness.history.durations import Durations
from harness.pins.check import Checker, Finding
from harness.plan.jobs import Job, Plan
from harness.results.model import JobResult, Results
from harness.sources.checkouts import Sources
from harness.sources.git import GitCache
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.masking import masked
from harness.verdicts.judging import wrong_pins
from harness.verdicts.reruns import resumed

# Reports still have to be written, and Buildkite kills a cancelled job after 9 s.
_WIND_DOWN_SECONDS = 3
# Jobs whose cells are cached all queue within this time.
_GATHERING_SECONDS = 1


@dataclass(frozen=True)
class RunOptions:
    out: Path
    checkouts: Mapping[str, Path] = field(default_factory=dict)
    packages: Sequence[Package] = ()
    max_jobs: int | None = None
    strict: bool = False
    without_gpus: bool = False
    check: bool = True
    # The command that repeats this run, before any selection.
    rerun: tuple[str, ...] = ()
    history: Path | None = None


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def job_ended(self, job: JobResult) -> None: ...

    def tick(self, activities: Mapping[str, str]) -> None:
        """Show what each unfinished job is doing."""


class Execution:
    """Jobs run in threads. The observer and `save` are only ever called from the caller's."""

    def __init__(
        self,
        plan: Plan,
        options: RunOptions,
        runtime: Runtime,
        machine: Machine,
        environ: Mapping[str, str],
        cancel: Cancel,
        observer: Observer,
    ) -> None:
        self._plan, self._options, self._runtime, self._machine = plan, options, runtime, machine
        self._cancel, self._observer = cancel, observer
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._started = time.time()
        self._first: dict[str, JobResult] = {}
        self._results: dict[str, JobResult] = {}
        self._earlier: Mapping[str, JobResult] = {}
        self._running: dict[str, JobRun] = {}
        self._is_saved = False
        self._durations = Durations(environ)
        self._checker = Checker(plan.project)
        self._checked: dict[str, list[Finding]] = {}
        cells = Cells(
            runtime,
            plan.project.cells,
            options.packages,
            options.out,
            machine.builds_at_once(options.max_jobs),
            cancel,
            self._note,
        )
        self._shared = Shared(
            cells,
            Sources(plan.project, options.checkouts, GitCache(environ, cancel)),
            Pool(machine, GpuLocks(machine.gpus, lease_folder(environ)), options.max_jobs),
            options.out,
            machine.inventory,
            cancel,
            _history_files(plan.project.root, options.history),
            plan.project.config_files,
        )

    def run(
        self, save: Callable[[Results], None], earlier: Mapping[str, JobResult] | None = None
    ) -> Results:
        """`earlier` holds the results of the run that this one resumes."""
        self._earlier = earlier or {}
        runnable = [job for job in self._plan.grid if self._admit(job)]
        save(self._snapshot())
        try:
            self._start_all(runnable)
            while self._running and not self._cancel.requested:
                self._serve()
                if not self._is_saved and self._running:
                    save(self._snapshot())
                    self._is_saved = True
        finally:
            self._wind_down()
        whole = ((job, self._results[job.name]) for job in runnable if not job.is_narrowed)
        self._durations.record((job, r.seconds) for job, r in whole if r.ran and r.attempts)
        if self._cancel.requested:
            return self._snapshot()
        return replace(
            self._snapshot(),
            unserved=unserved_selectors(self._plan, self._results),
            unmatched=masked(unmatched_tests(self._plan, self._results)),
        )

    def _admit(self, job: Job) -> bool:
        rerun = (*self._options.rerun, "--cell", job.cell.name, "--suite", job.suite_name)
        result = first_result(job, self._runtime.name, self._shared.cells.packages_of(job.cell))
        result = self._first[job.name] = replace(result, rerun=rerun)
        if job.inapplicable:
            result = replace(result, status="not-applicable", reason=job.inapplicable, parts=())
        elif errors := self._pin_errors(job.cell):
            result = ended(result, "finished", tests=[wrong_pins(errors)])
        elif why := obstacle_to(
            job, self._runtime, self._machine, self._checker, self._options.without_gpus
        ):
            result = ended(result, "not-run", why)
        self._store(result)
        return result.status == "unfinished"

    def _pin_errors(self, cell: Cell) -> list[Finding]:
        if cell.name not in self._checked and self._options.check:
            replaced = [package.name for package in self._shared.cells.packages_of(cell)]
            self._checked[cell.name] = self._checker.errors(cell, replaced)
        return self._checked.get(cell.name, [])

    def _start_all(self, jobs: Sequence[Job]) -> None:
        demands, pool = demands_of(jobs, self._machine), self._shared.pool
        pool.hold()
        for job in jobs:
            demand = demands[job.name]
            if self._options.without_gpus:
                demand = replace(demand, gpus=0)
            self._start(job, demand, priority_of(demand, self._durations.expected(job)))
        deadline = time.monotonic() + _GATHERING_SECONDS
        while len(jobs) > 1 and time.monotonic() < deadline:
            if all(job_run.activity == QUEUED for job_run in self._running.values()):
                break
            self._serve()
        pool.resume()

    def _start(self, job: Job, demand: Demand, priority: Priority) -> None:
        job_run = JobRun(job, self._first[job.name], self._shared, self._earlier.get(job.name))
        self._running[job.name] = job_run

        def work() -> None:
            try:
                job_run.run(demand, priority, partial(self._note, f"running {job.name}"))
            except Exception as error:
                self._calls.put(partial(self._fail, job.name, error))
            else:
                self._calls.put(partial(self._finish, job.name))

        threading.Thread(target=work, name=job.name, daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=POLL_SECONDS)()
            while True:
                self._calls.get_nowait()()
        self._observer.tick({name: job_run.activity for name, job_run in self._running.items()})

    def _wind_down(self) -> None:
        if self._running:
            self._cancel.request()
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while self._running and time.monotonic() < deadline:
            self._serve()

    def _note(self, text: str) -> None:
        self._calls.put(partial(self._observer.note, text))

    def _finish(self, name: str) -> None:
        job_run = self._running.pop(name)
        self._is_saved = False
        if job_run.is_kept:
            self._results[name] = job_run.result
            self._observer.note(f"keeping {name}, whose inputs are unchanged")
        else:
            self._store(job_run.result)
            self._observer.job_ended(self._results[name])

    def _store(self, result: JobResult) -> None:
        earlier, result = self._earlier.get(result.name), masked(result)
        self._results[result.name] = resumed(earlier, result) if earlier else result

    def _fail(self, name: str, error: Exception) -> None:
        del self._running[name]
        if not self._cancel.requested:
            raise error

    def _snapshot(self) -> Results:
        return Results(
            self._started,
            round(time.time() - self._started, 3),
            self._runtime.name,
            self._options.strict,
            self._cancel.signal_name,
            cells=tuple(map(self._shared.cells.result_of, self._plan.cells)),
            jobs=tuple(self._results.values()),
        )


def _history_files(root: Path, history: Path | None) -> set[Path]:
    """They change with every run, and are no input of a test."""
    databases = [root / DEFAULT_HISTORY, *([Path(os.path.abspath(history))] if history else [])]
    return {Path(f"{path}{suffix}") for path in databases for suffix in ("", "-journal")}
