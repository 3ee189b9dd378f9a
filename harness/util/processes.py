"""Run a process on the host, stream its output, and leave none of its children behind."""

import contextlib
import itertools
import os
import select
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.agent.clock import WatchClock
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.leftovers import OWNER_VARIABLE, kill_marked, own_mark

_STOP_PATIENCE_SECONDS = 1
_serial_numbers = itertools.count()
# Its stdin gives a process group, and then ends only when we die. The mark finds those that
# left the group, and is looked for again since they may have forked meanwhile.
_SCRIPT = """\
read -r group && { read -r _; kill -s KILL -- "-$group"; }
for _ in 1 2 3 4 5 6 7 8 9 10; do
    files=$(grep -lzxF "$1" /proc/[0-9]*/environ)
    [ -n "$files" ] || exit
    for file in $files; do
        folder=${file%/*}
        kill -s KILL "${folder##*/}"
    done
done
"""
OnOutput = Callable[[bytes], None]


def stream_process(
    argv: Sequence[str],
    environment: Mapping[str, str],
    on_output: OnOutput,
    cancel: Cancel,
    *,
    cwd: Path | None = None,
    max_silence: float | None = None,
    lifeline: bool = False,
) -> int:
    """With a lifeline, stdin is a pipe that closes when we die, and the process must end itself.

    Otherwise stdin is empty, and a guard ends the process.
    """
    cancel.check()
    mark = f"{own_mark()}-{next(_serial_numbers)}"
    guard = contextlib.nullcontext(None) if lifeline else guarding(mark)
    with (
        guard as add_group,
        subprocess.Popen(
            argv,
            env={**environment, OWNER_VARIABLE: mark},
            cwd=cwd,
            stdin=subprocess.PIPE if lifeline else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C is for us to act on: a second signal makes mpirun leave its files behind.
            start_new_session=True,
        ) as process,
    ):
        try:
            if add_group:
                add_group(process.pid)
            _relay(process, on_output, cancel, max_silence)
        finally:
            _stop(process)
            kill_marked(lambda found: found == mark)
    return process.returncode


def _relay(
    process: subprocess.Popen[bytes], on_output: OnOutput, cancel: Cancel, max_silence: float | None
) -> None:
    assert process.stdout
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    silence = WatchClock()
    while True:
        cancel.check()
        # Asked before reading, so that its last words are not missed.
        has_ended = process.poll() is not None
        if poller.poll(0 if has_ended else POLL_SECONDS * 1000):
            if chunk := os.read(process.stdout.fileno(), 1 << 16):
                on_output(chunk)
                silence = WatchClock()
                continue
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
        if has_ended:
            return
        if max_silence and silence.now() > max_silence:
            raise Silent(f"no output for {max_silence:g} s")


def _stop(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_STOP_PATIENCE_SECONDS)


@contextmanager
def guarding(mark: str) -> Iterator[Callable[[int], object]]:
    """Watch over the processes with this mark. Give a function that adds their process group."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "harness-guard", f"{OWNER_VARIABLE}={mark}"],
        env={**os.environ, "PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        # Out of reach of a signal to our own group.
        start_new_session=True,
    ) as guard:
        pipe = guard.stdin
        assert pipe
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            guard.kill()


class LineSplitter:
    """A line that never ends is passed on in pieces."""

    def __init__(self, on_line: Callable[[str], None], max_line: int) -> None:
        self._on_line, self._max_line = on_line, max_line
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._pending += end
            self._emit()
        self._pending += rest
        if len(self._pending) > self._max_line:
            self._emit()

    def close(self) -> None:
        if self._pending:
            self._emit()

    def _emit(self) -> None:
        line = self._pending.decode(errors="backslashreplace")
        self._pending.clear()
        self._on_line(line)


class Silent(Exception):
    """A command printed nothing for longer than it may."""
