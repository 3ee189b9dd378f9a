"""What the words of an error, and the line that raised it, say about other processes."""

import re
from dataclasses import dataclass

from harness.agent.node.children import GAVE_UP
from harness.diagnosis import diagnose_exception
from harness.util.text import first_line

_PROCESS_ERROR = (
    "(CalledProcessError|Process(Raised|Exited)Exception|ChildFailedError|BrokenProcessPool)"
)
# An error which says that some process has failed.
_REPORTS_A_FAILURE = re.compile(
    rf"^[\w.]*{_PROCESS_ERROR}"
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
_GUARDS_A_STATUS = re.compile(rf"^(rc|ret|status|code)( != 0)?$|\b{_PROCESS_ERROR}")
_WANTS_ZERO = re.compile(r"== \[?0\b(?!\.)|\b0 ==|Equal\((0,|.*, \[?0\b(?!\.))|assert not ")
_SEARCHES_TEXT = re.compile(r"\bin\b|(In|Regex|search|match|swith|find|count)\(")
_WAITS_FOR_A_CHILD = re.compile(r"is_alive|\.poll\(|TimeoutExpired|\bEmpty\b")
_NUMBER_FOUND = re.compile(r"(?:AssertionError: )?(?:assert )?(-?\d+) [=!]= 0$")
# What a process raises when the other end has gone.
_LOST_OTHER_END = re.compile(
    r"^(EOFError|Broken(Pipe|Barrier)Error|Connection(Reset|Refused)Error|HorovodInternalError)"
)
# A test's own words for a child's failure.
_SAYS_ONE_FAILED = re.compile(
    r"\b(worker|process|child|rank|script|command|job|server).{0,30}"
    r"\b(failed|died|crashed|(did not|didn't|never) (start|c[oa]me up|bec[oa]me ready))",
    re.IGNORECASE,
)
_EXITS_WITH_A_NUMBER = re.compile(r"(sys\.|os\._)?exit\(\d+\)")
_NAMES_AN_OUTCOME = re.compile(r"fail|error|succe|\bok\b|\b(rc|ret|status|code)", re.IGNORECASE)
# The status of a child that the test has stopped itself.
_WAS_STOPPED = re.compile(r"-(9|15)\b")


@dataclass(frozen=True)
class Failure:
    """An error's message, the line that raised it, and the `if` or `except` that led there."""

    message: str
    source: str
    guard: str = ""

    @property
    def is_assertion(self) -> bool:
        return bool(_ASSERTION.match(self.message))

    @property
    def checks_status(self) -> bool:
        if _CHECKS_A_STATUS.search(self.guard) or _GUARDS_A_STATUS.search(self.guard):
            return True
        if not self.is_assertion:
            return bool(_REPORTS_A_FAILURE.search(first_line(self.message)))
        # What follows a comma may quote a status in a message, and check something else.
        condition = re.split(r""",\s*(?:msg=)?f?["']""", self.source)[0]
        if _FIRST_OPERAND_HELD.match(self.message) and " and " in condition:
            condition = condition.partition(" and ")[2]
        elif _COMPARES_A_STATUS.search(self.message):
            return True
        if _CHECKS_A_STATUS.search(condition):
            return True
        return bool(_MAY_BE_A_STATUS.search(condition) and _WANTS_ZERO.search(condition))

    @property
    def may_pass_on_an_error(self) -> bool:
        """An assertion that searches some output may quote an error that it expects."""
        if self.checks_status or not self.is_assertion:
            return True
        is_its_message = self.message.startswith("AssertionError: Traceback")
        return is_its_message and not _SEARCHES_TEXT.search(self.source)

    @property
    def insists_on_success(self) -> bool:
        """Say whether it proves that some process had a bad status."""
        # An `if` may as well have wanted a failure.
        if not self.checks_status or self.gave_up or self.guard:
            return False
        if not self.is_assertion:
            return True
        return bool(_WANTS_ZERO.search(self.source) and _CHECKS_A_STATUS.search(self.source))

    @property
    def gave_up(self) -> bool:
        headline = first_line(self.message)
        if GAVE_UP.search(self.guard):
            return True
        if not self.is_assertion:
            return bool(GAVE_UP.search(headline))
        if self.checks_status:
            return bool(GAVE_UP.search(headline) or _WAS_STOPPED.search(headline))
        return "is_alive" in self.source

    @property
    def has_waited_for_a_child(self) -> bool:
        """A time limit on anything else, such as a download, says nothing about a child."""
        if self.is_assertion or _WAITS_FOR_A_CHILD.search(self.guard):
            return True
        return not self.gave_up

    @property
    def may_mean_a_child(self) -> bool:
        if self.is_assertion:
            return False
        waits_for_one = bool(_CHECKS_A_STATUS.search(self.source))
        return self.says_one_failed or waits_for_one or is_bystander(self.message)

    @property
    def says_one_failed(self) -> bool:
        return bool(_SAYS_ONE_FAILED.search(first_line(self.message)))

    def may_be_about(self, status: int | None) -> bool:
        """In `assert code == 0`, the number that was found has to be a process's status."""
        found = _NUMBER_FOUND.match(first_line(self.message))
        if not found or not status or status < 0:
            return True
        # `os.system` and `os.wait` shift it.
        return int(found[1]) in (status, status << 8)


def is_own_exit(source: str, guard: str) -> bool:
    """Say whether a line of code exits for a reason of its own, and not for a child's failure."""
    has_a_sign = Failure("", "", guard).checks_status or _NAMES_AN_OUTCOME.search(guard)
    return bool(_EXITS_WITH_A_NUMBER.match(source)) and not has_a_sign


def is_bystander(message: str) -> bool:
    """Say whether an error only tells of a peer that was lost, or that did not come."""
    if _LOST_OTHER_END.match(message) or re.match(r"\w*Timeout\w*\b|Empty\b", message):
        return True
    cause = diagnose_exception(message, "", "")
    return (cause.follow_on and not _REPORTS_A_FAILURE.match(message)) or cause.category == "stall"
