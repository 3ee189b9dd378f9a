"""The stacks of processes that may be blocked in native code."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import linecache
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

from .layout import SCRATCH_FOLDER, TESTS_FOLDER, in_root
from .process_events import Frame

# Launchers, UCX and tests all use USR1 and USR2.
_DUMP_SIGNAL = signal.SIGRTMIN + 7
_DUMP_TIMEOUT_SECONDS = 2
_DUMP_PAUSE_SECONDS = 1
# A dump ends with the main thread's outermost frame. That is nearly always one of these.
_LAST_LINES = (b" in <module>\n", b" in _run_module_as_main\n")
# py-spy reads the symbols of every library, which takes seconds and much memory for TensorFlow's.
_NATIVE_TIMEOUT_SECONDS = 15
_MAX_NATIVE_STACKS = 8
_MAX_NATIVE_FRAMES = 40
_MAX_SOURCE = 2000
# A line of faulthandler's output.
FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
TEST_RUNNER = re.compile(r"/(_pytest|pluggy|xdist|execnet|harness_agent)/|^<frozen |^<string>")


def offer_stack(process_index: int) -> None:
    """Let the node agent ask for this process's stack. The handler needs no GIL."""
    path = _dump_file(process_index, os.getpid())
    descriptor = os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(_DUMP_SIGNAL, file=descriptor, all_threads=True)
    # Until the handler is in place the signal would kill us, so the file appears last.
    os.rename(path + ".new", path)


def take_stacks(
    processes: list[int], alive: list[int], with_native: bool
) -> dict[int, tuple[list[list[Frame]], list[Frame]]]:
    """Return each process's Python threads, and its native frames.

    Only the pids in `alive` are signalled. It lists children after their parents.
    """
    pids = dict(sorted(_innermost_pids(processes, alive).items()))
    signal_together(list(pids.values()), _DUMP_SIGNAL)
    dump_files = {index: _dump_file(index, pid) for index, pid in pids.items()}
    wait_until_written(list(dump_files.values()))
    native = _native_stacks(pids) if with_native else {}
    stacks = {}
    for process_index, file in dump_files.items():
        dump = Path(file).read_text(encoding="utf-8", errors="replace")
        stacks[process_index] = (threads_in(dump), native.get(process_index, []))
    return stacks


def signal_together(pids: list[int], dump_signal: int) -> None:
    """The signal ends a native sleep, which may free the others. So none runs until all have it."""
    for number in (signal.SIGSTOP, dump_signal, signal.SIGCONT):
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def _dump_file(process_index: int, pid: int) -> str:
    return in_root(SCRATCH_FOLDER, f"stack-{process_index}-{pid}")


def _innermost_pids(processes: list[int], alive: list[int]) -> dict[int, int]:
    """Map each process's index to the last pid that offered its stack. That one runs the test."""
    index_of_pid = {}
    for name in os.listdir(in_root(SCRATCH_FOLDER)):
        if match := re.fullmatch(r"stack-(\d+)-(\d+)", name):
            index_of_pid[int(match[2])] = int(match[1])
    return {index_of_pid[pid]: pid for pid in alive if index_of_pid.get(pid) in processes}


def _native_stacks(pids: dict[int, int]) -> dict[int, list[Frame]]:
    """Run py-spy, if the cell has it, on several processes at once."""
    program = shutil.which("py-spy")
    if not program:
        return {}
    spies = {}
    for process_index, pid in list(pids.items())[:_MAX_NATIVE_STACKS]:
        with contextlib.suppress(OSError):
            spies[process_index] = subprocess.Popen(
                [program, "dump", "--native", "--json", f"--pid={pid}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    deadline = time.monotonic() + _NATIVE_TIMEOUT_SECONDS
    return {index: _native_frames(spy, pids[index], deadline) for index, spy in spies.items()}


def _native_frames(spy: subprocess.Popen[bytes], pid: int, deadline: float) -> list[Frame]:
    """Return the main thread's frames below its innermost Python frame.

    There are none where py-spy may not read the process, or does not know its Python.
    """
    try:
        output, _ = spy.communicate(timeout=max(deadline - time.monotonic(), 0.1))
        threads = {thread["os_thread_id"]: thread for thread in json.loads(output)}
        frames = threads[pid]["frames"]
    except (subprocess.TimeoutExpired, ValueError, LookupError):
        spy.kill()
        return []
    native = []
    for frame in frames[:_MAX_NATIVE_FRAMES]:
        # Only a native frame has a module.
        if not frame.get("module"):
            break
        native.append(Frame(os.path.basename(frame["module"]), 0, frame["name"]))
    return native


def wait_until_written(paths: list[str]) -> None:
    """A busy machine may pause a process in the middle of its dump, which then looks finished."""
    deadline = time.monotonic() + _DUMP_TIMEOUT_SECONDS
    previous = None
    changed_at = time.monotonic()
    while paths and time.monotonic() < deadline:
        time.sleep(0.05)
        dumps = [Path(path).read_bytes() for path in paths]
        if dumps != previous:
            previous = dumps
            changed_at = time.monotonic()
            continue
        are_whole = all(dump.endswith(_LAST_LINES) for dump in dumps)
        have_settled = all(dumps) and time.monotonic() > changed_at + _DUMP_PAUSE_SECONDS
        if are_whole or have_settled:
            return


def threads_in(dump: str, dropped: re.Pattern[str] = TEST_RUNNER) -> list[list[Frame]]:
    """Put the main thread first, and drop the test runner's own frames."""
    blocks = dump.strip().split("\n\n")
    threads = []
    for block in reversed(blocks):
        frames = [
            _frame(path, line, function)
            for path, line, function in FRAME.findall(block)
            if not dropped.search(path)
        ]
        if frames:
            threads.append(frames)
    return threads


def _frame(file: str, line: str, function: str) -> Frame:
    # faulthandler writes whatever is not ASCII as an escape.
    with contextlib.suppress(UnicodeError):
        file = file.encode("ascii").decode("unicode_escape")
    return frame_at(file, int(line), function)


def frame_at(file: str, line: int, function: str) -> Frame:
    source = linecache.getline(file, line).strip()
    name = os.path.normpath(file).replace(in_root(TESTS_FOLDER, ""), "", 1)
    return Frame(name, line, function, source[:_MAX_SOURCE])
