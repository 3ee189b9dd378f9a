"""Which of the mishaps of a test's own processes may explain its failure."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from os.path import basename

from harness.agent.child.shells import SHELLS
from harness.agent.process_events import Child
from harness.agent.rank.failures import CAPTURED_HEADING
from harness.agent.shell_failures import stops_at_every_python
from harness.agent.shell_text import inline_script_index
from harness.util.text import first_line, printable
from harness.verdicts.attempt.child_hangs import are_peers, is_of_a_pool
from harness.verdicts.attempt.child_signs import Failure, is_bystander, is_own_exit
from harness.verdicts.attempt.children import Family, Mishap, last_traceback
from harness.verdicts.attempt.process import Fault
from harness.verdicts.attempt.stacks import (
    is_in_library,
    is_waiting,
    main_thread,
)

_FAILED_COMMAND = re.compile(r"CalledProcessError: Command '(.*)' returned non-zero", re.DOTALL)
# A Python's traceback tells why these have failed. A shell or make may have gone on from it.
_PYTHON_OR_LAUNCHER = re.compile(r"(python|pypy|mpirun|mpiexec|orterun|prterun).*|.*\.py")


def quoted_in(message: str, family: Family) -> list[Mishap]:
    quoted = []
    for mishap in family.mishaps:
        if mishap.error:
            headline = printable(mishap.error.message).partition("\n")[0]
            # A bare "ValueError" is not quoted by "ValueError: another".
            if re.search(rf"{re.escape(headline)}(?![\w:])", message):
                quoted.append(mishap)
    return quoted


def unexcused(family: Family) -> list[Mishap]:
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
    return not (is_relay(parents) or is_bystander(message))


def latest_failures(failure: Failure, family: Family, quoted: Sequence[Mishap]) -> list[Mishap]:
    """Return the deaths among the last processes to fail, which ran at the same time."""
    deaths = [mishap for mishap in unexcused(family) if mishap.is_death]
    # A test may run several commands, and only then check one and quote its output.
    # A type alone, such as "AssertionError", may be in the test's message by chance.
    telling = [one for one in quoted if one.error and ": " in first_line(one.error.message)]
    commands = [_command_of(mishap, family) for mishap in deaths if mishap in telling]
    checked = [mishap for mishap in deaths if _command_of(mishap, family) in commands]
    with_its_status = [mishap for mishap in deaths if has_its_status(failure, mishap, family)]
    return around(checked or with_its_status or deaths or quoted, family)


def has_its_status(failure: Failure, mishap: Mishap, family: Family) -> bool:
    command = _command_of(mishap, family)
    return failure.may_be_about(command.status if command else None)


def recent_failures(failure: Failure, family: Family, quoted: Sequence[Mishap]) -> list[Mishap]:
    """Keep those since whose end, as the test learnt of it, it has started no other child."""
    recent = []
    for mishap in latest_failures(failure, family, quoted):
        command = _command_of(mishap, family)
        if command is None or command.reaped is None or command.reaped > family.last_started:
            recent.append(mishap)
    return recent


def is_in_the_past(mishap: Mishap, family: Family, stack: str) -> bool:
    """Say whether a test that waited in vain had seen this end, and then gone on to other work."""
    command = _command_of(mishap, family)
    # A pool reaps its workers behind the test's back.
    if not (command and command.was_awaited) or is_of_a_pool(command):
        return False
    if family.has_expected_a_failure:
        return True
    if any(_has_outlived(child, mishap) for child in family.children):
        return False
    # `join` tells of no failure, so the test may go on to wait for that worker's result.
    return not (command.is_worker and "/multiprocessing/" in stack)


def _has_outlived(child: Child, mishap: Mishap) -> bool:
    """Say whether it is a peer that may have been left waiting."""
    if not mishap.child or child is mishap.child or not are_peers(child, mishap.child):
        return False
    return child.ended is None or child.is_stopped


def of_a_broken_pool(fault: Fault, family: Family) -> list[Mishap]:
    """A worker whose initializer fails logs the error, and ends well."""
    if not fault.message.startswith("BrokenProcessPool"):
        return []
    return [one for one in family.mishaps if one.child and one.child.status == 0][-1:]


def _command_of(mishap: Mishap, family: Family) -> Child | None:
    """Return the process that the test itself started, at or above a mishap."""
    return mishap.child and [mishap.child, *family.ancestors(mishap.child)][-1]


def as_printed(suspects: list[Mishap], family: Family, fault: Fault, output: str) -> list[Mishap]:
    """If only one process has failed, and no hook has seen why, go by the end of its output."""
    deaths = [one for one in family.mishaps if one.is_death]
    if len(deaths) != 1 or deaths[0] not in suspects:
        return suspects
    (mishap,) = deaths
    if mishap.child is None or mishap.error or mishap.signal:
        return suspects
    printed = _printed(fault, output)
    if mishap.child.name:
        last_words = first_line(printable(printed.strip().split("\n")[-1]))
        # As in `except Exception: print_exc(); return 1`.
        caught = [one for one in quoted_in(last_words, family) if one.child is mishap.child]
        return caught or [replace(mishap, last_words=last_words)]
    error = last_traceback(printed, mishap.time)
    is_python = _PYTHON_OR_LAUNCHER.fullmatch(mishap.child.program)
    if error and (is_python or stops_at_every_python(_script_in(fault.message))):
        return [Mishap(mishap.child._replace(name="python"), error)]
    return suspects


def _script_in(message: str) -> str:
    """Find the shell's script in the words of a `CalledProcessError`, if it is there."""
    found = _FAILED_COMMAND.match(message)
    if not found:
        return ""
    try:
        argv = [str(word) for word in ast.literal_eval(found[1])]
    except (SyntaxError, ValueError, TypeError, RecursionError):
        # With `shell=True`, it is not a list.
        return found[1]
    index = inline_script_index(argv)
    is_inline = index and index < len(argv) and basename(argv[0]) in SHELLS
    return f"set {' '.join(argv[1:index])}\n{argv[index]}" if index and is_inline else ""


