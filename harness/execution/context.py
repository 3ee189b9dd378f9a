"""What all the jobs of one invocation share."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.backends.protocol import Backend
from harness.builders.packages import Package, packages_for
from harness.builders.protocol import Builder
from harness.config.cell import Cell
from harness.config.project import Project
from harness.history.database import DEFAULT_HISTORY
from harness.history.durations import Durations
from harness.plan.request import RunRequest
from harness.sources.checkouts import Sources
from harness.util.concurrency import Cancel
from harness.util.errors import Unavailable


@dataclass(frozen=True)
class Context:
    request: RunRequest
    project: Project
    builder: Builder
    backend: Backend
    sources: Sources
    packages: Sequence[Package]
    durations: Durations
    max_builds: int
    cancel: Cancel
    # With --budget, the monotonic time after which no build or job may start.
    last_start: float | None = None

    def packages_of(self, cell: Cell) -> list[Package]:
        return packages_for(cell, self.packages, self.project.cells)

    def replaced_in(self, cell: Cell) -> list[str]:
        return [package.name for package in self.packages_of(cell)]

    def check_budget(self) -> None:
        """Raise if it is too late to start more work. What is under way may finish."""
        if self.last_start is not None and time.monotonic() > self.last_start:
            raise Unavailable("the time budget was spent; --resume goes on from here")

    def history_files(self) -> set[Path]:
        """Name the history's files. They change with every run, and are no input of a test."""
        given = [os.path.abspath(self.request.history)] if self.request.history else []
        databases = [self.project.root / DEFAULT_HISTORY, *given]
        return {Path(f"{path}{suffix}") for path in databases for suffix in ("", "-journal")}
