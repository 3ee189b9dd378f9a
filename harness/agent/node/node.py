"""Start one node's processes, report what they do, and carry out the coordinator's orders."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from functools import partial
from typing import Callable

from .. import layout, protocol
from ..outbox import Outbox
from ..protocol import Event, Order
from ..spec import AttemptSpec
from ..stacks import take_stacks
from ..wrappers import child_worlds, has_started, hidden_status
from . import processes
from .launch import launch_command
from .output import BoundedOutput, LineSearch
from .switchboard import Caller, Switchboard
from .terminal import Terminal
from .workspace import matching_paths, source_folder, stale_packages, unshadow_installed_packages

_POLL_SECONDS = 0.02
# None is for a process that was killed together with its keeper.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL, None)


class NodeAgent:
    """A context manager: leaving it kills every process that the attempt started."""

    def __init__(
        self,
        spec: AttemptSpec,
        emit: Callable[[Event], None],
        flush: Callable[[], None],
        is_abandoned: Callable[[], bool],
    ) -> None:
        """`flush` returns once all that was emitted is safe from a kill of this process."""
        self._spec, self._emit, self._flush, self._is_abandoned = spec, emit, flush, is_abandoned
        self._board = Switchboard(self._on_event, self._on_hang_up)
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launcher_name = ""
        # The processes at the barrier, and the keepers that have reported an exit.
        self._waiting: dict[int, Caller] = {}
        # The slots that have exited or were given up on. They get no more answers.
        self._gone: set[int] = set()
        # The slots whose own process has reported a world.
        self._in_a_world: set[int] = set()
        self._oom_kills = dict.fromkeys(range(spec.slots), processes.oom_kills())
        self._outputs: dict[int | None, BoundedOutput] = {}
        readable, self._launcher_output = os.pipe()
        self._terminal, self._outbox = Terminal(self._emit_prompt), Outbox(spec, emit)
        # The attempt may start from what the suite's `setup` left.
        shutil.rmtree(layout.in_root(layout.SCRATCH_FOLDER), ignore_errors=True)
        os.makedirs(spec.folder, exist_ok=True)
        for slot in range(spec.slots):
            os.makedirs(layout.own_artifacts(slot))
            os.mkfifo(layout.output_pipe(slot))
            # Opened for writing too, so that it never reads as ended.
            self._capture(slot, os.open(layout.output_pipe(slot), os.O_RDWR))
        self._capture(None, readable)

    def __enter__(self) -> NodeAgent:
        processes.adopt_orphans()
        os.chdir(layout.in_root(layout.TESTS_FOLDER))
        return self

    def __exit__(self, *_error: object) -> None:
        processes.kill_descendants()

    def launch(self) -> None:
        """Start the suite's services, and then the launcher."""
        spec, output = self._spec, self._launcher_output
        if spec.pinned is not None and (stale := stale_packages(spec.pinned)):
            self._emit(protocol.Stale(stale))
        unshadow_installed_packages()
        sources = source_folder()
        os.chdir(spec.folder)
        argv, environment = launch_command(spec, sources)
        environment[layout.SOCKET_VARIABLE] = self._board.address
        try:
            for command, port in spec.services:
                processes.start_service(command, port, environment, output, self.poll)
            self._launcher = processes.start_process(argv, environment, output)
        except processes.StartError as error:
            self._emit(protocol.LauncherEnded(None, str(error)))
        else:
            self._launcher_name = os.path.basename(argv[0])
            self._emit(protocol.LauncherStarted())

    def poll(self) -> None:
        """Wait a moment for events and output, and emit them."""
        self._flush()
        self._board.poll(_POLL_SECONDS)
        self._terminal.offer()
        if self._is_abandoned():
            raise SystemExit(1)
        if self._launcher and (status := self._launcher.poll()) is not None:
            self._launcher, detail = None, f"{self._launcher_name} exited with code {status}"
            self._emit(protocol.LauncherEnded(status, detail))

    def obey(self, order: Order) -> None:
        if isinstance(order, protocol.Release):
            self._release(order)
        elif isinstance(order, protocol.Dismiss):
            self._answer(self._waiting.pop(order.slot))
        elif isinstance(order, protocol.Halt):
            self._halt(order)
        elif isinstance(order, protocol.End):
            self._end()
        elif isinstance(order, protocol.Answer):
            self._terminal.answer(order.line)
        else:
            protocol.unhandled(order)

    def _end(self) -> None:
        self._close_sections()
        self._flush()
        # Until they are dead, processes could change a file or turn it into a link.
        processes.kill_descendants()
        if self._spec.setup_of is None:
            self._outbox.send_coverage_data()
        else:
            self._emit(protocol.Listed(matching_paths(self._spec.setup_of)))
        self._outbox.send_artifacts()
        self._emit(protocol.Ended())

    def _release(self, order: protocol.Release) -> None:
        kills = processes.oom_kills()
        for slot, test in order.tests:
            self._outputs[slot].close_section()
            self._oom_kills[slot] = kills
            self._emit(protocol.Started(slot, test))
        for slot, _ in order.tests:
            self._answer(self._waiting.pop(slot))

    def _halt(self, order: protocol.Halt) -> None:
        # Ranks that disagree are all at the barrier, so their stacks would tell nothing.
        are_at_barrier = order.cause in ("diverged", "mismatch")
        stuck = [slot for slot, phase in order.phases if phase != "exited" and not are_at_barrier]
        stacks = take_stacks(stuck, processes.descendants(), order.cause == "timeout")
        self._close_sections()
        self._gone.update(slot for slot, _ in order.phases)
        slots = [protocol.SlotState(n, at, *stacks.get(n, ([], []))) for n, at in order.phases]
        self._emit(protocol.Halted(order.cause, slots, order.seconds, order.detail))

    def _on_event(self, caller: Caller, slot: int, event: Event) -> None:
        if slot in self._gone:
            return
        self._outputs[slot].drain()
        if isinstance(event, protocol.Prompt):
            self._terminal.request(slot, caller)
            return
        if isinstance(event, protocol.World):
            self._in_a_world.add(slot)
        elif isinstance(event, protocol.Measuring):
            self._outbox.data_files.add(event.data_file)
        elif isinstance(event, (protocol.Finished, protocol.Exited)):
            # A last line counts for this test even without its newline.
            self._outputs[slot].search.close_section()
        if isinstance(event, protocol.Exited):
            event = self._completed(event)
        self._emit(event)
        if isinstance(event, protocol.Launched) and self._spec.script:
            self._emit(protocol.Started(slot, self._spec.script_name))
        if isinstance(event, (protocol.Ready, protocol.Exited)):
            self._waiting[slot] = caller
        else:
            self._answer(caller)

    def _completed(self, event: protocol.Exited) -> protocol.Exited:
        """Add what the keeper cannot know of an exit."""
        slot = event.slot
        self._gone.add(slot)
        for world in () if slot in self._in_a_world else child_worlds(self._spec, slot):
            self._emit(world)
        if event.status == 0:
            event = event._replace(status=hidden_status(slot))
        is_oom = event.status in _KILLED and processes.oom_kills() > self._oom_kills[slot]
        return event._replace(started=has_started(self._spec, slot), out_of_memory=is_oom)

    def _on_hang_up(self, caller: Caller, slot: int) -> None:
        if caller.is_keeper:
            self._on_event(caller, slot, protocol.Exited(slot, None, by_launcher=False))
        else:
            self._emit(protocol.Disconnected(slot))

    def _answer(self, caller: Caller) -> None:
        """Let a process go on. It may get us killed, so all that we know is sent first."""
        self._flush()
        caller.let_go()

    def _capture(self, slot: int | None, descriptor: int) -> None:
        patterns = () if slot is None else {*self._spec.must_print, *self._spec.must_not_print}
        search = LineSearch(sorted(patterns), partial(self._emit_match, slot or 0))
        self._outputs[slot] = BoundedOutput(descriptor, partial(self._emit_output, slot), search)
        self._board.watch(self._outputs[slot])

    def _emit_output(self, slot: int | None, text: str) -> None:
        self._emit(protocol.Output(slot, text))

    def _emit_match(self, slot: int, pattern: str, line: str) -> None:
        self._emit(protocol.Printed(slot, pattern, line))

    def _emit_prompt(self, event: Event) -> None:
        # The user has to see all that came before, however much that is.
        self._close_sections()
        self._emit(event)

    def _close_sections(self) -> None:
        for output in self._outputs.values():
            output.close_section()
