"""What the words of an error, and the line that raised it, say about other processes."""

import re

from harness.agent.node.children import GAVE_UP
from harness.diagnosis import diagnose_exception
from harness.util.text import first_line

# An error which says that some process has failed.
_REPORTS_A_FAILURE = re.compile(
    r"^[\w.]*(CalledProcessError|Process(Raised|Exited)Exception|ChildFailedError|BrokenProcessPool)"
    r"|exited (with|unexpectedly|prematurely)|non-?zero (exit|status)"
    r"|killed by signal|terminated with|\b(exit|return) ?(code|status)|mpirun failed",
    re.IGNORECASE,
)
_ASSERTION = re.compile(r"AssertionError|assert |Failed: DID NOT RAISE")
# A line of code that checks how a process ended.
_CHECKS_A_STATUS = re.compile(
    r"(return|exit|ret)_?(code|status)|\.(wait|poll)\(|\b(call|system|waitpid)\(", re.IGNORECASE
)
# What pytest and PyTorch's MultiProcessTestCase say of such a check.
_COMPARES_A_STATUS = re.compile(r"where .*\.(return|exit)_?code$|Expected exit code", re.MULTILINE)
# pytest shows the operands of an `and` as far as the one that was false.
_FIRST_OPERAND_HELD = re.compile(r"(AssertionError: )?assert \(-?\d+( [=!]= -?\d+)? and ")
# These names are a status only where it is compared with 0.
_MAY_BE_A_STATUS = re.compile(r"\b(rcs?|ret|status(es)?|codes?)\b(?![.\[(])")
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


def is_assertion(message: str) -> bool:
    return bool(_ASSERTION.match(message))


def checks_status(message: str, source: str) -> bool:
    if not is_assertion(message):
        return bool(_REPORTS_A_FAILURE.search(first_line(message)))
    # What follows a comma may quote a status in a message, and check something else.
    condition = re.split(r""",\s*(?:msg=)?f?["']""", source)[0]
    if _FIRST_OPERAND_HELD.match(message) and " and " in condition:
        condition = condition.partition(" and ")[2]
    elif _COMPARES_A_STATUS.search(message):
        return True
    if _CHECKS_A_STATUS.search(condition):
        return True
    return bool(_MAY_BE_A_STATUS.search(condition) and _WANTS_ZERO.search(condition))


def insists_on_success(message: str, source: str) -> bool:
    """Say whether the failure proves that some process had a bad status."""
    if is_assertion(message) and not _WANTS_ZERO.search(source):
        return False
    is_vague = is_assertion(message) and not _CHECKS_A_STATUS.search(source)
    return checks_status(message, source) and not is_vague and not gave_up(message, source)


def gave_up(message: str, source: str) -> bool:
    headline = first_line(message)
    if not is_assertion(message):
        return bool(GAVE_UP.search(headline))
    if checks_status(message, source):
        return bool(GAVE_UP.search(headline) or _WAS_STOPPED.search(headline))
    return "is_alive" in source


def may_mean_a_child(message: str, source: str) -> bool:
    if is_assertion(message):
        return False
    names_one = _SAYS_ONE_FAILED.search(first_line(message)) or _CHECKS_A_STATUS.search(source)
    return bool(names_one) or is_bystander(message)


def is_bystander(message: str) -> bool:
    """Say whether an error only tells of a peer that was lost, or that did not come."""
    if _LOST_OTHER_END.match(message) or re.match(r"\w*Timeout\w*\b|Empty\b", message):
        return True
    cause = diagnose_exception(message, "", "")
    return (cause.follow_on and not _REPORTS_A_FAILURE.match(message)) or cause.category == "stall"
