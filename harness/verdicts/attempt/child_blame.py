"""Whether a test's fault has its cause in one of the test's own processes, and in which.

A test may expect a child's failure, or survive it. So a child is blamed only if the test's own
fault points at it. Any other fault stays as it is, with the children's deaths quoted beside it.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.agent.node.children import GAVE_UP
from harness.agent.protocol import Child
from harness.agent.rank.failures import CAPTURED_HEADING
from harness.diagnosis import cause_of, diagnose_exception
from harness.results.model import Cause
from harness.util.text import first_line, printable
from harness.verdicts.attempt.child_hangs import Hang, is_of_a_pool, stacks_of, waits_for_others
from harness.verdicts.attempt.children import Family, Mishap, last_traceback
from harness.verdicts.attempt.halts import Halt
from harness.verdicts.attempt.process import Fault
from harness.verdicts.attempt.stacks import (
    Threads,
    format_stack,
    position,
    project_line,
)

# An error which says that some process has failed.
_REPORTS_A_FAILURE = re.compile(
    r"^[\w.]*(CalledProcessError|Process(Raised|Exited)Exception|ChildFailedError|BrokenProcessPool)"
    r"|exited (with|unexpectedly|prematurely)|non-?zero|killed by signal|terminated with"
    r"|\b(exit|return) ?(code|status)|mpirun failed",
    re.IGNORECASE,
)
_ASSERTION = re.compile(r"AssertionError|assert |Failed: DID NOT RAISE")
# A line of code that checks how a process ended.
_CHECKS_A_STATUS = re.compile(
    r"(return|exit|ret)_?(code|status)|\.(wait|poll)\(|\b(call|system|waitpid)\(", re.IGNORECASE
)
# What pytest and PyTorch's MultiProcessTestCase say of such a check.
_COMPARES_A_STATUS = re.compile(r"where .*\.(return|exit)_?code$|Expected exit code", re.MULTILINE)
# These names are a status only where it is compared with 0.
_MAY_BE_A_STATUS = re.compile(r"\b(rcs?|ret|res|result|status(es)?|codes?)\b(?![.\[(])")
_WANTS_ZERO = re.compile(r"== \[?0\b(?!\.)|\b0 ==|Equal\((0,|.*, \[?0\b(?!\.))|assert not ")
# What a process raises when the other end has gone.
_LOST_OTHER_END = re.compile(
    r"^(EOFError|Broken(Pipe|Barrier)Error|Connection(Reset|Refused)Error|HorovodInternalError)"
)
# A test's own words for a child's failure.
_SAYS_ONE_FAILED = re.compile(
    r"\b(worker|process|child|rank|script|command|job).{0,30}\b(failed|died|crashed)", re.IGNORECASE
)
# The status of a child that the test has stopped itself.
_WAS_STOPPED = re.compile(r"-(9|15)\b")
# The part of the timeout for which nothing new must have started.
_STUCK_SHARE = 0.1
_MAX_OTHERS_SHOWN = 4
_STALL_ADVICE = "A process that the test started did not finish in time. See where its stack is."


def explain_failure(fault: Fault, family: Family, source: str, output: str) -> Fault:
    """Explain an exception of the test's own, raised by the line `source`."""
    message = fault.message
    checks_status = _checks_status(message, source)
    # Any other assertion may quote an error that it expects.
    quoted = _quoted_in(message, family) if checks_status or not _ASSERTION.match(message) else []
    gave_up = _gave_up(message, source)
    if _insists_on_success(message, source):
        suspects = _latest_failures(family, quoted)
        suspects = _as_printed(suspects, family, fault, output)
    elif quoted and not checks_status:
        suspects = _around(quoted, family)
    elif checks_status or gave_up or _may_mean_a_child(message, source):
        suspects = [one for one in _latest_failures(family, quoted) if _is_recent(one, family)]
        suspects = suspects or [one for one in family.mishaps if gave_up and one.child is None]
    else:
        return fault
    return _blame(fault, family, suspects, quoted, gave_up, output)


def explain_exit(fault: Fault, family: Family, output: str) -> Fault:
    """Explain a script that exited with a bad status, and raised nothing."""
    suspects = [one for one in _latest_failures(family, []) if _is_recent(one, family)]
    return _blame(fault, family, suspects, [], False, output)


