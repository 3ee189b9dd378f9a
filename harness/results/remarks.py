"""What reports say of a test besides its verdict and its message."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.results.model import JobResult, Results
from harness.results.names import metric_of
from harness.results.notices import Notice
from harness.results.outcomes import Run, Test
from harness.util.text import count_of, name_ranks, truncated

_MAX_DEATHS = 3
_MAX_CHANGES_LENGTH = 400


@dataclass(frozen=True)
class RankedNotice:
    """A notice, and the ranks of one test that had it."""

    notice: Notice
    ranks: str

    @property
    def place(self) -> str:
        """Name the line that it came through, if that is known."""
        notice = self.notice
        if notice.file and notice.line:
            return f"{notice.file}:{notice.line}"
        return notice.file or ""

    def __str__(self) -> str:
        where = ", ".join(part for part in (self.ranks, self.place) if part)
        return f"{self.notice.message} ({where})" if where else self.notice.message


def notices_in(runs: Sequence[Run]) -> list[RankedNotice]:
    """Return each distinct notice once."""
    firsts: dict[tuple[str, str], Notice] = {}
    ranks: dict[tuple[str, str], set[int]] = {}
    for run in runs:
        for notice in run.notices:
            key = (notice.kind, notice.message)
            firsts.setdefault(key, notice)
            if run.rank is not None:
                ranks.setdefault(key, set()).add(run.rank)
    return [
        RankedNotice(notice, name_ranks(ranks[key]) if key in ranks else "")
        for key, notice in firsts.items()
    ]


def rate_of(test: Test) -> tuple[int, int] | None:
    """A skip or a known failure has none, since "never failed" would read as a pass."""
    return None if test.verdict in ("skipped", "known") else test.rate


def describe_rate(red: int, runs: int) -> str:
    return f"{red} of {count_of(runs, 'run')} ({100 * red / runs:.3g}%)"


def remarks_on(test: Test) -> list[str]:
    """Return the sentences that follow a failure's message."""
    remarks = list(test.notes)
    if test.rate and test.rate[0]:
        remarks.append(f"Failed in {describe_rate(*test.rate)}.")
    # A child's death may be the failure itself, which has been said.
    error = test.cause.error if test.cause and test.cause.error else test.message
    runs = [run for run in test.runs if run.is_failure or test.is_red]
    deaths = [
        f"Also: {ranked}"
        for ranked in notices_in(runs)
        if ranked.notice.kind != "warning"
        and error.removesuffix("...") not in ranked.notice.message
    ]
    return remarks + deaths[:_MAX_DEATHS]


def describe_differences(found: dict[str, tuple[str | None, str | None]]) -> str:
    parts = (f"{name}: {old or 'none'} -> {new or 'none'}" for name, (old, new) in found.items())
    return "; ".join(parts) or "nothing that is recorded"


def changes_before_failures(results: Results, job: JobResult) -> dict[str, str]:
    """Say, for each new failure and each red metric, what has changed since it was green."""
    news = results.news
    if news is None:
        return {}
    changes = {}
    if differences := news.differences.get(job.name):
        text = f"Changed since the last green run: {describe_differences(differences)}"
        for change in news.changes:
            if (change.kind, change.cell, change.suite) == ("new", job.cell, job.suite):
                changes[change.test] = text
    # A metric may have been red for many nights, and so has a last good run of its own.
    pin_changes = news.trends[job.name].pin_changes if job.name in news.trends else {}
    for metric in job.metrics:
        if not metric.is_red or metric.last_good is None:
            continue
        if since := [text for time, text in sorted(pin_changes.items()) if time > metric.last_good]:
            text = f"Changed since its last good run: {'; '.join(since)}"
            changes[metric_of(metric.name, metric.test)] = text
    return {test: truncated(text, _MAX_CHANGES_LENGTH) for test, text in changes.items()}
