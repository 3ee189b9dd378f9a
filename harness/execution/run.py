"""Run a plan's jobs side by side, and tell an observer as they start and end."""

import contextlib
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Protocol

from harness.backends.protocol import Resources
from harness.config.cell import Cell
from harness.execution.cells import Cells
from harness.execution.context import Context
from harness.execution.holds import why_held
from harness.execution.inputs import as_of_this_commit
from harness.execution.jobs import JobRun, ended, first_result, not_applicable, not_run
from harness.execution.reuse import Reuse
from harness.execution.runnable import why_not_runnable
from harness.execution.streams import RESCUE_SECONDS
from harness.pins.check import Checker, Finding
from harness.plan.jobs import Job, Plan
from harness.plan.shards import shards_of
from harness.results.model import JobResult, Results
from harness.results.parts import is_whole
from harness.util.concurrency import POLL_SECONDS
from harness.util.errors import InfrastructureError, Stopped, Unavailable
from harness.util.masking import masked
from harness.verdicts.job.judging import wrong_pins
from harness.verdicts.job.merging import join, requiring_all_shards, unserved_selectors
from harness.verdicts.job.references import with_references
from harness.verdicts.job.reruns import resumed

# Reports still have to be written, and Buildkite kills a cancelled job after 9 s.
_WIND_DOWN_SECONDS = RESCUE_SECONDS + 2.5
# Jobs whose cells are cached all queue within this time.
_GATHERING_SECONDS = 1


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def job_ended(self, job: JobResult) -> None: ...

    def tick(self, activities: Mapping[str, str]) -> None:
        """Show what each unfinished job is doing. Those that are running come first."""


def fanned_out(jobs: Sequence[Job], context: Context) -> list[Job]:
    """On one machine shards would gain nothing, and each would start its processes anew."""
    if context.backend.shares_this_machine or context.request.pdb:
        return list(jobs)
    return list(chain.from_iterable(map(shards_of, jobs)))


