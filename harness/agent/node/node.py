"""Start one node's processes, report what they do, and carry out the coordinator's orders."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Callable, Iterable

from .. import layout, orders, process_events, protocol
from ..clock import monotonic
from ..debugger import Terminal
from ..file_sender import FileSender
from ..flight_recorder import take_records
from ..launchers import Hosts, mpi_kinds
from ..protocol import Event
from ..spec import AttemptSpec
from ..stacks import take_stacks
from ..status_recorder import read_record
from . import processes
from .call_pipe import CallPipe
from .children import ChildWatcher
from .cores import CoreWatcher
from .event_server import Client, EventServer, Readable
from .imports import arrange_imports, stale_packages
from .junit_files import JunitFiles
from .launch import NodeLaunch
from .leftovers import Leftovers
from .network import NoRoute, find_own_address
from .output import BoundedOutput, LineSearch, NumberSearch
from .questions import Questions
from .script_hooks import mark_keeper
from .step_files import StepFiles
from .worlds import LoneRankWatcher, child_worlds

_POLL_SECONDS = 0.02
_BUSY_POLL_SECONDS = 0.005
_CHECK_SECONDS = 0.01
# None is for a process that was killed together with its keeper.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL, None)


class NodeAgent:
    """Owns the processes, pipes and files of one attempt on one node.

    Its owner makes it, enters it as a context manager, and calls `launch` once. The owner then
    calls `poll` in a loop, and `obey` for each order. The last order is `End`, at which the node
    agent sends the attempt's files and emits `Ended`. Leaving the context, even by an exception,
    kills every process that the attempt started.

    Nothing here has a thread: events are emitted only inside those calls.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        emit: Callable[[Event], None],
        flush: Callable[[], None],
        is_abandoned: Callable[[], bool],
    ) -> None:
        """`flush` returns once all that was emitted is safe from a kill of this process."""
        self._spec = spec
        self._emit = emit
        self._flush = flush
        self._is_abandoned = is_abandoned
        self._server = EventServer(self._on_event, self._on_hang_up)
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launcher_name = ""
        self._next_check = 0.0
        self._launch: NodeLaunch | None = None
        # By call: the remote shells that wait on this node, and the commands that run on it.
        self._remote_shells: dict[str, Client] = {}
        self._remote_commands: dict[str, subprocess.Popen[bytes]] = {}
        # The processes at the barrier, and the keepers that have reported an exit.
        self._waiting: dict[int, Client] = {}
        # The processes that have exited or were halted. They get no more replies.
        self._gone: set[int] = set()
        # The processes that have reported a world themselves.
        self._with_known_world: set[int] = set()
        self._lone_rank_watcher = LoneRankWatcher()
        # The count of out-of-memory kills when each process began its current test.
        self._oom_kills = dict.fromkeys(spec.local_processes, processes.oom_kills())
        self._outputs: dict[int | None, BoundedOutput] = {}
        readable, self._launcher_output = os.pipe()
        self._terminal = Terminal(self._emit_prompt)
        self._file_sender = FileSender(spec, emit)
        if spec.script:
            # Only pytest-cov reports where its data goes.
            self._file_sender.coverage_data_files.add(os.environ.get("COVERAGE_FILE", ".coverage"))
        # The attempt may start from what the suite's `setup` left.
        shutil.rmtree(layout.in_root(layout.SCRATCH_FOLDER), ignore_errors=True)
        os.makedirs(spec.folder, exist_ok=True)
        for process_index in spec.local_processes:
            os.makedirs(layout.artifacts_folder(process_index))
            os.mkfifo(layout.output_pipe(process_index))
            # Opened for writing too, so that it never reads as ended.
            self._capture(process_index, os.open(layout.output_pipe(process_index), os.O_RDWR))
            os.mkfifo(layout.question_pipe(process_index))
        self._add_output(None, readable, search=None)
        self._children = {
            index: ChildWatcher(index, bool(spec.ranks), emit) for index in spec.local_processes
        }
        self._junit_files = JunitFiles(spec, emit)
        self._questions = Questions(spec.local_processes, emit)
        self._call_pipe = CallPipe("collectives" in spec.verify, emit)
        self._leftovers = Leftovers(bool(spec.workers), self._children.values(), emit)
        self._cores = CoreWatcher(emit)
        self._step_files = StepFiles(spec.local_processes if "steps" in spec.verify else (), emit)

    def __enter__(self) -> NodeAgent:
        processes.adopt_orphans()
        with contextlib.suppress(FileNotFoundError), open(layout.fork_servers_file(), "rb") as file:
            processes.share_with(json.load(file)["pids"])
        os.chdir(layout.in_root(layout.TESTS_FOLDER))
        return self

    def __exit__(self, *_error: object) -> None:
        processes.kill_descendants()

    def watch(self, source: Readable) -> None:
        self._server.watch(source)

    def launch(self) -> None:
        """Start the suite's services, and then the launcher. Across nodes, that needs an order."""
        spec = self._spec
        if spec.pinned is not None and (stale := stale_packages(spec.pinned)):
            self._emit(protocol.Stale(stale))
        imports = arrange_imports()
        os.chdir(spec.folder)
        self._launch = NodeLaunch(spec, imports, self._server.address)
        environment = self._launch.environment
        try:
            for command, port in spec.services:
                processes.start_service(
                    command, port, environment, self._launcher_output, self.poll
                )
            if spec.ranks and spec.is_across_nodes:
                # All the others have to reach the first node, which itself looks for the second.
                peer = spec.addresses[0] if spec.node else spec.addresses[1]
                self._emit(find_own_address(peer, self.poll))
            else:
                self._start_launcher(self._launch.command_on_one_node())
        except processes.StartError as error:
            self._emit(protocol.LauncherEnded(None, str(error)))
        except NoRoute as error:
            self._emit(protocol.AddressLost(str(error)))

    def poll(self) -> None:
        """Wait a moment for events and output, and emit them."""
        self._flush()
        self._server.poll(_BUSY_POLL_SECONDS if self._call_pipe.is_busy else _POLL_SECONDS)
        if self._call_pipe.is_busy:
            self._call_pipe.send()
        self._terminal.offer()
        # Quick tests bring us here thousands of times a second.
        if monotonic() > self._next_check:
            self._next_check = monotonic() + _CHECK_SECONDS
            self._check_processes()

    def _check_processes(self) -> None:
        self._lone_rank_watcher.poll(skipped=self._with_known_world)
        self._questions.poll()
        self._call_pipe.send()
        for children in self._children.values():
            children.sweep()
        if self._is_abandoned():
            raise SystemExit(1)
        if self._launcher and (status := self._launcher.poll()) is not None:
            self._launcher = None
            detail = f"{self._launcher_name} exited with code {status}"
            self._emit(protocol.LauncherEnded(status, detail))
        for call, process in list(self._remote_commands.items()):
            if (status := process.poll()) is not None:
                del self._remote_commands[call]
                shell_status = 128 - status if status < 0 else status
                self._emit(protocol.RemoteEnded(call, shell_status))

    def obey(self, order: orders.Order) -> None:  # noqa: C901 (one case for each order)
        if isinstance(order, orders.Release):
            self._release(order)
        elif isinstance(order, orders.Dismiss):
            self._reply(self._waiting.pop(order.process_index))
        elif isinstance(order, orders.Halt):
            self._halt(order)
        elif isinstance(order, orders.AskBlocked):
            self._questions.ask(order)
        elif isinstance(order, orders.End):
            self._end()
        elif isinstance(order, orders.Answer):
            self._terminal.answer(order.line)
        elif isinstance(order, orders.Launch):
            self._launch_across_nodes(order)
        elif isinstance(order, orders.RunRemote):
            self._remote_commands[order.call] = self._start(["/bin/sh", "-c", order.command])
        elif isinstance(order, orders.EndCall):
            self._remote_shells.pop(order.call).reply(str(order.status))
        elif isinstance(order, orders.Ping):
            self._emit(protocol.Alive())
        else:
            protocol.unhandled(order)

    def _launch_across_nodes(self, order: orders.Launch) -> None:
        assert self._launch
        ranks = [len(indexes) for indexes in self._spec.processes_by_node()]
        hosts = Hosts(order.addresses, order.interfaces, ranks, self._spec.node, order.port)
        try:
            if argv := self._launch.command_across_nodes(hosts):
                self._start_launcher(argv)
            else:
                # The hub waits to hear of every node's launcher.
                self._emit(protocol.LauncherEnded(0, ""))
        except processes.StartError as error:
            self._emit(protocol.LauncherEnded(None, str(error)))

    def _start_launcher(self, argv: list[str]) -> None:
        self._launcher = self._start(argv)
        self._launcher_name = os.path.basename(argv[0])
        self._emit(protocol.LauncherStarted())

    def _start(self, argv: list[str]) -> subprocess.Popen[bytes]:
        assert self._launch
        return processes.start_process(argv, self._launch.environment, self._launcher_output)

    def _end(self) -> None:
        self._close_sections()
        self._flush()
        # Until they are dead, processes could change a file or turn it into a link.
        processes.kill_descendants()
        self._step_files.send_all()
        self._call_pipe.send()
        if self._spec.setup_of is None:
            self._file_sender.send_coverage_data()
        else:
            self._emit(protocol.PathsListed(_matching_paths(self._spec.setup_of)))
        self._junit_files.send()
        self._send_artifacts()
        self._emit(protocol.Ended())

    def _send_artifacts(self) -> None:
        spec = self._spec
        # Nodes write the same names, so all but the first have a folder.
        prefix = spec.nodes[spec.node] if spec.node else ""
        kind = "rank" if spec.ranks else "process"
        folders = {f"{kind}-{n}": layout.artifacts_folder(n) for n in spec.local_processes}
        self._file_sender.send_artifacts(prefix, folders)

    def _release(self, order: orders.Release) -> None:
        kills = processes.oom_kills()
        # While an order is on its way from the hub, a process may die.
        tests = [(index, test) for index, test in order.tests if index not in self._gone]
        if order.sequence:
            with open(layout.sequence_file(), "w", encoding="utf-8") as file:
                json.dump(order.sequence, file)
        for process_index, test in tests:
            if test == protocol.ORDER_BARRIER:
                continue
            self._outputs[process_index].close_section()
            self._oom_kills[process_index] = kills
            self._leftovers.note_start(process_index, self._waiting[process_index].pid, test)
            self._emit(protocol.Started(process_index, test))
        for process_index, _ in tests:
            self._reply(self._waiting.pop(process_index))

    def _halt(self, order: orders.Halt) -> None:
        running = [index for index, phase in order.phases if phase != "exited"]
        if order.cause in ("diverged", "mismatch"):
            # These ranks are all at the barrier, so their stacks would tell nothing.
            running = []
        stacks = take_stacks(running, processes.descendants(), with_native=order.cause == "timeout")
        for process_index in running:
            threads, _ = stacks.get(process_index, ([], []))
            self._children[process_index].report_at_halt(threads)
        self._call_pipe.send()
        if order.cause in ("timeout", "left", "blocked"):
            for record in take_records(running):
                self._emit(record)
        self._close_sections()
        states = []
        for process_index, phase in order.phases:
            self._gone.add(process_index)
            self._leftovers.report(process_index)
            threads, native = stacks.get(process_index, ([], []))
            states.append(process_events.ProcessState(process_index, phase, threads, native))
        self._emit(process_events.Halted(order.cause, states, order.seconds, order.detail))

    def _on_event(self, client: Client, event: Event) -> None:
        if isinstance(event, protocol.RemoteCall):
            self._remote_shells[event.call] = client
            self._emit(event)
        elif client.process_index is not None and client.process_index not in self._gone:
            self._on_process_event(client, client.process_index, event)

    def _on_process_event(self, client: Client, process_index: int, event: Event) -> None:
        self._outputs[process_index].drain()
        self._step_files.send(process_index)
        self._call_pipe.send()
        if isinstance(event, protocol.Prompt):
            self._terminal.request(process_index, client.reply)
            return
        self._leftovers.observe(event, client.pid)
        self._cores.observe(event, client.pid)
        event = self._questions.observe(event, client.pid)
        if isinstance(event, protocol.World):
            self._with_known_world.add(process_index)
        elif isinstance(event, protocol.CoverageStarted):
            self._file_sender.coverage_data_files.add(event.data_file)
        elif isinstance(event, protocol.Started) and self._spec.script:
            self._outputs[process_index].close_section()
        elif isinstance(event, (protocol.Finished, protocol.Exited)):
            # A last line counts for this test even without its newline.
            self._outputs[process_index].finish_search()
        if isinstance(event, protocol.Exited):
            self._gone.add(process_index)
            self._emit_unreported_worlds(event)
            event = self._complete_exit(event)
        self._children[process_index].report_before(event)
        self._emit(event)
        if isinstance(event, protocol.Launched):
            self._on_launch(process_index, client.pid)
        if isinstance(event, (protocol.Ready, protocol.Exited)):
            self._waiting[process_index] = client
        elif client.has_sent_more:
            client.postponed_replies += 1
        else:
            self._reply(client)

    def _on_launch(self, process_index: int, keeper_pid: int) -> None:
        spec = self._spec
        mark_keeper(keeper_pid, process_index)
        if not spec.script:
            return
        if spec.ranks and mpi_kinds(spec.launcher):
            self._lone_rank_watcher.watch(process_index, keeper_pid)
        self._emit(protocol.Started(process_index, spec.script_name))

    def _emit_unreported_worlds(self, event: protocol.Exited) -> None:
        """For a process that reported no world itself, emit what is known of its descendants'."""
        process_index = event.process_index
        if process_index in self._with_known_world:
            return
        worlds = child_worlds(process_index, self._spec.ranks)
        # A process that failed may have got no world at all.
        if not worlds and event.status == 0:
            worlds = self._lone_rank_watcher.lone_worlds(process_index)
        for world in worlds:
            self._emit(world)

    def _complete_exit(self, event: protocol.Exited) -> protocol.Exited:
        """Add what the keeper cannot know of an exit."""
        process_index = event.process_index
        if event.status == 0 and (record := read_record(process_index)):
            # If pytest never started, that is already reported as an exit before the tests.
            has_started = record.has_started or not self._spec.script
            has_run = has_started and not record.is_running
            event = event._replace(status=record.status, started=has_run)
        is_oom = event.status in _KILLED and processes.oom_kills() > self._oom_kills[process_index]
        return event._replace(out_of_memory=is_oom)

    def _on_hang_up(self, client: Client, process_index: int) -> None:
        if client.is_keeper:
            self._on_event(client, protocol.Exited(process_index, None, by_launcher=False))
        else:
            self._emit(protocol.Disconnected(process_index))

    def _reply(self, client: Client) -> None:
        """Let a process go on. It may get us killed, so all that we know is sent first."""
        self._flush()
        client.reply()

    def _capture(self, process_index: int, descriptor: int) -> None:
        def on_match(pattern: str, line: str) -> None:
            self._emit(protocol.Printed(process_index, pattern, line))

        def on_numbers(name: str, values: list[str]) -> None:
            self._emit(protocol.Measured(process_index, name, values))

        patterns = sorted(set(self._spec.output.must_print + self._spec.output.must_not_print))
        search = LineSearch(patterns, on_match, NumberSearch(self._spec.output.measure, on_numbers))
        self._add_output(process_index, descriptor, search)

    def _add_output(
        self, process_index: int | None, descriptor: int, search: LineSearch | None
    ) -> None:
        """The launcher's output has no process, and is not searched."""

        def on_text(text: str) -> None:
            self._emit(protocol.Output(process_index, text))

        output = BoundedOutput(descriptor, on_text, search)
        self._outputs[process_index] = output
        self._server.watch(output)

    def _emit_prompt(self, event: Event) -> None:
        # The user has to see all that came before, however much that is.
        self._close_sections()
        self._emit(event)

    def _close_sections(self) -> None:
        for output in self._outputs.values():
            output.close_section()


def _matching_paths(patterns: Iterable[str]) -> dict[str, bool]:
    """Map each copied file or non-empty folder that matches to whether it is a file."""
    top = Path(layout.in_root(layout.TESTS_FOLDER))
    matches: list[Path] = []
    for pattern in patterns:
        if (top / pattern).exists():
            matches.append(top / pattern)
        else:
            matches += sorted(top.glob(pattern))
    return {
        str(path.relative_to(top)): path.is_file()
        for path in matches
        if "__pycache__" not in path.parts and (path.is_file() or any(path.glob("*")))
    }
