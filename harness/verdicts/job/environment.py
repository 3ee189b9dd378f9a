"""Judge where a job's tests ran: the loaded versions, the GPUs, and the size of the world."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.agent import protocol
from harness.agent.launchers import mpi_kinds
from harness.agent.probes.native import NOT_LOADED
from harness.agent.protocol import Event, Probed, Stale
from harness.config.cell import Cell
from harness.results import names
from harness.results.model import CheckKind, Loaded, Version
from harness.results.outcomes import Run, Test
from harness.results.pin_evidence import PinEvidence, cleaned, printable_items
from harness.util.text import name_nodes, name_ranks, printable
from harness.verdicts.job.judging import error_test, turned_red

_PIN_ADVICE = (
    "The build did not install the pin, or something shadows it. "
    "Read the build's log, or look with `harness shell CELL`."
)
_REQUIREMENTS_ADVICE = (
    "The suite's `requirements` may have replaced the pin. Their log, builds/CELL+SUITE.log, says "
    "what they changed. If they did not, read the cell's own build log."
)
_HOST_ADVICE = (
    "With --runtime host nothing is installed. Install the pin, or choose a cell that pins what "
    "this host has, or nothing."
)
_UNREPORTED_ADVICE = (
    "The tests' processes did not report it, and nor did the probe that follows them. "
    "Read the end of the job's log."
)
_STALE_HOST_ADVICE = "Install the project again, or with `pip install -e`."
_WORLD_ADVICE = (
    "Each library needs its own launcher: torchrun for torch.distributed, or the mpirun of its "
    "own MPI. Check the suite's `launcher`, the cell's MPI, and any world size that a test sets."
)
_STALE_ADVICE = (
    "Build the cell from the project's files: list them in `inputs` under [venv], or COPY them "
    "in the Dockerfile. Or pass --package NAME=. to install the project over the cell's copy."
)
_NO_GPU = "this is a GPU cell, but its test processes saw no GPU"
_GPU_ADVICE = (
    "Run `harness doctor`, and look in the job's log for a CUDA library that did not load."
)

_OF_A_STARTED_RANK = (protocol.Launched, protocol.Started, protocol.Finished)

_MAX_DIFFERENCES = 10


class Environment:
    """What a job's processes have reported of themselves. Each is checked, as ranks may differ.

    One is made for each job. Each attempt calls `begin_attempt`, and then `feed` for each event.
    After the last attempt, nodes for which `needs_probe` holds are probed, and `close` is called.
    `checks` and `judge` may be called at any time. A lack of evidence is red only after `close`.
    """

    def __init__(
        self,
        cell: Cell,
        replaced: Collection[str] = (),
        ranks: int | None = None,
        launcher: str = "mpi",
        is_built: bool = True,
        has_requirements: bool = False,
        is_across_nodes: bool = False,
    ) -> None:
        """`is_built` is False for the host's own Python, where no build installed the pins."""
        self.cell = cell
        self.is_built = is_built
        self.is_across_nodes = is_across_nodes
        self.loaded = Loaded()
        self.by_node: dict[str, Loaded] = {}
        self._pins = PinEvidence(cell, replaced, is_built)
        self._pin_advice = _REQUIREMENTS_ADVICE if has_requirements else _PIN_ADVICE
        # The nodes on which a process has lived to give its last report.
        self._complete: set[str] = set()
        # The job's nodes, once no more reports will come.
        self._final_nodes: Sequence[str] = ()
        self._nodes_without_gpu: set[str] = set()
        self._is_under_mpi = bool(mpi_kinds(launcher))
        self._worlds: dict[int, AttemptWorld] = {}
        self._world: AttemptWorld | None = None
        self._stale: dict[str, str] = {}
        self._imported_from_project: set[str] = set()
        self.begin_attempt(1, ranks)

    @property
    def differences(self) -> dict[str, str]:
        """Map each difference from the pins, in words, to the build arg that it is about."""
        return {pin.difference: pin.arg for pin in self._pins.broken()}

    def begin_attempt(self, number: int, ranks: int | None) -> None:
        """The events that follow are this attempt's. One that starts again replaces itself."""
        self._world = None
        self._worlds.pop(number, None)
        if ranks:
            self._world = AttemptWorld(ranks, self._is_under_mpi)
            self._worlds[number] = self._world

    def feed(self, event: Event, node: str = "") -> None:
        if isinstance(event, Probed):
            self._on_probe(event, node)
        elif isinstance(event, Stale):
            self._stale.update(printable_items(event.packages))
        elif self._world:
            self._world.feed(event)

    def needs_probe(self, node: str) -> bool:
        """Say whether the tests' processes have left something unknown about a node."""
        return node not in self._complete or self._pins.needs_a_search(node)

    def close(self, nodes: Sequence[str]) -> None:
        """Note that these nodes will report nothing more. What is still open is now red."""
        self._final_nodes = nodes

    def versions(self) -> tuple[Version, ...]:
        """List each pin and each loaded library, for the reports."""
        return tuple(self._pins.versions(self.loaded))

    def checks(self) -> list[tuple[CheckKind, str, bool | None]]:
        """List the kind and name of each check, and whether it is met. None means no evidence.

        `judge` adds an error for each False, and after `close` for each None. Until then the job
        has not ended, and evidence may still come.

        A pin is named by its build arg. It is met when every node has shown it, and none differs.

        A world is met when a library reported the number of ranks that was launched, and none
        reported another. If the tests start no MPI, Horovod or torch.distributed, the proof is
        that the launcher started every rank. An attempt that ended with neither proof, and before
        any rank had passed a test, is not listed: no result rests on its world.
        """
        nodes = self._final_nodes or list(self.by_node) or [""]
        checks: list[tuple[CheckKind, str, bool | None]] = []
        checks += [("pin", arg, met) for arg, met in self._pins.checks(nodes).items()]
        for number, world in self._worlds.items():
            if world.met is not None or world.has_a_pass:
                checks.append(("world", f"attempt {number}", world.met))
        return checks

    def judge(self, tests: Sequence[Test]) -> list[Test]:
        """Add any `(environment)` error, and fail the tests that passed in the wrong place."""
        problems = self._package_problems()
        # The message and the advice for each pass, if no pass counts.
        wrong_place = None
        for world in self._worlds.values():
            for problem in world.problems(self._mpi_name):
                problems[problem] = _WORLD_ADVICE
                wrong_place = f"Did not run in a world of {world.ranks} ranks", _WORLD_ADVICE
        if self._nodes_without_gpu:
            problems[self._with_nodes(_NO_GPU, self._nodes_without_gpu)] = _GPU_ADVICE
            wrong_place = "Ran without a GPU, in a GPU cell", _GPU_ADVICE
        judged = []
        for test in tests:
            if wrong_place and test.verdict in ("passed", "flaky"):
                message, advice = wrong_place
                test = turned_red(test, message, advice)
            judged.append(test)
        unreported = list(self._unreported())
        if problems or unreported:
            judged.append(_environment_error(problems, unreported))
        return judged

    def _package_problems(self) -> dict[str, str]:
        """Map each broken pin, and each stale copy of the project, to its advice."""
        pin_advice = self._pin_advice if self.is_built else _HOST_ADVICE
        stale_advice = _STALE_ADVICE if self.is_built else _STALE_HOST_ADVICE
        problems = {}
        for pin, nodes in self._pins.broken().items():
            problems[self._with_nodes(pin.difference, nodes)] = pin_advice
        for name, file in self._stale.items():
            if name not in self._imported_from_project:
                message = f"the cell has its own copy of {name}, which differs from {file}"
                problems[message] = stale_advice
        return problems

    @property
    def _mpi_name(self) -> str:
        facts = self.loaded.facts
        is_loaded = "mpi.from" in facts and not facts["mpi.from"].endswith(NOT_LOADED)
        return facts["mpi"] if is_loaded else "MPI"

    def _unreported(self) -> Iterator[str]:
        """Say what the job has ended without showing."""
        if not self._final_nodes:
            return
        for pin, nodes in self._pins.open(self._final_nodes).items():
            yield self._with_nodes(f"{pin.claim}, but no process reported what it had", nodes)
        reported = {node for node, loaded in self.by_node.items() if "gpus" in loaded.facts}
        without_report = [node for node in self._final_nodes if node not in reported]
        if self.cell.gpu and without_report:
            yield self._with_nodes(
                "this is a GPU cell, but no process reported its GPUs", without_report
            )
        for number, world in self._worlds.items():
            if world.met is None and world.has_a_pass:
                unstarted = name_ranks(world.unstarted)
                yield f"attempt {number} has no proof of its world: {unstarted} never started"

    def _with_nodes(self, problem: str, nodes: Collection[str]) -> str:
        """Add the nodes that had a problem, unless all had it."""
        if len(nodes) < len({*self.by_node, *self._final_nodes}):
            return f"{problem}, on {name_nodes(sorted(nodes))}"
        return problem

    def _on_probe(self, probe: Probed, node: str) -> None:
        report = cleaned(Loaded(probe.facts, probe.packages, probe.modules))
        facts = self._pins.add(node, report)
        for loaded in (self.loaded, self.by_node.setdefault(node, Loaded())):
            loaded.facts.update(facts)
            loaded.modules.update(report.modules)
            loaded.packages.update(report.packages)
        self._imported_from_project.update(probe.local)
        if probe.final:
            self._complete.add(node)
        if facts.get("gpus") == "none":
            self._nodes_without_gpu.add(node)


