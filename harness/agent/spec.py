"""What the harness asks of one attempt."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Iterable

from .layout import SPEC_FILE, in_root


@dataclass(frozen=True)
class AttemptSpec:
    timeout: float
    startup_timeout: float
    grace: float
    ranks: int | None = None
    launcher: str = "mpi"
    workers: int | None = None
    wrapper: list[str] = field(default_factory=list)
    services: list[tuple[list[str], int]] = field(default_factory=list)
    # A script is one test, named `script_name`. Without a script, pytest runs.
    script: list[str] | None = None
    script_name: str | None = None
    pytest_args: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    keyword: str | None = None
    # The only tests to run, and the only files to import.
    only: list[str] | None = None
    files: list[str] | None = None
    # Under ranks an attempt runs one file: this one, or else the first that is not yet done.
    only_file: str | None = None
    done_files: list[str] = field(default_factory=list)
    # All of the suite's paths. Their conftest.py files and a coverage floor apply to each attempt.
    suite_paths: list[str] = field(default_factory=list)
    # An earlier attempt ran all these tests, so its coverage is the one that counts.
    is_coverage_judged: bool = False
    # The packages whose installed copy may differ from the project's. None means all.
    pinned: list[str] | None = None
    # Set in a GPU cell: the file name of each pinned library, to look for if no test loads it.
    gpu_libraries: dict[str, str] | None = None

    @property
    def test_processes(self) -> int:
        return self.ranks or self.workers or 1

    @property
    def slots(self) -> int:
        """Count the watched processes: those that run tests, and any xdist controller."""
        return self.test_processes + bool(self.workers)

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls) -> AttemptSpec:
        with open(in_root(SPEC_FILE), encoding="utf-8") as file:
            return cls(**json.load(file))


def enclosing_ids(test: str) -> list[str]:
    """Return every id that selects a test: its file, its classes, its function and itself."""
    parts = test.partition("[")[0].split("::")
    return [test, *("::".join(parts[: index + 1]) for index in range(len(parts)))]


def is_selected(test: str, only: Iterable[str] | None) -> bool:
    return only is None or any(name in only for name in enclosing_ids(test))
