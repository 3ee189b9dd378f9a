"""Read one rank's lines, in which an error may span many."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from harness.diagnosis.continuations import (
    Continuation,
    boxed_message,
    continuation_of_exception,
    continuation_of_line,
    wrapped_message,
)
from harness.diagnosis.findings import (
    ANY_EXCEPTION,
    BOX_EDGE,
    EXCEPTION,
    FRAME,
    GPU_CATEGORIES,
    SOURCE_CODE,
    WRAPPER,
    Finding,
    cut_traceback,
    exception_finding,
    line_finding,
    native_finding,
    quotes_its_operands,
)
from harness.diagnosis.wrappers import Wrapper

_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored ", "Error in atexit", "--- Logging error")
_GROUP_MARGIN = re.compile(r"^ {2,}[|+] ")
_PYTEST_FAILURE = re.compile(r"_{3,} .+ _{3,}$")
_PYTEST_SECTION = re.compile(r"={3,}|-{3,} Captured")
_PYTEST_ERROR = re.compile(r" ?E(?: {2,}|$)")
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+.*? - (.+)")
_RETRIED = re.compile(r"\b([Rr]etrying|will retry|[Tt]rying again)\b")
# The program says that it has caught the exception above. A native library's record does not count.
_GOES_ON = re.compile(
    r"(?i)(?!.*(?:\.(?:cpp|cc):\d|\b(?:not?|without|after|before|stop\w*)\b|error:))"
    r".*\b(?:retrying|will retry|trying again|falling back|continuing)"
)
# Other output that has the shape of an exception.
_LABEL = re.compile(r"(?:Killed|Aborted|Terminated|Epoch|Step|Iter\w*n|Loss|Rank|Warning|Note)\b")
_STRENGTH = {"follow-on": 0, "exception": 1, "warning": 2, "symptom": 2, "timeout": 2, "cause": 3}
_MAX_LINES_OF_ONE_ERROR = 400


class RankReader:
    """A state machine over the lines of one source, which calls `report` with each new finding.

    The scanner makes one for each source, calls `read` for each line, and then `finish`. For a
    test's exception, `read_message` is called instead, once. A reported finding may still change.
    """

    def __init__(self, rank: int | None, report: Callable[[Finding], None]) -> None:
        self._rank = rank
        self._report = report
        self._continuation: Continuation | None = None
        # How many more lines may belong to the current error.
        self._lines_left = 0
        self._last_exception: Finding | None = None
        # C++ exceptions whose message is still to come. Ranks without tags print theirs at once.
        self._thrown: deque[Finding] = deque(maxlen=_MAX_LINES_OF_ONE_ERROR)
        # The file of the last frame.
        self._context = ""
        # The block that the reader is in. The footer is torchrun's, and repeats an error.
        self._in_traceback = False
        self._in_pytest_failure = False
        self._in_group = False
        self._in_footer = False
        # What the last line was.
        self._after_frame = False
        self._after_stack = False
        self._after_exception = False
        self._after_pytest_error = False
        # The next exception continues the last one, or is one that Python ignores.
        self._is_chained = False
        self._is_ignored = False
        self._wrapper = Wrapper()

    @property
    def is_mid_error(self) -> bool:
        return self._lines_left > 0

    def read(self, line: str) -> None:
        self._lines_left -= 1
        if self._lines_left <= 0:
            self._continuation = None
            self._in_traceback = False
            self._in_pytest_failure = False
        if self._in_group:
            line = _GROUP_MARGIN.sub("", line)
        marked = _PYTEST_ERROR.match(line)
        self._wrapper.read(line[marked.end() if marked else 0 :].strip())
        if marked:
            self._read_pytest_error(line[marked.end() :].strip())
            return
        self._after_pytest_error = False
        if not (self._read_structure(line) or self._continues_an_error(line.strip())):
            self._read_content(line)
        if line.strip():
            self._after_stack = line[0].isspace() or self._after_frame

    def finish(self) -> None:
        if self._in_traceback and self._context and not self._is_ignored:
            cut = cut_traceback(self._rank, self._context)
            last = self._last_exception
            if self._is_chained and last and last.text == "Exception":
                # It only passes on the exception that is missing.
                last.restate(cut)
            else:
                self._report(cut)

    def read_message(self, message: str, context: str) -> None:
        """Read the text of what is known to be one exception."""
        self._context = context
        self._lines_left = _MAX_LINES_OF_ONE_ERROR
        for line in message.splitlines():
            self._wrapper.read(line.strip())
            if not self._read_structure(line):
                self._read_pytest_error(line.strip().removeprefix("Caused by "))

    def _read_structure(self, line: str) -> bool:
        """Read a line that only frames an error, such as a traceback's. Return False for others."""
        text = line.strip()
        after_frame = self._after_frame
        self._after_frame = False
        if frame := FRAME.match(line):
            self._context = frame["file"] or frame["short"]
            self._after_frame = True
        elif text.endswith("Traceback (most recent call last):") and not EXCEPTION.match(text):
            self._in_traceback = True
            self._in_pytest_failure = False
            self._continuation = None
            self._in_footer = text.startswith("traceback :")
            self._in_group |= "Exception Group" in text
            self._expect_more_lines()
        elif text.startswith(_CHAIN) or text.endswith("terminated with the following error:"):
            self._is_chained = True
        elif text.startswith(_IGNORED):
            self._is_ignored = True
        elif _PYTEST_FAILURE.match(text):
            self._in_pytest_failure = True
            self._wrapper = Wrapper()
            self._continuation = None
            self._expect_more_lines()
        else:
            # A line of source code follows its frame, and may quote any message.
            return after_frame and line.startswith("    ") and not EXCEPTION.fullmatch(text)
        return True

    def _read_pytest_error(self, text: str) -> None:
        is_first = not self._after_pytest_error
        self._after_pytest_error = True
        if self._continues_an_error(text):
            return
        self._is_chained |= not is_first
        found = EXCEPTION.fullmatch(text)
        if is_first:
            found = ANY_EXCEPTION.fullmatch(text) or found
        if found:
            self._read_exception(found, may_replace=is_first or self._wrapper.is_open)
        elif is_first:
            raised = self._add_exception(exception_finding(self._rank, text, self._context))
            self._start_continuation(continuation_of_exception(raised, self._context))
        elif (finding := line_finding(self._rank, text)) and self._tells_more(finding):
            self._add_exception(finding)
        self._is_chained = False

    def _tells_more(self, finding: Finding) -> bool:
        """Say whether a later line of an exception's message explains more than its first."""
        last = self._last_exception
        if last and quotes_its_operands(last.text):
            return False
        if finding.role == "cause":
            return True
        is_gpu_symptom = finding.role == "symptom" and finding.signature.category in GPU_CATEGORIES
        return is_gpu_symptom and not (last and last.role == "symptom")

    def _read_content(self, line: str) -> None:
        text = line.strip()
        after_exception = self._after_exception
        self._after_exception = False
        if after_exception and self._last_exception and _GOES_ON.match(text):
            self._last_exception.excused = True
            self._last_exception.suspect = True
        elif self._in_pytest_failure:
            self._in_pytest_failure = not _PYTEST_SECTION.match(text)
        elif not self._in_traceback and _RETRIED.search(text):
            return
        elif summary := _PYTEST_SUMMARY.match(text):
            self._report(replace(exception_finding(self._rank, summary[1], ""), is_repeat=True))
        elif found := self._match_exception(line):
            self._read_exception(found)
        elif not SOURCE_CODE.match(line):
            self._read_native(text)

    def _read_native(self, text: str) -> None:
        """Read a line that is not Python's: a library's, a launcher's or a shell's."""
        if text == BOX_EDGE:
            self._start_continuation(boxed_message(self._rank, self._report))
        elif "terminate called after throwing" in text:
            self._thrown.append(native_finding(self._rank, text))
            self._report(self._thrown[-1])
            self._expect_more_lines()
        elif text.startswith("what():"):
            self._read_what_was_thrown(text.removeprefix("what():").strip())
        elif finding := line_finding(self._rank, text):
            self._report(finding)
            if continuation := continuation_of_line(finding):
                self._start_continuation(continuation)

    def _read_what_was_thrown(self, text: str) -> None:
        finding = native_finding(self._rank, text)
        if self._thrown:
            self._thrown.popleft().restate(finding)
        else:
            self._report(finding)

    def _match_exception(self, line: str) -> re.Match[str] | None:
        if not self._in_traceback:
            found = EXCEPTION.fullmatch(line.strip())
            # Alone, "Error: ..." is anyone's message.
            if found and found["colon"] and found["type"] != "Error":
                return found
            return None
        found = ANY_EXCEPTION.fullmatch(line.strip()) or EXCEPTION.fullmatch(line.strip())
        if not found or found["type"].isupper() or found["type"] in ("File", "Traceback"):
            return None
        # Other ranks' lines may fall into a traceback, so an odd name must directly end one.
        is_odd_name = (
            self._after_stack and found["type"][0].isupper() and not _LABEL.match(found[0])
        )
        return found if is_odd_name or EXCEPTION.match(found[0]) else None

    def _read_exception(self, found: re.Match[str], may_replace: bool = True) -> None:
        self._in_traceback = False
        if self._is_ignored:
            self._is_ignored = False
            return
        kind = found["type"]
        message = (found["message"] or "").strip()
        text = f"{kind}: {message}" if message else kind
        finding = exception_finding(self._rank, text, self._context)
        finding.is_repeat = self._in_footer
        if may_replace or finding.role != "exception":
            self._after_exception = finding.role in ("exception", "cause")
            finding = self._add_exception(finding)
            self._wrapper.open(finding, text)
            if finding.text == text and found["colon"]:
                if WRAPPER.search(message) and finding.role != "follow-on":
                    self._start_continuation(wrapped_message(finding, self._context))
                else:
                    self._start_continuation(continuation_of_exception(finding, self._context))

    def _add_exception(self, finding: Finding) -> Finding:
        """Of a chain of exceptions, keep the last of those that tell the most."""
        earlier = self._last_exception
        is_chained = self._is_chained or self._wrapper.is_open
        self._wrapper = Wrapper()
        self._is_chained = False
        if not (is_chained and earlier):
            self._last_exception = finding
            self._report(finding)
            return finding
        # What fails while Ctrl-C is handled is no cause.
        if _STRENGTH[finding.role] >= _STRENGTH[earlier.role] and not earlier.is_interruption:
            earlier.restate(finding)
        return earlier

    def _start_continuation(self, continuation: Continuation) -> None:
        next(continuation)
        self._continuation = continuation
        self._expect_more_lines()

    def _continues_an_error(self, text: str) -> bool:
        if self._continuation is None or self._wrapper.is_open:
            self._continuation = None
            return False
        try:
            return self._continuation.send(text)
        except StopIteration as end:
            self._continuation = None
            return bool(end.value)

    def _expect_more_lines(self) -> None:
        self._lines_left = _MAX_LINES_OF_ONE_ERROR
