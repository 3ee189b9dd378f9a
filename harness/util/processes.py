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
from harness.agent.layout import OWNER_VARIABLE
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.leftovers import kill_marked, own_mark

_STOP_TIMEOUT_SECONDS = 1
_serial_numbers = itertools.count()
# The guard reads a process group from its stdin, and kills it when stdin closes, at our death.
# It then kills the marked processes that left the group, repeatedly, since they may fork.
_GUARD_SCRIPT = """\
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


def in_utf8(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    """Encode variables as Docker does, whatever our own locale is."""
    return {
        name.encode(errors="surrogateescape"): value.encode(errors="surrogateescape")
        for name, value in environment.items()
    }


class HostProcess:
    """A process whose stdout and stderr are read together.

    It starts when this is made. Call `read` until it has ended, and then `wait` for its status.
    Always call `stop`, which kills whatever is left of it and its descendants.
    """

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        cwd: Path | None = None,
        ends_with_stdin: bool = False,
    ) -> None:
        """With `ends_with_stdin`, stdin is a pipe that closes when we die, and it must then end.

        Otherwise stdin is empty, and a guard process kills it when we die.
        """
        self._mark = f"{own_mark()}-{next(_serial_numbers)}"
        with contextlib.ExitStack() as cleanup:
            if ends_with_stdin:
                stdin = subprocess.PIPE
                add_group = None
            else:
                stdin = subprocess.DEVNULL
                add_group = cleanup.enter_context(_guarding(self._mark))
            self._process = subprocess.Popen(
                argv,
                env=in_utf8({**environment, OWNER_VARIABLE: self._mark}),
                cwd=cwd,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Ctrl-C is for us to act on: a second signal makes mpirun leave its files behind.
                start_new_session=True,
            )
            cleanup.enter_context(self._process)
            cleanup.callback(self._kill)
            if add_group:
                add_group(self._process.pid)
            self._cleanup = cleanup.pop_all()

    def read(self, seconds: float) -> bytes | None:
        """Return more output: None if none came in time, or b"" once the process has ended."""
        stdout = self._process.stdout
        poller = select.poll()
        assert stdout
        poller.register(stdout, select.POLLIN)
        # Ask before reading, so that its last output is not missed.
        has_ended = self._process.poll() is not None
        milliseconds = 0 if has_ended else seconds * 1000
        if poller.poll(milliseconds):
            if chunk := os.read(stdout.fileno(), 1 << 16):
                return chunk
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        return b"" if has_ended else None

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def wait(self) -> int:
        return self._process.wait()

    def stop(self) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, number)
                    self._process.wait(_STOP_TIMEOUT_SECONDS)
        kill_marked(lambda found: found == self._mark)


def relay(
    read: Callable[[float], bytes | None],
    on_output: OnOutput,
    cancel: Cancel,
    max_silence: float | None = None,
) -> None:
    """Pass on a command's output until it ends, is cancelled, or is silent for too long."""
    silence = WatchClock()
    while True:
        cancel.check()
        chunk = read(POLL_SECONDS)
        if chunk == b"":
            return
        if chunk:
            on_output(chunk)
            silence = WatchClock()
        elif max_silence and silence.now() > max_silence:
            raise Silent(f"no output for {max_silence:g} s")


def stream_process(
    argv: Sequence[str],
    environment: Mapping[str, str],
    on_output: OnOutput,
    cancel: Cancel,
    *,
    cwd: Path | None = None,
    max_silence: float | None = None,
) -> int:
    """Run a process to its end, and return its exit status."""
    cancel.check()
    process = HostProcess(argv, environment, cwd)
    try:
        relay(process.read, on_output, cancel, max_silence)
        return process.wait()
    finally:
        process.stop()


@contextmanager
def _guarding(mark: str) -> Iterator[Callable[[int], object]]:
    """Kill the processes with this mark if we die. Yield a function that adds a process group."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD_SCRIPT, "harness-guard", f"{OWNER_VARIABLE}={mark}"],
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
    """Cuts a stream of bytes into lines: `feed` it each chunk, then `close` it.

    A line that never ends is passed on in pieces.
    """

    def __init__(self, on_line: Callable[[str], None], max_line: int) -> None:
        self._on_line = on_line
        self._max_line = max_line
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
