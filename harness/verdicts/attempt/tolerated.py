"""The errors of a command's Pythons that its script went on from. They are only quoted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.agent import protocol
from harness.results.notices import Notice
from harness.util.text import Excerpt, abridged, first_line, printable
from harness.verdicts.attempt.child_signs import is_bystander
from harness.verdicts.attempt.process import Fault, Process, signal_of

# What Python prints as it dies. After a crash, the shell adds a line.
_LAST_WORDS = re.compile(
    r"^Traceback \(most recent call last\):\n(?:  .*\n)*(?P<error>.+)"
    r"|^(?P<crash>Fatal Python error: .*)"
    r"(?:\n(?:$|  |Thread |Current |Extension |.*(?:Segmentation fault|Aborted|Bus error)).*)*",
    re.MULTILINE,
)
_MAX_NOTICES = 10
_NOTICE_LIMIT = 4000


@dataclass
class _Tolerated:
    command: str
    # The script has started another Python since.
    is_followed: bool = False


class ToleratedErrors:
    """Is given each of a script's events with `observe`. `set_aside` follows the attempt."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = processes
        # By process index and pid.
        self._commands: dict[tuple[int, int], str] = {}
        # By process index, and then by the error's message.
        self._errors: list[dict[str, _Tolerated]] = [{} for _ in processes]
        # The same error may count in another Python.
        self._counted: set[tuple[int, str]] = set()

    def observe(self, event: protocol.Event) -> None:
        if isinstance(event, protocol.PythonStarted):
            self._commands[event.process_index, event.pid] = first_line(printable(event.detail))
            for tolerated in self._errors[event.process_index].values():
                tolerated.is_followed = True
        elif isinstance(event, protocol.PythonEnded):
            self._on_end(event)
        elif isinstance(event, protocol.Exited) and event.tolerates_pythons:
            self._on_tolerant_exit(self._processes[event.process_index], event.status)
        elif isinstance(event, protocol.Output) and event.process_index is not None:
            later = self._processes[event.process_index].output_since_tolerated
            if later:
                later.add(event.text)

    def set_aside(self, process: Process) -> None:
        """Turn the faults that the process's script has tolerated into notices."""
        errors = self._errors[process.index]
        faults = [fault for fault in process.faults if self._is_beside_the_point(process, fault)]
        process.faults = [fault for fault in process.faults if fault not in faults]
        for fault in faults[-_MAX_NOTICES:]:
            process.notices.append(_notice(fault, errors[fault.message].command))

    def _on_end(self, event: protocol.PythonEnded) -> None:
        index = event.process_index
        command = self._commands.pop((index, event.pid), "python")
        if event.is_tolerated:
            self._errors[index][printable(event.error)] = _Tolerated(command)
            self._processes[index].output_since_tolerated = Excerpt()
        elif event.error:
            self._counted.add((index, printable(event.error)))

    def _on_tolerant_exit(self, process: Process, status: int | None) -> None:
        """Only the output tells of a Python that has crashed, or that is not watched."""
        output = str(process.output_since_tolerated or process.output)
        deaths = list(_LAST_WORDS.finditer(output))
        tolerated = self._errors[process.index]
        is_explained = any(fault.message not in tolerated for fault in process.faults)
        if not deaths or is_explained or signal_of(status or 0):
            return
        last = deaths[-1]
        process.output_since_tolerated = Excerpt()
        process.output_since_tolerated.add(output[last.end() :])
        message = f"A Python ended with {first_line(printable(last['error'] or last['crash']))}"
        process.notices.append(Notice("child", message, abridged(last[0], _NOTICE_LIMIT)))

    def _is_beside_the_point(self, process: Process, fault: Fault) -> bool:
        tolerated = self._errors[process.index].get(fault.message)
        if not (tolerated and fault.ends_the_script):
            return False
        if (process.index, fault.message) in self._counted:
            return False
        if tolerated.is_followed:
            return True
        # A rank that is still there may be in MPI_Finalize, with the others waiting for it.
        if process.rank is not None and not process.death:
            return False
        return not self._is_missed(fault)

    def _is_missed(self, fault: Fault) -> bool:
        """Say whether another Python has since failed for want of a peer."""
        for process in self._processes:
            later = [other for other in process.faults if other.order > fault.order]
            if any(is_bystander(other.message) for other in later):
                return True
        return False


def _notice(fault: Fault, command: str) -> Notice:
    message = f"`{command}` ended with {first_line(fault.message)}"
    details = abridged(printable(fault.details), _NOTICE_LIMIT)
    return Notice("child", message, details, fault.file and printable(fault.file), fault.line)
