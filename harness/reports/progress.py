"""Progress during a run: plain lines, and on a terminal a live table below them."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.reports.console import Console
from harness.reports.terminal_tables import STATUS_STYLES
from harness.reports.wording import STATUS_WORDS, describe_job, duration
from harness.results.model import JobResult
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.masking import mask
from harness.util.text import first_line, printable

_STDIN = 0


if TYPE_CHECKING:
    from rich.live import Live

_LOG_TAIL_BYTES = 200_000
_REDRAW_SECONDS = 0.25
# CI systems take a long silence for a hang.
_HEARTBEAT_SECONDS = 60


class Progress:
    """`showing_progress` makes one for the length of a run.

    The run calls `note` and `job_ended` as things happen, and `tick` often, with what each
    unfinished job is doing.
    """

    def __init__(self, console: Console, out: Path) -> None:
        self._console = console
        self._out = out
        self._began = time.monotonic()
        self._last_shown = self._began

    def note(self, text: str) -> None:
        self._console.line((text, "dim"))
        self._last_shown = time.monotonic()

    def job_ended(self, job: JobResult) -> None:
        if self._console.has_groups and job.log:
            with self._console.folded(f"Log of {job.name}"):
                self._console.line(f"| {_tail(self._out / job.log)}")
            title = f"{STATUS_WORDS[job.status]} {job.name}"
            self._console.group(title, expanded=job.status == "failed")
        word = (STATUS_WORDS[job.status], STATUS_STYLES[job.status])
        self._console.line(word, f" {job.name}: {describe_job(job)}")
        self._last_shown = time.monotonic()

    def tick(self, activities: Mapping[str, str]) -> None:
        if activities and time.monotonic() > self._last_shown + _HEARTBEAT_SECONDS:
            name, activity = next(iter(activities.items()))
            elapsed = duration(time.monotonic() - self._began)
            self.note(f"after {elapsed}, {len(activities)} to go; {name}: {first_line(activity)}")


class QuietProgress(Progress):
    def tick(self, activities: Mapping[str, str]) -> None:
        """Print no heartbeat, which could land in the middle of a prompt."""


class LiveProgress(Progress):
    """On a terminal, `tick` redraws a table of the unfinished jobs. It goes when the run ends."""

    def __init__(self, console: Console, out: Path, live: "Live") -> None:
        super().__init__(console, out)
        self._live = live
        # What each job is doing, and since when.
        self._activity: dict[str, str] = {}
        self._since: dict[str, float] = {}

    def tick(self, activities: Mapping[str, str]) -> None:
        from rich.table import Column, Table
        from rich.text import Text

        now = time.monotonic()
        if now < self._last_shown + _REDRAW_SECONDS:
            return
        self._last_shown = now
        title = f"{len(activities)} to go, {duration(now - self._began)}"
        table = Table(
            Column(title, no_wrap=True),
            Column("for", justify="right", width=11, no_wrap=True),
            Column("now", no_wrap=True, ratio=1),
            box=None,
            expand=True,
            pad_edge=False,
        )
        max_rows = max(1, self._live.console.height - 3)
        for name, activity in list(activities.items())[:max_rows]:
            if self._activity.get(name) != activity:
                self._activity[name] = activity
                self._since[name] = now
            cells = (name, duration(now - self._since[name]), first_line(activity))
            table.add_row(*(Text(mask(printable(text))) for text in cells))
        self._live.update(table, refresh=True)


@contextlib.contextmanager
def showing_progress(console: Console, out: Path, is_shared: bool) -> Iterator[Progress]:
    """`is_shared` says that the ranks write to the terminal too."""
    if is_shared:
        yield QuietProgress(console, out)
        return
    # A CI system may give its jobs a terminal, and keep every redraw.
    if not console.is_terminal or console.has_groups:
        yield Progress(console, out)
        return
    from rich.live import Live

    with Live(auto_refresh=False, transient=True) as live:
        yield LiveProgress(console, out, live)


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace").rstrip("\n")
    except OSError:
        return "The log could not be written."


class AttachedTerminal:
    """A run with -s or --pdb makes one, which the threads of all its jobs share until it ends.

    They call `show` with a rank's output, and `ask` when its debugger wants a line.
    """

    def __init__(self, console: Console, names_jobs: bool) -> None:
        self._console = console
        self._names_jobs = names_jobs
        self._lock = threading.Lock()

    def show(self, job: str, process_index: int | None, lines: Sequence[str]) -> None:
        tag = self._tag(job, process_index)
        with self._lock:
            for line in lines:
                # A progress bar redraws its line, and only the last state is of interest.
                _, _, last_state = line.rstrip().rpartition("\r")
                self._console.line(tag, last_state)

    def ask(self, job: str, process_index: int, prompt: str, cancel: Cancel) -> str:
        self._console.prompt(self._tag(job, process_index) + prompt)
        line = _read_line(cancel)
        if not (line.endswith("\n") and os.isatty(_STDIN)):
            # Nothing has echoed it.
            self._console.line(line.rstrip("\n"))
        return line

    def _tag(self, job: str, process_index: int | None) -> str:
        tag = "[launcher] " if process_index is None else f"[{process_index}] "
        return f"{job} {tag}" if self._names_jobs else tag


def _read_line(cancel: Cancel) -> str:
    """Read a byte at a time, so that a signal is noticed, and the next line stays unread."""
    line = b""
    while not line.endswith(b"\n"):
        cancel.check()
        readable, _, _ = select.select([_STDIN], [], [], POLL_SECONDS)
        if not readable:
            continue
        byte = os.read(_STDIN, 1)
        if not byte:
            break
        line += byte
    return line.decode(errors="replace")
