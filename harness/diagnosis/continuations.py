"""Complete an error whose first line is not all of it.

Each kind of error has a generator, a `Continuation`. `RankReader` starts it with `next`, and then
sends it each line that follows. It yields, or at last returns, whether that line was part of the
error, and changes the error's `Finding` in place.
"""

import re
from collections.abc import Callable, Generator

from harness.diagnosis.findings import (
    ASSERTION,
    EXCEPTION,
    FILLER,
    GPU_CATEGORIES,
    MAX_ERROR_LENGTH,
    WRAPPER,
    Finding,
    exception_finding,
    is_log_record,
    missing_brackets,
    native_finding,
    refusal_finding,
    with_closed_brackets,
)
from harness.diagnosis.signatures import match

Continuation = Generator[bool, str, bool]

_MISSING_RANK = re.compile(r"^(\d{1,6})!?: \[|\[missing ranks: (\d{1,6})")
_SIGNALLED_RANK = re.compile(r"process rank (\d{1,6}) .* exited on signal \d")
_STACK_FOLLOWS = ", error stack:"
_ERROR_STACK = re.compile(r"\w+ ?\(\d+\)\.*:(.*)|\(unknown\)\(\)\.*:(.*)")
_RULE = re.compile(r"[-=*_]{5,}")
_ENDS_THE_JOB = re.compile(
    r"^(?!WARNING).*(?:Aborting\.$|will (?:now |therefore )?(?:abort|terminate)|cannot continue)"
)
_MAX_BOX_LINES = 40
_MAX_CONTINUATIONS = 12
_MAX_ADDED_LINES = 4

# pytest puts a comparison's diff in the middle of the expression, which goes on after it.
_REST_OF_EXPRESSION = re.compile(r" (?:and|or) (?!.*\.$).*")
_BREAKS_OFF = re.compile(r".{50,400} [a-z]+")
_ENDS_A_SENTENCE = re.compile(r"[a-z]+ [^\d:]*?\.(?: |$)")


def continuation_of_exception(finding: Finding, context: str) -> Continuation:
    if _STACK_FOLLOWS in finding.text:
        return (yield from _error_stack(finding))
    text, was_added = yield from _read_continuation_lines(finding)
    if not was_added and finding.role == "exception" and not is_log_record(text):
        # A wrapper of a GPU library's error often quotes it on the next line.
        quoted = exception_finding(finding.rank, text, context)
        is_a_new_error = EXCEPTION.match(text) or quoted.signature.fatal
        if quoted.signature.category in GPU_CATEGORIES and not is_a_new_error:
            finding.restate(quoted)
            return True
    return was_added


def continuation_of_line(finding: Finding) -> Continuation | None:
    if finding.signature.name == "horovod-stall" and finding.blames is None:
        return _missing_rank(finding)
    if finding.signature.name == "open-mpi-signal":
        return _wrapped_signal(finding)
    if _STACK_FOLLOWS in finding.text:
        return _error_stack(finding)
    if finding.signature.wrapped or (finding.text.endswith(":") and finding.role != "follow-on"):
        return _read_paragraph(finding)
    return None


def wrapped_message(finding: Finding, context: str) -> Continuation:
    """Find the real message, which TensorFlow and Keras put below where it came from."""
    context += _named_layer(finding.text)
    text = yield False
    while FILLER.match(text) or WRAPPER.search(text):
        context += _named_layer(text)
        text = yield True
    if _RULE.match(text):
        return True
    if not EXCEPTION.match(text):
        kind = finding.text.partition(":")[0]
        text = f"{kind}: {text}"
    finding.restate(exception_finding(finding.rank, text, context))
    if not _is_unfinished(text):
        return True
    _, was_added = yield from _read_continuation_lines(finding, took_last_line=True)
    return was_added


def _named_layer(text: str) -> str:
    """Keep Keras's "Exception encountered when calling layer ..." as context for signatures."""
    return f" {text[:200]}" if "calling" in text else ""


