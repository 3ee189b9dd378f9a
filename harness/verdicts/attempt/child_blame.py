"""Whether a test's fault has its cause in one of the test's own processes, and in which.

A test may expect a child's failure, or survive it. So a child is blamed only if the test's own
fault points at it. Any other fault stays as it is, with the children's deaths quoted beside it.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.agent.protocol import Child
from harness.agent.rank.failures import CAPTURED_HEADING
from harness.diagnosis import cause_of
from harness.results.model import Cause
from harness.util.text import first_line, name_ranks, printable
from harness.verdicts.attempt.child_hangs import Hang, is_of_a_pool, stacks_of, waits_for_others
from harness.verdicts.attempt.child_signs import Failure, is_bystander, is_own_exit
from harness.verdicts.attempt.children import Family, Mishap, last_traceback
from harness.verdicts.attempt.process import Fault
from harness.verdicts.attempt.stacks import (
    Threads,
    format_stack,
    is_in_library,
    is_waiting,
    main_thread,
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
    # Any other assertion may quote an error that it expects.
    may_quote = failure.checks_status or not failure.is_assertion
    quoted = _quoted_in(fault.message, family) if may_quote else []
    if failure.insists_on_success:
        suspects = _latest_failures(family, quoted) or _of_a_broken_pool(fault, family)
        suspects = _as_printed(suspects, family, fault, output)
    elif quoted and not failure.checks_status:
        suspects = _around(quoted, family)
    elif failure.checks_status or failure.gave_up or failure.may_mean_a_child:
        suspects = _recent_failures(family, quoted)
        commands = [_command_of(one, family) for one in suspects]
        if not any(one is None or failure.may_be_about(one.status) for one in commands):
            suspects = []
        if failure.gave_up and not suspects:
            suspects = [one for one in family.mishaps if one.child is None]
    else:
        return fault
    return _blame(fault, family, suspects, quoted, failure.gave_up, output)


def explain_exit(fault: Fault, family: Family, output: str) -> Fault:
    """Explain a script that exited with a bad status, and raised nothing."""
    return _blame(fault, family, _recent_failures(family, []), [], False, output)


def explain_timeout(
    fault: Fault, family: Family, own: Threads, seconds: float, output: str
) -> Fault:
    """Explain a test that timed out at `own`."""
    hang = Hang(family, waits_for_children=waits_for_others(own))
    prefix = f"Timed out after {seconds:g} s" if seconds else "Timed out"
    # A test that is still starting children, and outliving them, is only slow.
    long_ago = family.now - _STUCK_SHARE * seconds
    suspects = [one for one in _unexcused(family) if hang.may_follow_from(one)]
    root = _first(suspects, family)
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
    suspects: Sequence[Mishap],
    quoted: Sequence[Mishap],
    gave_up: bool,
    output: str,
) -> Fault:
    unsurvived = [one for one in suspects if not family.has_shell_gone_on(one.child)]
    # A shell goes on after `server & client`, but the client may then fail for want of the server.
    if not any(map(_has_given_up, unsurvived)):
        suspects = unsurvived
    # Of several errors, the one that the test has passed on is the one that it failed for.
    root = _first([one for one in suspects if one in quoted], family) or _first(suspects, family)
    if root and (root.is_telling or gave_up):
        return _with_mishap(fault, family, root, output)
    if gave_up or any(map(_has_given_up, suspects)):
        # A time limit on anything else, such as a download, says nothing about a child.
        is_about_one = Failure(fault.message, "").is_assertion or bool(family.guard) or not gave_up
        hang = Hang(family, is_about_one or waits_for_others(traceback_stack(fault.details)))
        if hang.culprits:
            return _with_hang(fault, family, hang, "")
    if left := _ranks_that_left(suspects, family):
        return _with_ranks_that_left(fault, family, suspects[0], left)
    if suspects and suspects[0].error and not all(map(_is_relay, suspects)):
        return _with_mishap(fault, family, suspects[0], output)
    return with_stacks(fault, family) if gave_up else fault


# ---- Which of the children's mishaps count


def _quoted_in(message: str, family: Family) -> list[Mishap]:
    quoted = []
    for mishap in family.mishaps:
        if mishap.error:
            headline = printable(mishap.error.message).partition("\n")[0]
            # A bare "ValueError" is not quoted by "ValueError: another".
            if re.search(rf"{re.escape(headline)}(?![\w:])", message):
                quoted.append(mishap)
    return quoted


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
        frames = main_thread(parents.threads)
        if parents.signal or not frames or is_in_library(frames[0]):
            return bool(parents.signal and frames)
        return is_own_exit(frames[0].source, parents.guard)
    message = parents.error.message
    if childs.error and first_line(childs.error.message) in message:
        return False
    return not (_is_relay(parents) or is_bystander(message))


def _latest_failures(family: Family, quoted: Sequence[Mishap]) -> list[Mishap]:
    """Return the deaths among the last processes to fail, which ran at the same time."""
    deaths = [mishap for mishap in _unexcused(family) if mishap.is_death]
    # A test may run several commands, and only then check one and quote its output.
    # A type alone, such as "AssertionError", may be in the test's message by chance.
    telling = [one for one in quoted if one.error and ": " in first_line(one.error.message)]
    commands = [_command_of(mishap, family) for mishap in deaths if mishap in telling]
    checked = [mishap for mishap in deaths if _command_of(mishap, family) in commands]
    return _around(checked or deaths or quoted, family)


def _recent_failures(family: Family, quoted: Sequence[Mishap]) -> list[Mishap]:
    """Keep those since whose end, as the test learnt of it, it has started no other child."""
    recent = []
    for mishap in _latest_failures(family, quoted):
        command = _command_of(mishap, family)
        if command is None or command.reaped is None or command.reaped > family.last_started:
            recent.append(mishap)
    return recent


def _of_a_broken_pool(fault: Fault, family: Family) -> list[Mishap]:
    """A worker whose initializer fails logs the error, and ends well."""
    if not fault.message.startswith("BrokenProcessPool"):
        return []
    return [one for one in family.mishaps if one.child and one.child.status == 0][-1:]


def _command_of(mishap: Mishap, family: Family) -> Child | None:
    """Return the process that the test itself started, at or above a mishap."""
    return mishap.child and [mishap.child, *family.ancestors(mishap.child)][-1]


def _as_printed(suspects: list[Mishap], family: Family, fault: Fault, output: str) -> list[Mishap]:
    """If only one process has failed, and no hook has seen why, go by the end of its output."""
    deaths = [one for one in family.mishaps if one.is_death]
    if len(deaths) != 1 or deaths[0] not in suspects:
        return suspects
    (mishap,) = deaths
    if mishap.child is None or mishap.error or mishap.signal:
        return suspects
    _, is_captured, captured = fault.details.partition(CAPTURED_HEADING)
    printed = captured if is_captured else output
    if mishap.child.name:
        last_words = first_line(printable(printed.strip().split("\n")[-1]))
        # As in `except Exception: print_exc(); return 1`.
        caught = [one for one in _quoted_in(last_words, family) if one.child is mishap.child]
        return caught or [replace(mishap, last_words=last_words)]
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


def _first(suspects: Sequence[Mishap], family: Family) -> Mishap | None:
    """Choose the earliest that follows from no other, and that its peers did not survive."""
    roots = []
    for mishap in suspects:
        child = mishap.child
        if child and not child.name:
            continue
        if mishap.error and is_bystander(mishap.error.message):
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
    return Failure(mishap.error.message, source, mishap.guard).checks_status


def _has_given_up(mishap: Mishap) -> bool:
    return mishap.error is not None and is_bystander(mishap.error.message)


def _ranks_that_left(suspects: Sequence[Mishap], family: Family) -> list[int]:
    """If ranks only lost a peer, return those that ended well, unless it could be another."""
    of_ranks = [one for one in suspects if one.child and one.child.rank is not None]
    if not (of_ranks and of_ranks[0] is suspects[0] and all(map(_has_given_up, of_ranks))):
        return []
    waited = [one.child for one in of_ranks if one.child]
    began = max(child.started for child in waited)
    left = set()
    for child in family.children:
        if child.rank is None or child in waited or _over_at(child) < began:
            continue
        if child.status == 0:
            left.add(child.rank)
        elif not (main_thread(child.threads) and is_waiting(child.threads)):
            return []
    return sorted(left - {child.rank for child in waited})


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
