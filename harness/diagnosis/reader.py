"""Reads one rank's lines, in which an error may span many."""

import re
from collections.abc import Callable

from harness.diagnosis.findings import Finding
from harness.diagnosis.lines import (
    ANY_EXCEPTION,
    EXCEPTION,
    FILLER,
    FRAME,
    SOURCE_CODE,
    WRAPPER,
    exception_finding,
    line_finding,
    native_finding,
)

_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = ("Exception ignored in", "Error in atexit", "--- Logging error")
# CMake and uv say what is wrong on the next line.
_UNFINISHED = (":", "resolving dependencies")
_PYTEST_FAILURE = re.compile(r"_{3,} .+ _{3,}$")
_PYTEST_SECTION = re.compile(r"={3,}|-{3,} Captured")
_PYTEST_ERROR = re.compile(r" ?E(?: {2,}|$)")
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+.*? - (.+)")
_RETRIED = re.compile(r"\b([Rr]etrying|will retry|[Tt]rying again)\b")
_MISSING_RANK = re.compile(r"^(\d+)!?: \[|\[missing ranks: (\d+)")
_STRENGTH = {"follow-on": 0, "exception": 1, "warning": 2, "symptom": 2, "cause": 3}
_MAX_LINES_OF_ONE_ERROR = 400

# Takes the next line, and says whether it was part of the error.
_Sequel = Callable[[str], bool]


