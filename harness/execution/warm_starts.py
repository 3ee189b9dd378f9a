"""Decide whether a job starts warm, and keep its fork servers for as long as they are of use."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.agent import layout
from harness.agent.clock import WatchClock
from harness.agent.encoding import from_line
from harness.agent.protocol import Alive, Cold
from harness.agent.server.server import NO_STDIN
from harness.agent.spec import PreloadSpec
from harness.agent.warm.folder import INCOMING_FOLDER
from harness.backends.protocol import Exit, Files, Handle, Session
from harness.pins.conditions import holds
from harness.plan.jobs import Job
from harness.plan.order import RunOrder
from harness.plan.request import RunRequest
from harness.util.concurrency import POLL_SECONDS, Cancel
from harness.util.files import signatures


class SpoiltAttempt(Exception):
    """Before any test, a warm attempt has turned out to differ from a cold one."""


class _StartsCold(Exception):
    """Says why a job cannot start warm."""


def _modules_of(job: Job) -> list[str]:
    return [entry.module for entry in job.suite.preload if holds(entry.when, job.cell)]


def program_argv(*arguments: str) -> list[str]:
    """Return the command that runs one of the agent's programs in a cell."""
    return [*layout.CELL_PYTHON, f"{layout.AGENT_FOLDER}/__main__.py", *arguments]


class WarmNode:
    """One node's fork servers, and the session in which they live.

    `preload` starts them. `start` then runs one program after another beside them, until it finds
    them out of date. Always `close` it.
    """

    def __init__(self, open_session: Callable[[], Session], tests: Mapping[str, Path]) -> None:
        # Taken before the files are copied, so that no save goes unnoticed.
        self._signatures = signatures(tests)
        self._session = open_session()

    def preload(self, spec: PreloadSpec, seconds: float, cancel: Cancel) -> None:
        handle = self._session.start(program_argv(spec.program), spec.as_files(), cancel)
        try:
            answer = _await_answer(handle, seconds, cancel, until_exit=True)
            if isinstance(answer, Alive):
                self._session.spare_fork_servers()
                return
        finally:
            handle.stop()
        if answer is None:
            raise _StartsCold(f"the import took over {seconds:g} s")
        if isinstance(answer, Cold):
            raise _StartsCold(answer.reason)
        if answer.status == NO_STDIN:
            raise _StartsCold("the image's entrypoint does not pass stdin on")
        raise _StartsCold(f"the agent ended with status {answer.status} during the import")

    def start(
        self, program: str, files: Files, tests: Mapping[str, Path], seconds: float, cancel: Cancel
    ) -> Handle | None:
        """Start a program with the tests as they are now. Return None if the imports are stale."""
        now = signatures(tests)
        # A new file may hide a module that has been imported from elsewhere.
        if now.keys() != self._signatures.keys():
            return None
        changed = {name: tests[name] for name in now if now[name] != self._signatures[name]}
        self._signatures = now
        incoming = {
            f"{INCOMING_FOLDER}/{name}": file for name, file in {**changed, **files}.items()
        }
        handle = self._session.start(program_argv("warm.resume", program), incoming, cancel)
        if not isinstance(_await_answer(handle, seconds, cancel, until_exit=False), Alive):
            handle.stop()
            return None
        handle.write(b"\n")
        return handle

    def close(self) -> None:
        self._session.close()


def _await_answer(
    handle: Handle, seconds: float, cancel: Cancel, until_exit: bool
) -> Alive | Cold | Exit | None:
    """Return a warm program's answer, or how it ended without one, or None if it took too long."""
    clock = WatchClock()
    unread = b""
    answer = None
    while clock.now() < seconds:
        cancel.check()
        chunk = handle.read(POLL_SECONDS)
        if chunk == b"":
            return handle.wait() if answer is None else answer
        *lines, unread = (unread + (chunk or b"")).split(b"\n")
        for line in lines:
            stamped = from_line(line.decode(errors="replace"))
            if stamped and isinstance(stamped.event, Alive | Cold):
                answer = stamped.event
        if answer is not None and not until_exit:
            return answer
    return None


