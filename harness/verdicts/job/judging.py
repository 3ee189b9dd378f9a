"""One verdict for a test, from its runs on all ranks in all attempts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.diagnosis import cause_key, cause_of
from harness.pins.check import Finding
from harness.results import names
from harness.results.outcomes import Cause, LaterFault, Run, Test, Verdict
from harness.results.ranks import RankGroup
from harness.results.verification import SILENT_FAULTS
from harness.util.text import count_of, name_ranks

_PINS_ADVICE = "Fix the pin, declare the rule with [[expect]], or pass --no-check to run anyway."


def judge(
    test: str,
    runs: Sequence[Run],
    ranks: int | None,
    relaunched: bool = False,
    names_nodes: bool = False,
) -> Test:
    """Give a test its verdict. Within each attempt, `runs` has the leading failure first."""
    attempts = by_attempt(runs)
    last = attempts[-1]
    seconds = max(run.seconds for run in last)
    judged = Test(test, "passed", seconds, relaunched=relaunched, runs=tuple(runs))
    missing = set(range(ranks or 0)) - {run.rank for run in last}
    has_a_pass = any(run.outcome == "passed" for run in last)
    has_passed = has_a_pass and not missing and not last[0].is_failure
    failures = [attempt for attempt in attempts if attempt[0].is_failure]
    if silent := [attempt for attempt in failures if has_silent_fault(attempt)]:
        return _with_failure(judged, silent[-1], names_nodes)
    if failures:
        failed = _with_failure(judged, failures[-1], names_nodes)
        # A script's ranks may have different tests, and one's pass clears no other's failure.
        at_fault = {run.rank for run in failures[-1] if run.is_failure} - {None}
        has_passed &= at_fault <= {run.rank for run in last}
        return replace(failed, verdict="flaky") if has_passed else failed
    if missing:
        message = f"No result from {name_ranks(missing)}"
        cause = replace(cause_of("launcher", message), rank=min(missing))
        return replace(judged, verdict="error", message=message, cause=cause)
    # An expected failure on one rank is the test's, though the other ranks pass.
    for run in last:
        if run.xfailed:
            return replace(judged, verdict="skipped", message=run.message)
    if has_passed:
        return judged
    return replace(judged, verdict="skipped", message=last[0].message)


def has_silent_fault(runs: Sequence[Run]) -> bool:
    """Say whether a check of `verify` has failed a run. A later pass does not make that good."""
    causes = [run.cause for run in runs if run.cause]
    for run in runs:
        causes += [fault.cause for fault in run.later_faults]
    return any(cause.category in SILENT_FAULTS and not cause.follow_on for cause in causes)


def by_attempt(runs: Sequence[Run]) -> list[list[Run]]:
    """Group runs by their attempt, from the earliest."""
    attempts: dict[int, list[Run]] = {}
    for run in runs:
        attempts.setdefault(run.attempt, []).append(run)
    return [attempts[number] for number in sorted(attempts)]


def leading_failure_first(run: Run) -> tuple[bool, bool]:
    is_follow_on = run.cause is not None and run.cause.follow_on
    return not run.is_failure, is_follow_on


def error_test(test: str, message: str, advice: str, category: str = "harness") -> Test:
    """Make a red result for a fault that the harness itself finds, with no run behind it."""
    return Test(test, "error", message=message, cause=cause_of(category, message, advice))


def wrong_pins(findings: Sequence[Finding]) -> Test:
    lines = [f"{found.file}:{found.line}: {found.message} [{found.rule}]" for found in findings]
    cause = Cause("pins", None, findings[0].message, _PINS_ADVICE, deterministic=True)
    return Test(names.PINS, "error", message="\n".join(lines), cause=cause)


def turned_red(test: Test, message: str, advice: str) -> Test:
    cause = cause_of("harness", message, advice)
    return replace(test, verdict="failed", message=message, cause=cause, named_ranks=())


def first_and_count(items: Sequence[str]) -> str:
    """Name the first item and count the rest, as in "test_a and 2 others"."""
    if len(items) == 1:
        return items[0]
    return f"{items[0]} and {count_of(len(items) - 1, 'other')}"


def faults_in(test: Test) -> list[tuple[str, Cause | None]]:
    """Return the message and cause of each of a red test's faults, less the follow-ons."""
    faults = [(fault.message, fault.cause) for fault in _root_faults(test)]
    return faults or [(test.message, test.cause)]


def errors_in(test: Test) -> list[tuple[str, Cause | None]]:
    """Return each error that an [[expect]] has to declare, with the cause of its fault.

    A fault's message also has the exceptions that were handled, and may quote the output.
    """
    errors: list[tuple[str, Cause | None]] = []
    for fault in _root_faults(test):
        errors += [(error, fault.cause) for error in fault.errors or [fault.message]]
    return errors or [(test.message, test.cause)]


def _root_faults(test: Test) -> Iterator[Run | LaterFault]:
    """Yield the faults that are not follow-ons, from the last attempt to the first."""
    failed = [run for run in test.runs if run.is_failure]
    for runs in reversed(by_attempt(failed)):
        at_fault = [run for run in runs if run.cause and not run.cause.follow_on]
        yield from at_fault or runs[:1]
        for run in runs:
            for fault in run.later_faults:
                if run.rank is None or not fault.cause.follow_on:
                    yield fault


def _with_failure(test: Test, runs: Sequence[Run], names_nodes: bool) -> Test:
    """Give a test the verdict, the cause and the message of one failed attempt."""
    lead = runs[0]
    verdict: Verdict = "error" if lead.outcome == "error" else "failed"
    cause = lead.cause or cause_of("stall", lead.message)
    alike = [run for run in runs if run is lead or _is_same_cause(run.cause, lead.cause)]
    named_ranks = []
    if lead.rank is not None and not names_nodes:
        named_ranks = sorted(run.rank for run in alike if run.rank is not None)
    message = _message(alike, names_nodes)
    return replace(
        test, verdict=verdict, message=message, cause=cause, named_ranks=tuple(named_ranks)
    )


def _message(alike: Sequence[Run], names_nodes: bool) -> str:
    """Say the first run's message of all these runs, which failed for one cause."""
    lead = alike[0]
    if lead.rank is None:
        if names_nodes and lead.node:
            return f"On {lead.node}: {lead.message}"
        return lead.message
    title = RankGroup(alike, names_nodes).title
    if lead.predicate:
        return lead.predicate.sentence(title, is_plural=len(alike) > 1)
    return f"{title}: {lead.message}"


def _is_same_cause(cause: Cause | None, other: Cause | None) -> bool:
    return cause is not None and other is not None and cause_key(cause) == cause_key(other)