class RankReader:
    def __init__(self, rank: int | None, report: Callable[[Finding], None]) -> None:
        self._rank, self._report = rank, report
        self._sequel: _Sequel | None = None
        self._lines_left = 0
        self._last_exception: Finding | None = None
        self._context = ""
        self._in_traceback = self._after_frame = self._in_pytest_failure = False
        self._is_chained = self._is_ignored = self._after_pytest_error = False

    @property
    def is_mid_error(self) -> bool:
        return self._lines_left > 0

    def read(self, line: str) -> None:
        self._lines_left -= 1
        if self._lines_left <= 0:
            self._sequel, self._in_traceback, self._in_pytest_failure = None, False, False
        if marked := _PYTEST_ERROR.match(line):
            self._read_pytest_error(line[marked.end() :].strip())
            return
        self._after_pytest_error = False
        if not (self._read_structure(line) or (self._sequel and self._sequel(line.strip()))):
            self._read_content(line)

    def read_message(self, message: str, context: str) -> None:
        """Read the text of what is known to be one exception."""
        self._context = context
        self._lines_left = _MAX_LINES_OF_ONE_ERROR
        for line in message.splitlines():
            if not self._read_structure(line):
                self._read_pytest_error(line.strip().removeprefix("Caused by "))

    def _read_structure(self, line: str) -> bool:
        text = line.strip()
        after_frame, self._after_frame = self._after_frame, False
        if frame := FRAME.match(line):
            self._context, self._after_frame = frame["file"] or frame["short"], True
        elif text.endswith("Traceback (most recent call last):") and not EXCEPTION.match(text):
            self._in_traceback, self._in_pytest_failure, self._sequel = True, False, None
            self._listen()
        elif text.startswith(_CHAIN):
            self._is_chained = True
        elif text.startswith(_IGNORED):
            self._is_ignored = True
        elif _PYTEST_FAILURE.match(text):
            self._in_pytest_failure, self._sequel = True, None
            self._listen()
        else:
            # A line of source code follows its frame, and may quote any message.
            return after_frame and line.startswith("    ") and not EXCEPTION.fullmatch(text)
        return True

    def _read_pytest_error(self, text: str) -> None:
        is_first, self._after_pytest_error = not self._after_pytest_error, True
        if self._sequel and self._sequel(text):
            return
        self._is_chained |= not is_first
        if found := (ANY_EXCEPTION if is_first else EXCEPTION).fullmatch(text):
            self._read_exception(found, is_first)
        elif is_first:
            self._add_exception(exception_finding(self._rank, text, self._context))
        elif (finding := line_finding(self._rank, text)) and finding.role == "cause":
            self._add_exception(finding)
        self._is_chained = False

    def _read_content(self, line: str) -> None:
        text = line.strip()
        if self._in_pytest_failure:
            self._in_pytest_failure = not _PYTEST_SECTION.match(text)
        elif not self._in_traceback and _RETRIED.search(text):
            return
        elif summary := _PYTEST_SUMMARY.match(text):
            self._report(exception_finding(self._rank, summary[1], ""))
        elif found := self._match_exception(line):
            self._read_exception(found)
        elif "terminate called after throwing" in text:
            self._await(self._add(native_finding(self._rank, text)), self._what_was_thrown)
        elif not SOURCE_CODE.match(line) and (finding := line_finding(self._rank, line)):
            self._report(finding)
            if finding.signature.category == "stall":
                self._await(finding, self._missing_rank)
            elif finding.signature.category == "build" and text.endswith(_UNFINISHED):
                self._await(finding, self._rest_of_sentence)

    def _match_exception(self, line: str) -> re.Match[str] | None:
        if not self._in_traceback:
            found = EXCEPTION.fullmatch(line.strip())
            # Alone, "Error: ..." is anyone's message.
            return found if found and found["colon"] and found["type"] != "Error" else None
        found = ANY_EXCEPTION.fullmatch(line.strip())
        is_name = found and (EXCEPTION.match(found[0]) or found["type"][0].isupper())
        return found if is_name and found and not found["type"].isupper() else None

    def _read_exception(self, found: re.Match[str], may_replace: bool = True) -> None:
        self._in_traceback = False
        if self._is_ignored:
            self._is_ignored = False
            return
        kind, message = found["type"], (found["message"] or "").strip()
        text = f"{kind}: {message}" if message else kind
        finding = exception_finding(self._rank, text, self._context)
        if may_replace or finding.role != "exception":
            finding = self._add_exception(finding)
            if finding.text == text and found["colon"] and WRAPPER.search(message):
                self._await(finding, self._wrapped_message)

    def _add_exception(self, finding: Finding) -> Finding:
        """Of a chain of exceptions, keep the last of those that tell the most."""
        earlier, is_chained, self._is_chained = self._last_exception, self._is_chained, False
        if not (is_chained and earlier):
            self._last_exception = self._add(finding)
            return finding
        if _STRENGTH[finding.role] >= _STRENGTH[earlier.role]:
            _overwrite(earlier, finding)
        return earlier

    def _wrapped_message(self, finding: Finding, text: str) -> bool:
        self._context += f" {finding.text[:200]}" if "calling" in finding.text else ""
        if FILLER.match(text) or WRAPPER.search(text):
            self._context += f" {text[:200]}" if "calling" in text else ""
            return False
        if not text.startswith("---"):
            kind = finding.text.partition(":")[0]
            text = text if EXCEPTION.match(text) else f"{kind}: {text}"
            _overwrite(finding, exception_finding(self._rank, text, self._context))
        return True

    def _what_was_thrown(self, finding: Finding, text: str) -> bool:
        if is_what := text.startswith("what():"):
            _overwrite(finding, native_finding(self._rank, text.removeprefix("what():").strip()))
        return is_what

    def _missing_rank(self, finding: Finding, text: str) -> bool:
        if missing := _MISSING_RANK.search(text):
            finding.blames = int(missing[1] or missing[2])
        return bool(missing)

    def _rest_of_sentence(self, finding: Finding, text: str) -> bool:
        if text:
            finding.text = f"{finding.text} {text}"
        return bool(text)

    def _await(self, finding: Finding, complete: Callable[[Finding, str], bool]) -> None:
        def sequel(text: str) -> bool:
            if is_complete := complete(finding, text):
                self._sequel = None
            return is_complete or complete == self._wrapped_message

        self._sequel = sequel
        self._listen()

    def _listen(self) -> None:
        self._lines_left = _MAX_LINES_OF_ONE_ERROR

    def _add(self, finding: Finding) -> Finding:
        self._report(finding)
        return finding


def _overwrite(finding: Finding, other: Finding) -> None:
    """Change what a finding says, and keep its place in the log."""
    finding.text, finding.signature, finding.role = other.text, other.signature, other.role
