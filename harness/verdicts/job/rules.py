"""A suite's rules for its tests: known failures, allowed skips, and what they must print."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.diagnosis import cause_of, diagnose_exception
from harness.results import names
from harness.results.model import Check, Expected, Rules, SkipRule
from harness.results.outcomes import Cause, Test
from harness.util.patterns import matches
from harness.util.text import count_of, first_line, printable
from harness.verdicts.attempt.process import Fault
from harness.verdicts.job.judging import error_test, errors_in, turned_red

_FIXED_ADVICE = "If the fault is fixed, remove its [[expect]] from harness.toml."
_SKIP_ADVICE = "Give the test what it needs, or allow the reason in the suite's `skips`."
_MAX_REASONS_SHOWN = 3

_FORBIDDEN_ADVICE = "The suite's `must_not_print` matches this line. Read the output before it."
_UNPRINTED_ADVICE = "It may have ended early with status 0. Read the end of the log."
_NARROWED_ADVICE = "The selection may have left out the test that prints it. Run the whole job."


def apply_to_test(rules: Rules, test: Test) -> Test:
    """Excuse a failure that is expected, and fail a pass that was expected to fail."""
    of_test = [expected for expected in rules.expected if _names(expected, test.id)]
    # An entry for a script covers the tests that it runs, and one of them is enough to meet it.
    script = names.script_of(test.id)
    of_script = []
    if rules.is_script and script != test.id:
        of_script = [expected for expected in rules.expected if _names(expected, script)]
        of_test = [expected for expected in of_test if expected not in of_script]
    if test.is_red:
        of_job = [expected for expected in rules.expected if expected.covers_job]
        return _excuse(test, of_test + of_script + of_job)
    strict = [expected for expected in of_test if expected.strict]
    if strict and test.verdict in ("passed", "flaky"):
        message = f"Passed, but is expected to fail: {strict[0].reason}"
        return turned_red(test, message, _FIXED_ADVICE)
    return test


def is_red_by(rules: Rules, test: Test) -> bool:
    return apply_to_test(rules, refuse_other_skips(rules, test)).is_red


def _names(expected: Expected, test: str) -> bool:
    return any(matches(test, glob) for glob in expected.tests)


def unmet_job_expectations(rules: Rules, tests: Sequence[Test], is_whole: bool) -> list[Test]:
    """Return the error of a job or a build that was declared to fail, and did not."""
    if any(test.id in (names.BUILD, names.PINS, names.MISSING) for test in tests):
        return []
    # With some tests left out, or a new failure, the absence of the old one proves nothing.
    is_conclusive = is_whole and not any(test.is_red for test in tests)
    unmet = []
    for expected in rules.expected:
        if not expected.strict:
            continue
        if expected.build:
            unmet.append(f"The build passed, but is expected to fail: {expected.reason}")
        elif expected.covers_job and is_conclusive and not _is_met(expected, tests):
            unmet.append(f"The job passed, but is expected to fail: {expected.reason}")
    if not unmet:
        return []
    return [error_test(names.EXPECTED_FAILURE, "; ".join(unmet), _FIXED_ADVICE)]


def _is_met(expected: Expected, tests: Sequence[Test]) -> bool:
    for test in tests:
        if test.known_because != expected.reason:
            continue
        # Two expectations may give one reason, so check the errors too.
        if any(expected.fits(error) for error, _ in errors_in(test)):
            return True
    return False


def apply_to_build(rules: Rules, test: Test, log: str) -> Test:
    """Excuse a failed build if its log has a message that is expected."""
    declared = [expected for expected in rules.expected if expected.build]
    if fitting := _first_that_fits(declared, log):
        return replace(test, verdict="known", known_because=fitting.reason)
    return _with_expected_messages(test, declared)


def _first_that_fits(expectations: Sequence[Expected], text: str) -> Expected | None:
    for expected in expectations:
        if expected.fits(text):
            return expected
    return None


def _excuse(test: Test, expectations: Sequence[Expected]) -> Test:
    """Make a test a known failure if every fault, on every rank and attempt, is declared."""
    errors = errors_in(test)
    fitting = [_first_that_fits(expectations, error) for error, _ in errors]
    first = fitting[0]
    if first and all(fitting):
        return replace(test, verdict="known", known_because=first.reason)
    if any(fitting) or _first_that_fits(expectations, test.message):
        # Lead with the fault that is new, or the reader would take the test for the old one.
        error, cause = errors[fitting.index(None)]
        if first_line(error) not in first_line(test.message):
            test = _led_by(test, error, cause, expectations)
    return _with_expected_messages(test, expectations)


def _led_by(test: Test, error: str, cause: Cause | None, expectations: Sequence[Expected]) -> Test:
    """Give a test the message and the cause of an error that is not declared."""
    if cause is None:
        return replace(test, message=error, named_ranks=())
    if _first_that_fits(expectations, cause.error or ""):
        # The fault's cause is the declared error, which this one was raised after.
        cause = replace(diagnose_exception(error, "", ""), rank=cause.rank)
    if cause.rank is None:
        return replace(test, message=error, cause=cause, named_ranks=())
    message = f"rank {cause.rank}: {error}"
    return replace(test, message=message, cause=cause, named_ranks=(cause.rank,))


def _with_expected_messages(test: Test, expectations: Sequence[Expected]) -> Test:
    """Say what a failure was expected to be, if it was expected to fail in another way."""
    if not expectations:
        return test
    messages: list[str] = []
    for expected in expectations:
        messages += expected.messages
    test = replace(test, expected_messages=tuple(messages))
    return replace(test, message=f"{test.message}\n{test.unmet_expectation}")


def refuse_other_skips(rules: Rules, test: Test) -> Test:
    """Fail a test that skipped, on any rank or in any subtest, for a reason that is not allowed."""
    if rules.skips is None:
        return test
    for reason in _skip_reasons(test):
        if not _rule_for(rules, reason):
            message = f"Skipped for a reason that the suite does not allow: {reason}"
            return turned_red(test, message, _SKIP_ADVICE)
    return test


def excess_skips(rules: Rules, tests: Sequence[Test]) -> list[Test]:
    """Return the error of a job in which more tests skipped than a rule's `max` allows."""
    used: Counter[SkipRule | None] = Counter()
    for test in tests:
        for used_rule in {_rule_for(rules, reason) for reason in _skip_reasons(test)}:
            used[used_rule] += 1
    excess = [
        f"{count_of(used[rule], 'test')} skipped for '{rule.reason}', and {rule.max} may"
        for rule in rules.skips or ()
        if rule.max is not None and used[rule] > rule.max
    ]
    if not excess:
        return []
    return [error_test(names.SKIPS, "; ".join(excess), _SKIP_ADVICE)]


