"""Known failures. They are strict: another message, or a pass, is red."""

from collections.abc import Sequence
from dataclasses import replace

from harness.config.settings import Expectation
from harness.globs import matches
from harness.plan import Job
from harness.results import names
from harness.results.model import Test
from harness.results.verdicts import error_test, last_failures, turned_red

_FIXED_ADVICE = "If the fault is fixed, remove its [[expect]] from harness.toml."


def apply_to_test(job: Job, test: Test) -> Test:
    own = [one for one in job.expectations if any(matches(test.id, glob) for glob in one.test)]
    if test.is_red:
        return _excuse(test, own + [one for one in job.expectations if one.covers_job])
    if own and test.verdict in ("passed", "flaky"):
        return turned_red(test, f"Passed, but is expected to fail: {own[0].reason}", _FIXED_ADVICE)
    return test


def unmet_job_expectations(job: Job, tests: Sequence[Test]) -> list[Test]:
    """A job or a build that was declared to fail, and did not."""
    # With some tests left out, or a new failure, the absence of the old one proves nothing.
    is_conclusive = not job.is_narrowed and not any(test.is_red for test in tests)
    met = {test.known_because for test in tests}
    unmet = [
        f"The {'build' if one.build else 'job'} passed, but is expected to fail: {one.reason}"
        for one in job.expectations
        if one.build or (one.covers_job and is_conclusive and one.reason not in met)
    ]
    return [error_test(names.EXPECTED_FAILURE, "; ".join(unmet), _FIXED_ADVICE)] if unmet else []


def apply_to_build(job: Job, test: Test, log: str) -> Test:
    declared = [one for one in job.expectations if one.build]
    for expectation in declared:
        if expectation.fits(log):
            return replace(test, verdict="known", known_because=expectation.reason)
    return _noting_the_difference(test, declared)


def _excuse(test: Test, expectations: Sequence[Expectation]) -> Test:
    """Every rank's own failure has to be a declared one, so that none hides a new one."""
    texts = [run.message for run in last_failures(test)] or [test.message]
    explaining = [next((one for one in expectations if one.fits(text)), None) for text in texts]
    if all(explaining) and (first := explaining[0]):
        return replace(test, verdict="known", known_because=first.reason)
    return _noting_the_difference(test, expectations)


def _noting_the_difference(test: Test, expectations: Sequence[Expectation]) -> Test:
    if not expectations:
        return test
    expected = " or ".join(repr(message) for one in expectations for message in one.message)
    return replace(test, message=f"{test.message}\nIt is expected to fail, but with {expected}.")
