"""Phrases and layouts that every kind of report shares."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from harness.reports.figures import describe_cost, first_and_count, list_some, metric_notices
from harness.results.model import Change, JobResult, Results, Status, Summary
from harness.results.names import is_synthetic
from harness.results.obligations import complaints, headline_of
from harness.results.outcomes import Cause, Test, Verdict, cause_key, count_verdicts
from harness.results.ranks import RankGroup, has_several_nodes, last_failure, message_of
from harness.results.remarks import changes_before_failures, describe_differences
from harness.sweep.compatibility import Compatibility, Row
from harness.util.text import count_of, first_line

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
_MAX_NAMED = 10
_MAX_RANK_GROUPS = 8
_MAX_DIFFERENCES = 3
_TITLES = {"new": "Newly failing", "fixed": "Fixed", "still": "Still failing", "flaky": "Flaky"}


def describe_job(job: JobResult) -> str:
    if job.status == "deselected":
        return "no test selected"
    coverage = f"; coverage {job.coverage.shown}%" if job.coverage else ""
    if job.reused_from:
        return f"{tally(job.tests)}{coverage} (reused from {job.reused_from})"
    return job.reason or f"{tally(job.tests)}{coverage} ({duration(job.seconds)})"


def describe_coverage(results: Results) -> str | None:
    if not results.coverage:
        return None
    jobs = [job for job in results.jobs if job.coverage]
    if len(jobs) == 1 and jobs[0].coverage:
        return f"Coverage: {jobs[0].coverage.shown}%"
    return f"Coverage of {len(jobs)} jobs together: {results.coverage.shown}%"


def summaries_of(job: JobResult) -> list[Summary]:
    """Return what pytest's plugins printed, after the table that --durations asked for."""
    if not job.slowest:
        return list(job.summaries)
    count, minimum = job.slowest
    ran = [test for test in job.tests if test.runs and not is_synthetic(test.id)]
    slowest = sorted(ran, key=lambda test: -test.seconds)[: count or None]
    lines = [f"{test.seconds:.2f}s {test.id}" for test in slowest if test.seconds >= minimum]
    if hidden := len(slowest) - len(lines):
        lines.append(f"({count_of(hidden, 'test')} under {minimum:g}s left out)")
    if not lines:
        return list(job.summaries)
    return [Summary("slowest tests", "\n".join(lines)), *job.summaries]


def describe_artifacts(job: JobResult) -> str:
    total = sum(artifact.size for artifact in job.artifacts)
    return f"{count_of(len(job.artifacts), 'file')}, {size(total)}"


def size(count: int) -> str:
    for unit, bytes_in_unit in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= bytes_in_unit:
            return f"{count / bytes_in_unit:.1f} {unit}"
    return count_of(count, "byte")


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {rest} s"
    return f"{rest} s"


def short_paths(text: str) -> str:
    """Cut the path of each installed file down to what follows site-packages."""
    return re.sub(r"""(?<![^\s"])/[^\s"]*/(site|dist)-packages/""", "", text)


@dataclass(frozen=True)
class NewsEntry:
    job: str
    test: str | None
    remark: str

    @property
    def name(self) -> str:
        return f"{self.job} {self.test}" if self.test else self.job


def regression_sections(results: Results) -> list[tuple[str, list[NewsEntry]]]:
    """Return titles, each with its entries."""
    if results.news is None:
        return []
    sections = []
    for kind, title in _TITLES.items():
        entries = [
            NewsEntry(f"{change.cell}/{change.suite}", change.test, _remark(change))
            for change in results.news.changes
            if change.kind == kind
        ]
        sections.append((title, entries))
    differences = [
        NewsEntry(job, None, describe_differences(found))
        for job, found in results.news.differences.items()
    ]
    sections.insert(1, ("What differs from the last green run", differences))
    filled = [(title, entries) for title, entries in sections if entries]
    return filled or [("Nothing new", [])]


def _remark(change: Change) -> str:
    if change.kind == "flaky":
        rate = change.flaky_runs / max(change.runs, 1)
        return f"in {change.flaky_runs} of {change.runs} runs ({rate:.0%})"
    if change.since is None:
        if change.earlier_cause:
            return f"failed before too, but of {change.earlier_cause}"
        return ""
    day = datetime.fromtimestamp(change.since, timezone.utc).strftime("%Y-%m-%d")
    return f"since {day}" if change.kind == "still" else f"after failing since {day}"


@dataclass(frozen=True)
class Failure:
    """A test that failed at least once, in its job."""

    job: JobResult
    test: Test
    shows_nodes: bool
    # A sentence on the pins and packages that differ from when it last passed.
    what_changed: str | None

    @property
    def message(self) -> str:
        return message_of(self.test, self.shows_nodes)

    def rank_groups(self) -> tuple[list[RankGroup], str | None]:
        """Return the first few groups of ranks, and a sentence about the rest if there are any."""
        groups = last_failure(self.test, self.shows_nodes)
        rest = sum(len(group.runs) for group in groups[_MAX_RANK_GROUPS:])
        more = f"report.html has {count_of(rest, 'more rank')}." if rest else None
        return groups[:_MAX_RANK_GROUPS], more


@dataclass(frozen=True)
class Group:
    """The failures that share one cause."""

    cause: Cause
    members: list[Failure]


