"""What a whole run comes to: its headline and its exit status."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from harness.errors import ExitStatus, Interruption
from harness.results.diagnosis import cause_key
from harness.results.model import Cause, JobResult, Results, Test, Verdict, count_verdicts
from harness.results.parts import parts_of
from harness.text import count_of, first_line


@dataclass(frozen=True)
class Conclusion:
    word: str
    exit_status: ExitStatus


@dataclass(frozen=True)
class Group:
    """The failures that share one cause."""

    cause: Cause
    members: list[tuple[JobResult, Test]]


def conclude(results: Results) -> Conclusion:
    statuses = {job.status for job in results.jobs}
    if results.refused:
        return Conclusion("REFUSED", ExitStatus.USAGE)
    if results.interrupted:
        return Conclusion("INTERRUPTED", Interruption(results.interrupted).exit_status)
    if statuses & {"infrastructure", "unfinished"}:
        return Conclusion("ERROR", ExitStatus.INFRASTRUCTURE)
    if "failed" in statuses:
        return Conclusion("FAILED", ExitStatus.RED)
    if not any(job.ran for job in results.jobs):
        only_deselected = "deselected" in statuses and "not-run" not in statuses
        status = ExitStatus.USAGE if only_deselected else ExitStatus.INFRASTRUCTURE
        return Conclusion("NOTHING RAN", status)
    if results.unmatched:
        return Conclusion("PARTIAL", ExitStatus.USAGE)
    if "not-run" in statuses or results.unserved:
        is_error = results.strict or results.unserved
        return Conclusion("PARTIAL", ExitStatus.INFRASTRUCTURE if is_error else ExitStatus.OK)
    return Conclusion("PASSED", ExitStatus.OK)


def exit_status(results: Results, only_new_failures: bool = False) -> ExitStatus:
    if only_new_failures and results.news and any(map(_ran_a_test, results.jobs)):
        old = {(c.cell, c.suite, c.test) for c in results.news.changes if c.kind == "still"}
        jobs = (
            replace(job, status="known")
            if job.status == "failed"
            and all((job.cell, job.suite, test.id) in old for test in job.tests if test.is_red)
            else job
            for job in results.jobs
        )
        results = replace(results, jobs=tuple(jobs))
    return conclude(results).exit_status


def _ran_a_test(job: JobResult) -> bool:
    """A failed build, import or set-up is a result, but not one of a test that ran."""
    finished = {name for part in parts_of(job) for name in part.finished}
    return any(
        run.outcome in ("passed", "failed") for t in job.tests if t.id in finished for run in t.runs
    )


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
    jobs = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    tests = tally([test for job in results.jobs for test in job.tests])
    total = count_of(sum(counts.values()), "job")
    return (
        f"{conclude(results).word}: {total}{jobs and f' ({jobs})'}{tests and f'; tests: {tests}'}"
    )


def tally(tests: list[Test] | tuple[Test, ...]) -> str:
    return ", ".join(
        count_of(count, verdict) if verdict == "error" else f"{count} {verdict}"
        for verdict, count in count_verdicts(tests).items()
    )


def tests_with(results: Results, *verdicts: Verdict) -> Iterator[tuple[JobResult, Test]]:
    return ((job, test) for job in results.jobs for test in job.tests if test.verdict in verdicts)


def group_failures(results: Results) -> list[Group]:
    """Put first what went wrong in a test or a library, and then what the harness made of it."""
    groups: dict[tuple[str, str], Group] = {}
    for job, test in tests_with(results, "failed", "error"):
        cause = test.cause or Cause("user-code", None, test.message, "")
        groups.setdefault(cause_key(cause), Group(cause, [])).members.append((job, test))
    return sorted(groups.values(), key=lambda g: (g.cause.category == "harness", -len(g.members)))
