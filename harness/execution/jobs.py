"""One job from start to finish. Whatever happens, it ends with a result."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

from packaging.utils import canonicalize_name

from harness.agent.layout import JOB_VARIABLE
from harness.backends.protocol import Allocation, NodeLost, Resources
from harness.builders.protocol import Prepared
from harness.config.private import shown
from harness.execution.agent import AgentClient, command_in
from harness.execution.attempts import Attempts
from harness.execution.cells import Cells, FailedBuild
from harness.execution.context import Context
from harness.execution.inputs import (
    digest_of,
    setup_of,
    why_never_kept,
    with_build,
    with_code,
    with_floating_pins,
    with_machine,
)
from harness.execution.launching import Launches
from harness.execution.logs import JOB_LOG, JobLogs, append_causes
from harness.execution.metrics import Meter
from harness.execution.outputs import Outputs
from harness.execution.warm_starts import WarmStarts
from harness.pins.conditions import resolved_in
from harness.pins.pinned import pins_of
from harness.plan.jobs import Job
from harness.plan.pairing import settled
from harness.plan.request import args_affecting_results
from harness.results import names
from harness.results.folder import job_folder, set_aside
from harness.results.model import Check, Ending, JobResult, Part, ShardRecord
from harness.results.outcomes import Test
from harness.sources.workload import Workload, workload_of
from harness.util.cache import digest
from harness.util.concurrency import Cancelled
from harness.util.errors import InfrastructureError, Unavailable, describe_os_error
from harness.util.masking import masked
from harness.util.text import name_nodes
from harness.verdicts.job.binding import Bindings
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.environment import Environment, node_differences
from harness.verdicts.job.judging import error_test
from harness.verdicts.job.order import Orders
from harness.verdicts.job.recorder import JobRecorder, rules_of
from harness.verdicts.job.reruns import kept_result


def first_result(job: Job, context: Context) -> JobResult:
    """Return what a job's result is until it has ended: one part that did not finish."""
    part = Part(
        time.time(),
        "unfinished",
        "the run ended before it",
        job.keyword,
        job.tests,
        setup=with_machine(setup_of(job, context.request, context.project), job, context),
        pytest_options=tuple(args_affecting_results(job.pytest_options)),
        nodes=job.suite.nodes,
        backend=context.backend.name,
        shard=_shard_record(job),
        checks=_output_checks(job),
        after=job.after,
        verify=job.checks,
        reference_cell=job.reference_cell,
    )
    # They are held against what the cell says, which is masked.
    rules = masked(rules_of(job))
    result = JobResult(
        job.cell.name, job.suite_name, "unfinished", ranks=job.suite.ranks, rules=rules
    )
    variables = shown(job.suite.env, job.shell_env) if job.required_metrics else {}
    return conclude(replace(result, variables=variables, hash_seed=job.hash_seed), [part])


def _shard_record(job: Job) -> ShardRecord | None:
    shard = job.shard
    if shard is None:
        return None
    return ShardRecord(shard.index, shard.count, digest(shard.starts, shard.owners))


def _output_checks(job: Job) -> tuple[Check, ...]:
    """Each variant of a script has to print these itself, and so fails as a test."""
    if not job.suite.paths:
        return ()
    return tuple(Check("output", pattern, "open") for pattern in job.suite.must_print)


def ended(
    result: JobResult, ending: Ending, reason: str | None = None, tests: Sequence[Test] = ()
) -> JobResult:
    """Conclude a job that ends without an attempt."""
    part = replace(result.parts[0], ending=ending, reason=reason, tests=tuple(tests))
    return conclude(result, [part])


def not_run(result: JobResult, why: Unavailable) -> JobResult:
    part = replace(result.parts[0], ending="not-run", reason=str(why), tests=())
    return conclude(result, [replace(part, obstacle=why.obstacle)])


def not_applicable(result: JobResult, job: Job) -> JobResult:
    return replace(result, status="not-applicable", reason=job.inapplicable, parts=())


