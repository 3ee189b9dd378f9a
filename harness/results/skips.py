"""Green means it ran: bound a job's skips, and refuse a job that ran nothing."""

from collections import Counter
from collections.abc import Sequence

from harness.config.conditions import holds
from harness.globs import matches
from harness.plan import Job
from harness.results import names
from harness.results.model import Test
from harness.results.verdicts import error_test, turned_red
from harness.text import count_of, first_line

_SKIP_ADVICE = "Give the test what it needs, or allow the reason in the suite's `skips`."
_MAX_REASONS_SHOWN = 3


def bound_skips(job: Job, tests: Sequence[Test]) -> list[Test]:
    if job.suite.skips is None:
        return list(tests)
    allowed = [skip for skip in job.suite.skips if holds(skip.when, job.cell)]
    used: Counter[int] = Counter()
    bounded = []
    for test in tests:
        # A test that passed on one rank may have skipped on another.
        reasons = {run.message for run in test.runs if run.outcome == "skipped"}
        for reason in sorted(reasons) if test.verdict in ("passed", "skipped") else ():
            fitting = [i for i, skip in enumerate(allowed) if matches(reason, skip.reason)]
            used.update(fitting[:1])
            if not fitting:
                message = f"Skipped for a reason that the suite does not allow: {reason}"
                test = turned_red(test, message, _SKIP_ADVICE)
        bounded.append(test)
    excess = [
        f"{count_of(used[index], 'test')} skipped for '{skip.reason}', and {skip.max} may"
        for index, skip in enumerate(allowed)
        if skip.max is not None and used[index] > skip.max
    ]
    if excess:
        bounded.append(error_test(names.SKIPS, "; ".join(excess), _SKIP_ADVICE))
    return bounded


def require_a_test(tests: Sequence[Test]) -> list[Test]:
    if not tests:
        advice = "Check the suite's `paths`, and that pytest finds tests in them."
        return [error_test(names.NO_TESTS, "No tests were collected", advice)]
    if any(test.verdict != "skipped" for test in tests):
        return list(tests)
    reasons = Counter(first_line(test.message) for test in tests).most_common(_MAX_REASONS_SHOWN)
    message = "All tests were skipped: " + "; ".join(f"{why} ({n})" for why, n in reasons)
    advice = "Give the tests what they need, or keep the suite from this cell with `needs`."
    return [*tests, error_test(names.NO_TESTS, message, advice)]
