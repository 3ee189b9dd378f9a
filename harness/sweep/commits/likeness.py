"""Ways to tell whether a job has a given failure, and not merely another one of the same test."""

from harness.results.model import JobResult
from harness.results.outcomes import Cause, Test, without_incidentals
from harness.sweep.bisection import fails_alike


def _cause_in(job: JobResult, failure: Test) -> Cause | None:
    return next((test.cause for test in job.tests if test.id == failure.id and test.is_red), None)


def _fails_at_the_same_line(job: JobResult, failure: Test) -> bool:
    """The message may differ, as one with a random name in it does."""
    cause = _cause_in(job, failure)
    if not (cause and failure.cause):
        return False
    return _kind_and_origin(cause) == _kind_and_origin(failure.cause)


def _kind_and_origin(cause: Cause) -> tuple[str, str, str]:
    kind = without_incidentals(cause.error or "").partition(": ")[0]
    return cause.category, kind, without_incidentals(cause.origin)


def _fails_just_the_same(job: JobResult, failure: Test) -> bool:
    """Two assertions of one test may have the same message."""
    cause = _cause_in(job, failure)
    if not (cause and failure.cause and fails_alike(job, failure)):
        return False
    return without_incidentals(cause.origin) == without_incidentals(failure.cause.origin)


# The first by which two runs of the bad end agree is used.
LIKENESSES = (_fails_just_the_same, fails_alike, _fails_at_the_same_line)