class JobRun:
    """Takes one job through its tests' files, its cell, its allocation and its attempts.

    It runs in a thread of its own. The run reads `result`, `activity` and the flags meanwhile.
    """

    def __init__(
        self,
        job: Job,
        result: JobResult,
        earlier: JobResult | None,
        context: Context,
        cells: Cells,
        note: Callable[[str], None],
    ) -> None:
        """`earlier` is the job's result in the run that is being resumed."""
        # What it is doing now, for the live table.
        self.activity = "waiting"
        # It has asked for its allocation.
        self.is_queued = False
        self.is_running = False
        # Its earlier result stands.
        self.is_kept = False
        self._earlier = earlier
        self._context = context
        self._cells = cells
        self._note = note
        self._losses: list[str] = []
        self._bindings = Bindings()
        self._begin(job, result)

    def _begin(self, job: Job, result: JobResult) -> None:
        context = self._context
        self.result = result
        self._job = job
        self._part = result.parts[0]
        self._environment = Environment(
            job.cell,
            context.replaced_in(job.cell),
            job.suite.ranks,
            job.launcher,
            is_built=context.builder.runtime != "host",
            has_requirements=bool(job.suite.requirements),
            is_across_nodes=job.suite.nodes > 1,
        )
        self._job_recorder = JobRecorder(result.rules, job.suite.ranks, self._environment)
        self._job_recorder.shard = self._part.shard
        self._job_recorder.is_rerun = job.is_rerun
        self._job_recorder.orders = Orders(result.rules, job.orders, job.after)
        self._warm_starts = WarmStarts(job, context.request, context.cancel)

    def run(self, resources: Resources) -> None:
        try:
            self._run(resources)
        except Unavailable as reason:
            self._part = replace(self._part, obstacle=reason.obstacle)
            self._end("not-run", str(reason))
        except FailedBuild as failure:
            if self._job.inapplicable:
                self.result = not_applicable(self.result, self._job)
            else:
                self._set_result(failure.as_result(replace(self.result, parts=(self._part,))))
        except Cancelled:
            self._end("unfinished", f"interrupted at: {self.activity}")
        except InfrastructureError as error:
            self._end("infrastructure", str(error))
        except OSError as error:
            self._end("infrastructure", describe_os_error(error))

    def _run(self, resources: Resources) -> None:
        # A job that is not expected to apply has to be built to find that out.
        if not self._job.inapplicable:
            self._check_with_cluster(resources)
        if self._job.is_provisional:
            self._settle()
        if self._job.inapplicable:
            self.result = not_applicable(self.result, self._job)
            return
        workload = self._fetch_tests()
        if workload.problem or not workload.targets:
            self._end("finished")
        else:
            self.activity = "preparing the cell"
            prepared = self._cells.prepared_for(self._job)
            if self._keeps_earlier(prepared):
                return
            self._run_in_allocation(workload, prepared, resources)
        if self.result.log:
            append_causes(self._context.request.out / self.result.log, self.result.tests)

    def _check_with_cluster(self, resources: Resources) -> None:
        """Spare the build of a job that the cluster would never run."""
        context = self._context
        if context.backend.shares_this_machine:
            return
        self.activity = "asking the cluster"
        cell = self._job.cell
        requirements = self._job.suite.requirements
        preview = context.builder.preview(cell, context.packages_of(cell), requirements)
        if why := context.backend.why_never(preview, resources):
            raise Unavailable(why)

    def _settle(self) -> None:
        """Ask the cell what its floating pins resolved to, and begin again with the answer."""
        self.activity = "preparing the cell"
        cell = self._job.cell
        if resolved := resolved_in(cell, self._cells.installed(cell)):
            job = settled(self._context.project, self._job, resolved)
            first = first_result(job, self._context)
            self._begin(job, replace(first, rerun=self.result.rerun, resolved=resolved))

    def _run_in_allocation(
        self, workload: Workload, prepared: Prepared, resources: Resources
    ) -> None:
        self.activity = "waiting for its turn"
        self.is_queued = True
        self._bindings.held = resources.cores_on_a_node
        with ExitStack() as held:
            allocate = partial(self._allocate, held, prepared, resources)
            allocation = allocate()
            self._context.check_may_start()
            self.is_running = True
            started = time.time()
            self.result = replace(self.result, started=started, workers=resources.workers)
            self._note(f"running {self._job.title}{self._node_phrase}")
            try:
                self._attempt_all(workload, allocation, held, allocate)
            finally:
                # Before the snapshot that its containers were made from is removed.
                self._warm_starts.close()
                # Stopped within the allocation, or the timeline would put two jobs on one GPU.
                self.result = replace(self.result, seconds=round(time.time() - started, 3))
            # Also within it, so that with -x the next job knows of a failure.
            self._end("finished")

    def _allocate(self, held: ExitStack, prepared: Prepared, resources: Resources) -> Allocation:
        """Give up whatever is held, and wait for an allocation."""
        held.close()
        for retries_left in range(self._job.suite.retries, -1, -1):
            try:
                asked = self._context.backend.allocate(prepared, resources, self._show_wait)
                allocation = held.enter_context(asked)
                break
            except NodeLost as loss:
                if not retries_left:
                    raise
                self._note(f"{self._job.name}: {loss}. Asking for a new allocation.")
        if resources.exclusive and self._context.backend.shares_this_machine:
            self.activity = "waiting for builds to end"
            held.enter_context(self._cells.pausing_builds())
        held.callback(self._warm_starts.close)
        if watch := self._context.watch:
            cell = replace(prepared, cached=True)
            origin = cell, self._job.suite, allocation.nodes
            self._warm_starts.keep_between_runs(
                watch, origin, self._context.backend.shares_this_machine
            )
        nodes = allocation.nodes
        gpus = tuple(dict.fromkeys(chain.from_iterable(node.gpus for node in nodes)))
        self.result = replace(self.result, gpus=gpus, nodes=tuple(node.name for node in nodes))
        return allocation

    @property
    def _node_phrase(self) -> str:
        if self._context.backend.shares_this_machine and len(self.result.nodes) == 1:
            return ""
        return f" on {name_nodes(self.result.nodes)}"

    def _show_wait(self, reason: str) -> None:
        self.activity = f"waiting: {reason}"
        self._note(f"{self._job.title} is {self.activity}")

    def _fetch_tests(self) -> Workload:
        job = self._job
        context = self._context
        self.activity = "fetching the tests"
        tree = context.sources.tree_of(job, lambda: self._cells.installed(job.cell))
        workload = workload_of(job, tree.root, context.project, context.history_files())
        self.result = replace(self.result, source=tree.origin)
        setup = with_code(self._part.setup, job, workload, tree.root, context.project)
        self._part = replace(self._part, setup=setup)
        self._job_recorder.deselected += len(workload.left_out)
        self._job_recorder.left_out.update(dict.fromkeys(workload.left_out))
        if workload.unmatched_paths:
            message = f"No file in {tree.root} matches {', '.join(workload.unmatched_paths)}"
            advice = "Correct the suite's `paths`."
            self._job_recorder.add_error(error_test(names.NO_TESTS, message, advice))
        if workload.problem:
            self._job_recorder.add_error(error_test(names.START_UP, *workload.problem))
            self._job_recorder.is_listed = False
        return workload

    def _keeps_earlier(self, prepared: Prepared) -> bool:
        """Complete the job's setup, and keep an earlier result that had the same."""
        setup = with_build(self._part.setup, prepared)
        inputs = digest_of(setup, self._job)
        self._part = replace(self._part, setup=setup, inputs=inputs)
        kept = self._earlier and kept_result(self._earlier, inputs)
        if not kept:
            return False
        if why := why_never_kept(self._job, self._context.request):
            self._note(f"{self._job.name} is never kept: {why}")
            return False
        self.result = kept
        self.is_kept = True
        return True

    def _attempt_all(
        self,
        workload: Workload,
        allocation: Allocation,
        held: ExitStack,
        allocate: Callable[[], Allocation],
    ) -> None:
        job = self._job
        context = self._context
        # Shards that run side by side in one run each need a folder.
        shard_index = job.shard.index if job.shard and not context.request.shard else None
        folder = job_folder(job.cell.name, job.suite_name, shard_index)
        self.result = replace(self.result, log=str(folder / JOB_LOG))
        if driver := allocation.nodes[0].driver:
            self._environment.loaded.facts["driver"] = driver
        base = command_in(job.cell, job.suite, workload.files)
        base = replace(base, environment={**base.environment, JOB_VARIABLE: job.title})
        agent = AgentClient(allocation, base, context.cancel, self._warm_starts)
        out = context.request.out
        terminal = context.terminal
        echo = partial(terminal.show, job.name) if terminal else None

        def reallocate(loss: NodeLost) -> None:
            self._note(f"{job.name}: {loss}. Asking for a new allocation.")
            try:
                agent.move_to(allocate())
            except InfrastructureError as error:
                raise InfrastructureError(f"{loss}. Then: {error}") from error
            self._losses.append(
                f"{loss}. The job went on in a new allocation, without the files of that attempt."
            )

        set_aside(out, folder)
        with (
            JobLogs(out, folder, bool(job.suite.ranks), echo) as logs,
            Outputs(out, folder, job.suite) as outputs,
        ):
            launches = Launches(
                job,
                context,
                agent,
                self._environment,
                self._bindings,
                logs,
                outputs,
                self._show,
                held,
                reallocate,
            )
            meter = Meter(self.result, context.request.history, context.request.measurements)
            try:
                workers = self.result.workers
                pinned = self._pinned()
                Attempts(job, workload, launches, self._job_recorder, meter, workers, pinned).run()
            finally:
                self.result = outputs.add_to(self.result)
                self._part = replace(self._part, metrics=meter.measurements)

    def _pinned(self) -> list[str] | None:
        """Name the packages of which the cell is meant to have another copy than the project's."""
        if self._job.suite.source:
            return None
        released = []
        for pin in pins_of(self._job.cell):
            if pin.distribution:
                released += [pin.name, pin.distribution]
        return [*released, *map(canonicalize_name, self._context.replaced_in(self._job.cell))]

    def _show(self, activity: str) -> None:
        self.activity = activity

    def _end(self, ending: Ending, reason: str | None = None) -> None:
        installed = self._environment.loaded.packages
        setup = with_floating_pins(self._part.setup, self._job.cell, installed)
        part = self._job_recorder.fill_in(
            replace(self._part, ending=ending, reason=reason, setup=setup)
        )
        result = replace(
            self.result,
            loaded=self._environment.loaded,
            versions=self._environment.versions(),
            attempts=tuple(self._job_recorder.attempts),
            node_notices=(
                *self._losses,
                *self._warm_starts.notices,
                *self._bindings.notices(),
                *node_differences(self._environment.by_node),
            ),
        )
        self._set_result(conclude(result, [part]))

    def _set_result(self, result: JobResult) -> None:
        self.result = result
        if result.status == "failed":
            self._context.note_failure()
