"""Whether a <testcase> passed and why not, in the ways that each tool has of saying so."""

import re
from dataclasses import replace
from functools import lru_cache
from xml.etree.ElementTree import Element

from harness.diagnosis import cause_of, diagnose_exception, diagnose_exit
from harness.junit.fingerprint import fingerprint
from harness.results.outcomes import Cause, LaterFault, Run
from harness.util.text import abridged
from harness.verdicts.attempt.recorder import MAX_FAULTS, TOO_MANY_FAULTS

# Of two states of one test, the higher counts.
SKIPPED, PASSED, FAILED, ERRORED = range(4)

# The values of `status` and `result`. Any other is an error, such as Bazel's "interrupted".
_STATE_OF_WORD = {
    **dict.fromkeys(["disabled", "filtered", "ignored", "notrun", "pending"], SKIPPED),
    **dict.fromkeys(["skip", "skipped", "suppressed"], SKIPPED),
    **dict.fromkeys(["completed", "ok", "pass", "passed", "run", "success"], PASSED),
    **dict.fromkeys(["fail", "failed", "failure"], FAILED),
    **dict.fromkeys(["cancelled", "error", "interrupted", "timeout"], ERRORED),
}
# Surefire's reruns are those of a test that never passed.
_FAILURE_TAGS = {"failure", "failed", "error", "aborted", "rerunfailure", "rerunerror"}
# CTest writes <skipped> for whatever it did not run. That fails its run, unless the test asked
# to be skipped.
_CTEST_ASKED = ("SKIP_RETURN_CODE", "SKIP_REGULAR_EXPRESSION_MATCHED", "Disabled")
_CTEST_COULD_NOT = (
    "Unable to find executable",
    "Required Files Missing",
    "Fixture dependency failed",
    "Failed to change working directory",
    "Missing Configuration",
)
# Catch2 writes this beside the failure of a test that is tagged [!mayfail] or [!shouldfail].
_CATCH2_EXPECTED = "TEST_CASE tagged with !mayfail"

_TEXT_LIMIT = 12_000
_GOOGLETEST_PLACE = re.compile(r"\A(unknown file|.+:\d+)\n")
_CATCH2_HEADING = re.compile(r"\A(FAILED:|SKIPPED)\n")
_CATCH2_SIGNAL = re.compile(r"SIG(ABRT|FPE|ILL|SEGV) - ")
_JAVA_CLASS = re.compile(r"([a-z]\w*\.)+[A-Z][\w$]*")
# CTest and Bazel run a whole program as one test, and know only how it ended.
_ENDINGS = {
    "stall": re.compile(r"Timeout|Timed out|exited with error code 142"),
    "crash": re.compile(
        r"SEGFAULT|ILLEGAL|NUMERICAL|Subprocess aborted|exited with error code (132|134|136|139)"
    ),
    "user-code": re.compile(r"Failed|Subprocess killed|exited with error code \d+|Its status .*"),
}
_ADVICE = {
    "stall": "The test ran past its time limit. Read the end of its output.",
    "user-code": "The test's program failed. Read the end of its output.",
}
_NOT_STARTED_ADVICE = "CTest could not start this test. Build or supply what it names."
_NO_RESULT_ADVICE = "The file does not say why. Read the log of the step that wrote it."


def state_of(case: Element) -> int:
    skip = None
    if len(case):
        skip = case.find("skipped")
        if skip is not None and skip.get("message") == _CATCH2_EXPECTED:
            return SKIPPED
        if case.find("error") is not None:
            return ERRORED
        for child in case:
            if _is_failure_tag(child.tag):
                return FAILED
    if case.get("status") or case.get("result"):
        return _state_in_attributes(case, has_skip=skip is not None)
    return PASSED if skip is None else SKIPPED


@lru_cache(maxsize=64)
def _is_failure_tag(tag: str) -> bool:
    without_namespace = tag.rpartition("}")[2]
    return without_namespace.lower() in _FAILURE_TAGS


def _state_in_attributes(case: Element, has_skip: bool) -> int:
    if _why_not_started(case):
        return ERRORED
    if_unknown = SKIPPED if has_skip else ERRORED
    states = [_STATE_OF_WORD.get(word.lower(), if_unknown) for word in _status_of(case).values()]
    if max(states) > PASSED:
        return max(states)
    return SKIPPED if has_skip else min(states)


def _why_not_started(case: Element) -> str | None:
    """Return CTest's reason, if this is a test that it meant to run and could not."""
    skip = case.find("skipped")
    if skip is None or case.get("status") != "notrun":
        return None
    reason = skip.get("message", "")
    is_ctest = case.get("name") == case.get("classname") and not case.get("result")
    if reason.startswith(_CTEST_COULD_NOT) or (is_ctest and not reason.startswith(_CTEST_ASKED)):
        return reason or None
    return None


