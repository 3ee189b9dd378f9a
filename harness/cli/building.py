"""What `build` and `shell` share: cells to build, and a line on how each went."""

import os

from harness.cli.options import Controls
from harness.cli.session import Session
from harness.config.cell import Cell
from harness.errors import ExitStatus
from harness.execution.building import Builder
from harness.execution.cells import Cells
from harness.plan import Plan
from harness.reports.console import Console
from harness.schedule.machine import inspect_machine

_STYLES = {ExitStatus.OK: "green", None: "yellow"}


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
