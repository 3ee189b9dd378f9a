"""Read the files that child/record.py writes, and fold each child's notes into a record."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass, field
from typing import Any, Iterable, NamedTuple, Sequence

from ..child.record import status_of
from ..child.start import MARK
from ..clock import monotonic
from ..process_events import Child, Frame, Raised
from ..shell_failures import stops_at_failure
from ..stacks import TEST_RUNNER, frame_at, threads_in
from .guards import guard_of

CRASH_HEADING = "Fatal Python error: "
MAX_THREAD_ERRORS = 10

# Any other fatal error ends in an abort.
_CRASHES = {
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
}
# The code of a `python -c` is the test's own, unless one of these libraries has written it.
_HELPER = re.compile(r"/(resource_tracker|forkserver|spawn)\.py|/execnet/")
_AROUND_INLINE_CODE = re.compile(rf"^(?!<string>).*?({TEST_RUNNER.pattern})")
# A process has this flag before it closes its pipes, which is how its parent may notice.
_PF_EXITING = 4


class Note(NamedTuple):
    time: float
    pid: int
    kind: str
    fields: Sequence[Any]


class NoteFiles:
    """The folder of one process's children, which it makes. It lasts for the attempt.

    Each note is returned once. To a child's own, it adds a "dump" for what faulthandler has
    written, and a "gone" once the child has ended, whose file it then deletes.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # How much of each file has been read.
        self._offsets: dict[int, int] = {}
        os.makedirs(folder)

    def new_notes(self) -> list[Note]:
        notes: list[Note] = []
        # A test may delete or fill any folder.
        with contextlib.suppress(OSError):
            for name in filter(str.isdigit, os.listdir(self._folder)):
                with contextlib.suppress(OSError):
                    notes += self._notes_of(int(name))
        return sorted(notes, key=lambda note: note.time)

    def _notes_of(self, pid: int) -> list[Note]:
        # Look first, so that a process that is found dead has written all.
        is_alive, status = _state_of(pid)
        path = f"{self._folder}/{pid}"
        offset = self._offsets.pop(pid, 0)
        with open(path, "rb") as file:
            file.seek(offset)
            text = file.read()
            age = max(time.time() - os.fstat(file.fileno()).st_mtime, 0)
        if is_alive:
            text = text[: text.rfind(b"\n") + 1]
            self._offsets[pid] = offset + len(text)
        notes, dump = _parsed(pid, text.decode(errors="replace"))
        if dump:
            written_at = max([monotonic() - age, *(note.time for note in notes)])
            notes.append(Note(written_at, pid, "dump", [dump]))
        if not is_alive:
            notes.append(Note(monotonic(), pid, "gone", [status]))
            os.unlink(path)
        return notes


