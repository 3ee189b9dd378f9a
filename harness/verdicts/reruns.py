"""What `run --failed` and `sweep --resume` have to run, and what they keep."""

from dataclasses import replace

from harness.results.model import JobResult, Part, Results, Test
from harness.results.names import START_UP, selector_of
from harness.results.parts import is_whole, parts_of
from harness.verdicts.conclusion import conclude


def failures_in(results: Results) -> dict[str, tuple[str, ...]]:
    """Map each job to its failed tests, or to none when the whole job has to run again."""
    failures = dict(results.earlier_failures)
    for job in results.jobs:
        if job.name in failures:
            job = _with_earlier_failures(job, failures.pop(job.name))
        selectors = [selector_of(test.id) for test in job.tests if test.is_red]
        if job.status in ("infrastructure", "unfinished") or None in selectors:
            failures[job.name] = ()
        elif selectors:
            failures[job.name] = tuple(dict.fromkeys(filter(None, selectors)))
    return failures


def kept_result(earlier: JobResult, inputs: str) -> JobResult | None:
    """Return a job's earlier result, if its last part finished and had these same inputs."""
    parts = _with_content(earlier)
    if parts and parts[-1].ending in ("finished", "deselected") and parts[-1].inputs == inputs:
        return conclude(earlier, parts)
    return None


def resumed(earlier: JobResult, now: JobResult) -> JobResult:
    """Add a job's new part to its earlier ones, so that a narrower run clears no other failure."""
    parts = parts_of(now)
    is_replaced = all(part.ending == "finished" and is_whole(part) for part in parts)
    if is_replaced or (earlier.status in ("passed", "known") and now.status != "unfinished"):
        return now
    # Until the new part has anything to show, the earlier result may yet be kept.
    return conclude(now if now.log or now.tests else earlier, [*_with_content(earlier), *parts])


def _with_content(job: JobResult) -> list[Part]:
    return [
        part for part in parts_of(job) if part.tests or part.ending in ("finished", "deselected")
    ]


def _with_earlier_failures(job: JobResult, selectors: tuple[str, ...]) -> JobResult:
    """Conclude a rerun together with what it set out to clear."""
    parts = parts_of(job)
    tests = tuple(Test(name, "error") for name in selectors or [START_UP])
    # A selector without "::" is a file, unless the rerun had a script's variant of that name.
    ran = {name for part in parts for name in part.collected}
    collected = tuple(name for name in selectors if name in ran or "::" in name)
    like = parts[-1] if parts else Part(0, "finished")
    earlier = Part(-1, "finished", selected=selectors, collected=collected, tests=tests)
    earlier = replace(earlier, ranks=like.ranks, packages=like.packages)
    return conclude(job, [earlier, *parts])