class Watch:
    """What one run under --watch leaves for the next. It lasts until the user ends the command."""

    def __init__(self) -> None:
        # For each job, the tests that failed.
        self.failures: Mapping[str, Sequence[str]] = {}
        # They now run first, so a pass has yet to be shown in these orders.
        self.orders: Mapping[str, tuple[RunOrder, ...]] = {}
        # For each job, all that its warm node was started from, and that node.
        self.warm_nodes: dict[str, tuple[object, WarmNode]] = {}

    def close(self) -> None:
        while self.warm_nodes:
            _, (_, node) = self.warm_nodes.popitem()
            node.close()


class WarmStarts:
    """The warm nodes of one job.

    The job offers each program to `start`, which preloads on the first attempt. After
    `give_up`, all programs start cold. `close` is called whenever the job gives up an allocation.
    """

    def __init__(self, job: Job, request: RunRequest, cancel: Cancel) -> None:
        # Why `preload` was not used, for the job's notices.
        self.notices: list[str] = []
        self._nodes: dict[int, WarmNode] = {}
        self._is_wanted = bool(_modules_of(job)) and not request.cold
        self._job = job
        self._request = request
        self._cancel = cancel
        self._is_watched = False
        self._kept_by: tuple[Watch, object] | None = None
        if job.suite.command:
            self.give_up("only pytest can be forked, and the suite has a `command`")
        elif job.suite.wrapper:
            self.give_up("the suite's `wrapper` has to start each process")

    def keep_between_runs(self, watch: Watch, origin: object, is_local: bool) -> None:
        """Take the last run's warm node, if it had the same `origin`, and leave one for the next.

        Even without a `preload`, that spares a run the container's start and pytest's import.
        """
        suite = self._job.suite
        self._is_watched = True
        # These last only as long as the job: a snapshot, a network of nodes, a cluster's nodes.
        can_last = is_local and not suite.setup and suite.nodes == 1
        earlier_origin, node = watch.warm_nodes.pop(self._job.name, (None, None))
        if node and can_last and earlier_origin == origin:
            self._nodes[0] = node
        elif node:
            node.close()
        if can_last:
            self._kept_by = watch, origin
            self._is_wanted = not (suite.command or suite.wrapper or self._request.cold)

    def give_up(self, reason: str) -> None:
        """Start the job's later attempts cold."""
        if self._is_wanted and _modules_of(self._job):
            self.notices.append(f"`preload` is not used, because {reason}. The tests start cold.")
        self._is_wanted = False

    def start(
        self,
        number: int,
        program: str,
        files: Files,
        tests: Mapping[str, Path],
        open_session: Callable[[], Session] | None,
    ) -> Handle | None:
        """Start a program warm on a node, or return None if it has to start cold.

        A node with no fork servers gets them only if `open_session` is given.
        """
        seconds = self._job.suite.startup_seconds
        node = self._nodes.get(number)
        if node and self._is_wanted:
            handle = node.start(program, files, tests, seconds, self._cancel)
            if handle:
                return handle
        if node:
            self._nodes.pop(number).close()
        if not (self._is_wanted and open_session):
            return None
        node = self._nodes[number] = WarmNode(open_session, tests)
        try:
            node.preload(self._preload_spec(), seconds, self._cancel)
            if handle := node.start(program, files, tests, seconds, self._cancel):
                return handle
            raise _StartsCold("its files changed during the import")
        except _StartsCold as reason:
            self._nodes.pop(number).close()
            self.give_up(str(reason))
            return None

    def close(self) -> None:
        if self._kept_by and self._is_wanted and self._nodes and not self._cancel.requested:
            watch, origin = self._kept_by
            watch.warm_nodes[self._job.name] = origin, self._nodes.pop(0)
        self.end_fork_servers()

    def end_fork_servers(self) -> None:
        """Have the next attempt preload afresh."""
        while self._nodes:
            _, node = self._nodes.popitem()
            node.close()

    def _preload_spec(self) -> PreloadSpec:
        scratch_volumes = [
            volume.target
            for volume in self._job.cell.container.volumes
            if (volume.kind == "tmpfs" or not volume.source) and not volume.read_only
        ]
        return PreloadSpec(_modules_of(self._job), self._is_watched, scratch_volumes)
