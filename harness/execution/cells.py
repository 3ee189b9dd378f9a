"""Prepare each cell once, a few at a time, with its build logged."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from harness.agent.spec import ProbeSpec
from harness.backends.protocol import Resources
from harness.builders.packages import local_requirements
from harness.builders.protocol import BuildError, BuildRequest, Prepared
from harness.config.cell import Cell
from harness.config.private import shown_args, shown_environment
from harness.diagnosis import cause_of, diagnose_log
from harness.execution.agent import AgentClient, command_in
from harness.execution.context import Context
from harness.pins.pinned import describe_stack
from harness.plan.jobs import Job
from harness.results import names
from harness.results.folder import build_log, claim_file, mark_as_ours
from harness.results.model import CellResult, JobResult
from harness.results.outcomes import Cause, Run, Test
from harness.util.concurrency import Once
from harness.util.masked_files import write_log
from harness.util.processes import LineSplitter, OnOutput
from harness.util.text import abridged, excerpt_of
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.environment import Environment
from harness.verdicts.job.rules import apply_to_build

_STEP_OUTPUT = re.compile(r"#\d+ \d+\.\d+ (.*\S)")
# pip only warns that it gave up on an index, and then fails as if the package did not exist.
_PIP_UNREACHABLE = re.compile(
    r"Retry\(total=0,.* connection broken by (.{1,300}).*\n(?:.*\n){0,10}.*\(from versions: none\)"
)
_CHECK_NETWORK = "Check the network, proxy and index settings, then retry."
_DETAILS_CHARACTERS = 8000
_LAST_LINES = 8
_LINE_BUFFERED = 1
_MAX_LOG_LINE = 1 << 20
_LOG_TAIL_BYTES = 1 << 20


class FailedBuild(Exception):
    """A cell could not be built. Every job of that cell gets the same one."""

    def __init__(self, cause: Cause, log: Path, log_tail: str) -> None:
        super().__init__(cause.error)
        self.cause = cause
        self.log = log
        self.log_tail = log_tail

    def as_result(self, result: JobResult) -> JobResult:
        """End a job's first result with this failure."""
        message = f"The build failed: {self.cause.error}"
        details = abridged(self.log_tail[-_DETAILS_CHARACTERS:], _DETAILS_CHARACTERS)
        run = Run(
            0, None, "error", 0, message, details, cause=self.cause, excerpt=excerpt_of(details)
        )
        test = Test(names.BUILD, "error", message=message, cause=self.cause, runs=(run,))
        test = apply_to_build(result.rules, test, self.log_tail)
        part = replace(result.parts[0], ending="finished", reason=None, tests=(test,))
        if self.cause.transient and test.is_red:
            part = replace(part, ending="infrastructure", reason=message)
        return conclude(replace(result, log=str(self.log), started=time.time()), [part])