def require_a_test(tests: Sequence[Test]) -> list[Test]:
    """Return the error of a job that has no test, or that skipped every one."""
    if not tests:
        advice = "Check the suite's `paths`, and that pytest finds tests in them."
        return [error_test(names.NO_TESTS, "No tests were collected", advice)]
    if any(test.verdict != "skipped" for test in tests):
        return []
    reasons = Counter(first_line(test.message) for test in tests).most_common(_MAX_REASONS_SHOWN)
    message = "All tests were skipped: " + "; ".join(f"{why} ({n})" for why, n in reasons)
    advice = "Give the tests what they need, or keep the suite from this cell with `needs`."
    return [error_test(names.NO_TESTS, message, advice)]


def _skip_reasons(test: Test) -> list[str]:
    """List why a test that is not red skipped, on any rank or in any subtest."""
    if test.is_red:
        return []
    reasons = set()
    for run in test.runs:
        if run.outcome == "skipped":
            reasons.add(run.message)
        reasons.update(run.skipped_subtests)
    return sorted(reasons)


def _rule_for(rules: Rules, reason: str) -> SkipRule | None:
    for rule in rules.skips or ():
        if matches(reason, rule.reason):
            return rule
    return None


# ---- `must_print` and `must_not_print`


def forbidden_line(line: str, order: int) -> Fault:
    message = f"Printed what it must not: {printable(line)}"
    cause = cause_of("user-code", message, _FORBIDDEN_ADVICE)
    return Fault(message, cause, order, is_only_output=True)


def output_failures(checks: Iterable[Check], is_narrowed: bool) -> list[Test]:
    """Return the result of a pytest suite that did not print all that it must."""
    unprinted = [check.name for check in checks if check.kind == "output" and check.state == "open"]
    if not unprinted:
        return []
    if is_narrowed:
        return [error_test(names.OUTPUT, _never_printed(unprinted), _NARROWED_ADVICE)]
    return [error_test(names.OUTPUT, _never_printed(unprinted), _UNPRINTED_ADVICE, "user-code")]


def _never_printed(patterns: Iterable[str]) -> str:
    return "No line matched the suite's `must_print`: " + "; ".join(patterns)


def missing_lines(patterns: Iterable[str], order: int) -> Fault:
    message = _never_printed(patterns)
    return Fault(message, cause_of("user-code", message, _UNPRINTED_ADVICE), order)
