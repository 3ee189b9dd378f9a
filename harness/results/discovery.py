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
        absolute = os.path.abspath(folder)
        cell = _ONE_CELL if absolute == top else os.path.relpath(absolute, top)
        prefix = os.path.join(folder, "").removeprefix("./")
        for name in names:
            if (absolute, name) not in seen:
                seen.add((absolute, name))
                (found.runs if name.endswith(".json") else found.junit)[prefix + name] = cell
    return found


def _walk(path: Path, out: Path | None) -> Iterator[tuple[str, list[str]]]:
    if not path.is_dir():
        yield str(path.parent), [path.name]
    for folder, subfolders, names in os.walk(path):
        subfolders.sort()
        if folder != str(path) and out and os.path.abspath(folder) == os.path.abspath(out):
            subfolders.clear()
        elif RESULTS_FILE in names:
            subfolders.clear()
            yield folder, [RESULTS_FILE]
        else:
            yield folder, sorted(name for name in names if name.lower().endswith(".xml"))