class Cells:
    """The cells of one run. Each job's thread asks for its own.

    The first to ask builds the cell, and the others wait for that build or its failure.
    """

    def __init__(self, context: Context, announce: Callable[[str], None]) -> None:
        self._context = context
        self._out = context.request.out
        self._announce = announce
        self._turns = threading.Semaphore(context.max_builds)
        self._prepared: Once[Prepared] = Once()
        self._installed: Once[Mapping[str, str]] = Once()
        self._results: dict[str, CellResult] = {}

    def prepared(self, cell: Cell) -> Prepared:
        return self._prepared.get(cell.name, lambda: self._prepare(cell))

    def prepared_for(self, job: Job) -> Prepared:
        """Prepare a job's cell, and then the same with the suite's requirements on top."""
        cell = job.cell
        requirements = tuple(job.suite.requirements)
        prepared = self.prepared(cell)
        if not requirements:
            return prepared
        name = f"{cell.name}+{job.suite_name}"
        return self._prepared.get(
            (cell.name, requirements), lambda: self._build(cell, name, requirements)
        )

    @contextmanager
    def pausing_builds(self) -> Iterator[None]:
        """Wait for builds to end, and start none. Only the job that has the whole machine may."""
        with ExitStack() as turns:
            for _ in range(self._context.max_builds):
                turns.enter_context(self._context.cancel.holding(self._turns))
            yield

    def installed(self, cell: Cell) -> Mapping[str, str]:
        return self._installed.get(cell.name, lambda: self._list_packages(cell))

    def result_of(self, cell: Cell) -> CellResult:
        return self._results.get(cell.name) or CellResult(
            cell.name,
            cell.gpu,
            cell.experimental,
            shown_args(cell),
            shown_environment(cell),
            {package.name: package.digest for package in self._context.packages_of(cell)},
            stack=describe_stack(cell, self._context.replaced_in(cell)),
        )

    def _prepare(self, cell: Cell) -> Prepared:
        prepared = self._build(cell, cell.name)
        took_a_turn = cell.name in self._results
        result = replace(self.result_of(cell), key=prepared.key, cached=prepared.cached)
        self._results[cell.name] = result
        if not prepared.cached:
            self._announce(f"built {cell.name} in {result.build_seconds:.0f} s")
        elif took_a_turn:
            self._announce(f"{cell.name} is up to date")
        return prepared

    def _build(self, cell: Cell, name: str, requirements: Sequence[str] = ()) -> Prepared:
        packages = self._context.packages_of(cell)
        local = local_requirements(self._context.project.root, requirements)
        request = BuildRequest(cell, packages, lambda: self._turn(cell, name), requirements, local)
        try:
            return self._context.builder.prepare(request)
        except BuildError as error:
            raise self._explain(name, error) from error

    @contextmanager
    def _turn(self, cell: Cell, name: str) -> Iterator[OnOutput]:
        mark_as_ours(self._out)
        path = claim_file(self._out, build_log(name))
        # A cell may take two turns: its own build, and then its packages.
        mode = "a" if name in self._results else "w"
        with (
            self._context.cancel.holding(self._turns),
            path.open(mode, _LINE_BUFFERED, "utf-8") as log,
        ):
            self._context.check_may_start()
            self._announce(f"building {name}; log: {path}")
            began = time.monotonic()
            lines = LineSplitter(
                lambda line: write_log(log, f"{line.rstrip()}\n"),
                _MAX_LOG_LINE,
            )
            try:
                yield lines.feed
            finally:
                lines.close()
                result = self.result_of(cell)
                seconds = round(result.build_seconds + time.monotonic() - began, 1)
                self._results[cell.name] = replace(result, build_seconds=seconds)

    def _explain(self, name: str, error: BuildError) -> FailedBuild:
        path = self._out / build_log(name)
        with path.open("rb") as log:
            cause = diagnose_log(log)
            log.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace")
        if unreachable := _PIP_UNREACHABLE.search(tail):
            error_line = f"pip could not reach the package index: {unreachable[1]}"
            cause = replace(cause_of("build", error_line), advice=_CHECK_NETWORK, transient=True)
        elif cause.category == "none" or (cause.follow_on and cause.category != "user-code"):
            cause = cause_of("build", _last_own_line(tail) or str(error))
        elif cause.category == "user-code":
            cause = cause_of("build", cause.error or str(error))
        return FailedBuild(cause, build_log(name), f"{tail}\n{error}")

    def _list_packages(self, cell: Cell) -> Mapping[str, str]:
        context = self._context
        environment = Environment(cell)
        with context.backend.allocate(self.prepared(cell), Resources()) as allocation:
            agent = AgentClient(allocation, command_in(cell, None, {}), context.cancel)
            agent.run_program(ProbeSpec(), 0, lambda stamped: environment.feed(stamped.event), 0)
        return environment.loaded.packages


def _last_own_line(log: str) -> str | None:
    """Find the last line that the build itself printed, and not BuildKit about it."""
    lines = [line for line in log.splitlines() if line.strip()]
    if any(line.startswith("#1 ") for line in lines):
        matches = map(_STEP_OUTPUT.match, lines)
        lines = [match[1] for match in matches if match] or lines
    # A tool that refuses its arguments goes on to print its usage.
    errors = [line for line in lines[-_LAST_LINES:] if line.lower().startswith("error: ")]
    if errors:
        return errors[-1]
    return lines[-1] if lines else None
