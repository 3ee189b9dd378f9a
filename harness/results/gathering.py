"""Find and read the run folders and JUnit files under some paths."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import ConfigError
from harness.results.counts import Counts, counts_of
from harness.results.junit_counts import ERRORED, FAILED, PASSED, JunitCounter
from harness.results.junit_file import Unreadable, parse_junit
from harness.results.junit_reader import JunitJobs
from harness.results.merging import merge
from harness.results.model import Results
from harness.results.store import RESULTS_FILE, load_results

_ONE_CELL = "all"


@dataclass(frozen=True)
class Gathered:
    results: Results
    counts: Counts
    # Each file that could not be counted, and why.
    problems: dict[str, str]
    has_red_junit: bool


def gather(paths: Sequence[Path], out: Path | None, with_tests: bool = True) -> Gathered:
    """Logs are linked from `out`. Without tests, JUnit files are only counted, which is quicker."""
    runs, counter, jobs = [], JunitCounter(), JunitJobs()
    problems: dict[str, str] = {}
    states: dict[str, set[int]] = {}
    for cell, file in _files(paths, out):
        try:
            if file.endswith(".json"):
                runs.append(_load(Path(file), out))
                continue
            counter.files += 1
            root = parse_junit(file)
            if not (found := counter.add(root)):
                raise Unreadable("holds no test case")
            states.setdefault(cell, set()).update(found)
            if with_tests:
                jobs.add(cell, file, root)
            if (error := root.find("error" if root.tag == "testsuite" else "*/error")) is not None:
                raise Unreadable(
                    f"has an error outside any test: {error.get('message', error.text)}"
                )
        except Unreadable as problem:
            problems[file] = str(problem)
            jobs.add_problem(cell, file, str(problem))
    own = merge(runs)
    results = replace(own, jobs=(*own.jobs, *jobs.jobs()))
    is_red = any(found & {FAILED, ERRORED} or PASSED not in found for found in states.values())
    return Gathered(results, counts_of(own, len(runs)) + counter.counts(), problems, is_red)


def _load(file: Path, out: Path | None) -> Results:
    try:
        results = load_results(file)
    except ConfigError as error:
        raise Unreadable(str(error).removeprefix(f"{file}: ").rstrip(".")) from error
    jobs = (
        replace(job, log=job.log and os.path.relpath(file.parent / job.log, out or os.curdir))
        for job in results.jobs
    )
    return replace(results, jobs=tuple(jobs))


def _files(paths: Sequence[Path], out: Path | None) -> Iterator[tuple[str, str]]:
    """Yield each file once, with its cell: its folder, below the one that all files share."""
    files: dict[str, str] = {}
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path}: no such file or folder. Give run folders or JUnit files.")
        for file in _walk(str(path), out) if path.is_dir() else [str(path)]:
            files.setdefault(os.path.abspath(file), file)
    folders = {os.path.dirname(file) for file in files}
    given = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths]
    top = os.path.commonpath(given) if given else os.curdir
    cells = {one: _ONE_CELL if one == top else os.path.relpath(one, top) for one in folders}
    return ((cells[os.path.dirname(absolute)], file) for absolute, file in files.items())


def _walk(top: str, out: Path | None) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders.sort()
        if folder != top and out and os.path.abspath(folder) == os.path.abspath(out):
            subfolders.clear()
        elif RESULTS_FILE in names:
            subfolders.clear()
            yield os.path.join(folder, RESULTS_FILE)
        else:
            yield from (
                f"{folder}/{name}" for name in sorted(names) if name.lower().endswith(".xml")
            )
