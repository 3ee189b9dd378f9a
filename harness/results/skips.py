"""Green means it ran: bound a job's skips, and refuse a job that ran nothing."""

from collections import Counter
from collections.abc import Sequence

from harness.globs import matches
from harness.results import names
from harness.results.model import Rules, SkipRule, Test
from harness.results.verdicts import error_test, turned_red
from harness.text import count_of, first_line

_SKIP_ADVICE = "Give the test what it needs, or allow the reason in the suite's `skips`."
_MAX_REASONS_SHOWN = 3


def refuse_other_skips(rules: Rules, test: Test) -> Test:
    """Fail a test that skipped, on any rank or in any subtest, for a reason that is not allowed."""
    for reason in _reasons(test) if rules.skips is not None else ():
        if not _rule_for(rules, reason):
            message = f"Skipped for a reason that the suite does not allow: {reason}"
            return turned_red(test, message, _SKIP_ADVICE)
    return test


def excess_skips(rules: Rules, tests: Sequence[Test]) -> list[Test]:
    used = Counter(rule for t in tests for rule in {_rule_for(rules, why) for why in _reasons(t)})
    excess = [
        f"{count_of(used[rule], 'test')} skipped for '{rule.reason}', and {rule.max} may"
        for rule in rules.skips or ()
        if rule.max is not None and used[rule] > rule.max
    ]
    return [error_test(names.SKIPS, "; ".join(excess), _SKIP_ADVICE)] if excess else []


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


def _reasons(test: Test) -> list[str]:
    runs = () if test.is_red else test.runs
    skipped = {run.message for run in runs if run.outcome == "skipped"}
    return sorted(skipped.union(*(run.skipped_subtests for run in runs)))


def _rule_for(rules: Rules, reason: str) -> SkipRule | None:
    return next((rule for rule in rules.skips or () if matches(reason, rule.reason)), None)