@dataclass
class ChildRecord:
    """All that is known of one child. Its first note or its parent's makes it. See `Child`."""

    pid: int
    started: float
    name: str = ""
    # As far as the nearest that has a record.
    ancestors: list[int] = field(default_factory=list)
    rank_variables: Sequence[str | None] = ()
    is_under_shell: bool = False
    rank: int | None = None
    # The last two times that it joined a world.
    joined: list[float] = field(default_factory=list)
    errors: list[Raised] = field(default_factory=list)
    # The status that it meant to exit with, and where it said so.
    exit: tuple[int, list[Any]] | None = None
    # The latest of what faulthandler has written.
    dump: str = ""
    ended: float | None = None
    status: int | None = None
    reaped: float | None = None
    program: str = ""
    was_awaited: bool = False
    has_shell_gone_on: bool = False
    is_stopped: bool = False
    is_worker: bool = False
    is_older: bool = False
    has_run_exit_handlers: bool = False
    # It was forked to run a test, and so is no child.
    is_test: bool = False

    @property
    def has_failed(self) -> bool:
        is_as_asked = self.is_stopped and self.status in (-signal.SIGTERM, -signal.SIGKILL)
        return bool(self.errors or (self.status and not is_as_asked))

    @property
    def is_over(self) -> bool:
        """Say whether it has ended, or is dying of an error."""
        return self.ended is not None or any(error.kind == "fatal" for error in self.errors)

    @property
    def _has_crashed(self) -> bool:
        return self.dump.startswith(CRASH_HEADING)

    def apply(self, kind: str, at: float, fields: Sequence[Any]) -> None:  # noqa: C901 (one case for each note)
        if kind == "is_test":
            self.is_test = True
        elif kind == "worker":
            self.is_worker = True
            self.name = fields[0]
            self.rank = fields[1]
        elif kind == "joined":
            self.rank = fields[0]
            self.joined = [*self.joined[-1:], at]
        elif kind == "raised":
            self._add_error(raised(at, *fields))
        # A forked worker exits twice, and the first time is its own.
        elif kind == "exit" and not (self.exit and self.exit[0] == fields[0]):
            self.exit = (fields[0], fields[1])
        elif kind == "shells":
            self.has_shell_gone_on = not all(stops_at_failure(*shell) for shell in fields[0])
        elif kind == "ended":
            self.has_run_exit_handlers = True
        elif kind == "dump":
            self._add_dump(at, fields[0])
        elif kind == "reaped":
            self.reaped = at
            self.program = fields[1]
            self.was_awaited = fields[2]
            self._end(at, fields[0])
        elif kind == "gone" and self.reaped is None:
            self._end(at, fields[0] or self._likely_status())

    def as_child(self, ancestors: list[int], is_parent: bool) -> Child:
        is_inline = self.name == "python -c" and not _HELPER.search(self.dump)
        dropped = _AROUND_INLINE_CODE if is_inline else TEST_RUNNER
        threads = threads_in(self.dump, dropped)
        if self._has_crashed:
            crashed = [block for block in self.dump.split("\n\n") if "Current thread" in block]
            threads = threads_in("".join(crashed), dropped) or threads
        elif self.exit and self.exit[0] == self.status != 0:
            threads = [_frames(self.exit[1])]
        return Child(
            self.pid,
            ancestors,
            self.name,
            self.started,
            self.ended,
            self.status,
            self.reaped,
            self.is_stopped,
            self.is_worker,
            self.is_older,
            self.rank,
            rejoined=self.joined[-1] if len(self.joined) > 1 else None,
            errors=list(self.errors),
            threads=[without_parent(frames) for frames in threads],
            is_under_shell=self.is_under_shell,
            has_shell_gone_on=self.has_shell_gone_on,
            # It tells whether a parent has only passed on a failure.
            guard=self._guard() if is_parent else "",
            program=self.program,
            was_awaited=self.was_awaited,
        )

    def _guard(self) -> str:
        stacks = [error.frames for error in self.errors if error.kind == "fatal"]
        frames = _frames(self.exit[1]) if self.exit and not stacks else next(iter(stacks), [])
        return guard_of(frames[0].file, frames[0].line) if frames else ""

    def _add_error(self, error: Raised) -> None:
        """Keep the first that is fatal, the latest that was caught, and those of a few threads."""
        if error.kind == "caught":
            self.errors = [other for other in self.errors if other.kind != "caught"]
        room = MAX_THREAD_ERRORS if error.kind == "thread" else 1
        if sum(other.kind == error.kind for other in self.errors) < room:
            self.errors.append(error)

    def _add_dump(self, at: float, text: str) -> None:
        _, heading, crash = text.partition(CRASH_HEADING)
        if heading:
            # Its parent may notice before it has finished dying.
            numbers = (number for word, number in _CRASHES.items() if crash.startswith(word))
            self.status = -next(numbers, signal.SIGABRT)
            self.ended = min(at, self.ended or at)
            self.dump = heading + crash
        elif text.startswith(("Stack", "Thread", "Current")) and not self._has_crashed:
            self.dump = "".join(text.rpartition("Stack (most recent")[1:])
        else:
            self.dump += text

    def _end(self, at: float, status: int | None) -> None:
        self.ended = self.ended or at
        if not self._has_crashed:
            self.status = status

    def _likely_status(self) -> int | None:
        """Infer the status of a child whose parent is not watched, such as mpirun."""
        if self.exit:
            return self.exit[0]
        if any(error.kind == "fatal" for error in self.errors):
            return 1
        return 0 if self.has_run_exit_handlers else None


def raised(at: float, kind: Any, message: str, frames: list[Any], thread: str) -> Raised:
    return Raised(kind, at, message, without_parent(_frames(frames)), thread)


def without_parent(frames: Sequence[Frame]) -> list[Frame]:
    """A forked worker's stack goes on into the code that started it."""
    for number, frame in enumerate(frames):
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py"):
            return list(frames[:number])
    return list(frames)


def _frames(places: Iterable[Any]) -> list[Frame]:
    return [frame_at(*place) for place in places if not TEST_RUNNER.search(place[0])]


def _parsed(pid: int, text: str) -> tuple[list[Note], str]:
    """Separate the notes from what faulthandler wrote."""
    notes = []
    lines = []
    for line in text.splitlines(keepends=True):
        if not line.startswith(MARK):
            lines.append(line)
            continue
        # A full disk may have cut it short.
        with contextlib.suppress(SyntaxError, ValueError):
            kind, at, *fields = ast.literal_eval(line[len(MARK) :])
            notes.append(Note(at, pid, kind, fields))
    return notes, "".join(lines).lstrip("\n")


def _state_of(pid: int) -> tuple[bool, int | None]:
    """Say whether a process is alive, and give its status if that has yet to be reaped."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # After the program's name, the 7th field has its flags, and the last its status.
            fields = file.read().rpartition(b")")[2].split()
        if not int(fields[6]) & _PF_EXITING:
            return True, None
    except (OSError, IndexError):
        return False, None
    return False, status_of(int(fields[-1]))