class Execution:
    """One run of a plan. Make it, and call `run` once.

    Each job runs in a thread of its own, and queues calls for the thread that is in `run`. Only
    that thread changes the results, and calls the observer and `save`. A held job has no thread,
    build or allocation until the jobs that it waits for have ended.
    """

    def __init__(
        self, plan: Plan, context: Context, observer: Observer, rerun: Sequence[str]
    ) -> None:
        """`rerun` is the command that repeats this run, less its selection. It may be empty."""
        self._plan = plan
        self._context = context
        self._observer = observer
        self._rerun = rerun
        self._cancel = context.cancel
        self._cells = Cells(context, self._note)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._reuse = Reuse(context, self._cells, self._note)
        self._whole = {job.name: job for job in plan.grid}
        self._started = time.time()
        self._first: dict[str, JobResult] = {}
        self._results: dict[str, JobResult] = {}
        self._earlier: Mapping[str, JobResult] = {}
        # By title. A job that is fanned out has one run for each shard.
        self._running: dict[str, JobRun] = {}
        self._shards: dict[str, dict[str, JobResult]] = {}
        # The jobs that a [[hold]] keeps from starting, by name.
        self._held: dict[str, Job] = {}
        self._is_saved = False
        self._checker = Checker(plan.project)
        self._checked: dict[str, list[Finding]] = {}

    def run(self, save: Callable[[Results], None], resuming: Results | None = None) -> Results:
        self._earlier = {job.name: job for job in resuming.jobs} if resuming else {}
        runnable = [job for job in self._plan.grid if self._admit(job)]
        save(self._snapshot())
        warnings = chain.from_iterable(map(self._context.backend.warnings, runnable))
        for warning in dict.fromkeys(warnings):
            self._observer.note(f"warning: {warning}")
        try:
            self._held = {job.name: job for job in runnable}
            while (self._held or self._running) and not self._cancel.requested:
                if released := self._release():
                    self._start_all(released)
                elif self._running:
                    self._handle_queued_calls()
                if not self._is_saved and self._running:
                    save(self._snapshot())
                    self._is_saved = True
        finally:
            self._wind_down()
        while not self._calls.empty():
            self._calls.get()()
        self._record_durations(runnable)
        if self._cancel.requested:
            return self._snapshot()
        unserved = unserved_selectors(self._plan.selection, [*self._results.values()])
        return replace(self._snapshot(), unserved=unserved)

    def _record_durations(self, jobs: Sequence[Job]) -> None:
        """Only a job that ran all its tests, and only once, says how long it takes."""
        if self._context.request.repeat:
            return
        durations = []
        for job in jobs:
            result = self._results[job.name]
            if result.ran and result.attempts and all(map(is_whole, result.parts[-1:])):
                durations.append((job, result.seconds))
        self._context.durations.record(durations)

    def _admit(self, job: Job) -> bool:
        """Store the job's first result, and say whether the job is to be started."""
        context = self._context
        rerun = (*self._rerun, *job.argv) if self._rerun else ()
        result = self._first[job.name] = replace(first_result(job, context), rerun=rerun)
        # A provisional job that is not expected to apply is started to find that out.
        may_apply = job.is_provisional or not job.inapplicable
        if may_apply:
            result = self._checked_first(job, result)
        if job.inapplicable and not (may_apply and result.status == "unfinished"):
            result = not_applicable(result, job)
        if result.status == "failed":
            context.note_failure()
        self._store(result)
        return result.status == "unfinished"

    def _checked_first(self, job: Job, result: JobResult) -> JobResult:
        """End the result of a job that is known to fail, or that cannot run here."""
        if errors := self._pin_errors(job.cell):
            return ended(result, "finished", tests=[wrong_pins(errors)])
        try:
            why = why_not_runnable(job, self._context.builder, self._context.backend)
        except InfrastructureError as error:
            return ended(result, "infrastructure", str(error))
        return not_run(result, why) if why else result

    def _release(self) -> list[Job]:
        """Return the jobs that may start now, and end those whose gates have not passed."""
        holds = self._plan.holds
        unended = {*self._held, *(job_run.result.name for job_run in self._running.values())}
        closed = {barrier for barrier in holds.barriers if not unended.isdisjoint(barrier.gates)}
        released = []
        for name, job in list(self._held.items()):
            barriers = holds.before(name)
            if not closed.isdisjoint(barriers):
                continue
            del self._held[name]
            if why := why_held(barriers, self._results, self._context.request.strict):
                stops = self._context.stops
                self._end_unstarted(job, Stopped(stops[0]) if stops else why)
            else:
                released.append(job)
        return released

    def _end_unstarted(self, job: Job, why: Unavailable) -> None:
        first = self._first[job.name]
        self._store(not_applicable(first, job) if job.inapplicable else not_run(first, why))
        self._is_saved = False
        self._observer.job_ended(self._results[job.name])

    def _pin_errors(self, cell: Cell) -> list[Finding]:
        if cell.name not in self._checked and not self._context.request.no_check:
            self._checked[cell.name] = self._checker.errors(cell, self._context.replaced_in(cell))
        return self._checked.get(cell.name, [])

    def _start_all(self, whole: Sequence[Job]) -> None:
        backend = self._context.backend
        durations = self._context.durations
        jobs = fanned_out(whole, self._context)
        with backend.batch():
            for job, resources in zip(jobs, backend.resources_for(jobs), strict=True):
                self._start(job, replace(resources, seconds=durations.expected(job)))
            deadline = time.monotonic() + _GATHERING_SECONDS
            while len(jobs) > 1 and time.monotonic() < deadline:
                if all(job_run.is_queued for job_run in self._running.values()):
                    break
                self._handle_queued_calls()

    def _start(self, job: Job, resources: Resources) -> None:
        first = self._first[job.name]
        earlier = self._earlier.get(job.name)
        if job.shard and not self._context.request.shard:
            first = replace(first_result(job, self._context), rerun=first.rerun)
            self._shards.setdefault(job.name, {})[job.title] = first
        job_run = JobRun(job, first, earlier, self._context, self._cells, self._note)
        self._running[job.title] = job_run
        whole = self._whole[job.name]

        def work() -> None:
            try:
                # What a sweep that is being resumed has found so far is newer than the store.
                reused = None if earlier and earlier.ran else self._reuse.find(whole)
                if reused:
                    job_run.result = replace(reused, rerun=first.rerun)
                    job_run.is_kept = True
                else:
                    job_run.run(resources)
            except Exception as error:
                self._calls.put(partial(self._fail, job.title, error))
            else:
                self._calls.put(partial(self._finish, job.title))

        self._context.in_background(job.title, work)

    def _handle_queued_calls(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=POLL_SECONDS)()
            while True:
                self._calls.get_nowait()()
        by_state = sorted(self._running.items(), key=lambda item: not item[1].is_running)
        activities = {name: job_run.activity for name, job_run in by_state}
        self._observer.tick(activities | dict.fromkeys(self._held, "held until others have passed"))

    def _wind_down(self) -> None:
        if self._running:
            self._cancel.request()
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while self._running and time.monotonic() < deadline:
            self._handle_queued_calls()

    def _note(self, text: str) -> None:
        self._calls.put(partial(self._observer.note, text))

    def _finish(self, title: str) -> None:
        job_run = self._running.pop(title)
        result = job_run.result
        self._is_saved = False
        shards = self._shards.get(result.name, {})
        is_last = self._running.keys().isdisjoint(shards)
        if job_run.is_kept:
            now = self._first[result.name].parts[0].setup
            self._results[result.name] = as_of_this_commit(result, now)
            self._compare_with_references(result.name)
            if is_last and result.reused_from:
                self._observer.job_ended(self._results[result.name])
            elif is_last:
                self._observer.note(f"keeping {result.name}, whose inputs are unchanged")
            return
        if shards:
            shards[title] = result
            result = join(list(shards.values()))
            if is_last:
                result = requiring_all_shards(result)
        self._store(result)
        if is_last:
            self._compare_with_references(result.name)
            self._observer.job_ended(self._results[result.name])
            self._reuse.learn(self._whole[result.name], masked(result))

    def _compare_with_references(self, ended: str) -> None:
        """Either job may end first, so one that has passed may turn red here."""
        suite = self._results[ended].suite
        for job in with_references(job for job in self._results.values() if job.suite == suite):
            has_turned_red = job.status == "failed" != self._results[job.name].status
            self._results[job.name] = job
            if has_turned_red:
                self._context.note_failure()
            if has_turned_red and job.name != ended:
                self._observer.note(f"{job.name} has failed its comparison with {ended}")

    def _store(self, result: JobResult) -> None:
        earlier = self._earlier.get(result.name)
        result = masked(result)
        self._results[result.name] = resumed(earlier, result) if earlier else result

    def _fail(self, name: str, error: Exception) -> None:
        del self._running[name]
        if not self._cancel.requested:
            raise error

    def _snapshot(self) -> Results:
        request = self._context.request
        return Results(
            self._started,
            round(time.time() - self._started, 3),
            request.runtime,
            request.strict,
            self._cancel.signal_name,
            cells=tuple(map(self._cells.result_of, self._plan.cells)),
            jobs=tuple(self._results.values()),
            request=request,
            terms=self._context.terms,
        )
