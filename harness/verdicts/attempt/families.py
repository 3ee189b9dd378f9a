"""Apply what is known of each process's children to its faults and its notices."""

from dataclasses import replace

from harness.agent import process_events, protocol
from harness.results.notices import Notice
from harness.verdicts.attempt import child_blame
from harness.verdicts.attempt.child_suspects import only_printed
from harness.verdicts.attempt.children import Family, notice_of
from harness.verdicts.attempt.halts import Halt
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.stacks import faulthandler_stack


class Families:
    """The latest report on each process's children, in one attempt.

    `AttemptRecorder` makes it, gives it each report with `observe`, and calls `forget` as a test
    starts. It passes each fault through `explain` or `explain_halt` before it records it.
    """

    def __init__(self, is_script: bool) -> None:
        self._is_script = is_script
        self._families: dict[int, Family] = {}
        # The death of a Python that is not watched, which only its output has told of.
        self._printed: dict[int, list[Notice]] = {}

    def observe(self, event: process_events.Children | protocol.Warned, process: Process) -> None:
        if isinstance(event, protocol.Warned):
            process.notices.append(notice_of(event))
            return
        family = Family(event, process.rank is not None, str(process.output))
        self._families[process.index] = family
        warnings = [notice for notice in process.notices if notice.kind == "warning"]
        process.notices = self._printed.get(process.index, []) + family.notices() + warnings

    def forget(self, process: Process) -> None:
        self._families.pop(process.index, None)
        self._printed.pop(process.index, None)

    def explain(self, fault: Fault, event: protocol.Failed, process: Process) -> Fault:
        family = self._families.get(process.index)
        if not family:
            return fault
        output = str(process.output)
        if fault.ends_the_script and fault.message.startswith("SystemExit"):
            explained = child_blame.explain_exit(fault, family, output)
            # A script's recorder goes by these words.
            return replace(explained, message=fault.message)
        if printed := only_printed(family, fault, output):
            self._printed[process.index] = [family.notice(printed)]
            process.notices.insert(0, family.notice(printed))
        source = event.origin or _failed_line(event.details)
        return child_blame.explain_failure(fault, family, source, output)

    def explain_halt(self, fault: Fault, halt: Halt, process: Process) -> Fault:
        family = self._families.get(process.index)
        if not family:
            return fault
        output = str(process.output)
        is_stall = fault.cause is not None and fault.cause.category == "stall"
        # pytest-timeout ends a process that has run out of time.
        if is_stall and (halt.cause == "timeout" or process.death):
            own = halt.stacks[process.index] or faulthandler_stack(fault.details)
            return child_blame.explain_timeout(fault, family, own, halt.seconds, output)
        if process.death:
            has_exited = self._is_script and (process.death.status or 0) > 0
            return child_blame.explain_exit(fault, family, output) if has_exited else fault
        return child_blame.with_stacks(fault, family)


def _failed_line(details: str) -> str:
    """Find the line of code in pytest's account of a failure, as under --forked."""
    lines = details.partition("\nE  ")[0].splitlines()
    return next((line for line in reversed(lines) if line.strip(" ^~")), "")
