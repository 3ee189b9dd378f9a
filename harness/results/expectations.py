"""Known failures. They are strict: another message, a second fault, or a pass, is red."""

from collections.abc import Sequence
from dataclasses import replace

from harness.globs import matches
from harness.results import names
from harness.results.model import Expected, Rules, Test
from harness.results.verdicts import error_test, faults_in, turned_red
from harness.text import first_line

_FIXED_ADVICE = "If the fault is fixed, remove its [[expect]] from harness.toml."


def apply_to_test(rules: Rules, test: Test) -> Test:
    own = [one for one in rules.expected if any(matches(test.id, glob) for glob in one.tests)]
    if test.is_red:
        return _excuse(test, own + [one for one in rules.expected if one.covers_job])
    if own and test.verdict in ("passed", "flaky"):
        return turned_red(test, f"Passed, but is expected to fail: {own[0].reason}", _FIXED_ADVICE)
    return test


def unmet_job_expectations(rules: Rules, tests: Sequence[Test], is_whole: bool) -> list[Test]:
    """Return the error of a job or a build that was declared to fail, and did not."""
    if any(test.id in (names.BUILD, names.PINS, names.MISSING) for test in tests):
        return []
    # With some tests left out, or a new failure, the absence of the old one proves nothing.
    is_conclusive = is_whole and not any(test.is_red for test in tests)
    met = {test.known_because for test in tests}
    unmet = [
        f"The {'build' if one.build else 'job'} passed, but is expected to fail: {one.reason}"
        for one in rules.expected
        if one.build or (one.covers_job and is_conclusive and one.reason not in met)
    ]
    return [error_test(names.EXPECTED_FAILURE, "; ".join(unmet), _FIXED_ADVICE)] if unmet else []


def apply_to_build(rules: Rules, test: Test, log: str) -> Test:
    declared = [one for one in rules.expected if one.build]
    for expectation in declared:
        if expectation.fits(log):
            return replace(test, verdict="known", known_because=expectation.reason)
    return _noting_the_difference(test, declared)


def _excuse(test: Test, expectations: Sequence[Expected]) -> Test:
    """Every fault, on every rank and in every attempt, has to be a declared one."""
    faults = faults_in(test)
    fitting = [next((e for e in expectations if e.fits(message)), None) for message, _ in faults]
    if all(fitting) and (first := fitting[0]):
        return replace(test, verdict="known", known_because=first.reason)
    if any(fitting):
        # Lead with the fault that is new, or the reader would take the test for the old one.
        message, cause = faults[fitting.index(None)]
        if first_line(message) not in test.message:
            rank = "" if cause is None or cause.rank is None else f"rank {cause.rank}: "
            test = replace(test, message=f"{rank}{message}", cause=cause or test.cause)
    return _noting_the_difference(test, expectations)


def _noting_the_difference(test: Test, expectations: Sequence[Expected]) -> Test:
    if not expectations:
        return test
    expected = " or ".join(repr(message) for one in expectations for message in one.messages)
    return replace(test, message=f"{test.message}\nIt is expected to fail, but with {expected}.")
