"""Run a process on the host, stream its output, and leave none of its children behind."""

import contextlib
import itertools
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.agent.clock import WatchClock
from harness.cancel import POLL_SECONDS, Cancel
from harness.runtimes.guard import guarding
from harness.runtimes.owner import OWNER_VARIABLE, kill_marked, own_mark
from harness.runtimes.protocol import OnOutput, Silent

_STOP_PATIENCE_SECONDS = 1
_serial_numbers = itertools.count()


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
