"""One job from start to finish. Whatever happens, it ends with a result."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.cancel import Cancel, Cancelled, OverBudget
from harness.errors import InfrastructureError, describe_os_error
from harness.execution.agent import Site
from harness.execution.attempts import Attempts
from harness.execution.cells import Cells, FailedBuild
from harness.execution.folder import job_folder
from harness.execution.logs import JOB_LOG, JobLogs, append_causes
from harness.execution.sources import Sources
from harness.execution.workload import Workload, workload_of
from harness.plan import Job
from harness.results import names
from harness.results.ledger import Ledger
from harness.results.loaded import LoadedRecord
from harness.results.model import JobResult, Status, Test
from harness.results.verdicts import error_test
from harness.runtimes.protocol import Unavailable
from harness.schedule.demand import Demand
from harness.schedule.pool import Pool, Priority

QUEUED = "waiting for its turn"


@dataclass(frozen=True)
class Shared:
    """What all the jobs of a run share."""

    cells: Cells
    sources: Sources
    pool: Pool
    out: Path
    driver: str | None
    cancel: Cancel


class JobRun:
    def __init__(self, job: Job, result: JobResult, shared: Shared) -> None:
        # What it is doing now, for the live table.
        self.activity = "waiting"
        self.result = result
        self._job, self._shared = job, shared
        replaced = [package.name for package in shared.cells.packages_of(job.cell)]
        self._ledger = Ledger(job, LoadedRecord(job.cell, replaced))

    def run(self, demand: Demand, priority: Priority, on_start: Callable[[], None]) -> None:
        try:
            self._run(demand, priority, on_start)
        except (Unavailable, OverBudget) as reason:
            self._end("not-run", [], str(reason))
        except FailedBuild as failure:
            self.result = failure.as_result(self._job, self.result)
        except Cancelled:
            self._end("unfinished", self._ledger.so_far(), f"interrupted at: {self.activity}")
        except InfrastructureError as error:
            self._end("infrastructure", self._ledger.so_far(), str(error))
        except OSError as error:
            self._end("infrastructure", self._ledger.so_far(), describe_os_error(error))

    def _run(self, demand: Demand, priority: Priority, on_start: Callable[[], None]) -> None:
        job, shared = self._job, self._shared
        self.activity = "fetching the tests"
        tree = shared.sources.tree_of(job, lambda: shared.cells.installed(job.cell))
        self.result = replace(self.result, source=tree.origin)
        workload = workload_of(job, tree.root)
        self._ledger.deselected += workload.is_narrowed
        if workload.unmatched_paths:
            message = f"No file in {tree.root} matches {', '.join(workload.unmatched_paths)}"
            advice = "Correct the suite's `paths`."
            self._ledger.add_error(error_test(names.NO_TESTS, message, advice))
        if workload.launches:
            self.activity = "preparing the cell"
            prepared = shared.cells.prepared(job.cell)
            self.activity = QUEUED
            with shared.pool.lease(demand, priority, shared.cancel) as gpus:
                shared.cancel.check_budget()
                self.result = replace(self.result, gpus=tuple(gpus), workers=demand.workers)
                on_start()
                site = Site(
                    shared.cells.runtime,
                    prepared,
                    workload.files,
                    job.suite.env,
                    gpus,
                    job.suite.isolated,
                )
                with self._timed():
                    self._launch(workload, site)
        self._end(*self._ledger.conclude())
        if self.result.log:
            append_causes(shared.out / self.result.log, self.result.tests)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """The clock stops within the lease, or the timeline would show two jobs on one GPU."""
        started = time.time()
        self.result = replace(self.result, started=started)
        try:
            yield
        finally:
            self.result = replace(self.result, seconds=round(time.time() - started, 3))

    def _launch(self, workload: Workload, site: Site) -> None:
        job = self._job
        folder = job_folder(job.cell.name, job.suite_name)
        self.result = replace(self.result, log=str(folder / JOB_LOG))
        if site.gpus and self._shared.driver:
            self._ledger.loaded.loaded.facts["driver"] = self._shared.driver
        with JobLogs(self._shared.out / folder, ranked=bool(job.suite.ranks)) as logs:
            attempts = Attempts(job, site, self.result.workers, self._ledger, logs, self._progress)
            for launch in workload.launches:
                attempts.run(launch)
            attempts.probe_if_no_test_did()

    def _progress(self, activity: str) -> None:
        self.activity = activity

    def _end(self, status: Status, tests: list[Test], reason: str | None = None) -> None:
        self.result = replace(
            self.result,
            status=status,
            reason=reason,
            loaded=self._ledger.loaded.loaded,
            attempts=tuple(self._ledger.attempts),
            tests=tuple(tests),
        )
