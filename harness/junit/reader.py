"""Turn JUnit files into jobs: a folder is a cell, and its files' cases are runs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from xml.etree.ElementTree import Element

from harness.junit import own
from harness.junit.cases import (
    ERRORED,
    FAILED,
    PASSED,
    SKIPPED,
    failed_tries,
    output_of,
    skip_reason,
    state_of,
    with_fault,
)
from harness.junit.counting import parse_seconds
from harness.results.model import JobResult, Part, Results
from harness.results.names import check_of
from harness.results.outcomes import Outcome, Run, Test
from harness.results.verification import REFERENCE_CELL
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.judging import error_test, judge, leading_failure_first

_SUITE = "JUnit"

# Horovod's CI ends each rank's file name with the rank.
_RANK = re.compile(r"[._-](?:rank-?)?(\d{1,3})\.xml$")
# Each state's outcome, and the tag of the element that says why.
_OUTCOMES: dict[int, tuple[Outcome, str]] = {
    SKIPPED: ("skipped", "skipped"),
    PASSED: ("passed", ""),
    FAILED: ("failed", "failure"),
    ERRORED: ("error", "error"),
}
_FILE_ADVICE = "Read the log of the step that wrote it. A killed step leaves an empty or cut file."
_STEPS_ADVICE = "Give `report` the output folders of both cells, in place of their junit.xml."


@dataclass
class _Job:
    """What the files that were added so far hold of one job."""

    runs: dict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))
    # The reason of each known failure.
    known: dict[str, str] = field(default_factory=dict)
    problems: list[Test] = field(default_factory=list)
    # One part for each time that it did not run or finish.
    endings: list[Part] = field(default_factory=list)
    seconds: int = 0
    # The date of its newest file, which orders it among other results in a merge.
    written: float = 0

    def parts(self) -> list[Part]:
        parts = [replace(part, started=self.written) for part in self.endings]
        judged = [_judge(test, runs, self.known.get(test)) for test, runs in self.runs.items()]
        tests = tuple(self.problems + judged)
        if tests:
            ids = tuple(self.runs)
            ran = Part(
                self.written, "finished", selected=None, collected=ids, finished=ids, tests=tests
            )
            parts.append(ran)
        return parts


class JunitJobs:
    """Gathers the jobs of one report: `add` each file, or its problem, and then take `jobs`."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[str, str], _Job] = defaultdict(_Job)
        self._run_faults: list[Element] = []

    def add(self, cell: str, path: str, root: Element) -> None:
        found = _RANK.search(path)
        rank = int(found[1]) if found else None
        for suite in _suites_of(root):
            cases = _cases_of(suite)
            if suite.get("name") == own.RUN_SUITE:
                self._run_faults += [case for case in cases if own.is_about_the_run(case)]
                cases = [case for case in cases if not own.is_about_the_run(case)]
            if not cases:
                continue
            own_job = own.job_of(suite)
            job = self._jobs[own_job or (cell, _SUITE)]
            job.seconds += round(parse_seconds(suite.get("time")))
            job.written = max(job.written, os.path.getmtime(path))
            if own_job:
                cases = _take_own_cases(job, cases)
                if reference := own.awaited_reference(suite):
                    message = f"It was not compared with {reference}, and JUnit has no steps"
                    job.problems.append(
                        error_test(check_of(REFERENCE_CELL), message, _STEPS_ADVICE)
                    )
            output = _shared_output(suite, cases)
            for case in cases:
                name = _name_of(case) or f"unnamed case {len(job.runs) + 1}"
                job.runs[name] += _runs_of(case, rank, output)

    def add_problem(self, cell: str, path: str, problem: str) -> None:
        self._jobs[cell, _SUITE].problems.append(
            error_test(path, f"{path} {problem}", _FILE_ADVICE)
        )

    def jobs(self) -> Iterator[JobResult]:
        for name, job in self._jobs.items():
            yield conclude(JobResult(*name, "unfinished", seconds=job.seconds), job.parts())

    def with_run_faults(self, results: Results) -> Results:
        """Add what the harness's own files say of their whole runs, such as a refusal."""
        for case in self._run_faults:
            results = own.with_run_fault(results, case)
        return results


def runs_in(root: Element, rank: int | None) -> Iterator[tuple[Element, list[Run]]]:
    """Yield each case of a file with its runs."""
    for suite in _suites_of(root):
        cases = _cases_of(suite)
        output = _shared_output(suite, cases)
        for case in cases:
            yield case, _runs_of(case, rank, output)


def _suites_of(root: Element) -> list[Element]:
    suites = list(root.iter("testsuite"))
    return suites if root.tag == "testsuite" else [root, *suites]


def _shared_output(suite: Element, cases: list[Element]) -> str:
    """Bazel gives a program's output to the suite, in which it is the only case."""
    return output_of(suite) if len(cases) == 1 else ""


def _take_own_cases(job: _Job, cases: list[Element]) -> list[Element]:
    """Note a job's ending and its known failures. Return the cases that are tests."""
    tests = []
    for case in cases:
        if ending := own.ending_of(case):
            if len(cases) > 1:
                # It stopped midway, and the tests that did run do not make up for the rest.
                ending = replace(ending, selected=())
            job.endings.append(ending)
            continue
        if (reason := own.known_because(case)) is not None:
            job.known[_name_of(case)] = reason
        tests.append(case)
    return tests


def _name_of(case: Element) -> str:
    classname = case.get("classname", "")
    name = case.get("name", "")
    return f"{classname}::{name}" if classname and name else classname or name


def _cases_of(suite: Element) -> list[Element]:
    """List a suite's test cases at any depth, except those of a suite within it."""
    descendants = list(suite)
    # The list grows as it is walked.
    for element in descendants:
        if len(element) and element.tag != "testsuite":
            descendants += element[:]
    return [element for element in descendants if element.tag == "testcase"]


def _runs_of(case: Element, rank: int | None, suite_output: str) -> list[Run]:
    """Return a case's result as attempt 1, and the failed tries before it as attempt 0."""
    outcome, tag = _OUTCOMES[state_of(case)]
    if outcome == "skipped":
        return [_shared_run(rank, outcome, case.get("time"), skip_reason(case))]
    run = _shared_run(rank, outcome, case.get("time"), "")
    if outcome != "passed":
        faults = case.findall(tag)
        if tag == "error":
            faults += case.findall("failure")
        return [with_fault(run, case, faults, output_of(case) or suite_output)]
    if not len(case):
        return [run]
    runs = []
    for fault in failed_tries(case):
        runs.append(with_fault(Run(0, rank, "failed", 0), case, [fault], output_of(fault)))
    return [*runs, run]


# A large report has hundreds of thousands of runs. Most are equal, and making one is slow.
@lru_cache(maxsize=1 << 15)
def _shared_run(rank: int | None, outcome: Outcome, time: str | None, message: str) -> Run:
    return Run(1, rank, outcome, parse_seconds(time), message)


def _judge(test: str, runs: list[Run], known_because: str | None) -> Test:
    has_error = False
    # Only a failure has a cause.
    if any(run.cause for run in runs):
        runs.sort(key=leading_failure_first)
        has_error = any(run.outcome == "error" for run in runs)
        if any(run.attempt == 0 for run in runs):
            runs = [replace(run, attempt=run.attempt + 1) for run in runs]
    judged = judge(test, runs, None)
    if has_error:
        return replace(judged, verdict="error")
    if known_because is not None and judged.verdict == "skipped":
        return replace(judged, verdict="known", known_because=known_because)
    return judged