def _environment_error(problems: dict[str, str], unreported: Sequence[str]) -> Test:
    """Make the error from a map of each problem to its advice, and from what is not known."""
    is_deterministic = bool(problems)
    problems = problems | dict.fromkeys(unreported, _UNREPORTED_ADVICE)
    first_advice, *_ = problems.values()
    test = error_test(names.ENVIRONMENT, "; ".join(problems), first_advice)
    assert test.cause
    cause = replace(test.cause, deterministic=is_deterministic)
    if len(problems) == 1:
        return replace(test, cause=cause)
    # One run for each, so that an [[expect]] for one problem does not excuse another.
    runs = tuple(Run(0, None, "error", message=problem, cause=cause) for problem in problems)
    return replace(test, cause=cause, runs=runs)


# ---- The size of an attempt's world


@dataclass
class AttemptWorld:
    """The evidence of how many ranks were in one attempt's world.

    `Environment` makes one as an attempt under ranks begins, and feeds it that attempt's events.
    The other members may be read at any time.
    """

    ranks: int
    is_under_mpi: bool
    # Some rank has passed a test, so something rests on this world.
    has_a_pass: bool = False
    _started: set[int] = field(default_factory=set)
    _worlds: dict[protocol.World, None] = field(default_factory=dict)

    def feed(self, event: protocol.Event) -> None:
        if isinstance(event, _OF_A_STARTED_RANK):
            self._started.add(event.process_index)
        if isinstance(event, protocol.World):
            self._worlds[event] = None
        elif isinstance(event, protocol.Finished):
            self.has_a_pass |= event.outcome == "passed"
        elif isinstance(event, protocol.Exited):
            self.has_a_pass |= event.clean

    @property
    def met(self) -> bool | None:
        """Say whether the world had the right size. None means that there is no evidence."""
        if any(self._wrong()):
            return False
        if self._worlds or not self.unstarted:
            return True
        return None

    @property
    def unstarted(self) -> set[int]:
        return set(range(self.ranks)) - self._started

    def problems(self, mpi_name: str) -> Iterator[str]:
        processes: dict[tuple[str, int], set[int]] = {}
        for world in self._wrong():
            processes.setdefault((world.library, world.size), set()).add(world.process_index)
        for (library, size), indexes in processes.items():
            name = mpi_name if library == "MPI" else printable(library)
            placed = f"{name} put {name_ranks(indexes)} in a world of {size}"
            yield f"{self.ranks} ranks were launched, but {placed}"

    def _wrong(self) -> Iterator[protocol.World]:
        in_other_library = {world.process_index for world in self._worlds if world.library != "MPI"}
        for world in self._worlds:
            # Under Gloo or torchrun, an import may start MPI beside the world that the rank uses.
            is_unused = (
                world.library == "MPI"
                and not self.is_under_mpi
                and world.process_index in in_other_library
            )
            if world.size != self.ranks and not is_unused:
                yield world


