"""Start one of the agent's programs for a job, and hand each event to whatever wants it."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from harness.agent import protocol
from harness.agent.debugger import quits_the_debugger
from harness.agent.spec import AttemptSpec, HardwareSpec, ProbeSpec, Spec
from harness.backends.protocol import Files, NodeLost
from harness.execution.agent import AgentClient
from harness.execution.context import Context
from harness.execution.logs import JobLogs
from harness.execution.outputs import Outputs
from harness.execution.streams import OnEvent
from harness.execution.warm_starts import SpoiltAttempt
from harness.pins.loaded import wanted_libraries
from harness.plan.jobs import Job
from harness.util.errors import InfrastructureError
from harness.util.processes import Silent
from harness.util.text import name_ranks, printable
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.binding import Bindings
from harness.verdicts.job.environment import Environment


@dataclass
class Launches:
    """All that a job's programs report to. `JobRun` makes it once the job has its allocation.

    `Attempts` calls it for one program at a time, until the job ends.
    """

    job: Job
    context: Context
    agent: AgentClient
    environment: Environment
    bindings: Bindings
    logs: JobLogs
    outputs: Outputs
    on_progress: Callable[[str], None]
    # It lasts as long as the job's allocation.
    cleanup: ExitStack
    # Gives up the allocation after this loss, and moves the agent to a new one.
    reallocate: Callable[[NodeLost], None]
    _has_quit: bool = field(default=False, init=False)
    _hardware: dict[str, str] = field(default_factory=dict, init=False)

    def attempt(
        self, number: int, title: str, kind: str, spec: AttemptSpec, recorder: AttemptRecorder
    ) -> None:
        """Run an attempt into its recorder. Number 0 is the suite's `setup`."""
        self.logs.begin_attempt(number, f"{title} ({kind})" if number else title)
        if spec.is_across_nodes:
            self.logs.write_quietly(None, _placement(spec))
        self.outputs.begin(number, title)
        self.on_progress(f"starting {title}")
        self.environment.begin_attempt(number, spec.ranks)
        self.bindings.begin_attempt(spec)

        def on_event(stamped: protocol.Stamped) -> None:
            recorder.feed(stamped)
            event = stamped.event
            self._note_cold_start(event)
            # What the setup loads says nothing of the tests.
            if number or isinstance(event, protocol.Stale):
                self.environment.feed(event, spec.nodes[stamped.node])
                self.bindings.feed(event)
            self.logs.write(event)
            self.outputs.feed(event, stamped.node)
            if isinstance(event, protocol.Started) and event.test:
                self.context.check_not_stopped()
                self.on_progress(event.test)
            elif isinstance(event, protocol.Prompt):
                self._answer(event.process_index, stamped.node)

        spec = replace(
            spec, artifact_room=self.outputs.artifact_room, is_built=self.environment.is_built
        )
        try:
            node, ending = self.agent.run_attempt(
                spec, on_event, kept_by=None if number else self.cleanup
            )
            if not recorder.ended:
                how = f"the agent ended with status {ending.status}"
                recorder.lose_agent(how, ending.out_of_memory, node)
        except NodeLost as loss:
            recorder.lose_node()
            self.logs.write_quietly(None, f"harness: {loss}")
            raise
        except Silent as silence:
            recorder.lose_agent(f"the agent froze, with {silence}", out_of_memory=False)
        self.outputs.add_summaries(recorder.summaries, bool(spec.ranks))
        if self._has_quit:
            self.context.stops.append("the user quit the debugger")

    def _note_cold_start(self, event: protocol.Event) -> None:
        if type(event) is protocol.Cold and self.agent.warm_starts:
            self.agent.warm_starts.give_up(event.reason)
            if event.spoils_attempt:
                raise SpoiltAttempt

    def run_program(
        self, spec: Spec, node: int, on_event: OnEvent, files: Files | None = None
    ) -> None:
        suite = self.job.suite
        seconds = suite.timeout + suite.startup_seconds + suite.grace
        self.agent.run_program(spec, node, on_event, seconds, files)

    def probe(self) -> None:
        """Probe each node of which the tests' processes have left something unknown."""
        spec = ProbeSpec(self.job.cell.gpu, wanted_libraries(self.job.cell))
        nodes = self.agent.node_names
        for number, name in enumerate(nodes):
            if self.environment.needs_probe(name):
                # What a frozen probe leaves unknown is red.
                with suppress(Silent):
                    self.run_program(spec, number, partial(self._feed_probe, name))
        self.environment.close(nodes)

    def hardware(self) -> str:
        """Describe the job's nodes in their own words. Their names and order do not matter."""
        spec = HardwareSpec(self.job.cell.gpu)
        nodes = self.agent.node_names
        for number, name in enumerate(nodes):
            if name not in self._hardware:
                self.run_program(spec, number, partial(self._feed_hardware, name))
            if name not in self._hardware:
                raise InfrastructureError(f"The node {name} did not say what hardware it has")
        counts = Counter(self._hardware[name] for name in nodes)
        kinds = []
        for kind, count in sorted(counts.items()):
            kinds.append(f"{count} nodes of {kind}" if count > 1 else kind)
        return "; ".join(kinds)

    def _feed_hardware(self, node: str, stamped: protocol.Stamped) -> None:
        if isinstance(stamped.event, protocol.Probed):
            self._hardware[node] = printable(stamped.event.facts["hardware"])

    def _feed_probe(self, node: str, stamped: protocol.Stamped) -> None:
        self.environment.feed(stamped.event, node)
        if isinstance(stamped.event, protocol.Output):
            self.logs.write_quietly(None, stamped.event.text)

    def _answer(self, process_index: int, node: int) -> None:
        terminal = self.context.terminal
        prompt = self.logs.take_prompt(process_index)
        line = "quit\n"
        if terminal and not self._has_quit:
            line = terminal.ask(self.job.name, process_index, prompt, self.context.cancel)
        self.logs.write_quietly(process_index, prompt + line)
        self._has_quit |= quits_the_debugger(line)
        self.agent.answer(node, line)


def _placement(spec: AttemptSpec) -> str:
    places = []
    for node, processes in zip(spec.nodes, spec.processes_by_node(), strict=True):
        places.append(f"{name_ranks(processes)} on {node}" if spec.ranks else f"on {node}")
    return f"harness: {'; '.join(places)}"
