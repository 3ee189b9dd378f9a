"""Fail the tests in which ranks called different collectives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from harness.agent import check_events
from harness.diagnosis import cause_of
from harness.results.outcomes import Run
from harness.results.verification import Evidence
from harness.util.text import name_ranks, printable
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.runs import AttemptRuns

_ADVICE = (
    "Every rank has to make the same collectives in the same order, with the same operator, type "
    "and root. Look for a branch on the rank, or a loop whose length differs between ranks."
)
_LATER_ADVICE = "Fix the mismatch in {} first. Since then, calls may have met the wrong ones."
# All that a rank gets from a call that met the wrong one, or none.
_CONSEQUENCES = ("stall", "crash")


class Mismatches:
    """`AttemptRecorder` has one, and gives it the coordinator's findings as they come.

    A mismatch explains whatever else its test went on to do. So `conclude` is called last, when the
    attempt's other faults are all known, and puts it first.
    """

    def __init__(self, shares_ranks: bool) -> None:
        """With `shares_ranks`, later tests run on the same ranks, as a script's do."""
        self._shares_ranks = shares_ranks
        self.evidence: list[Evidence] = []
        self._found: list[tuple[str, check_events.Mismatched]] = []
        self._compared: list[tuple[str, check_events.CallsCompared]] = []

    def observe(
        self, event: check_events.Mismatched | check_events.CallsCompared, outside_tests: str
    ) -> None:
        if isinstance(event, check_events.Mismatched):
            self._found.append((event.test or outside_tests, event))
        else:
            self._compared.append((event.test or outside_tests, event))

    def conclude(self, runs: AttemptRuns, processes: Sequence[Process]) -> None:
        by_test = runs.by_test() if self._found else {}
        explained = set()
        for test, event in self._found:
            if test in explained or not _counts(event, by_test.get(test, [])):
                continue
            explained.add(test)
            # Several of a test's children may be at fault. They have one run, which the first gets.
            first_blamed = {one[0]: one for one in reversed(event.blamed)}
            for index, rank, file, line in first_blamed.values():
                runs.add_explanation(test, processes[index], _fault_of(event, rank, file, line))
        if explained and self._shares_ranks:
            first, *later = dropwhile(lambda test: test not in explained, runs.by_test())
            for test in set(later) - explained:
                runs.advise(test, _LATER_ADVICE.format(first))
        for test, compared in self._compared:
            self.evidence.append(_evidence(test, compared, runs.has_any_failure(test)))
        self._found = []
        self._compared = []


def _evidence(test: str, event: check_events.CallsCompared, has_failed: bool) -> Evidence:
    gap = event.gap
    # A rank that fails may do so before it has started the library.
    if event.absent and not has_failed:
        gap = f"{name_ranks(event.absent)} made no record, so the others' calls met nothing"
    ranks = tuple(event.ranks)
    absent = tuple(event.absent)
    notice = printable(event.notice)
    return Evidence("collectives", test, event.calls, ranks, absent, printable(gap), notice)


def _counts(event: check_events.Mismatched, runs: Sequence[Run]) -> bool:
    # An expected failure stops a rank's calls anywhere, and is not reported when it happens.
    if any(run.xfailed for run in runs):
        return False
    if event.counts == "if failed":
        return any(run.is_failure for run in runs)
    if event.counts == "if alone":
        causes = [run.cause for run in runs if run.cause and not run.cause.follow_on]
        return all(cause.category in _CONSEQUENCES for cause in causes)
    return True


def _fault_of(
    event: check_events.Mismatched, rank: int, file: str | None, line: int | None
) -> Fault:
    sides = [printable(f"{name_ranks(ranks)} {text}") for ranks, text in event.sides]
    message = f"{printable(event.call)} differs: {'; '.join(sides)}"
    cause = replace(cause_of("mismatch", message, _ADVICE), rank=rank)
    if event.hint:
        message += f". {printable(event.hint)}"
    # Only the copied files have relative paths.
    if not file or file.startswith(("/", "<")):
        return Fault(message, cause, -math.inf)
    return Fault(message, cause, -math.inf, file=file, line=line)
