"""Whether a test's fault has its cause in one of the test's own processes, and in which.

A test may expect a child's failure, or survive it. So a child is blamed only if the test's own
fault points at it. Any other fault stays as it is, with the children's deaths quoted beside it.
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.diagnosis import cause_of
from harness.results.outcomes import Cause
from harness.util.text import first_line, name_ranks
from harness.verdicts.attempt.child_hangs import Hang, is_of_a_pool, stacks_of, waits_for_others
from harness.verdicts.attempt.child_signs import Failure
from harness.verdicts.attempt.child_suspects import (
    around,
    as_printed,
    has_given_up,
    has_its_status,
    is_in_the_past,
    is_relay,
    latest_failures,
    of_a_broken_pool,
    quoted_in,
    ranks_that_left,
    recent_failures,
    root_of,
    unexcused,
)
from harness.verdicts.attempt.children import Family, Mishap
from harness.verdicts.attempt.process import Fault
from harness.verdicts.attempt.stacks import (
    Threads,
    format_stack,
    position,
    project_line,
    traceback_stack,
)

# The part of the timeout for which nothing new must have started.
_STUCK_SHARE = 0.1
_MAX_OTHERS_SHOWN = 4
_LEFT_ADVICE = "A rank ended before a call that needs it. Make every rank take the same path."
_STALL_ADVICE = "A process that the test started did not finish in time. See where its stack is."


def explain_failure(fault: Fault, family: Family, source: str, output: str) -> Fault:
    """Explain an exception of the test's own, raised by the line `source`."""
    failure = Failure(fault.message, source, family.guard)
    quoted = quoted_in(fault.message, family) if failure.may_pass_on_an_error else []
    if failure.insists_on_success:
        suspects = latest_failures(failure, family, quoted) or of_a_broken_pool(fault, family)
        suspects = as_printed(suspects, family, fault, output)
    elif quoted and not failure.checks_status:
        suspects = around(quoted, family)
    elif failure.checks_status or failure.gave_up or failure.may_mean_a_child:
        suspects = recent_failures(failure, family, quoted)
        if not any(has_its_status(failure, one, family) for one in suspects):
            suspects = []
        if not (failure.checks_status or failure.says_one_failed):
            suspects = [one for one in suspects if not is_in_the_past(one, family, fault.details)]
        if failure.gave_up and not suspects:
            suspects = [one for one in family.mishaps if one.child is None]
    else:
        return fault
    return _blame(fault, family, failure, suspects, quoted, output)


def explain_exit(fault: Fault, family: Family, output: str) -> Fault:
    """Explain a script that exited with a bad status, and raised nothing."""
    failure = Failure("", "")
    return _blame(fault, family, failure, recent_failures(failure, family, []), [], output)


def explain_timeout(
    fault: Fault, family: Family, own: Threads, seconds: float, output: str
) -> Fault:
    """Explain a test that timed out at `own`."""
    hang = Hang(family, waits_for_children=waits_for_others(own))
    prefix = f"Timed out after {seconds:g} s" if seconds else "Timed out"
    # A test that is still starting children, and outliving them, is only slow.
    long_ago = family.now - _STUCK_SHARE * seconds
    suspects = [one for one in unexcused(family) if hang.may_follow_from(one)]
    stack = format_stack(own[:1])
    suspects = [one for one in suspects if not is_in_the_past(one, family, stack)]
    root = root_of(suspects, family)
    if root and (family.last_started < long_ago or is_of_a_pool(root.child)):
        return _with_mishap(fault, family, root, output, prefix)
    if hang.culprits and hang.culprits[0].started < long_ago:
        return _with_hang(fault, family, hang, prefix)
    return with_stacks(fault, family)


def with_stacks(fault: Fault, family: Family) -> Fault:
    return replace(fault, details=_joined(fault.details, stacks_of(family)))


