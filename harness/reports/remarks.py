"""What a run shows beside its failures: deaths in passing tests, warnings, and rates of failure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.results.model import JobResult, Results
from harness.results.outcomes import Test
from harness.results.remarks import RankedNotice, notices_in, rate_of
from harness.util.text import count_of, first_line

DEATHS_TITLE = "Child processes and threads that died in tests that did not fail"
WARNINGS_TITLE = "Warnings"
RATES_TITLE = "Rates of failure"


class Occurrence(NamedTuple):
    job: JobResult
    test: Test
    ranked: RankedNotice


@dataclass(frozen=True)
class NoticeGroup:
    """One notice, in each test that had it."""

    members: list[Occurrence]

    @property
    def message(self) -> str:
        return first_line(self.members[0].ranked.notice.message, 400)

    @property
    def details(self) -> str:
        return self.members[0].ranked.notice.details

    @property
    def where(self) -> str:
        job, test, ranked = self.members[0]
        parts = [f"{job.name}  {test.id}", ranked.ranks, ranked.place]
        if others := len(self.members) - 1:
            parts.append(f"and {count_of(others, 'other test')}")
        return ", ".join(part for part in parts if part)


def deaths_of(results: Results) -> list[NoticeGroup]:
    """A death in a run that failed is told with that failure."""
    found = []
    for job, test in _tests_with_notices(results):
        runs = [run for run in test.runs if not (run.is_failure or test.is_red)]
        found += [Occurrence(job, test, ranked) for ranked in notices_in(runs)]
    return _grouped([one for one in found if one.ranked.notice.kind != "warning"])


def warnings_of(results: Results) -> list[NoticeGroup]:
    """Those that came through the project's own files are first, and then the commonest."""
    found = []
    for job, test in _tests_with_notices(results):
        found += [Occurrence(job, test, ranked) for ranked in notices_in(test.runs)]
    groups = _grouped([one for one in found if one.ranked.notice.kind == "warning"])
    return sorted(
        groups, key=lambda group: (not group.members[0].ranked.place, -len(group.members))
    )


def _tests_with_notices(results: Results) -> Iterator[tuple[JobResult, Test]]:
    for job in results.jobs:
        for test in job.tests:
            if any(run.notices for run in test.runs):
                yield job, test


def _grouped(found: list[Occurrence]) -> list[NoticeGroup]:
    groups: dict[str, NoticeGroup] = {}
    for one in found:
        groups.setdefault(one.ranked.notice.message, NoticeGroup([])).members.append(one)
    return list(groups.values())


class Rate(NamedTuple):
    job: JobResult
    test: Test
    red: int
    runs: int

    @property
    def share(self) -> float:
        return self.red / self.runs


def rates_of(results: Results) -> tuple[list[Rate], str | None]:
    """After --repeat, return the tests that failed, the worst first, and a sentence on the rest."""
    rates = []
    for job in results.jobs:
        for test in job.tests:
            if counts := rate_of(test):
                rates.append(Rate(job, test, *counts))
    failing = sorted((rate for rate in rates if rate.red), key=lambda rate: -rate.share)
    runs = [rate.runs for rate in rates if not rate.red]
    if not runs:
        return failing, None
    tests = count_of(len(runs), "other test" if failing else "test")
    least = "" if min(runs) == max(runs) else "at least "
    return failing, f"{tests} never failed in {least}{count_of(min(runs), 'run')}."
