"""Stands in for NVIDIA's dllogger, which is not on PyPI. Each record becomes one line of JSON."""

from __future__ import annotations

import json
from pathlib import Path


class Verbosity:
    VERBOSE = 1


class StdOutBackend:
    def __init__(self, verbosity: int) -> None:
        pass

    def write(self, line: str) -> None:
        print(line, flush=True)


class JSONStreamBackend:
    def __init__(self, verbosity: int, filename: str) -> None:
        self._path = Path(filename)
        self._path.write_text("")

    def write(self, line: str) -> None:
        with self._path.open("a") as file:
            print(line, file=file)


_backends: list[StdOutBackend | JSONStreamBackend] = []


def init(backends: list[StdOutBackend | JSONStreamBackend]) -> None:
    _backends[:] = backends


def metadata(metric: str, description: dict[str, object]) -> None:
    """Units and formats are ignored."""


def log(step: object, data: dict[str, object]) -> None:
    for backend in _backends:
        backend.write(json.dumps({"step": step, "data": data}, default=str))
