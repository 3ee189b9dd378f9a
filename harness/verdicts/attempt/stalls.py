"""What others have said of a hang: Horovod's stall warning, and the tests' own time limits.

Those limits are pytest-timeout's and pytest's `faulthandler_timeout`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from harness.agent.process_events import Phase
from harness.util.text import first_line, printable
from harness.verdicts.attempt.halts import Halt, faults_of
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.stacks import (
    Threads,
    faulthandler_stack,
    is_in_collective,
    traceback_stack,
)

_WARNING = re.compile(r"remainder of ranks for more than (\d{1,9}) seconds")
_MISSING_RANK = re.compile(r"(?m)^(?:\[[\d,]+\]<stderr>:)?(\d{1,6})!?: \[(.*)\]$")
_SLACK_SECONDS = 2
_MAX_WARNING = 20_000
_MAX_RANKS_NAMED = 2
_MAX_TENSORS_LENGTH = 120
_TIMEOUT_FAILURE = re.compile(r"Failed: Timeout \(?>\d")
# With its thread method, pytest-timeout prints the main thread's stack too, and then exits.
_MAIN_THREAD = re.compile(r"~ Stack of MainThread .*\n((?:  .*\n)+)(?:[~ ].*\n)*\++ Timeout \++\n")
# Nothing follows it if the process then exits.
_FAULTHANDLER_DUMP = re.compile(r"Timeout \(\d+:[\d:.]+\)!\n((?:Thread 0x.*\n|  .*\n|\n)+)\Z")
_OWN_LIMIT_ADVICE = "It did not finish in time. See where its stack is, or raise the limit of {}."


class Stalls:
    """One is made for each attempt. It is given all output, and then asked about each failure."""

    def __init__(self) -> None:
        # Horovod's last warning, which may come in pieces, and who printed it.
        self._warning = ""
        self._printer: int | None = None
        # While the stall lasts, Horovod warns again before this time.
        self._holds_until = 0.0

    def read(self, process: Process, text: str, now: float) -> None:
        if warnings := list(_WARNING.finditer(text)):
            self._warning = ""
            self._printer = process.index
            self._holds_until = now + int(warnings[-1][1]) + _SLACK_SECONDS
            text = text[warnings[-1].end() :]
        if process.index == self._printer:
            self._warning += text[: _MAX_WARNING - len(self._warning)]

    def explain(self, fault: Fault, process: Process, now: float) -> Fault:
        """Add to a failure that pytest-timeout has raised, or that follows from a stall."""
        cause = fault.cause
        if not (cause and cause.error and cause.category == "stall"):
            return fault
        missing = self._missing(now)
        error = cause.error
        is_of_a_rank = process.rank is not None and _TIMEOUT_FAILURE.match(error)
        if is_of_a_rank and is_in_collective(traceback_stack(fault.details)):
            cause = replace(cause, follow_on=True)
            error = f"{error.removesuffix('.')}, while it waited in a collective"
        if missing:
            error += f" ({_describe(missing)})"
        message = fault.message.replace(cause.error or "", error, 1)
        return replace(fault, message=message, cause=replace(cause, error=error))

    def with_warning(self, halt: Halt, now: float) -> Halt:
        missing = self._missing(now)
        return replace(halt, missing=frozenset(missing), remark=_describe(missing))

    def _missing(self, now: float) -> dict[int, str]:
        """Map each rank that Horovod is waiting for to its tensors."""
        if now > self._holds_until:
            return {}
        return {int(rank): tensors for rank, tensors in _MISSING_RANK.findall(self._warning)}


def faults_with_own_limits(halt: Halt, now: float) -> dict[int, Fault]:
    """Return each process's fault, and take a time limit of the tests for one of ours."""
    if halt.cause == "crash":
        dead = {process.death.order: process for process in halt.processes if process.death}
        first = dead[min(dead)]
        if ending := _own_timeout(first):
            return _ended_by(ending[0], first, halt, now)
    failed = [process for process in halt.processes if process.faults]
    if halt.cause == "blocked" and failed and all(map(_timed_out_waiting, failed)):
        # The others did not fail, since a signal's handler does not run during native code.
        stacks = {process.index: traceback_stack(process.faults[0].details) for process in failed}
        return faults_of(_as_timeout("pytest-timeout", failed[0], stacks, halt, now))
    return faults_of(halt)


def _describe(missing: Mapping[int, str]) -> str:
    clauses = []
    for rank, tensors in list(missing.items())[:_MAX_RANKS_NAMED]:
        names = first_line(printable(tensors), _MAX_TENSORS_LENGTH)
        clauses.append(f"{names} from rank {rank}")
    if len(missing) > _MAX_RANKS_NAMED:
        clauses.append(f"tensors from {len(missing) - _MAX_RANKS_NAMED} more")
    return f"Horovod was missing {' and '.join(clauses)}" if clauses else ""


def _timed_out_waiting(process: Process) -> bool:
    cause = process.faults[0].cause
    return bool(cause and cause.follow_on and _TIMEOUT_FAILURE.match(cause.error or ""))


def _own_timeout(process: Process) -> tuple[str, Threads] | None:
    """Name the time limit that has ended a process, and return the stack that it printed."""
    if process.death and process.death.status != 1:
        return None
    output = str(process.output)
    if found := _MAIN_THREAD.search(output):
        return "pytest-timeout", traceback_stack(found[1])
    if process.death and (found := _FAULTHANDLER_DUMP.search(output)):
        return "faulthandler_timeout", faulthandler_stack(found[1])
    return None


def _ended_by(limit: str, first: Process, halt: Halt, now: float) -> dict[int, Fault]:
    stacks = {}
    for process in halt.processes:
        if ending := _own_timeout(process):
            stacks[process.index] = ending[1]
    timeout = _as_timeout(limit, first, stacks, halt, now)
    if first.rank is not None:
        return faults_of(timeout)
    # The other workers were in other tests, and are stopped for this one.
    ended = [process for process in halt.processes if process.index in stacks]
    timed_out = faults_of(replace(timeout, processes=ended))
    cause = timed_out[first.index].cause
    stopped = {index: replace(fault, cause=cause) for index, fault in faults_of(halt).items()}
    return stopped | timed_out


def _as_timeout(
    limit: str, first: Process, stacks: Mapping[int, Threads], halt: Halt, now: float
) -> Halt:
    """Put the processes that a limit has ended back where they were."""
    phases: dict[int, Phase] = dict.fromkeys(stacks, "testing")
    seconds = now - first.since
    return replace(
        halt,
        cause="timeout",
        phases={**halt.phases, **phases},
        stacks={**halt.stacks, **stacks},
        seconds=round(seconds) or round(seconds, 1),
        remark=", and ".join(filter(None, [f"ended by {limit}", halt.remark])),
        hang_advice=_OWN_LIMIT_ADVICE.format(limit),
    )