def _blame(
    fault: Fault,
    family: Family,
    failure: Failure,
    suspects: Sequence[Mishap],
    quoted: Sequence[Mishap],
    output: str,
) -> Fault:
    gave_up = failure.gave_up
    unsurvived = [one for one in suspects if not family.has_shell_gone_on(one.child)]
    # A shell goes on after `server & client`, but the client may then fail for want of the server.
    if not any(map(has_given_up, unsurvived)):
        suspects = unsurvived
    # Of several errors, the one that the test has passed on is the one that it failed for.
    root = root_of([one for one in suspects if one in quoted], family) or root_of(suspects, family)
    if root and (root.is_telling or gave_up):
        return _with_mishap(fault, family, root, output)
    if gave_up or any(map(has_given_up, suspects)):
        own = traceback_stack(fault.details)
        hang = Hang(family, failure.has_waited_for_a_child or waits_for_others(own))
        if hang.culprits:
            return _with_hang(fault, family, hang, "")
    if left := ranks_that_left(suspects, family):
        return _with_ranks_that_left(fault, family, suspects[0], left)
    if suspects and suspects[0].error and not all(map(is_relay, suspects)):
        return _with_mishap(fault, family, suspects[0], output)
    return with_stacks(fault, family) if gave_up else fault


# ---- The fault, with its new cause


def _with_mishap(
    fault: Fault, family: Family, root: Mishap, output: str, prefix: str = ""
) -> Fault:
    sentence = family.sentence(root)
    message = f"{prefix}: {sentence[0].lower()}{sentence[1:]}" if prefix else sentence
    cause = root.cause(first_line(message), output)
    others = [one for one in family.mishaps if one.time != root.time and one.is_death]
    sections = [f"{family.sentence(one)}\n{one.details}" for one in others[-_MAX_OTHERS_SHOWN:]]
    sections += [stacks_of(family), f"In the test's own process:\n{fault.details or fault.message}"]
    if root.error:
        # Reports show the end of a traceback, and the start of a stack.
        details = _joined(*reversed(sections), f"{first_line(sentence)}\n{root.details}")
    else:
        details = _joined(root.details or sentence, *sections)
    blamed = _restated(
        fault, message, replace(cause, rank=family.rank_of(root.child)), root.threads
    )
    return replace(blamed, details=details, is_stack=root.error is None)


def _with_ranks_that_left(fault: Fault, family: Family, waited: Mishap, left: list[int]) -> Fault:
    assert waited.child
    peers = name_ranks(left)
    message = (
        f"{peers.capitalize()} finished while {family.name(waited.child)} still waited"
        f" at {position(waited.threads)}"
    )
    rank = left[0] if len(left) == 1 else None
    cause = replace(cause_of("stall", message, _LEFT_ADVICE), rank=rank)
    details = _joined(
        f"In the test's own process:\n{fault.details or fault.message}",
        f"{first_line(family.sentence(waited))}\n{waited.details}",
    )
    return replace(_restated(fault, message, cause, waited.threads), details=details)


def _with_hang(fault: Fault, family: Family, hang: Hang, prefix: str) -> Fault:
    culprit = hang.culprits[0]
    message = f"{prefix or 'The test gave up waiting'}: {hang.describe()}"
    cause = replace(cause_of("stall", message, _STALL_ADVICE), rank=hang.rank)
    details = _joined(
        format_stack(culprit.threads),
        stacks_of(family, without=culprit),
        f"In the test's own process:\n{fault.details}",
    )
    threads = culprit.threads if position(culprit.threads) else []
    return replace(_restated(fault, message, cause, threads), details=details, is_stack=True)


def _restated(fault: Fault, message: str, cause: Cause, threads: Threads) -> Fault:
    file, line = project_line(threads)
    if file is None:
        file = fault.file
        line = fault.line
    # An [[expect]] may declare the child's error, or the test's own.
    errors = tuple(f"{error} [{first_line(message)}]" for error in fault.errors or [fault.message])
    message = f"{message}\nIn the test's own process: {fault.message}"
    return replace(
        fault, message=message, cause=cause, predicate=None, file=file, line=line, errors=errors
    )


def _joined(*sections: str) -> str:
    return "\n\n".join(section.strip("\n") for section in sections if section)
