"""The runs of one attempt, with the leading failure of each test first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.agent.protocol import Finished
from harness.results.notices import Notice
from harness.results.outcomes import Cause, LaterFault, Outcome, Predicate, Run
from harness.util.text import abridged, excerpt_of, printable
from harness.verdicts.attempt.process import Fault, Process

_TEXT_LIMIT = 24_000
_REASON_LIMIT = 2000
_MAX_LATER_SHOWN = 20
# Past this much text, an attempt's further failures keep little. The log has the rest.
_TEXT_BUDGET = 8_000_000
_TEXT_LIMIT_OVER_BUDGET = 800


class AttemptRuns:
    """The run of each test on each process, in one attempt.

    `AttemptRecorder` makes it, and adds runs as events come. It calls `settle` for a test once
    every process has left it. When the attempt has ended, `by_test` gives the result.
    """

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        # By test and process index: the order of the run's leading fault, and the run.
        self._runs: dict[str, dict[int, tuple[float, Run]]] = {}
        self._faults: dict[tuple[str, int], list[Fault]] = {}
        self._text_kept = 0
        self._notice_text_kept = 0

    def add_clean(
        self,
        test: str,
        process: Process,
        outcome: Outcome,
        reason: str,
        seconds: float = 0,
        skipped_subtests: Sequence[str] = (),
        xfailed: bool = False,
    ) -> None:
        if self.has_failed(test, process.index):
            return
        run = Run(
            self.attempt,
            process.rank,
            outcome,
            round(seconds, 4),
            abridged(reason, _REASON_LIMIT),
            output=abridged(str(process.output), self._limit),
            skipped_subtests=tuple(abridged(why, _REASON_LIMIT) for why in skipped_subtests),
            xfailed=xfailed,
            node=process.node,
            notices=self._notices(process),
        )
        self._runs.setdefault(test, {})[process.index] = math.inf, run

    def add_finished(self, process: Process, event: Finished) -> None:
        """Record a test that passed or was skipped."""
        self.add_clean(
            event.test,
            process,
            event.outcome,
            event.reason,
            event.duration,
            event.skipped_subtests,
            event.xfailed,
        )

    def add_failed(
        self, test: str, process: Process, faults: Sequence[Fault], seconds: float
    ) -> None:
        """Record a failed run. The first fault leads, and later ones are kept beside it."""
        earlier = self._faults.get((test, process.index), [])
        faults = earlier + [fault for fault in faults if fault not in earlier]
        self._faults[test, process.index] = faults
        lead, *later = sorted(faults, key=lambda fault: fault.is_only_output)
        message = _with_root_line(lead.message, lead)
        run = Run(
            self.attempt,
            process.rank,
            lead.outcome,
            round(seconds, 4),
            abridged(message, self._limit),
            self._details(lead, later),
            abridged(str(process.output), self._limit),
            _of_rank(lead.cause, process.rank) if lead.cause else None,
            self._later_faults(lead, later, process.rank),
            excerpt=abridged(excerpt_of(lead.details, lead.is_stack), self._limit),
            is_stack=lead.is_stack,
            names_its_rank=lead.predicate is not None,
            predicate=self._predicate(lead, process.rank),
            file=printable(lead.file) if lead.file else None,
            line=lead.line,
            node=process.node,
            errors=self._errors(lead, message),
            notices=self._notices(process, said=message),
        )
        self._text_kept += len(run.message) + len(run.details) + len(run.output)
        self._text_kept += sum(map(len, run.errors))
        self._text_kept += sum(len(fault.message) for fault in run.later_faults)
        self._runs.setdefault(test, {})[process.index] = lead.order, run

    def add_explanation(self, test: str, process: Process, fault: Fault) -> None:
        """Put a fault first, even after the test. All else that went wrong follows from it."""
        assert fault.cause
        runs = self._runs.setdefault(test, {})
        for index, (order, run) in runs.items():
            if order != fault.order and run.cause:
                runs[index] = order, replace(run, cause=replace(run.cause, follow_on=True))
        _, run = runs.get(process.index, (0, Run(self.attempt, process.rank, "failed")))
        details = f"Then: {run.message}\n{run.details}" if run.cause else run.details
        explained = Run(
            self.attempt,
            process.rank,
            "failed",
            run.seconds,
            abridged(fault.message, self._limit),
            details.strip("\n"),
            run.output,
            _of_rank(fault.cause, process.rank),
            excerpt=run.excerpt,
            is_stack=run.is_stack,
            names_its_rank=fault.predicate is not None,
            predicate=fault.predicate,
            file=fault.file and printable(fault.file),
            line=fault.line,
            node=process.node,
            properties=run.properties,
            notices=run.notices,
        )
        runs[process.index] = fault.order, explained

    def advise(self, test: str, advice: str) -> None:
        """Replace the advice of each of a test's failures."""
        for index, (order, run) in self._runs[test].items():
            if run.cause:
                cause = replace(run.cause, advice=advice)
                self._runs[test][index] = order, replace(run, cause=cause)

    def add_properties(self, test: str, index: int, properties: Sequence[Sequence[str]]) -> None:
        order, run = self._runs[test][index]
        added = tuple((printable(name), printable(value)) for name, value in properties)
        self._runs[test][index] = order, replace(run, properties=run.properties + added)

    def has_run(self, test: str, index: int) -> bool:
        return index in self._runs.get(test, {})

    def has_failed(self, test: str, index: int) -> bool:
        if not self.has_run(test, index):
            return False
        _, run = self._runs[test][index]
        return run.is_failure

    def has_any_failure(self, test: str) -> bool:
        return any(run.is_failure for _, run in self._runs.get(test, {}).values())

    def settle(self, test: str) -> None:
        """Drop the output of a test that every rank has finished, unless it failed on one."""
        runs = self._runs.get(test, {})
        if not self.has_any_failure(test):
            for index, (order, run) in runs.items():
                if run.output:
                    runs[index] = order, replace(run, output="")

    def keep_only(self, is_wanted: Callable[[str], bool]) -> None:
        self._runs = {test: runs for test, runs in self._runs.items() if is_wanted(test)}

    def by_test(self) -> dict[str, list[Run]]:
        ordered = {}
        for test, runs in self._runs.items():
            ordered[test] = [run for _, run in sorted(runs.values(), key=_lead_first)]
        return ordered

    def _notices(self, process: Process, said: str = "") -> tuple[Notice, ...]:
        """Leave out a death that is the run's cause, and so in its message."""
        notices = [one for one in process.notices if one.message.lower() not in said.lower()]
        if self._notice_text_kept > _TEXT_BUDGET:
            return tuple(replace(notice, details="") for notice in notices)
        self._notice_text_kept += sum(len(notice.details) for notice in notices)
        return tuple(notices)

    def _details(self, lead: Fault, later: Sequence[Fault]) -> str:
        sections = [lead.details]
        for fault in later[:_MAX_LATER_SHOWN]:
            sections.append(f"Then: {fault.message}\n{fault.details}")
        # A stack ignores the budget, since a cut one would not match those of other ranks.
        limit = _TEXT_LIMIT if lead.is_stack else self._limit
        return abridged("\n\n".join(sections).strip("\n"), 2 * limit)

    def _later_faults(
        self, lead: Fault, later: Sequence[Fault], rank: int | None
    ) -> tuple[LaterFault, ...]:
        """Keep each later fault once, unless it repeats the lead or has no cause."""
        distinct = {(fault.message, fault.errors): fault for fault in later}
        kept = []
        for fault in distinct.values():
            if fault.cause and not fault.repeats(lead):
                message = abridged(fault.message, self._limit)
                cause = _of_rank(fault.cause, rank)
                kept.append(LaterFault(message, cause, self._errors(fault, fault.message)))
        return tuple(kept)

    def _predicate(self, lead: Fault, rank: int | None) -> Predicate | None:
        if lead.predicate is None or rank is None:
            return None
        text = _with_root_line(lead.predicate.text, lead)
        return replace(lead.predicate, text=abridged(text, self._limit))

    def _errors(self, fault: Fault, message: str) -> tuple[str, ...]:
        """Keep a fault's errors, unless its message says just the same."""
        if fault.errors == (message,):
            return ()
        return tuple(abridged(error, self._limit) for error in fault.errors)

    @property
    def _limit(self) -> int:
        return _TEXT_LIMIT if self._text_kept < _TEXT_BUDGET else _TEXT_LIMIT_OVER_BUDGET


def _of_rank(cause: Cause, rank: int | None) -> Cause:
    """Without ranks of the suite's, a cause keeps that of the test's own worker."""
    return cause if rank is None else replace(cause, rank=rank)


def _with_root_line(text: str, fault: Fault) -> str:
    """Add the error of a fault's cause to the first line of `text`, which is all that reports show.

    Add nothing that the first line of the fault's message has already.
    """
    root = fault.cause.error if fault.cause else None
    if not root:
        return text
    without_type = root.removesuffix("...").partition(": ")[2] or root
    said = printable(fault.message.partition("\n")[0]).strip()
    if without_type in said:
        return text
    first, newline, rest = text.partition("\n")
    if said and root.startswith(said):
        # The error runs over several lines, and its cause has joined them.
        return f"{first.rstrip()}{root.removeprefix(said)}{newline}{rest}"
    return f"{first} [{root}]{newline}{rest}"


def _lead_first(entry: tuple[float, Run]) -> tuple[bool, bool, bool, float, int]:
    order, run = entry
    is_follow_on = run.cause is not None and run.cause.follow_on
    return not run.is_failure, run.cause is None, is_follow_on, order, run.rank or 0
