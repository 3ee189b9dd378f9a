"""One rank or worker during an attempt, as its events describe it."""

import signal
import time
from dataclasses import dataclass, field

from harness.results.diagnosis import cause_of, diagnose_exception, diagnose_exit, diagnose_signal
from harness.results.excerpt import Excerpt
from harness.results.model import Cause, Outcome
from harness.results.stacks import dying_stack

_EXIT_ADVICE = "It ended itself without raising an error. Read its last output."
_LAST_LINES = 30
_SHELL_SIGNAL_OFFSET = 128


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong in one process."""

    message: str
    cause: Cause | None
    order: float
    details: str = ""
    outcome: Outcome = "failed"
    # Reported ahead of pytest, which has the last word.
    provisional: bool = False


@dataclass(frozen=True)
class Death:
    status: int | None
    by_launcher: bool
    out_of_memory: bool
    order: int


@dataclass
class Process:
    slot: int
    rank: int | None
    title: str
    # What a fault now would be charged to: a test, a file, start-up or exit.
    subject: str
    launched: bool = False
    finished: bool = False
    since: float = field(default_factory=time.monotonic)
    faults: list[Fault] = field(default_factory=list)
    death: Death | None = None
    # When a script exited with status 0.
    left: int | None = None
    output: Excerpt = field(default_factory=Excerpt)
    earlier_output: Excerpt = field(default_factory=Excerpt)

    def begin(self, subject: str) -> None:
        self.subject, self.finished, self.faults = subject, False, []
        self.since = time.monotonic()
        self.earlier_output.add(str(self.output))
        self.output = Excerpt()

    def diagnose(self, message: str, details: str) -> Cause:
        # A library may explain itself only once, in whichever test first uses it.
        return diagnose_exception(message, details, f"{self.earlier_output}{self.output}")

    def fault_of_death(self, death: Death) -> Fault:
        status, output = death.status, str(self.output)
        if death.out_of_memory:
            message = f"{self.title} was killed by the kernel for lack of memory (SIGKILL)"
            cause = cause_of("out-of-memory", message)
        elif status is None:
            message = f"{self.title} was killed together with the process that watched it"
            cause = cause_of("crash", message)
        elif status < 0:
            message = f"{self.title} died of {_signal_name(-status)} (signal {-status})"
            cause = diagnose_signal(_signal_name(-status), message, output)
        elif 0 < status - _SHELL_SIGNAL_OFFSET < signal.SIGSYS:
            name = _signal_name(status - _SHELL_SIGNAL_OFFSET)
            message = f"{self.title} exited with code {status}, a shell's code for {name}"
            cause = diagnose_signal(name, message, output)
        else:
            message = f"{self.title} exited with code {status}"
            cause = diagnose_exit(message, output, "crash", _EXIT_ADVICE)
        return Fault(message, cause, death.order, dying_stack(output) or _last_lines(output))


def _last_lines(output: str) -> str:
    return "\n".join(output.splitlines()[-_LAST_LINES:])


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"
