"""Decide whether a job that has passed before needs to run again."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from harness.builders.packages import local_requirements
from harness.execution.cells import Cells, FailedBuild
from harness.execution.context import Context
from harness.execution.inputs import (
    digest_of,
    setup_of,
    why_never_kept,
    with_code,
    with_machine,
)
from harness.history.passes import Pass, PassStore
from harness.pins.floating import floating_pins
from harness.plan.jobs import Job
from harness.results.model import JobResult, Origin
from harness.results.parts import lacks_shards
from harness.sources.workload import workload_of
from harness.util.cache import cache_root, digest
from harness.util.concurrency import Cancelled, Once
from harness.util.errors import HarnessError, Unavailable, describe_os_error

# The job's own run meets these too, and reports them.
_JOB_ERRORS = (HarnessError, Unavailable, FailedBuild, Cancelled, OSError)


class Reuse:
    """A run's access to the store of passes.

    Each job's thread calls `find` before the job would start, which also notes its inputs. The run
    calls `learn` when the job has ended, and a pass is kept if the inputs are still the same.
    """

    def __init__(self, context: Context, cells: Cells, note: Callable[[str], None]) -> None:
        self._context = context
        self._cells = cells
        self._note = note
        self._store = PassStore(context.request.reuse_store or cache_root(os.environ) / "passes")
        if context.request.reuse:
            self._store.create()
        self._found: Once[JobResult | None] = Once()
        # Each job's inputs before it ran.
        self._before: dict[str, str] = {}

    def find(self, job: Job) -> JobResult | None:
        """Return the stored result of a job, with its files put in place. Any thread may ask."""
        if not self._context.request.reuse:
            return None
        return self._found.get(job.name, lambda: self._find(job))

    def learn(self, job: Job, result: JobResult) -> None:
        """Keep a pass. Forget one if the same inputs have now failed, with --reuse or without."""
        if result.reused_from or not result.inputs:
            return
        try:
            if any(test.is_red or test.verdict == "flaky" for test in result.tests):
                self._forget(job)
            elif job.name in self._before and _is_repeatable(result):
                self._keep(job, result)
        except OSError as error:
            self._note(f"warning: cannot update the store of --reuse. {describe_os_error(error)}")
        except _JOB_ERRORS:
            return

    def _find(self, job: Job) -> JobResult | None:
        context = self._context
        if why := self._why_never_reused(job):
            self._note(f"{job.name} is never reused: {why}")
            return None
        with contextlib.suppress(*_JOB_ERRORS):
            key = self._before[job.name] = self._key(job)
            found = self._store.get(key)
            if found and self._has_the_cell_of(found, job):
                self._store.restore_files(key, context.request.out)
                return replace(found.job, reused_from=found.origin, reused_at=time.time())
        return None

    def _has_the_cell_of(self, found: Pass, job: Job) -> bool:
        """Go by the recipe, unless the cell is built here, or only a build shows what it takes."""
        builder = self._context.builder
        packages = self._context.packages_of(job.cell)
        is_built = builder.is_built(job.cell, packages)
        if not is_built and builder.key(job.cell, packages) == found.cell_key:
            return True
        if self._cells.prepared(job.cell).key != found.cell_key:
            return False
        return self._cells.prepared_for(job).identity == found.cell_identity

    def _keep(self, job: Job, result: JobResult) -> None:
        # Attempts copy the files anew, so after an edit it is not known which version passed.
        if (key := self._key(job)) != self._before[job.name]:
            return
        origin = Origin(
            result.started or 0,
            socket.gethostname(),
            self._context.backend.name,
            self._context.build_url,
        )
        cell_key = self._cells.prepared(job.cell).key
        identity = self._cells.prepared_for(job).identity
        self._store.put(key, Pass(result, origin, cell_key, identity), self._context.request.out)

    def _forget(self, job: Job) -> None:
        if self._store.exists():
            whole = replace(job, keyword=None, tests=(), after=(), markers=None, pytest_args=())
            self._store.remove(self._key(whole))

    def _why_never_reused(self, job: Job) -> str | None:
        context = self._context
        cell = job.cell
        if job.is_narrowed or job.shard:
            return "only a part of it is selected"
        if why := why_never_kept(job, context.request):
            return why
        if job.required_metrics:
            return "it measures"
        if cell.gpu and not context.backend.gpu_models:
            return "its GPUs are not known before it runs"
        # On the host nothing is installed, and what is there is among the inputs.
        if context.builder.runtime != "host":
            for pin in floating_pins(cell, job.suite.requirements, context.builder.images(cell)):
                return f"{pin} is a floating pin"
        return None

    def _key(self, job: Job) -> str:
        """Hash the job's whole setup but its build, which may not have been made here."""
        context = self._context
        project = self._context.project
        tree = context.sources.tree_of(job, lambda: self._cells.installed(job.cell))
        workload = workload_of(job, tree.root, project, context.history_files())
        # A failure under --repeat removes the pass of a plain run.
        request = replace(context.request, repeat=None)
        setup = with_machine(setup_of(job, request, project), job, context)
        setup = with_code(setup, job, workload, tree.root, project)
        local = local_requirements(project.root, job.suite.requirements)
        packages = [package.digest for package in context.packages_of(job.cell)]
        requirements = [requirement.digest for requirement in local]
        return digest(job.name, digest_of(setup, job), packages, requirements)


def _is_repeatable(job: JobResult) -> bool:
    """A known failure counts as a pass if it is strict, and so happens every time."""
    is_known = job.status == "known" and all(entry.strict for entry in job.rules.expected)
    # After --resume, some parts may be from other inputs.
    is_one_run = len({part.inputs for part in job.parts if part.inputs}) == 1
    # A measurement is of its moment, and the history may yet judge it red.
    is_plain = not (lacks_shards(job) or job.metrics)
    return (job.status == "passed" or is_known) and is_one_run and is_plain
