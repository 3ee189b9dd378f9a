"""How each of a test's own processes failed, in words."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from harness.agent.node.child_records import CRASH_HEADING, without_parent
from harness.agent.process_events import Child, Children, Frame, Raised
from harness.agent.protocol import Warned
from harness.diagnosis import cause_of, diagnose_exception, diagnose_signal
from harness.results.notices import Notice
from harness.results.outcomes import Cause
from harness.util.text import abridged, count_of, first_line, printable
from harness.verdicts.attempt.process import signal_of
from harness.verdicts.attempt.stacks import (
    Threads,
    dying_stack,
    format_stack,
    position,
    project_line,
    traceback_stack,
)

_EXIT_ADVICE = "A process that the test started ended itself without an error. Read its output."
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")
_ANSWERS_TO_STOP = ("KeyboardInterrupt", "SignalException")
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_TRACEBACK_HEADING = "Traceback (most recent call last):"
# A shell adds this to the number of the signal that killed a command.
_SIGNALLED = 128
_MAX_NOTICES = 10
_NOTICE_LIMIT = 4000


@dataclass(frozen=True)
class Mishap:
    """An exception in a child or in a thread, or else a child's bad status."""

    # None for a thread of the test's own process.
    child: Child | None
    error: Raised | None
    # For a bad status, the last line that was printed before it.
    last_words: str = ""

    @property
    def time(self) -> float:
        if self.error:
            return self.error.time
        assert self.child
        return self.child.ended or self.child.started

    @property
    def is_death(self) -> bool:
        """Say whether it ended its process."""
        return self.error is None or self.error.kind == "fatal"

    @property
    def is_telling(self) -> bool:
        """A bare status, from no line of the tests' code, says less than a test's own failure."""
        # But a launcher's status does not say which rank it is from.
        if self.child and self.child.rank is not None and self.child.ancestors:
            return True
        return bool(self.error or self.signal or self.last_words or project_line(self.threads)[0])

    @property
    def signal(self) -> str | None:
        """A status such as 139 only passes on a signal, as horovodrun's helpers do."""
        status = (self.child.status or 0) if self.child and not self.error else 0
        return signal_of(status) if status < 0 else None

    @property
    def guard(self) -> str:
        return self.child.guard if self.child and self.is_death else ""

    @property
    def threads(self) -> Threads:
        if self.error:
            return [self.error.frames]
        return self.child.threads if self.child else []

    @property
    def predicate(self) -> str:
        if self.error:
            verb = "raised" if self.error.kind == "caught" else "died of"
            return f"{verb} {printable(self.error.message)}"
        assert self.child
        place = f" at {found}" if (found := position(self.threads)) else ""
        if self.signal:
            return f"died of {self.signal}{place}"
        after = f", after the output: {self.last_words}" if self.last_words else ""
        return f"exited with code {self.child.status}{place}{after}"

    @property
    def details(self) -> str:
        if self.error:
            return _traceback(self.error)
        return format_stack(self.threads)

    def cause(self, message: str, output: str) -> Cause:
        if self.error:
            cause = diagnose_exception(printable(self.error.message), self.details, output)
            return replace(cause, origin=first_line(_own_source(self.error.frames)))
        if self.signal:
            return diagnose_signal(self.signal, message, output)
        return cause_of("crash", message, _EXIT_ADVICE)


