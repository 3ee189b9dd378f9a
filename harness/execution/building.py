"""Build cells outside a run."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.compat.check import Checker
from harness.config.cell import Cell
from harness.errors import ExitStatus
from harness.execution.cells import Cells, FailedBuild
from harness.execution.jobs import first_result
from harness.execution.once import Once
from harness.plan import Plan, expectations_of
from harness.results.model import JobResult
from harness.results.verdicts import wrong_pins
from harness.runtimes.protocol import Publisher, Unavailable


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
