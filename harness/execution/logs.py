"""A job's files: one log of all ranks, and each rank's events."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from harness.agent import encoding, process_events, protocol
from harness.diagnosis import cause_key, stated
from harness.results.folder import claim_file
from harness.results.outcomes import Cause, Test
from harness.util.masked_files import write_log
from harness.util.masking import mask, masked
from harness.verdicts.attempt.child_hangs import stacks_of
from harness.verdicts.attempt.children import Family
from harness.verdicts.attempt.stacks import distinct_stacks, format_stack

JOB_LOG = "job.log"
_MAX_UNFINISHED_LINE = 1 << 16
# The events of ranks beyond these are written in batches, since we may have few open files.
_MAX_OPEN_FILES = 16
_BATCH_SECONDS = 2

Echo = Callable[[int | None, list[str]], None]


class JobLogs(ExitStack):
    """Open for as long as a job has attempts. Closing it writes what is still held back."""

    def __init__(self, out: Path, folder: Path, ranked: bool, echo: Echo | None = None) -> None:
        """`folder` is relative to `out`. `echo` also gets the lines that each process prints."""
        super().__init__()
        self._echo = echo
        self._out = out
        self._folder = folder
        self._ranked = ranked
        log = claim_file(out, folder / JOB_LOG)
        self._log = self.enter_context(log.open("w", encoding="utf-8"))
        self._event_files: dict[int, Path] = {}
        self._open_event_files: dict[int, BinaryIO] = {}
        self._unwritten: dict[int, list[str]] = {}
        self._written = 0.0
        self.callback(self._flush_events)
        self._unfinished: dict[int | None, str] = {}
        self._attempt = 0
        self.callback(self._finish_lines)

    def begin_attempt(self, number: int, title: str) -> None:
        self._finish_lines()
        self._attempt = number
        write_log(self._log, f"harness: attempt {number}, {title}\n")

    def take_prompt(self, process_index: int) -> str:
        """Return what a process has printed since its last newline."""
        return self._unfinished.pop(process_index, "")

    def write_quietly(self, process_index: int | None, text: str) -> None:
        """Log what the terminal shows in another way, and so must not be echoed."""
        self._write(process_index, text.rstrip("\n").split("\n"))

    def write(self, event: protocol.Event) -> None:
        if isinstance(event, protocol.Output):
            self._print(event.process_index, event.text)
        elif isinstance(event, process_events.Halted):
            self._write_halt(event)
        elif not isinstance(event, protocol.FilePiece):
            fields = encoding.to_dict(event)
            if "process_index" in fields:
                self._record_event(fields["process_index"], fields)
            if line := _log_line_of(event):
                self._say(fields["process_index"], line)
        self._log.flush()

    def _write_halt(self, halt: process_events.Halted) -> None:
        """Ranks often have the same stack, and the log has each different one once."""
        stacks = {}
        for process_index, phase, threads, native in halt.processes:
            stack = stacks[process_index] = format_stack(threads, native)
            shown = "" if self._ranked else stack
            self._say(process_index, f"harness: halted by {halt.cause}\n{shown}")
            event: dict[str, object] = {
                "kind": "halt",
                "cause": halt.cause,
                "process_index": process_index,
                "phase": phase,
                "stack": stack,
            }
            self._record_event(process_index, event)
        if self._ranked:
            for process_index, text in distinct_stacks(stacks):
                self._say(process_index, text)

    def _record_event(self, process_index: int, event: dict[str, object]) -> None:
        line = json.dumps({"attempt": self._attempt, **event})
        # Most lines hold no secret, and no escape that could hide one.
        if "\\" in line or mask(line) != line:
            line = json.dumps({"attempt": self._attempt, **masked(event)})
        if process_index < _MAX_OPEN_FILES:
            file = self._open_event_file(process_index)
            file.write(f"{line}\n".encode())
            file.flush()
            return
        self._unwritten.setdefault(process_index, []).append(f"{line}\n")
        if time.monotonic() > self._written + _BATCH_SECONDS:
            self._flush_events()

    def _open_event_file(self, process_index: int) -> BinaryIO:
        if process_index not in self._open_event_files:
            file = self.enter_context(self._event_file(process_index).open("ab"))
            self._open_event_files[process_index] = file
        return self._open_event_files[process_index]

    def _flush_events(self) -> None:
        while self._unwritten:
            process_index, lines = self._unwritten.popitem()
            with self._event_file(process_index).open("ab") as file:
                file.write("".join(lines).encode())
        self._written = time.monotonic()

    def _event_file(self, process_index: int) -> Path:
        if process_index not in self._event_files:
            name = f"{'rank' if self._ranked else 'process'}-{process_index}.jsonl"
            self._event_files[process_index] = claim_file(self._out, self._folder / name)
        return self._event_files[process_index]

    def _say(self, process_index: int, text: str) -> None:
        """Log our own words about a process, on lines of their own."""
        start = "\n" if self._unfinished.get(process_index) else ""
        self._print(process_index, start + text.rstrip("\n") + "\n")

    def _print(self, process_index: int | None, text: str) -> None:
        """Tag lines as horovodrun does, so that `harness diagnose` and habits both work."""
        *lines, rest = (self._unfinished.pop(process_index, "") + text).split("\n")
        if len(rest) > _MAX_UNFINISHED_LINE:
            lines.append(rest)
        else:
            self._unfinished[process_index] = rest
        if lines:
            self._write(process_index, lines)
            if self._echo:
                self._echo(process_index, lines)

    def _write(self, process_index: int | None, lines: list[str]) -> None:
        tag = "" if process_index is None else f"[{process_index}]<stdout>:"
        write_log(self._log, tag + f"\n{tag}".join(lines) + "\n")

    def _finish_lines(self) -> None:
        for process_index, rest in list(self._unfinished.items()):
            if rest:
                self._print(process_index, "\n")


def append_causes(log: Path, tests: Iterable[Test]) -> None:
    """End a log with the cause of each failure, as a timeout or a kill prints nothing itself."""
    with log.open("a", encoding="utf-8") as file:
        for test in tests:
            cause = test.cause
            if test.is_red and cause:
                if _is_on_every_rank(test, cause):
                    cause = replace(cause, rank=None)
                write_log(file, stated(cause) + "\n")


def _is_on_every_rank(test: Test, cause: Cause) -> bool:
    key = cause_key(cause)
    ranks = {run.rank for run in test.runs}
    alike = {run.rank for run in test.runs if run.cause and cause_key(run.cause) == key}
    return len(ranks) > 1 and alike == ranks


def _log_line_of(event: protocol.Event) -> str | None:
    """Return the line that the log has for an event, if it has one."""
    match event:
        case protocol.Started() if event.test:
            return f"harness: start {event.test}"
        case protocol.Finished():
            return f"harness: {event.outcome} {event.test}"
        # A script prints its own traceback.
        case protocol.Failed() if event.phase != "script":
            return event.details
        case process_events.Children() if any(
            not one.ended and one.threads for one in event.children
        ):
            return f"harness: stacks of its children\n{stacks_of(Family(event, False, ''))}"
        case protocol.Exited() if not event.clean:
            return f"harness: ended with status {event.status}"
    return None
