"""Python stacks of processes that may be blocked in native code."""

from __future__ import annotations

import contextlib
import faulthandler
import linecache
import os
import re
import signal
import time

from .layout import SCRATCH_FOLDER, TESTS_FOLDER, in_root
from .protocol import Frame

# Launchers, UCX and tests all use USR1 and USR2.
_DUMP_SIGNAL = signal.SIGRTMIN + 7
_DUMP_PATIENCE_SECONDS = 2
# A line of faulthandler's output.
FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
TEST_RUNNER = re.compile(r"/(_pytest|pluggy|xdist|execnet|harness_agent)/|^<frozen |^<string>")


def offer_stack(slot: int) -> None:
    """Let the node agent ask for this process's stack. The handler needs no GIL."""
    path = in_root(SCRATCH_FOLDER, f"stack-{slot}-{os.getpid()}")
    descriptor = os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(_DUMP_SIGNAL, file=descriptor, all_threads=True)
    # Until the handler is in place the signal would kill us, so the file appears last.
    os.rename(path + ".new", path)


def take_stacks(slots: list[int], alive: list[int]) -> dict[int, list[list[Frame]]]:
    """Return the threads of each slot. Only the pids in `alive` are signalled."""
    dumps: dict[int, str] = {}
    for name in sorted(os.listdir(in_root(SCRATCH_FOLDER))):
        match = re.fullmatch(r"stack-(\d+)-(\d+)", name)
        if match and int(match[1]) in slots and int(match[2]) in alive:
            with contextlib.suppress(OSError):
                os.kill(int(match[2]), _DUMP_SIGNAL)
                dumps[int(match[1])] = in_root(SCRATCH_FOLDER, name)
    _wait_until_written(list(dumps.values()))
    return {slot: _threads_in(path) for slot, path in dumps.items()}


def _wait_until_written(paths: list[str]) -> None:
    deadline = time.monotonic() + _DUMP_PATIENCE_SECONDS
    previous = None
    while paths and time.monotonic() < deadline:
        time.sleep(0.05)
        sizes = [os.path.getsize(path) for path in paths]
        if all(sizes) and sizes == previous:
            return
        previous = sizes


def _threads_in(dump: str) -> list[list[Frame]]:
    """Put the main thread first, and drop the test runner's own frames."""
    with open(dump, encoding="utf-8", errors="replace") as file:
        blocks = file.read().strip().split("\n\n")
    threads = (
        [_frame(*found) for found in FRAME.findall(block) if not TEST_RUNNER.search(found[0])]
        for block in reversed(blocks)
    )
    return [thread for thread in threads if thread]


def _frame(file: str, line: str, function: str) -> Frame:
    # faulthandler writes whatever is not ASCII as an escape.
    with contextlib.suppress(UnicodeError):
        file = file.encode("ascii").decode("unicode_escape")
    source = linecache.getline(file, int(line)).strip()
    return Frame(file.replace(in_root(TESTS_FOLDER, ""), "", 1), int(line), function, source)