class Family:
    """The children of one process at one moment, and what has happened to them."""

    def __init__(self, event: Children, is_rank: bool, output: str) -> None:
        self.children = _with_printed_stacks(event.children, output)
        self.last_started = event.last_started
        self.now = event.now
        self.guard = event.guard
        self.has_expected_a_failure = event.has_expected_a_failure
        self._unlisted = event.unlisted
        # The process that they belong to is a rank itself, so their ranks are of another world.
        self._is_rank = is_rank
        self._by_pid = {child.pid: child for child in self.children}
        self.mishaps = [Mishap(None, error) for error in event.errors]
        for child in self.children:
            self.mishaps += self._mishaps_of(child)
        self.mishaps.sort(key=lambda mishap: mishap.time)

    def ancestors(self, child: Child) -> list[Child]:
        return [self._by_pid[pid] for pid in child.ancestors if pid in self._by_pid]

    def was_stopped(self, child: Child) -> bool:
        """Say whether it ended because its parent or its launcher asked it to."""
        if child.ended is None or signal_of(child.status or 0) in _CRASH_SIGNALS:
            return False
        if child.is_stopped or signal_of(child.status or 0) in _STOP_SIGNALS:
            return True
        if self.is_orphan(child):
            return True
        if child.status is None:
            # A child writes its stack as it gets SIGTERM.
            return bool(child.threads)
        return False

    def is_orphan(self, child: Child) -> bool:
        """Say whether it ended with a launcher that was stopped, and not by an exit of its own."""
        if not any(parent.is_stopped for parent in self.ancestors(child)):
            return False
        if child.status == -signal.SIGKILL:
            return not child.threads
        launcher = self._by_pid.get(child.ancestors[0])
        return bool(launcher and launcher.ended and launcher.ended < (child.ended or 0))

    def has_shell_gone_on(self, child: Child | None) -> bool:
        """Say whether a shell above it has survived its failure."""
        line = [child, *self.ancestors(child)] if child else []
        for one, parent in pairwise(line):
            status = one.status or 0
            # A process that crashes cannot read the script. But the shell's status tells.
            if one.is_under_shell and status < 0 and one.ancestors[0] == parent.pid:
                return parent.status not in (None, _SIGNALLED - status)
        return any(one.has_shell_gone_on for one in line)

    def rank_of(self, child: Child | None) -> int | None:
        """Return its own rank, or that of the nearest ancestor that has one."""
        line = [child, *self.ancestors(child)] if child else []
        return next((one.rank for one in line if one.rank is not None), None)

    def name(self, child: Child) -> str:
        """Name a child, as in "rank 1" or "a child process (train.py)"."""
        name = printable(child.name)
        if child.rank is None:
            rank = self.rank_of(child)
            owner = "" if rank is None or self._is_rank else f" of rank {rank}"
            return f"a child process{owner} ({name})" if name else "a child process"
        if self._is_rank:
            return f"a child process ({name}, rank {child.rank} of its own world)"
        return f"rank {child.rank}"

    def sentence(self, mishap: Mishap) -> str:
        subject = self.name(mishap.child) if mishap.child else ""
        if mishap.error and mishap.error.kind == "thread":
            # Python numbers threads as in "Thread-3 (prefetch)".
            thread = printable(mishap.error.thread).rpartition("(")[2].removesuffix(")")
            subject = f"a thread ({thread}) in {subject}" if subject else f"a thread ({thread})"
        return f"{subject[0].upper()}{subject[1:]} {mishap.predicate}"

    def notices(self) -> list[Notice]:
        """Quote each death of a Python or a thread."""
        notices = []
        parents = {pid for one in self.mishaps if one.child for pid in one.child.ancestors}
        for mishap in self.mishaps:
            is_caught = mishap.error is not None and mishap.error.kind == "caught"
            if is_caught or (mishap.child and not mishap.child.name):
                continue
            if mishap.child and mishap.child.pid in parents and not (mishap.error or mishap.signal):
                # It has only passed on its child's status.
                continue
            notices.append(self.notice(mishap))
        return _counted(notices, self._unlisted)

    def notice(self, mishap: Mishap) -> Notice:
        file, line = project_line(mishap.threads)
        message = first_line(self.sentence(mishap))
        details = abridged(mishap.details, _NOTICE_LIMIT)
        notice = Notice("child", message, details, file and printable(file), line)
        return notice if mishap.is_death else replace(notice, kind="thread")

    def _mishaps_of(self, child: Child) -> list[Mishap]:
        errors = list(child.errors)
        is_stopped = self.was_stopped(child)
        if child.status == 0:
            # It caught its own exit.
            errors = [error for error in errors if error.kind != "fatal"]
        if is_stopped:
            errors = [error for error in errors if not error.message.startswith(_ANSWERS_TO_STOP)]
        fatal = [error for error in errors if error.kind == "fatal"]
        if fatal:
            # A worker puts its exception into words before it exits.
            errors = [error for error in errors if error.kind != "caught"]
        mishaps = [Mishap(child, error) for error in errors]
        if child.status and not (fatal or is_stopped):
            mishaps.append(Mishap(child, None))
        return mishaps


def _with_printed_stacks(children: Sequence[Child], output: str) -> list[Child]:
    """A child that had faulthandler already, as one forked from pytest has, prints its crash."""
    crashed = [child for child in children if signal_of(child.status or 0) in _CRASH_SIGNALS]
    lacking = [child for child in crashed if child.name and not child.threads]
    dumps = output.split(CRASH_HEADING)[1:]
    if len(dumps) != len(lacking):
        return list(children)
    lacking.sort(key=lambda child: child.ended or 0)
    completed = {}
    for child, dump in zip(lacking, dumps, strict=True):
        threads = [without_parent(frames) for frames in dying_stack(CRASH_HEADING + dump)]
        completed[child.pid] = child._replace(threads=threads)
    return [completed.get(child.pid, child) for child in children]


def last_traceback(output: str, time: float) -> Raised | None:
    """Read the traceback that some output ends with, if it does."""
    _, heading, rest = f"\n{output.rstrip()}".rpartition(f"\n{_TRACEBACK_HEADING}\n")
    *lines, message = rest.split("\n")
    if not heading or not all(line.startswith("  ") for line in lines):
        return None
    return Raised("fatal", time, message, list(traceback_stack(rest)[0]))


def notice_of(warning: Warned) -> Notice:
    text = printable(warning.message)
    is_own = not warning.file.startswith(("/", "<"))
    details = text if "\n" in text.strip() else ""
    if not is_own:
        details = f"{printable(warning.file)}:{warning.line}: {text}"
    file = printable(warning.file) if is_own else None
    line = warning.line if is_own else None
    return Notice("warning", first_line(text), details, file, line, warning.times)


def _counted(notices: Iterable[Notice], unlisted: int) -> list[Notice]:
    """Keep each of the first few once, and count the rest."""
    by_message: dict[str, Notice] = {}
    for notice in notices:
        if earlier := by_message.get(notice.message):
            by_message[notice.message] = replace(earlier, count=earlier.count + 1)
        elif len(by_message) < _MAX_NOTICES:
            by_message[notice.message] = notice
        else:
            unlisted += 1
    kept = list(by_message.values())
    if unlisted:
        kept.append(Notice("child", f"{count_of(unlisted, 'more child process')} failed"))
    return kept


def _traceback(error: Raised) -> str:
    lines = [_TRACEBACK_HEADING] if error.frames else []
    for file, line, function, source in reversed(error.frames):
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source:
            lines.append(f"    {source}")
    return "\n".join([*lines, error.message])


def _own_source(frames: Sequence[Frame]) -> str:
    own = (frame.source for frame in frames if not frame.file.startswith(("/", "<")))
    return next(own, "")