def _describe_status(case: Element) -> str:
    """Put `status` and `result` into words, for a case that has no message."""
    status = _status_of(case)
    if not status:
        return ""
    description = "Its " + ", and its ".join(f"{key} is {word}" for key, word in status.items())
    for word in status.values():
        if word.lower() not in _STATE_OF_WORD:
            return f"{description}. '{word}' is not known to mean a pass"
    return description


def failed_tries(case: Element) -> list[Element]:
    """List the failures that Surefire, or the harness, retried until the test passed."""
    return [child for child in case if child.tag in ("flakyFailure", "flakyError")]


def _status_of(case: Element) -> dict[str, str]:
    return {key: case.attrib[key] for key in ("status", "result") if case.get(key)}


def skip_reason(case: Element) -> str:
    return _message(case.find("skipped"), case) or "skipped"


def with_fault(run: Run, case: Element, faults: list[Element], output: str) -> Run:
    """Add the message, details and cause of a case's <failure> or like elements, if it has any."""
    output = abridged(output, _TEXT_LIMIT)
    texts = [_text_of(fault) for fault in faults]
    details = abridged("\n".join(text for text in texts if text), _TEXT_LIMIT)
    if not faults and (reason := _why_not_started(case)):
        message = f"Not run: {output.strip() or reason}"
        cause = cause_of("build", message, _NOT_STARTED_ADVICE)
    elif not faults and run.outcome == "error":
        message = _describe_status(case)
        cause = cause_of("harness", message, _NO_RESULT_ADVICE)
    else:
        first_fault = faults[0] if faults else None
        message = _message(first_fault, case) or run.outcome
        cause = _cause(message, abridged("".join(texts[:1]), _TEXT_LIMIT), output)
        run = replace(run, later_faults=_later_faults(run, case, faults, output))
    cause = replace(cause, rank=run.rank)
    return replace(run, message=message, details=details, output=output, cause=cause)


def _later_faults(
    run: Run, case: Element, faults: list[Element], output: str
) -> tuple[LaterFault, ...]:
    """GoogleTest writes a <failure> for each failed check, and each has to be excused."""
    distinct = dict.fromkeys((_message(fault, case), _text_of(fault)) for fault in faults)
    later = []
    for message, text in list(distinct)[1:MAX_FAULTS]:
        cause = _cause(message or run.outcome, abridged(text, _TEXT_LIMIT), output)
        later.append(LaterFault(message or run.outcome, replace(cause, rank=run.rank)))
    if len(distinct) > MAX_FAULTS:
        later.append(LaterFault(TOO_MANY_FAULTS, cause_of("harness", TOO_MANY_FAULTS)))
    return tuple(later)


def output_of(element: Element) -> str:
    return "".join(element.findtext(stream) or "" for stream in ("system-out", "system-err"))


def _cause(message: str, details: str, output: str) -> Cause:
    for category, ending in _ENDINGS.items():
        if not details and ending.fullmatch(message):
            # A program that timed out survived every error that it printed.
            printed = "" if category == "stall" else output
            cause = diagnose_exit(message, printed, category, _ADVICE.get(category))
            return replace(cause, origin=fingerprint(printed))
    if _CATCH2_SIGNAL.match(message):
        return diagnose_exit(message, output, "crash")
    cause = diagnose_exception(message, details, output)
    # A message that is taken from the text says what failed. A label such as "Failed" does not.
    words = message.split()
    if len(words) > 1 and " ".join(words[1:]) in " ".join(details.split()):
        return cause
    return replace(cause, origin=fingerprint(details, with_first_line=True))


def _text_of(result: Element) -> str:
    return result.findtext("stackTrace") or result.text or ""


def _message(result: Element | None, case: Element) -> str:
    """Word a <failure>, <skipped> or the like, so that its first line can stand alone."""
    if result is None:
        return abridged(_describe_status(case), _TEXT_LIMIT)
    text = _text_of(result).strip()
    kind = result.get("type", "")
    message = result.get("message", "").strip()
    if _CATCH2_HEADING.match(text):
        message = " ".join(_CATCH2_HEADING.sub("", text).split())
    elif case.get("status") and _GOOGLETEST_PLACE.match(message):
        place, _, rest = message.partition("\n")
        words = rest.split()
        if place != "unknown file":
            words.insert(0, f"{place}:")
        message = " ".join(words)
    elif message and text.startswith(f"{kind}: ") and _JAVA_CLASS.fullmatch(kind):
        message = f"{kind}: {message}"
    return abridged(message or text or _describe_status(case), _TEXT_LIMIT)