def only_printed(family: Family, fault: Fault, output: str) -> Mishap | None:
    """Find the last words of a Python that is not watched, below a program that has failed."""
    deaths = [one for one in family.mishaps if one.is_death]
    if not deaths or any(one.error or not one.child or one.child.name for one in deaths):
        return None
    last = deaths[-1]
    assert last.child
    error = last_traceback(_printed(fault, output), last.time)
    return error and Mishap(last.child._replace(name="python"), error)


def _printed(fault: Fault, output: str) -> str:
    _, is_captured, captured = fault.details.partition(CAPTURED_HEADING)
    return captured if is_captured else output


def around(mishaps: Sequence[Mishap], family: Family) -> list[Mishap]:
    """Return the last of these, and what befell the processes that ran with it or below it."""
    if not mishaps or mishaps[-1].child is None:
        return list(mishaps[-1:])
    last = mishaps[-1]
    pid = mishaps[-1].child.pid
    below = [child for child in family.children if child.pid == pid or pid in child.ancestors]
    # A program that is not watched has no start of its own. A launcher's ranks tell it.
    failed = [child for child in below if child.name and not family.has_shell_gone_on(child)]
    began = max((child.started for child in failed), default=last.time)
    others = []
    for mishap in unexcused(family):
        child = mishap.child
        if child and mishap is not last and _over_at(child) >= began:
            is_of_this_task = mishap.is_death or mishap in mishaps or child.rank is not None
            if is_of_this_task:
                others.append(mishap)
    return sorted([*others, last], key=lambda mishap: mishap.time)


def _over_at(child: Child) -> float:
    return child.reaped or child.ended or float("inf")


def root_of(suspects: Sequence[Mishap], family: Family) -> Mishap | None:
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
        if not (has_failed_child and is_relay(mishap)):
            roots.append(mishap)
    rejoined = max((child.rejoined or 0 for child in family.children), default=0)
    # Elastic training starts a new world without the worker that it has lost.
    return min(roots, key=lambda one: (one.time < rejoined, not one.is_death), default=None)


def is_relay(mishap: Mishap) -> bool:
    """Say whether it may only pass on the status of a child."""
    if mishap.error is None:
        return True
    source = mishap.error.frames[0].source if mishap.error.frames else ""
    return Failure(mishap.error.message, source, mishap.guard).checks_status


def has_given_up(mishap: Mishap) -> bool:
    return mishap.error is not None and is_bystander(mishap.error.message)


def ranks_that_left(suspects: Sequence[Mishap], family: Family) -> list[int]:
    """If ranks only lost a peer, return those that ended well, unless it could be another."""
    of_ranks = [one for one in suspects if one.child and one.child.rank is not None]
    if not (of_ranks and of_ranks[0] is suspects[0] and all(map(has_given_up, of_ranks))):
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
