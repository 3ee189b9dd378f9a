"""Whether a test's fault has its cause in one of the test's own processes, and in which.

A test may expect a child's failure, or survive it. So a child is blamed only if the test's own
fault points at it. Any other fault stays as it is, with the children's deaths quoted beside it.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.agent.node.children import GAVE_UP
from harness.agent.protocol import Child
from harness.diagnosis import cause_of, diagnose_exception
from harness.results.model import Cause
from harness.util.text import first_line, printable
from harness.verdicts.attempt.child_hangs import Hang, stacks_of, waits_for_others
from harness.verdicts.attempt.children import Family, Mishap, last_traceback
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
    r"(return|exit|ret)_?(code|status)|\.(wait|poll)\(|\b(call|system)\(", re.IGNORECASE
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
_MAX_OTHERS_SHOWN = 4
_STALL_ADVICE = "A process that the test started did not finish in time. See where its stack is."


def explain_failure(fault: Fault, family: Family, source: str, output: str) -> Fault:
    """Explain an exception of the test's own, raised by the line `source`."""
    quoted = _quoted_in(fault.message, family)
    is_assertion = bool(_ASSERTION.match(fault.message))
    gave_up = bool(GAVE_UP.search(f"{first_line(fault.message)}\n{source}"))
    if is_assertion and not _checks_status(fault.message, source):
        quoted = []
        gave_up = bool(GAVE_UP.search(first_line(fault.message))) or "is_alive" in source
    if _insists_on_success(fault.message, source):
        suspects = _latest_failures(family, quoted)
        suspects = _as_printed(suspects, family, [fault.details, output])
    elif quoted and not is_assertion:
        suspects = _around(quoted, family)
    elif _checks_status(fault.message, source) or gave_up or _is_bystander(fault.message):
        suspects = [one for one in _latest_failures(family, quoted) if _is_recent(one, family)]
    else:
        return fault
    return _blame(fault, family, suspects, quoted, gave_up, output)


def explain_exit(fault: Fault, family: Family, output: str) -> Fault:
    """Explain a script that exited with a bad status, and raised nothing."""
    suspects = [one for one in _latest_failures(family, []) if _is_recent(one, family)]
    return _blame(fault, family, suspects, [], False, output)


def explain_timeout(fault: Fault, family: Family, own: Threads, prefix: str, output: str) -> Fault:
    """Explain a test that timed out at `own`. A message starts with `prefix`."""
    hang = Hang(family, waits_for_children=waits_for_others(own))
    suspects = [one for one in _unexcused(family) if hang.may_follow_from(one)]
    if root := _first(suspects, family):
        return _with_mishap(fault, family, root, output, prefix)
    if hang.culprits:
        return _with_hang(fault, family, hang, prefix)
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
    # A bare status from no line of the tests' says less than the test's own failure does.
    if root and (root.error or root.signal or project_line(root.threads)[0] or gave_up):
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
    return _checks_status(message, source) and not is_vague and not GAVE_UP.search(message[:40])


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


def _as_printed(suspects: list[Mishap], family: Family, outputs: Sequence[str]) -> list[Mishap]:
    """If all that failed is a program that is not watched, go by the end of its output."""
    if len(suspects) != 1 or family.mishaps != suspects:
        return suspects
    child = suspects[0].child
    if child is None or child.name or child.status != 1:
        return suspects
    for output in outputs:
        if error := last_traceback(output, suspects[0].time):
            return [Mishap(child._replace(name="python"), error)]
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
