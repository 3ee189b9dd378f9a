"""Find the run folders and JUnit files under some paths."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import ConfigError
from harness.results.model import RESULTS_FILE

_ONE_CELL = "all"


@dataclass(frozen=True)
class Found:
    # Each file, and its cell: its folder, below the one that all the given paths share.
    runs: dict[str, str]
    junit: dict[str, str]


def find_results(paths: Sequence[Path], out: Path | None) -> Found:
    """Take each file once, and none of those that we are about to write into `out`."""
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path}: no such file or folder. Give run folders or JUnit files.")
    top = os.path.commonpath([os.path.abspath(p if p.is_dir() else p.parent) for p in paths])
    found, seen = Found({}, {}), set()
    for folder, names in (listing for path in paths for listing in _walk(path, out)):
        absolute, real = os.path.abspath(folder), os.path.realpath(folder)
        cell = _ONE_CELL if absolute == top else os.path.relpath(absolute, top)
        prefix = os.path.join(folder, "").removeprefix("./")
        for name in names:
            if (real, name) not in seen:
                seen.add((real, name))
                (found.runs if name.endswith(".json") else found.junit)[prefix + name] = cell
    return found


def _walk(path: Path, out: Path | None) -> Iterator[tuple[str, list[str]]]:
    """Follow links, but into no folder twice."""
    if not path.is_dir():
        yield str(path.parent), [path.name]
        return
    visited = {os.path.realpath(out)} - {os.path.realpath(path)} if out else set()
    for folder, subfolders, names in os.walk(path, onerror=_refuse, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
        elif RESULTS_FILE in names:
            subfolders.clear()
            yield folder, [RESULTS_FILE]
        else:
            yield folder, sorted(name for name in names if name.lower().endswith(".xml"))
        visited.add(real)


def _refuse(error: OSError) -> None:
    """A folder that we cannot list may hold failures."""
    raise ConfigError(f"{error.filename}: {error.strerror}. Make it readable, or leave it out.")
