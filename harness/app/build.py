"""Build cells outside a run."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.app.session import Session
from harness.backends.local.machine import inspect_machine
from harness.builders.protocol import Publisher
from harness.cli.options import Controls
from harness.config.cell import Cell
from harness.execution.cells import Cells, FailedBuild
from harness.execution.jobs import first_result
from harness.pins.check import Checker
from harness.plan.jobs import Plan, expectations_of
from harness.reports.console import Console
from harness.results.model import JobResult
from harness.util.concurrency import Once
from harness.util.errors import ExitStatus, Unavailable
from harness.verdicts.judging import wrong_pins

_STYLES = {ExitStatus.OK: "green", None: "yellow"}


@dataclass(frozen=True)
class BuildOutcome:
    # None for a cell that cannot be built here.
    status: ExitStatus | None
    word: str
    account: str


class Builder:
    def __init__(self, plan: Plan, cells: Cells, out: Path, check: bool, push: bool) -> None:
        self.failed_jobs: list[JobResult] = []
        self._plan, self._cells, self._out = plan, cells, out
        self._checker = Checker(plan.project) if check else None
        self._publisher = cells.runtime if push and isinstance(cells.runtime, Publisher) else None
        self._pushed: Once[None] = Once()

    def build(self, cell: Cell) -> BuildOutcome:
        try:
            return self._build(cell)
        except Unavailable as reason:
            return BuildOutcome(None, "NOT BUILT", str(reason))
        except FailedBuild as failure:
            return self._failed(cell, failure)

    def _build(self, cell: Cell) -> BuildOutcome:
        packages = self._cells.packages_of(cell)
        replaced = [package.name for package in packages]
        if self._checker and (errors := self._checker.errors(cell, replaced)):
            return BuildOutcome(ExitStatus.RED, "FAIL", wrong_pins(errors).message)
        if obstacle := self._cells.runtime.obstacle(cell, isolated=False):
            raise Unavailable(obstacle)
        if self._publisher and self._publisher.is_published(cell, packages):
            return BuildOutcome(ExitStatus.OK, "READY", "already in the registry")
        prepared = self._cells.prepared(cell)
        for declared in expectations_of(self._plan.project, cell):
            if declared.build:
                account = f"built, but is expected not to: {declared.reason}"
                return BuildOutcome(ExitStatus.RED, "FAIL", account)
        if self._publisher:
            self._pushed.get(prepared.key, partial(self._publisher.publish, prepared))
        remark = " (pushed)" if self._publisher else " (cached)" if prepared.cached else ""
        return BuildOutcome(ExitStatus.OK, "READY", f"{prepared.location}{remark}")

    def _failed(self, cell: Cell, failure: FailedBuild) -> BuildOutcome:
        for known in expectations_of(self._plan.project, cell):
            if known.build and known.fits(failure.log_tail):
                return BuildOutcome(ExitStatus.OK, "KNOWN", known.reason)
        self.failed_jobs += [
            failure.as_result(
                first_result(job, self._cells.runtime.name, self._cells.packages_of(cell))
            )
            for job in self._plan.jobs
            if job.cell is cell
        ]
        cause = failure.cause
        status = ExitStatus.INFRASTRUCTURE if cause.transient else ExitStatus.RED
        account = f"{cause.error}\n{cause.advice}\nlog: {self._out / failure.log}"
        return BuildOutcome(status, "FAIL", account)


def cells_for(plan: Plan, session: Session, controls: Controls) -> Cells:
    return Cells(
        session.runtime,
        plan.project.cells,
        session.packages,
        controls.out,
        inspect_machine(os.environ).builds_at_once(controls.jobs),
        session.cancel,
        lambda text: session.console.line((text, "dim")),
    )


def build_and_tell(builder: Builder, console: Console, cell: Cell) -> ExitStatus | None:
    outcome = builder.build(cell)
    word = (outcome.word, _STYLES.get(outcome.status, "red"))
    console.line(word, f" {cell.name}: {outcome.account}")
    return outcome.status
