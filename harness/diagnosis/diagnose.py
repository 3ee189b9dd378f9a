"""Diagnose a whole log, or one process's failure together with its output."""

from collections.abc import Mapping
from dataclasses import replace
from io import BufferedIOBase, BytesIO
from typing import IO

from harness.diagnosis.blame import choose_root
from harness.diagnosis.findings import FRAME, MAX_ERROR_LENGTH, Finding, exception_finding
from harness.diagnosis.reader import RankReader
from harness.diagnosis.scanner import scan
from harness.diagnosis.signatures import advice_for, fitted_advice
from harness.results.outcomes import Cause, Test
from harness.util.text import first_line


def diagnose_log(file: BufferedIOBase | IO[bytes]) -> Cause:
    scanner = scan(file)
    if cause := scanner.cause():
        return cause
    advice = advice_for("none") if scanner.has_read_text else "The log is empty."
    return Cause("none", None, None, advice)


def cause_of(category: str, message: str, advice: str | None = None) -> Cause:
    error = first_line(message, MAX_ERROR_LENGTH)
    return Cause(category, None, error, advice or advice_for(category))


def diagnose_exception(message: str, traceback: str, output: str) -> Cause:
    """Find the cause of an exception.

    A test may print and survive any error, so its output only serves to explain a symptom.
    """
    last_file = ""
    for line in traceback.splitlines():
        if frame := FRAME.match(line):
            last_file = frame["file"] or frame["short"]
    findings: list[Finding] = []
    RankReader(None, findings.append).read_message(message, last_file)
    raised = findings[0] if findings else exception_finding(None, message, last_file)
    if raised.is_interruption:
        # Our own Ctrl-C does not reach the tests.
        return cause_of("user-code", raised.text)
    if raised.role == "symptom":
        return _explained(raised, output)
    return raised.as_cause(None)


def diagnose_signal(signal_name: str, message: str, output: str) -> Cause:
    death = exception_finding(None, f"died of {signal_name}", "")
    death.text = message
    return _explained(death, output)


def diagnose_exit(message: str, output: str, category: str, advice: str | None = None) -> Cause:
    """Find in its output why a process exited. If nothing there tells, use `category`."""
    root = choose_root(_scan_text(output))
    if root is None or (root.signature.category, root.role) == ("crash", "follow-on"):
        return cause_of(category, message, advice)
    return root.as_cause(None)


def with_fitting_advice(test: Test, packages: Mapping[str, str]) -> Test:
    """Give a test the advice that fits the versions in its cell."""

    def fitted(cause: Cause | None) -> Cause | None:
        if cause is None:
            return None
        return replace(cause, advice=fitted_advice(cause.advice, packages))

    if test.cause is None:
        return test
    runs = tuple(replace(run, cause=fitted(run.cause)) for run in test.runs)
    return replace(test, cause=fitted(test.cause), runs=runs)


def _explained(symptom: Finding, output: str) -> Cause:
    printed = [
        finding for finding in _scan_text(output) if finding.role == "cause" or finding.is_clue
    ]
    for finding in printed:
        finding.rank = None
    candidates = [symptom, *printed]
    if printed and symptom.signature.category == "crash":
        # A process that dies says why last, and may have survived what it printed before.
        candidates.insert(0, printed[-1])
    root = choose_root(candidates) or symptom
    return root.as_cause(None)


def _scan_text(text: str) -> list[Finding]:
    return scan(BytesIO(text.encode(errors="replace"))).findings
