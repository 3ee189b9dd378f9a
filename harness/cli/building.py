"""Build cells outside a run, and say how each went."""

import os
from functools import partial
from pathlib import Path

from harness.cli.session import Session
from harness.compat.check import Checker
from harness.config.cell import Cell
from harness.errors import ExitStatus
from harness.execution.cells import Cells, FailedBuild
from harness.execution.once import Once
from harness.plan import Plan, expectations_of
from harness.results.model import JobResult
from harness.results.verdicts import wrong_pins
from harness.runtimes.docker.runtime import DockerRuntime
from harness.runtimes.protocol import Unavailable
from harness.schedule.machine import inspect_machine

_STYLES = {ExitStatus.OK: "green", None: "yellow"}


class Builder:
    def __init__(
        self,
        plan: Plan,
        session: Session,
        out: Path,
        jobs: int | None = None,
        check: bool = True,
        push: bool = False,
    ) -> None:
        self.failed_jobs: list[JobResult] = []
        self.cells = Cells(
            session.runtime,
            plan.project.cells,
            session.packages,
            out,
            inspect_machine(os.environ).builds_at_once(jobs),
            os.environ,
            session.cancel,
            lambda text: session.console.line((text, "dim")),
        )
        self._plan, self._session, self._out = plan, session, out
        self._pushed: Once[None] = Once()
        self._checker = Checker(plan.project) if check else None
        self._pusher = (
            session.runtime if push and isinstance(session.runtime, DockerRuntime) else None
        )

    def build(self, cell: Cell) -> ExitStatus | None:
        """Return None for a cell that cannot be built here."""
        try:
            status, word, account = self._build(cell)
        except Unavailable as reason:
            status, word, account = None, "NOT BUILT", str(reason)
        except FailedBuild as failure:
            status, word, account = self._failed(cell, failure)
        self._session.console.line((word, _STYLES.get(status, "red")), f" {cell.name}: {account}")
        return status

    def _build(self, cell: Cell) -> tuple[ExitStatus | None, str, str]:
        packages = self.cells.packages_of(cell)
        replaced = [package.name for package in packages]
        if self._checker and (errors := self._checker.errors(cell, replaced)):
            return ExitStatus.RED, "FAIL", wrong_pins(errors).message
        if obstacle := self._session.runtime.obstacle(cell, isolated=False):
            raise Unavailable(obstacle)
        if self._pusher and self._pusher.is_published(cell, packages):
            return ExitStatus.OK, "READY", "already in the registry"
        prepared = self.cells.prepared(cell)
        for declared in expectations_of(self._plan.project, cell):
            if declared.build:
                return ExitStatus.RED, "FAIL", f"built, but is expected not to: {declared.reason}"
        if self._pusher:
            self._pushed.get(prepared.key, partial(self._pusher.publish, prepared))
        remark = " (pushed)" if self._pusher else " (cached)" if prepared.cached else ""
        return ExitStatus.OK, "READY", f"{prepared.location}{remark}"

    def _failed(self, cell: Cell, failure: FailedBuild) -> tuple[ExitStatus, str, str]:
        for known in expectations_of(self._plan.project, cell):
            if known.build and known.fits(failure.log_tail):
                return ExitStatus.OK, "KNOWN", known.reason
        self.failed_jobs += [
            failure.as_result(job, JobResult(cell.name, job.suite_name, "failed"))
            for job in self._plan.jobs
            if job.cell is cell
        ]
        cause = failure.cause
        status = ExitStatus.INFRASTRUCTURE if cause.transient else ExitStatus.RED
        return status, "FAIL", f"{cause.error}\n{cause.advice}\nlog: {self._out / failure.log}"