def explain_timeout(fault: Fault, family: Family, own: Threads, halt: Halt, output: str) -> Fault:
    """Explain a test that timed out at `own`."""
    hang = Hang(family, waits_for_children=waits_for_others(own))
    # A test that is still starting children, and outliving them, is only slow.
    long_ago = family.now - _STUCK_SHARE * halt.seconds
    suspects = [one for one in _unexcused(family) if hang.may_follow_from(one)]
    root = _first(suspects, family)
    if root and (family.last_started < long_ago or is_of_a_pool(root.child)):
        return _with_mishap(fault, family, root, output, halt.timed_out)
    if hang.culprits and hang.culprits[0].started < long_ago:
        return _with_hang(fault, family, hang, halt.timed_out)
    return with_stacks(fault, family)


def with_stacks(fault: Fault, family: Family) -> Fault:
    return replace(fault, details=_joined(fault.details, stacks_of(family)))


def _blame(
    fault: Fault,
    family: Family,
    suspects: Sequence[Mishap],
    quoted: Sequence[Mishap],
    gave_up: bool,
    output: str,
) -> Fault:
    # Of several errors, the one that the test has passed on is the one that it failed for.
    root = _first([one for one in suspects if one in quoted], family) or _first(suspects, family)
    if root and (root.is_telling or gave_up):
        return _with_mishap(fault, family, root, output)
    if gave_up or any(map(_has_given_up, suspects)):
        hang = Hang(family, waits_for_children=True)
        if hang.culprits:
            return _with_hang(fault, family, hang, "")
    if suspects and suspects[0].error and not all(map(_is_relay, suspects)):
        return _with_mishap(fault, family, suspects[0], output)
    return with_stacks(fault, family) if gave_up else fault


# ---- What the test's own failure says


def _checks_status(message: str, source: str) -> bool:
    if not _ASSERTION.match(message):
        return bool(_REPORTS_A_FAILURE.search(first_line(message)))
    # What follows a comma may quote a status in a message, and check something else.
    condition = re.split(r""",\s*(?:msg=)?f?["']""", source)[0]
    if _CHECKS_A_STATUS.search(condition) or _COMPARES_A_STATUS.search(message):
        return True
    return bool(_MAY_BE_A_STATUS.search(condition) and _WANTS_ZERO.search(condition))


def _insists_on_success(message: str, source: str) -> bool:
    """Say whether the failure proves that some process had a bad status."""
    if _ASSERTION.match(message) and not _WANTS_ZERO.search(source):
        return False
    is_vague = _ASSERTION.match(message) and not _CHECKS_A_STATUS.search(source)
    return _checks_status(message, source) and not is_vague and not _gave_up(message, source)


def _gave_up(message: str, source: str) -> bool:
    headline = first_line(message)
    if not _ASSERTION.match(message):
        return bool(GAVE_UP.search(headline))
    if _checks_status(message, source):
        return bool(GAVE_UP.search(headline) or _WAS_STOPPED.search(headline))
    return "is_alive" in source


def _may_mean_a_child(message: str, source: str) -> bool:
    if _ASSERTION.match(message):
        return False
    names_one = _SAYS_ONE_FAILED.search(first_line(message)) or _CHECKS_A_STATUS.search(source)
    return bool(names_one) or _is_bystander(message)


def _quoted_in(message: str, family: Family) -> list[Mishap]:
    quoted = []
    for mishap in family.mishaps:
        if mishap.error and printable(mishap.error.message).partition("\n")[0] in message:
            quoted.append(mishap)
    return quoted


# ---- Which of the children's mishaps count


def _unexcused(family: Family) -> list[Mishap]:
    return [mishap for mishap in family.mishaps if not _was_tolerated(mishap, family)]


def _was_tolerated(mishap: Mishap, family: Family) -> bool:
    """Say whether a process between it and the test went on, and ended well or in its own way."""
    if mishap.child is None:
        return False
    if mishap.child.status == 0 and mishap.child.rank is None:
        return True
    for parent in family.ancestors(mishap.child):
        if parent.status == 0 and (parent.ended or 0) > mishap.time:
            return True
        later = [one for one in family.mishaps if one.child is parent and one.time > mishap.time]
        if any(one.is_death and _is_its_own(one, mishap) for one in later):
            return True
    return False


