"""One job from start to finish. Whatever happens, it ends with a result."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.backends.local.gpus import GpuInventory
from harness.backends.local.pool import Pool, Priority
from harness.backends.resources import Demand
from harness.builders.packages import Package
from harness.builders.protocol import Prepared
from harness.execution.agent import Site
from harness.execution.attempts import Attempts
from harness.execution.cells import Cells, FailedBuild
from harness.execution.inputs import inputs_digest
from harness.execution.logs import JOB_LOG, JobLogs, append_causes
from harness.pins.pinned import pins_of
from harness.plan.jobs import Job
from harness.results import names
from harness.results.folder import job_folder
from harness.results.model import Ending, JobResult, Part, Test
from harness.sources.checkouts import Sources
from harness.sources.workload import Workload, workload_of
from harness.util.concurrency import Cancel, Cancelled, OverBudget
from harness.util.errors import InfrastructureError, Unavailable, describe_os_error
from harness.verdicts.conclusion import conclude
from harness.verdicts.environment import LoadedRecord
from harness.verdicts.judging import error_test
from harness.verdicts.ledger import Ledger, rules_of
from harness.verdicts.reruns import kept_result

QUEUED = "waiting for its turn"


@dataclass(frozen=True)
class Shared:
    """What all the jobs of a run share."""

    cells: Cells
    sources: Sources
    pool: Pool
    out: Path
    inventory: GpuInventory
    cancel: Cancel
    own_files: Collection[Path]
    config_files: Collection[Path]


def first_result(job: Job, runtime: str, packages: Sequence[Package]) -> JobResult:
    """Return what a job's result is until it has ended: one part that did not finish."""
    part = Part(
        time.time(),
        "unfinished",
        "the run ended before it",
        job.keyword,
        job.tests,
        ranks=job.suite.ranks,
        runtime=runtime,
        packages=tuple(sorted(package.name for package in packages)),
    )
    result = JobResult(
        job.cell.name, job.suite_name, "unfinished", ranks=part.ranks, rules=rules_of(job)
    )
    return conclude(result, [part])


def ended(
    result: JobResult, ending: Ending, reason: str | None = None, tests: Sequence[Test] = ()
) -> JobResult:
    """Conclude a job that ends without a launch."""
    return conclude(
        result, [replace(result.parts[0], ending=ending, reason=reason, tests=(*tests,))]
    )


class JobRun:
    def __init__(
        self, job: Job, result: JobResult, shared: Shared, earlier: JobResult | None
    ) -> None:
        """`earlier` is the job's result in the run that is being resumed."""
        # What it is doing now, for the live table.
        self.activity = "waiting"
        self.result = result
        self.is_kept = False
        self._job, self._shared, self._earlier, self._part = job, shared, earlier, result.parts[0]
        self._replaced = [package.name for package in shared.cells.packages_of(job.cell)]
        loaded = LoadedRecord(job.cell, self._replaced, job.suite.ranks, job.launcher)
        self._ledger = Ledger(result.rules, job.suite.ranks, loaded)

    def run(self, demand: Demand, priority: Priority, on_start: Callable[[], None]) -> None:
        try:
            self._run(demand, priority, on_start)
        except (Unavailable, OverBudget) as reason:
            self._end("not-run", str(reason))
        except FailedBuild as failure:
            self.result = failure.as_result(self.result)
        except Cancelled:
            self._end("unfinished", f"interrupted at: {self.activity}")
        except InfrastructureError as error:
            self._end("infrastructure", str(error))
        except OSError as error:
            self._end("infrastructure", describe_os_error(error))

    def _run(self, demand: Demand, priority: Priority, on_start: Callable[[], None]) -> None:
        job, shared = self._job, self._shared
        self.activity = "fetching the tests"
        tree = shared.sources.tree_of(job, lambda: shared.cells.installed(job.cell))
        self.result = replace(self.result, source=tree.origin)
        workload = workload_of(job, tree.root, shared.own_files)
        self._ledger.deselected += len(workload.left_out)
        self._ledger.left_out.update(dict.fromkeys(workload.left_out))
        if workload.unmatched_paths:
            message = f"No file in {tree.root} matches {', '.join(workload.unmatched_paths)}"
            advice = "Correct the suite's `paths`."
            self._ledger.add_error(error_test(names.NO_TESTS, message, advice))
        if workload.launches:
            self.activity = "preparing the cell"
            prepared = shared.cells.prepared(job.cell)
            if self._keeps_earlier(prepared, workload):
                return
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
        self._end("finished")
        if self.result.log:
            append_causes(shared.out / self.result.log, self.result.tests)

    def _keeps_earlier(self, prepared: Prepared, workload: Workload) -> bool:
        """Work out the job's inputs, and keep an earlier result that was made from the same."""
        shared = self._shared
        # What these two say of the job is in the digest, and the rest is about other jobs.
        files = {n: path for n, path in workload.files.items() if path not in shared.config_files}
        models = [gpu.name for gpu in shared.inventory.gpus]
        inputs = inputs_digest(self._job, prepared, files, models)
        self._part = replace(self._part, inputs=inputs)
        if kept := self._earlier and kept_result(self._earlier, inputs):
            self.result, self.is_kept = kept, True
        return self.is_kept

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
        if site.gpus and (driver := self._shared.inventory.driver):
            self._ledger.loaded.loaded.facts["driver"] = driver
        with JobLogs(self._shared.out / folder, ranked=bool(job.suite.ranks)) as logs:
            attempts = Attempts(
                job, site, self.result.workers, self._pinned(), self._ledger, logs, self._progress
            )
            attempts.run(workload.launches)

    def _pinned(self) -> list[str] | None:
        """Name the packages of which the cell is meant to have another copy than the project's."""
        if self._job.suite.source:
            return None
        pins = pins_of(self._job.cell)
        released = (
            name for pin in pins if pin.distribution for name in (pin.name, pin.distribution)
        )
        return [*released, *map(canonicalize_name, self._replaced)]

    def _progress(self, activity: str) -> None:
        self.activity = activity

    def _end(self, ending: Ending, reason: str | None = None) -> None:
        part = self._ledger.fill_in(replace(self._part, ending=ending, reason=reason))
        attempts, loaded = tuple(self._ledger.attempts), self._ledger.loaded.loaded
        self.result = conclude(replace(self.result, loaded=loaded, attempts=attempts), [part])