def node_differences(loaded: Mapping[str, Loaded]) -> list[str]:
    """Return a sentence for each library or fact in which the nodes differ."""
    sentences = []
    for name, values in _compared(loaded):
        nodes: dict[str, list[str]] = {}
        for node, value in sorted(values.items()):
            nodes.setdefault(value, []).append(node)
        if len(nodes) > 1:
            rarest_first = sorted(nodes, key=lambda value: len(nodes[value]))
            places = "; ".join(f"{value} on {name_nodes(nodes[value])}" for value in rarest_first)
            sentences.append(f"Its nodes differ in {name}: {places}.")
    sentences = list(dict.fromkeys(sentences))
    shown = sentences[:_MAX_DIFFERENCES]
    if rest := sentences[_MAX_DIFFERENCES:]:
        shown.append(f"Its nodes differ in {len(rest)} more ways.")
    return shown


def _compared(loaded: Mapping[str, Loaded]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each fact, module and package with its value on each node."""
    # A node may have had no need to load a library, so only those that did are compared.
    yield from _by_name({node: report.facts for node, report in loaded.items()})
    yield from _by_name({node: report.modules for node, report in loaded.items()})
    # But a list of packages has all that is installed.
    packages = {node: report.packages for node, report in loaded.items() if report.packages}
    for name, versions in _by_name(packages):
        yield name, {node: versions.get(node, "not installed") for node in packages}


def _by_name(by_node: Mapping[str, dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    by_name: dict[str, dict[str, str]] = {}
    for node, values in by_node.items():
        for name, value in values.items():
            by_name.setdefault(name, {})[node] = value
    return sorted(by_name.items())