def _is_its_own(parents: Mishap, childs: Mishap) -> bool:
    """Say whether a parent's death is more than a report of its child's mishap."""
    if parents.error is None:
        return bool(parents.signal and parents.threads)
    message = parents.error.message
    if childs.error and first_line(childs.error.message) in message:
        return False
    return not (_is_relay(parents) or _is_bystander(message))


def _latest_failures(family: Family, quoted: Sequence[Mishap]) -> list[Mishap]:
    """Return the deaths among the last processes to fail, which ran at the same time."""
    deaths = [mishap for mishap in _unexcused(family) if mishap.is_death]
    return _around(deaths, family) if deaths else _around(quoted, family)


def _as_printed(suspects: list[Mishap], family: Family, fault: Fault, output: str) -> list[Mishap]:
    """If only one process has failed, and no hook has seen why, go by the end of its output."""
    if len(family.mishaps) != 1 or family.mishaps != suspects:
        return suspects
    (mishap,) = suspects
    if mishap.child is None or mishap.error or mishap.signal:
        return suspects
    _, is_captured, captured = fault.details.partition(CAPTURED_HEADING)
    printed = captured if is_captured else output
    if mishap.child.name:
        return [replace(mishap, last_words=first_line(printable(printed.strip().split("\n")[-1])))]
    if error := last_traceback(printed, mishap.time):
        return [Mishap(mishap.child._replace(name="python"), error)]
    return suspects


def _around(mishaps: Sequence[Mishap], family: Family) -> list[Mishap]:
    """Return the last of these, and what befell the processes that ran with it or below it."""
    if not mishaps or mishaps[-1].child is None:
        return list(mishaps[-1:])
    last = mishaps[-1]
    pid = mishaps[-1].child.pid
    below = [child for child in family.children if child.pid == pid or pid in child.ancestors]
    # A program that is not watched has no start of its own. A launcher's ranks tell it.
    began = max((child.started for child in below if child.name), default=last.time)
    around = []
    for mishap in _unexcused(family):
        child = mishap.child
        if child and mishap is not last and _over_at(child) >= began:
            is_of_this_task = mishap.is_death or mishap in mishaps or child.rank is not None
            if is_of_this_task:
                around.append(mishap)
    return sorted([*around, last], key=lambda mishap: mishap.time)


def _over_at(child: Child) -> float:
    return child.reaped or child.ended or float("inf")


def _is_recent(mishap: Mishap, family: Family) -> bool:
    """Say whether the test has started no other child since it learnt of this one's end."""
    if mishap.child is None:
        return True
    top = [mishap.child, *family.ancestors(mishap.child)][-1]
    return top.reaped is None or top.reaped > family.last_started


def _first(suspects: Sequence[Mishap], family: Family) -> Mishap | None:
    """Choose the earliest that follows from no other, and that its peers did not survive."""
    roots = []
    for mishap in suspects:
        child = mishap.child
        if child and not child.name:
            continue
        if mishap.error and _is_bystander(mishap.error.message):
            continue
        pid = child.pid if child else None
        has_failed_child = any(one.child and pid in one.child.ancestors for one in suspects)
        if not (has_failed_child and _is_relay(mishap)):
            roots.append(mishap)
    rejoined = max((child.rejoined or 0 for child in family.children), default=0)
    # Elastic training starts a new world without the worker that it has lost.
    return min(roots, key=lambda one: (one.time < rejoined, not one.is_death), default=None)


def _is_relay(mishap: Mishap) -> bool:
    """Say whether it may only pass on the status of a child."""
    if mishap.error is None:
        return True
    source = mishap.error.frames[0].source if mishap.error.frames else ""
    return _checks_status(mishap.error.message, source)


def _has_given_up(mishap: Mishap) -> bool:
    return mishap.error is not None and _is_bystander(mishap.error.message)


def _is_bystander(message: str) -> bool:
    """Say whether an error only tells of a peer that was lost, or that did not come."""
    if _LOST_OTHER_END.match(message) or re.match(r"\w*Timeout\w*\b|Empty\b", message):
        return True
    cause = diagnose_exception(message, "", "")
    return (cause.follow_on and not _REPORTS_A_FAILURE.match(message)) or cause.category == "stall"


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