def boxed_message(rank: int | None, report: Callable[[Finding], None]) -> Continuation:
    """Report any message of Open MPI's that ends the job, by its first sentence."""
    lines: list[str] = []
    text = yield False
    while not _RULE.match(text):
        lines.append(text)
        if len(lines) > _MAX_BOX_LINES:
            return False
        text = yield False
    message = " ".join(line for line in lines if line)
    if _ENDS_THE_JOB.search(message):
        report(refusal_finding(rank, _first_sentence(message)))
    return True


def _read_continuation_lines(
    finding: Finding, took_last_line: bool = False
) -> Generator[bool, str, tuple[str, bool]]:
    """Add lines while the text is unfinished. Return the last line read, and if it was added."""
    text = yield took_last_line
    for _ in range(_MAX_CONTINUATIONS):
        if _starts_something_else(text):
            break
        if _is_cut_sentence(finding.text, text) and not match(text):
            finding.text = f"{finding.text} {_first_sentence(text)}"
            text = yield True
            continue
        if not _is_unfinished(finding.text):
            break
        if text:
            finding.text = _with_next_line(finding.text, text)
            if finding.role == "exception":
                finding.restate(exception_finding(finding.rank, finding.text, ""))
            if not _is_unfinished(finding.text):
                return text, True
        text = yield True
    return text, False


def _read_paragraph(finding: Finding) -> Continuation:
    """Undo a program's own line breaks, up to the end of the sentence."""
    text = yield False
    added = 0
    while added < _MAX_ADDED_LINES and not finding.text.endswith("."):
        ends_in_colon = finding.text.endswith(":")
        if _starts_something_else(text) or not (text or ends_in_colon):
            break
        if text:
            finding.text = f"{finding.text} {_first_sentence(text)}"
            added += 1
            if ends_in_colon and not text.endswith(":"):
                return True
        text = yield True
    return False


def _wrapped_signal(finding: Finding) -> Continuation:
    """Open MPI 5 breaks the line before it says which signal ended the rank."""
    next_line = yield False
    text = f"{finding.text} {next_line}"
    found = _SIGNALLED_RANK.search(text)
    if not found:
        return False
    finding.restate(native_finding(finding.rank, text))
    if finding.signature.name == "killed":
        finding.blames = int(found[1])
    return True


def _error_stack(finding: Finding) -> Continuation:
    """MPICH and Intel MPI list the calls that failed, and the last one says why."""
    head, _, rest = finding.text.partition(_STACK_FOLLOWS)
    # The stack is on this line if its line breaks were lost. Anything else is another rank's.
    if not _ERROR_STACK.search(rest):
        finding.text = head
    text = yield False
    while call := _ERROR_STACK.match(text):
        if why := (call[1] or call[2] or "").strip():
            finding.restate(native_finding(finding.rank, f"{head}: {why}"))
        text = yield True
    return False


def _missing_rank(finding: Finding) -> Continuation:
    """Horovod lists the missing ranks below its warning of a stall."""
    text = yield False
    while not (missing := _MISSING_RANK.search(text)):
        text = yield False
    finding.blames = int(missing[1] or missing[2])
    finding.text = f"{finding.text} Missing ranks: {text}"
    return True


def _starts_something_else(text: str) -> bool:
    return bool(_RULE.match(text) or is_log_record(text) or EXCEPTION.fullmatch(text))


def _is_unfinished(text: str) -> bool:
    if len(text) >= MAX_ERROR_LENGTH:
        return False
    return text.endswith((":", ",")) or bool(missing_brackets(text))


def _is_cut_sentence(text: str, line: str) -> bool:
    """Say whether a line ends the sentence that the text breaks off. One with digits is output."""
    return bool(_BREAKS_OFF.fullmatch(text) and _ENDS_A_SENTENCE.match(line))


def _first_sentence(line: str) -> str:
    sentence, stop, _ = line.partition(". ")
    return sentence + stop.strip()


def _with_next_line(text: str, line: str) -> str:
    """Add a message's next line. To an assertion, add only the rest of its expression."""
    if not (ASSERTION.match(text) and missing_brackets(text)):
        return f"{text} {line}"
    if rest := _REST_OF_EXPRESSION.search(line):
        return text + rest[0]
    ends_the_expression = line.endswith(")") and line.count(")") > line.count("(")
    return with_closed_brackets(text) if ends_the_expression else text
