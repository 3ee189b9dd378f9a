"""Find what may have got in a failed test's way: leftover processes, and other holders of ports.

All of it is read from /proc, and only after a failure. A passing test costs one note of the time.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Collection, Iterator, NamedTuple

from ..layout import JOB_VARIABLE, OWNER_VARIABLE
from ..process_events import Neighbour, Neighbours
from ..protocol import Event, Exited, Failed, Started
from . import processes
from .children import ChildWatcher

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LISTENING = "0A"
_MAX_REPORTS = 50
_MAX_NEIGHBOURS = 100
_MAX_COMMAND_LENGTH = 2000
# multiprocessing starts these on first use, and keeps them to the end.
_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


class _Moment(NamedTuple):
    """Quick tests share a tick of the kernel's clock, so the latest pid tells them apart."""

    tick: int
    pid: int


class Leftovers:
    """Lasts for one attempt on one node, whose agent calls it as tests start and fail."""

    def __init__(
        self, has_workers: bool, children: Collection[ChildWatcher], emit: Callable[[Event], None]
    ) -> None:
        self._children = children
        self._has_workers = has_workers
        self._emit = emit
        self._load = os.open("/proc/loadavg", os.O_RDONLY)
        # By process index, each test with its start. By pid, the index of each test process.
        self._starts: dict[int, list[tuple[_Moment, str]]] = {}
        self._indexes: dict[int, int] = {}
        self._reported: set[str] = set()

    def note_start(self, process_index: int, pid: int, test: str | None) -> None:
        tick = int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND)
        latest_pid = int(os.pread(self._load, 128, 0).split()[-1])
        self._starts.setdefault(process_index, []).append((_Moment(tick, latest_pid), test or ""))
        self._indexes[pid] = process_index

    def observe(self, event: Event, pid: int) -> None:
        """Take an event from a process. Under unittest, it tells of a test's start itself."""
        if isinstance(event, Started):
            self.note_start(event.process_index, pid, event.test)
        elif isinstance(event, Failed) or (isinstance(event, Exited) and event.status != 0):
            self.report(event.process_index)

    def report(self, process_index: int) -> None:
        """Emit the neighbours of a process whose test has failed, once for each test."""
        test = self._running_in(process_index)
        if test in self._reported or len(self._reported) >= _MAX_REPORTS:
            return
        self._reported.add(test)
        ports = _listening_ports()
        family = processes.descendants()
        found = [*self._of_this_job(process_index, family, ports), *_of_other_jobs(family, ports)]
        found.sort(key=lambda neighbour: not neighbour.ports)
        if found:
            self._emit(Neighbours(process_index, found[:_MAX_NEIGHBOURS]))

    def _running_in(self, process_index: int) -> str:
        starts = self._starts.get(process_index)
        return starts[-1][1] if starts else ""

    def _of_this_job(
        self, failed: int, family: list[int], ports: dict[str, int]
    ) -> Iterator[Neighbour]:
        running = set(map(self._running_in, self._starts))
        origins = self._origins(failed, family)
        for pid in family:
            test = origins.get(pid)
            if pid in self._indexes:
                test = self._running_in(self._indexes[pid])
            if test and test not in running:
                yield Neighbour("leftover", test, pid, self._name_of(pid), _ports_of(pid, ports))
            elif test and (held := _ports_of(pid, ports)):
                yield Neighbour("running", test, pid, _command_of(pid), held)

    def _name_of(self, pid: int) -> str:
        names = (watcher.name_of(pid) for watcher in self._children)
        return next(filter(None, names), None) or _command_of(pid)

    def _origins(self, failed: int, family: list[int]) -> dict[int, str]:
        """Map each live process to the test that started it. `family` has parents first."""
        indexes = dict(self._indexes)
        origins: dict[int, str] = {}
        for pid in family:
            fields = _read(pid, "stat").rpartition(")")[2].split()
            if pid in self._indexes or not fields or fields[0] == "Z":
                continue
            parent = int(fields[1])
            birth = _Moment(int(fields[19]), pid)
            if parent in self._indexes and any(name in _command_of(pid) for name in _HELPERS):
                indexes[pid] = indexes[parent]
            elif parent in origins:
                origins[pid] = origins[parent]
            elif parent in indexes:
                origins[pid] = self._test_at(indexes[parent], birth)
            elif parent not in family and self._has_workers:
                # It is an orphan, which any worker may have started.
                current = _variables_of(pid).get("PYTEST_CURRENT_TEST", "")
                origins[pid] = current.rpartition(" (")[0]
            elif parent not in family:
                origins[pid] = self._test_at(failed, birth)
        return origins

    def _test_at(self, process_index: int, moment: _Moment) -> str:
        for start, test in reversed(self._starts.get(process_index, ())):
            if start < moment:
                return test
        return ""


def _of_other_jobs(family: list[int], ports: dict[str, int]) -> Iterator[Neighbour]:
    """Jobs that are not in containers share this machine's ports."""
    own_run = _run_of(dict(os.environ))
    pids = set(map(int, filter(str.isdigit, os.listdir("/proc")))) if ports else set()
    for pid in sorted(pids.difference(family, [os.getpid()])):
        variables = _variables_of(pid)
        job = variables.get(JOB_VARIABLE)
        if not job or not (held := _ports_of(pid, ports)):
            continue
        if _run_of(variables) != own_run:
            yield Neighbour("other run", job, pid, "", held)
        elif job != os.environ.get(JOB_VARIABLE):
            yield Neighbour("other job", job, pid, "", held)


def _run_of(variables: dict[str, str]) -> str:
    """A mark names its harness, and ends with a serial number."""
    return variables.get(OWNER_VARIABLE, "").rpartition("-")[0]


def _listening_ports() -> dict[str, int]:
    """Map each listening TCP socket, as a link in /proc/PID/fd names it, to its port."""
    ports = {}
    for table in ("net/tcp", "net/tcp6"):
        for line in _read(os.getpid(), table).splitlines()[1:]:
            fields = line.split()
            if fields[3] == _LISTENING:
                ports[f"socket:[{fields[9]}]"] = int(fields[1].rpartition(":")[2], 16)
    return ports


def _ports_of(pid: int, ports: dict[str, int]) -> list[int]:
    held = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError, KeyError):
                held.add(ports[os.readlink(f"/proc/{pid}/fd/{descriptor}")])
    return sorted(held)


def _command_of(pid: int) -> str:
    program, *arguments = _read(pid, "cmdline").rstrip("\0").split("\0")
    return " ".join([os.path.basename(program), *arguments])[:_MAX_COMMAND_LENGTH]


def _variables_of(pid: int) -> dict[str, str]:
    settings = (setting.partition("=") for setting in _read(pid, "environ").split("\0"))
    return {name: value for name, _, value in settings}


def _read(pid: int, name: str) -> str:
    """Return nothing for a process that has ended, or that is another user's."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read().decode(errors="replace")
    return ""