def headline(results: Results) -> str:
    if results.refused:
        return f"REFUSED: {first_line(results.refused)}"
    statuses = Counter(job.status for job in results.jobs)
    counts = {
        "passed": statuses["passed"] + statuses["known"],
        "failed": statuses["failed"],
        "NOT RUN": statuses["not-run"],
        "did not finish": statuses["infrastructure"] + statuses["unfinished"],
    }
    total = count_of(sum(counts.values()), "job")
    text = f"{headline_of(results).word}: {total}"

    jobs = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    if reused := sum(bool(job.reused_from) for job in results.jobs):
        jobs += f"; {reused} reused"
    if jobs:
        text += f" ({jobs})"

    tests: list[Test] = []
    for job in results.jobs:
        tests.extend(job.tests)
    if tests:
        text += f"; tests: {tally(tests)}"
    return text


def other_problems(results: Results) -> Iterator[str]:
    """Say why the run is not green, where no test and no job shows that."""
    problems = [obligation.complaint for obligation in complaints(results)]
    yield from problems[:_MAX_NAMED]
    if rest := problems[_MAX_NAMED:]:
        yield f"junit.xml has {len(rest)} more like these."


def notices(results: Results) -> Iterator[str]:
    """Yield a sentence for each thing that the run may seem to have covered, and did not."""
    if results.request and results.request.shard:
        index, count = results.request.shard
        yield (
            f"This is shard {index} of {count}. "
            "`harness report` on all the shards judges the whole jobs."
        )
    reused: dict[str, list[str]] = {}
    for job in results.jobs:
        if job.reused_from:
            reused.setdefault(str(job.reused_from), []).append(job.name)
    for origin, names in reused.items():
        yield f"Not run again, but reused from {origin}: {', '.join(names)}."
    yield from _rerun_notices(results)
    for job in results.jobs:
        yield from _job_notices(job)
    yield from _check_notices(results)
    yield from metric_notices(results)


def _check_notices(results: Results) -> Iterator[str]:
    jobs_by_sentence: dict[str, list[str]] = {}
    for job in results.jobs:
        for check in job.checks:
            is_unproven = check.kind == "verify" and check.state in ("waived", "open")
            for sentence in [check.remark, *check.notices] if is_unproven else check.notices:
                jobs_by_sentence.setdefault(sentence, []).append(job.name)
    for sentence, jobs in jobs_by_sentence.items():
        yield f"{first_and_count(jobs)}: {sentence}"


def _rerun_notices(results: Results) -> Iterator[str]:
    if results.not_repeated and results.terms.is_partial_rerun:
        jobs = list_some(results.not_repeated, _MAX_NAMED)
        yield f"Earlier failures that this run did not repeat: {jobs}. --failed runs them."
    ran = {job.name for job in results.jobs}
    others = [job.name for job in results.earlier_jobs if job.name not in ran]
    if others and not results.earlier_failures:
        jobs = list_some(others, _MAX_NAMED)
        yield f"Still to be rerun with --failed, from an earlier run: {jobs}."


def _job_notices(job: JobResult) -> Iterator[str]:
    for notice in job.node_notices:
        yield f"{job.name}: {notice}"
    if job.status == "failed" and job.parts:
        last = job.parts[-1]
        if last.was_stopped and last.reason:
            yield f"Not all of {job.name} ran: {last.reason}. --failed runs all of it."
    files_by_reason: dict[str, list[str]] = {}
    for file, reason in job.left_behind.items():
        files_by_reason.setdefault(reason, []).append(file)
    for reason, files in files_by_reason.items():
        yield f"No artifact from {job.name} for {list_some(files, _MAX_NAMED)}: {reason}."


def tally(tests: Sequence[Test]) -> str:
    parts = []
    for verdict, count in count_verdicts(tests).items():
        if verdict == "error":
            parts.append(count_of(count, "error"))
        else:
            parts.append(f"{count} {verdict}")
    return ", ".join(parts)


def failures_with(results: Results, *verdicts: Verdict) -> Iterator[Failure]:
    for job in results.jobs:
        if tests := [test for test in job.tests if test.verdict in verdicts]:
            shows_nodes = has_several_nodes(job)
            changes = changes_before_failures(results, job)
            for test in tests:
                yield Failure(job, test, shows_nodes, changes.get(test.id))


def other_wordings(group: RankGroup) -> list[str]:
    """Return a line for each of the first few ranks whose message has other values."""
    others = [ranks.summary for ranks in group.other_wordings()]
    lines = others[:_MAX_DIFFERENCES]
    if rest := others[_MAX_DIFFERENCES:]:
        lines.append(f"and {len(rest)} more like these")
    return lines


def group_failures(results: Results) -> list[Group]:
    """Group the failures by cause, the largest group first. The category `harness` comes last."""
    groups: dict[tuple[str, str], Group] = {}
    for failure in failures_with(results, "failed", "error"):
        cause = failure.test.cause or Cause("user-code", None, failure.test.message, "")
        groups.setdefault(cause_key(cause), Group(cause, [])).members.append(failure)
    return sorted(
        groups.values(), key=lambda group: (group.cause.category == "harness", -len(group.members))
    )


def compatibility_remarks(table: Compatibility) -> list[str]:
    remarks = []
    axes = table.separating_axes
    if len(axes) == 1:
        remarks.append(f"{axes[0]} alone separates red from green.")
    elif axes:
        remarks.append(f"{' and '.join(axes)} together separate red from green.")
    remarks += [f"Rule and result disagree: {text}" for text in table.disagreements]
    remarks += [describe_cost(cost) for cost in table.costs]
    return remarks


def describe_row(row: Row) -> str:
    detail = first_line(short_paths(row.detail), 400)
    return f"{row.category}: {detail}" if row.category else detail
