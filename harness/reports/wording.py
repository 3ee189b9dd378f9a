"""Phrases and layouts that every kind of report shares."""

import re
import shlex
from dataclasses import dataclass

from harness.results.model import JobResult, Results, Status, Test
from harness.results.names import selector_of
from harness.results.outcome import tally

STATUS_WORDS: dict[Status, str] = {
    "passed": "PASS",
    "known": "KNOWN",
    "failed": "FAIL",
    "not-run": "NOT RUN",
    "not-applicable": "n/a",
    "deselected": "-",
    "infrastructure": "ERROR",
    "unfinished": "UNFINISHED",
}


@dataclass(frozen=True)
class Grid:
    suites: list[str]
    rows: dict[str, list[JobResult | None]]
    # Why jobs did not run, each reason once. Its number is its position, from 1.
    notes: list[str]

    def label(self, job: JobResult | None) -> str:
        if job is None:
            return ""
        word = STATUS_WORDS[job.status]
        if job.reason:
            return f"{word} [{self.notes.index(job.reason) + 1}]"
        counted = [test for test in job.tests if test.verdict != "skipped"]
        passed = sum(test.verdict in ("passed", "flaky") for test in counted)
        return f"{word} {passed}/{len(counted)}" if counted else word


def grid_of(results: Results) -> Grid:
    jobs = {(job.cell, job.suite): job for job in results.jobs}
    suites = list(dict.fromkeys(suite for _, suite in jobs))
    cells = dict.fromkeys(cell for cell, _ in jobs)
    rows = {cell: [jobs.get((cell, suite)) for suite in suites] for cell in cells}
    return Grid(suites, rows, list(dict.fromkeys(j.reason for j in results.jobs if j.reason)))


def describe_job(job: JobResult) -> str:
    if job.status == "deselected":
        return "no test selected"
    return job.reason or f"{tally(job.tests)} ({duration(job.seconds)})"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def short_paths(text: str) -> str:
    return re.sub(r"""(?<![^\s"])/[^\s"]*/(site|dist)-packages/""", "", text)


def rerun_command(job: JobResult, test: Test | None = None) -> str | None:
    if not job.rerun:
        return None
    selector = selector_of(test.id) if test else None
    return shlex.join([*job.rerun, *(["--test", selector] if selector else [])])
