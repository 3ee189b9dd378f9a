"""Read run folders and JUnit files into one set of results."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from harness.junit.counting import JunitCounter
from harness.junit.reader import JunitJobs
from harness.results.counts import Counts, counts_of
from harness.results.discovery import Found
from harness.results.model import Results
from harness.results.store import load_results
from harness.util.errors import ConfigError
from harness.util.masking import masked
from harness.verdicts.merging import merge


@dataclass(frozen=True)
class Gathered:
    results: Results
    counts: Counts
    # Each file that could not be counted, and why.
    problems: dict[str, str]


def gather(found: Found, out: Path | None) -> Gathered:
    """Logs are linked from `out`."""
    runs, counter, jobs = [], JunitCounter(), JunitJobs()
    problems = {}
    for file in found.runs:
        try:
            runs.append(_load(Path(file), out))
        except ConfigError as error:
            problems[file] = str(error).removeprefix(f"{file}: ").rstrip(".")
    for file, cell in found.junit.items():
        if (root := counter.read(file, cell)) is not None:
            jobs.add(cell, file, root)
    problems.update(counter.problems)
    for file, problem in problems.items():
        jobs.add_problem(found.runs.get(file) or found.junit[file], file, problem)
    own, outside = merge(runs), tuple(jobs.jobs())
    # A report that was merged earlier may hold jobs from these same JUnit files.
    names = {job.name for job in outside}
    stored = tuple(job for job in own.jobs if job.name in names)
    if stored:
        outside = merge([replace(own, jobs=stored), Results(0, jobs=outside)]).jobs
        own = replace(own, jobs=tuple(job for job in own.jobs if job.name not in names))
    results = masked(replace(own, jobs=(*own.jobs, *outside)))
    return Gathered(results, counts_of(own, len(runs)) + counter.counts(), problems)


def _load(file: Path, out: Path | None) -> Results:
    results = load_results(file)
    jobs = (
        replace(job, log=job.log and os.path.relpath(file.parent / job.log, out or os.curdir))
        for job in results.jobs
    )
    return replace(results, jobs=tuple(jobs))
