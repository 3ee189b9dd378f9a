"""One rank or worker during an attempt, as its events describe it."""

import re
import signal
from dataclasses import dataclass, field, replace

from harness.diagnosis import cause_of, diagnose_exception, diagnose_exit, diagnose_signal
from harness.results.notices import Notice
from harness.results.outcomes import Cause, Outcome, Predicate, without_incidentals
from harness.util.text import Excerpt, first_line, printable
from harness.verdicts.attempt.stacks import dying_stack, format_stack, project_line

_EXIT_ADVICE = "It ended itself without raising an error. Read its last output."
_KILLED_ADVICE = (
    "Something killed its whole process group. MPICH does that to every rank when one ends "
    "early, so another rank may be at fault. Read the end of the log."
)
_ABORT_ADVICE = "It called MPI_Abort, or an MPI call failed in it. Read its last output."
_MPICH_ABORT = re.compile(r"Abort\(-?\d+\)( on node \d+|:).*|application called MPI_Abort.*")
# Open MPI prints the stack of a process that aborts. After a fatal error, that has the failed call.
_OPEN_MPI_ABORT = re.compile(
    r"\(ompi_mpi_abort\+.*"
    r"(?P<handler>(?:\n.*func:.*){0,2}?\(ompi_mpi_errors_.*(?:(?:\n.*){1,3}?\(P?(?P<call>MPI_\w+))?)?"
)
_NATIVE_FRAME = re.compile(r"(?m)^\[\S+\] \[\d+\] func:.*\n")
_WRAPPER_ENDED = (
    "The wrapper exited with code 0 without starting the script, or before it had ended"
)
_WRAPPER_ADVICE = 'End the suite\'s `wrapper` with `exec "$@"`.'
_SESSION_FAILURE_ADVICE = (
    "A plugin or a conftest.py failed the run outside any test. The log has all that it printed."
)
_PYTEST_TOTALS = re.compile(r"(no tests ran|\d+ \w[\w ,]*) in [\d.]+s.*")
_ERROR_LINE = re.compile(r"\b(ERROR|FAIL\w*|INTERNALERROR|Exit:|[Ee]rror:)")
_EXCEPTION_CHAIN = re.compile(
    "During handling of the above exception|The above exception was the direct"
)
_LAST_LINES = 30
_SHELL_SIGNAL_OFFSET = 128


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong in one process."""

    message: str
    cause: Cause | None
    # Its place among the attempt's faults, in the order in which they were reported.
    order: float
    details: str = ""
    outcome: Outcome = "failed"
    # It was reported before pytest's own report of it, which replaces it.
    provisional: bool = False
    # `details` is a stack, with its innermost call first, and not a traceback.
    is_stack: bool = False
    # If `message` starts with the title of its process, such as "Rank 1", the rest of it.
    predicate: Predicate | None = None
    # It is an exception that nothing in a script caught.
    ends_the_script: bool = False
    # It is a line of output, which any other fault explains better.
    is_only_output: bool = False
    # The innermost line of the copied files that it came through.
    file: str | None = None
    line: int | None = None
    # The errors that an [[expect]] has to declare. With none, that is the message as it is shown.
    errors: tuple[str, ...] = ()

    def repeats(self, other: "Fault") -> bool:
        return self.message == other.message and self.errors == other.errors


@dataclass(frozen=True)
class Death:
    """How a process ended, if it did not end cleanly."""

    # The exit code, or minus the signal. None if its keeper died too, and could not report it.
    status: int | None
    by_launcher: bool
    out_of_memory: bool
    # False when a wrapper ended without starting its script, or without waiting for it.
    started: bool
    order: int


@dataclass(eq=False)
class Process:
    """The state of one process. `AttemptRecorder` makes it, and updates it on each event.

    `begin` resets what belongs to one test. All else lasts until the attempt ends.
    """

    index: int
    rank: int | None
    title: str
    # What a fault now would be charged to: a test, a file, start-up or exit.
    subject: str
    node: str | None = None
    launched: bool = False
    finished: bool = False
    since: float = 0
    faults: list[Fault] = field(default_factory=list)
    death: Death | None = None
    # For a script that exited with status 0, the place of that among the attempt's faults.
    exit_order: int | None = None
    output: Excerpt = field(default_factory=Excerpt)
    earlier_output: Excerpt = field(default_factory=Excerpt)
    # All that it has printed since its last test ended.
    closing_output: Excerpt = field(default_factory=Excerpt)
    # What a script has printed since the last Python whose failure it tolerated.
    output_since_tolerated: Excerpt | None = None
    # pytest's exit status and its reason, if no test's failure explains that status.
    session_failure: tuple[int, str] | None = None
    # Collects its output while pytest's plugins print their summary.
    summary: Excerpt | None = None
    # The deaths of its children and threads in the current test, and pytest's warnings.
    notices: list[Notice] = field(default_factory=list)

    def begin(self, subject: str, now: float) -> None:
        self.subject = subject
        self.finished = False
        self.faults = []
        self.notices = []
        self.since = now
        self.earlier_output.add(str(self.output))
        self.output = Excerpt()

    @property
    def abort_message(self) -> str | None:
        """Find what MPICH printed last in this process, if that made it end the whole job."""
        if not self.death or self.death.status is not None:
            return None
        found = _MPICH_ABORT.search(_last_lines(str(self.output)))
        return found[0] if found else None

    @property
    def _open_mpi_abort(self) -> str | None:
        """Say how Open MPI came to end this process. mpirun's own message is often lost."""
        if not self.death or self.death.status is None or self.death.status < 0:
            return None
        found = _OPEN_MPI_ABORT.search(str(self.output))
        if not found:
            return None
        if found["handler"]:
            return f"aborted by MPI after an error in {found['call'] or 'one of its calls'}"
        return "through a call of MPI_Abort"

    @property
    def exit_follows_from_exception(self) -> bool:
        """Say whether a script's status only follows from the exception that it has reported."""
        if not (self.death and self.faults and self.faults[-1].ends_the_script):
            return False
        code = re.fullmatch(r"SystemExit: (-?\d+)", self.faults[-1].message)
        expected = int(code[1]) % 256 if code else 1
        return self.death.status == expected

    def diagnose(self, message: str, details: str) -> Cause:
        # A library may explain itself only once, in whichever test first uses it.
        return diagnose_exception(message, details, f"{self.earlier_output}{self.output}")

    def fault_of_death(self, death: Death) -> Fault:
        output = str(self.output_since_tolerated or self.output)
        if death.status == 0 and not death.started and not death.out_of_memory:
            predicate = None
            message = _WRAPPER_ENDED
            cause = cause_of("launcher", message, _WRAPPER_ADVICE)
        else:
            predicate = self._how_it_ended(death)
            message = predicate.sentence(self.title)
            cause = self._cause_of_death(death, message, output)
        threads = dying_stack(output)
        stack = format_stack(threads)
        file, line = project_line(threads)
        return Fault(
            message,
            cause,
            death.order,
            stack or _last_lines(_NATIVE_FRAME.sub("", output)),
            is_stack=bool(stack),
            predicate=predicate,
            file=file,
            line=line,
            errors=_error_after_chain(message, output),
        )

    def _how_it_ended(self, death: Death) -> Predicate:
        status = death.status
        if death.out_of_memory:
            return Predicate("killed by the kernel for lack of memory (SIGKILL)", is_passive=True)
        if aborted := self.abort_message:
            return Predicate(f"aborted the job: {aborted}")
        if status is None:
            return Predicate("killed together with the process that watched it", is_passive=True)
        name = signal_of(status)
        if status < 0:
            return Predicate(f"died of {name} (signal {-status})")
        if how := self._open_mpi_abort:
            return Predicate(f"exited with code {status}, {how}")
        if name:
            return Predicate(f"exited with code {status}, a shell's code for {name}")
        return Predicate(f"exited with code {status}")

    def _cause_of_death(self, death: Death, message: str, output: str) -> Cause:
        if death.out_of_memory:
            return cause_of("out-of-memory", message)
        if self.abort_message:
            return cause_of("crash", message, _ABORT_ADVICE)
        if death.status is None:
            return cause_of("crash", message, _KILLED_ADVICE)
        is_aborted = bool(self._open_mpi_abort)
        name = signal_of(death.status)
        if name and not is_aborted:
            return diagnose_signal(name, message, output)
        cause = diagnose_exit(
            message, output, "crash", _ABORT_ADVICE if is_aborted else _EXIT_ADVICE
        )
        last_line = printable(output.strip().rpartition("\n")[2])
        last_line = first_line(without_incidentals(last_line))
        return replace(cause, origin=f"code {death.status}, after: {last_line}")

    def fault_of_session_failure(self, status: int, reason: str, order: int) -> Fault:
        """Quote what was printed after the tests, since pytest keeps no reason for its status."""
        output = printable(str(self.closing_output))
        if quote := reason or _line_to_quote(output):
            message = f"pytest exited with status {status}: {quote}"
        else:
            message = f"pytest exited with status {status}, which no test's failure explains"
        cause = cause_of("user-code", message, _SESSION_FAILURE_ADVICE)
        return Fault(message, cause, order, _last_lines(output))


def _line_to_quote(output: str) -> str:
    """Return the first line that looks like an error, or else the last. Skip pytest's totals."""
    lines = [line.strip("=-!_ ") for line in output.splitlines()]
    lines = [line for line in lines if line and not _PYTEST_TOTALS.fullmatch(line)]
    for line in lines:
        if _ERROR_LINE.search(line):
            return line
    return lines[-1] if lines else ""


def _error_after_chain(message: str, output: str) -> tuple[str, ...]:
    """If a process printed a chain of exceptions, name the last. Its cause names the first."""
    *handled, last = _EXCEPTION_CHAIN.split(output)
    if not handled:
        return ()
    error = diagnose_exit(message, last, "crash").error
    return (f"{message} [{printable(error or '')}]",)


def _last_lines(output: str) -> str:
    return "\n".join(output.splitlines()[-_LAST_LINES:])


def signal_of(status: int) -> str | None:
    """Name the signal that a status stands for, as Python or as a shell reports it."""
    if status < 0:
        return _signal_name(-status)
    if 0 < status - _SHELL_SIGNAL_OFFSET < signal.SIGSYS:
        return _signal_name(status - _SHELL_SIGNAL_OFFSET)
    return None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"
