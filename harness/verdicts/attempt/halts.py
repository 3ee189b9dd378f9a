"""Why an attempt was ended early, as a fault of each process that it concerns."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from harness.agent.process_events import Frame, HaltCause, Phase
from harness.diagnosis import cause_of, diagnose_exit
from harness.results.outcomes import Cause, Predicate
from harness.util.text import name_ranks
from harness.verdicts.attempt.process import Death, Fault, Process
from harness.verdicts.attempt.stacks import (
    Threads,
    format_stack,
    position,
    project_line,
    ranks_elsewhere,
)

# A halt comes after every fault that the processes reported themselves.
_LAST = math.inf
_BUSY = ("starting", "testing", "exiting")
_DOING = {"starting": " while starting", "exiting": " while exiting"}
_PEER_LIBRARIES = re.compile("gloo|horovod|nccl", re.IGNORECASE)
_EARLY_EXIT_ADVICE = "Find where this rank leaves the script without the others."
_TEARDOWN_ADVICE = "It did not end after its failure. See where its stack is, or raise `grace`."
_ELSEWHERE_ADVICE = "The named rank did not get to where the others were. See what it was doing."
_LEFT_ADVICE = (
    "Every rank has to make the same collectives. Look for a skip, a return or a shorter loop on "
    "the named rank. `--verify collectives` shows where the ranks' calls part."
)
_TIE_ADVICE = "The stacks do not show who waits for whom. Compare them, or raise the time limit."
_HANG_ADVICE = "It did not finish in time. See where its stack is, or raise the suite's `timeout`."


@dataclass(frozen=True)
class Halt:
    """The state of an attempt's processes when the coordinator ended it. Keys are indexes."""

    cause: HaltCause
    processes: Sequence[Process]
    phases: Mapping[int, Phase]
    stacks: Mapping[int, Threads]
    seconds: float
    detail: str
    launcher_output: str
    native: Mapping[int, Sequence[Frame]] = field(default_factory=dict)
    # The ranks that Horovod was waiting for, and what else is known of a timeout.
    missing: frozenset[int] = frozenset()
    remark: str = ""
    hang_advice: str = _HANG_ADVICE

    @cached_property
    def busy(self) -> list[Process]:
        return [process for process in self.processes if self.phases[process.index] in _BUSY]

    @property
    def first_to_exit(self) -> Process | None:
        """Return the first script that exited with status 0."""
        exited = (process for process in self.processes if process.exit_order is not None)
        return min(exited, key=lambda process: process.exit_order or 0, default=None)

    @property
    def timed_out(self) -> str:
        remark = f" ({self.remark})" if self.remark else ""
        return f"Timed out after {self.seconds:g} s{remark}"

    def doing(self, process: Process) -> str:
        return _DOING.get(self.phases[process.index], "")

    def place(self, process: Process) -> str:
        found = position(self.stacks[process.index])
        return f" at {found}" if found else ""

    def stopped(self, process: Process, message: str) -> Fault:
        return replace(self.with_stack(process, message, None), outcome="stopped")

    def with_stack(self, process: Process, message: str, cause: Cause | None) -> Fault:
        threads = self.stacks[process.index]
        stack = format_stack(threads, self.native.get(process.index, ()))
        file, line = project_line(threads)
        return Fault(message, cause, _LAST, stack, is_stack=bool(stack), file=file, line=line)


def faults_of(halt: Halt) -> dict[int, Fault]:
    """Return the fault of each process that the halt concerns, by its index."""
    explain = _EXPLAINERS.get(halt.cause)
    return explain(halt) if explain else {}


def _crash(halt: Halt) -> dict[int, Fault]:
    deaths = _deaths_in_order(halt)
    first, first_death = deaths[0]
    if halt.first_to_exit and not first.abort_message:
        # MPICH kills the keepers too, and then no status is known.
        died_with_keeper = first_death.status is None and not first_death.out_of_memory
        if first_death.by_launcher or died_with_keeper or _has_lost_a_peer(first):
            return _exited_early(halt, halt.first_to_exit)
    because = f"after {first.title.lower()} ended"
    faults = {}
    for process in halt.busy:
        faults[process.index] = halt.stopped(process, f"Stopped{halt.place(process)} {because}")
    for process, death in deaths:
        if death.by_launcher and not first_death.by_launcher:
            faults[process.index] = halt.stopped(process, f"Killed by the launcher {because}")
        else:
            faults[process.index] = process.fault_of_death(death)
    if first.rank is None:
        # Workers are in different tests, so each of those tests needs the cause for itself.
        cause = faults[first.index].cause
        for index, fault in faults.items():
            faults[index] = replace(fault, cause=fault.cause or cause)
    return faults


def _deaths_in_order(halt: Halt) -> list[tuple[Process, Death]]:
    """Put first the death that the others followed from."""

    def order(entry: tuple[Process, Death]) -> tuple[bool, bool, int]:
        process, death = entry
        return not process.abort_message, death.by_launcher, death.order

    deaths = [(process, process.death) for process in halt.processes if process.death]
    deaths.sort(key=order)
    first, first_death = deaths[0]
    if first_death.status is not None or first.rank is None:
        return deaths
    # The launcher has seen a keeper die, or a rank abort, and has killed the other keepers.
    ordered = [deaths[0]]
    for process, death in deaths[1:]:
        if death.status is None:
            death = replace(death, by_launcher=True)
        ordered.append((process, death))
    return ordered


def _has_lost_a_peer(process: Process) -> bool:
    if not process.faults:
        return False
    fault = process.faults[0]
    return bool(fault.cause and fault.cause.follow_on and _PEER_LIBRARIES.search(fault.message))


def _exited_early(halt: Halt, culprit: Process) -> dict[int, Fault]:
    """Blame a rank that left early. MPI ends the job when one exits without finalizing."""
    faults = {}
    for process in halt.processes:
        if process.exit_order is None:
            message = f"Stopped after {culprit.title.lower()} ended"
            faults[process.index] = halt.stopped(process, message)
    predicate = Predicate("exited with code 0 while the others were still running")
    message = predicate.sentence(culprit.title)
    cause = cause_of("crash", message, _EARLY_EXIT_ADVICE)
    faults[culprit.index] = Fault(message, cause, 0, predicate=predicate)
    return faults


def _blocked(halt: Halt) -> dict[int, Fault]:
    failed = [process for process in halt.processes if process.faults]
    if halt.first_to_exit and failed and all(map(_has_lost_a_peer, failed)):
        # They are only slow to exit.
        return _exited_early(halt, halt.first_to_exit)
    waited = halt.detail or f"{halt.seconds:g} s after the first failure"
    # Ranks that all failed alike are in step, so none is waiting for another: this is a new fault.
    is_new_fault = len(halt.busy) == len(halt.processes) and _all_failed_alike(halt.processes)
    faults = {}
    for process in halt.busy:
        fault = halt.stopped(process, f"Still blocked{halt.place(process)}, {waited}")
        if is_new_fault:
            fault = replace(fault, cause=cause_of("stall", fault.message, _TEARDOWN_ADVICE))
        faults[process.index] = fault
    return faults


def _all_failed_alike(processes: Sequence[Process]) -> bool:
    if not all(process.faults for process in processes):
        return False
    return len({process.faults[0].message for process in processes}) == 1


def _left(halt: Halt) -> dict[int, Fault]:
    """Blame the ranks that left, as at a timeout, and count those that waited as stopped."""
    left = {process.index for process in halt.processes} - {one.index for one in halt.busy}
    awaited = name_ranks(left)
    others = _describe_others(halt, left)
    faults = {}
    for process in halt.processes:
        if process.index in left:
            predicate = Predicate(f"finished without joining a collective in which {others}")
            message = predicate.sentence(process.title)
            cause = cause_of("stall", message, _LEFT_ADVICE)
            faults[process.index] = Fault(message, cause, _LAST, predicate=predicate)
        else:
            message = f"Blocked{halt.place(process)}, waiting for {awaited}"
            faults[process.index] = halt.stopped(process, message)
    return faults


def _timeout(halt: Halt) -> dict[int, Fault]:
    stuck = _stuck_processes(halt)
    if not stuck:
        message = f"{halt.timed_out}: every test process had ended, but their launcher did not"
        return {halt.processes[0].index: Fault(message, cause_of("launcher", message), _LAST)}
    starting = [process for process in halt.busy if halt.phases[process.index] == "starting"]
    ranks = [process for process in starting if process.rank is not None]
    unstarted = [process for process in ranks if not process.launched]
    if unstarted:
        return _never_started(halt, unstarted)
    if stuck[0].rank is None:
        return _hung(halt, stuck)
    stacks = {process.index: halt.stacks[process.index] for process in halt.busy}
    exiting = [index for index in stacks if halt.phases[index] == "exiting"]
    finished = [process.index for process in halt.processes if process.index not in stacks]
    elsewhere = set(ranks_elsewhere(stacks, finished, exiting))
    # Horovod knows whom it waits for. The stacks can only tell which of those is at fault.
    if halt.missing and halt.missing < halt.stacks.keys():
        elsewhere = elsewhere & halt.missing or set(halt.missing)
    if elsewhere:
        return _held_up(halt, elsewhere)
    by_place: dict[str, list[int]] = {}
    for process in stuck:
        by_place.setdefault(halt.place(process), []).append(process.index)
    if len(by_place) > 1:
        return _at_different_lines(halt, stuck, by_place)
    return _hung(halt, stuck)


def _stuck_processes(halt: Halt) -> list[Process]:
    launched = [process for process in halt.busy if process.launched]
    # An xdist controller is never busy, and may be the only one with a stack.
    unfinished = [process for process in halt.processes if not process.finished]
    with_stack = [process for process in unfinished if halt.stacks[process.index]]
    return launched or with_stack or halt.busy


def _hung(halt: Halt, stuck: Iterable[Process]) -> dict[int, Fault]:
    faults = {}
    for process in stuck:
        message = f"{halt.timed_out}{halt.doing(process)}{halt.place(process)}"
        cause = cause_of("stall", message, halt.hang_advice)
        faults[process.index] = halt.with_stack(process, message, cause)
    return faults


def _at_different_lines(
    halt: Halt, stuck: Iterable[Process], by_place: Mapping[str, list[int]]
) -> dict[int, Fault]:
    """Name every place, since the stacks do not show which rank is at fault."""
    places = "; ".join(
        name_ranks(ranks) + (place or " with no stack") for place, ranks in by_place.items()
    )
    faults = {}
    for process in stuck:
        message = f"{halt.timed_out}{halt.doing(process)} at different lines: {places}"
        cause = cause_of("stall", message, _TIE_ADVICE)
        faults[process.index] = halt.with_stack(process, message, cause)
    return faults


def _held_up(halt: Halt, elsewhere: set[int]) -> dict[int, Fault]:
    """Blame the ranks that were elsewhere, and count those that waited for them as stopped."""
    # These are the same for every rank, and there may be a thousand.
    awaited = name_ranks(elsewhere)
    others = _describe_others(halt, elsewhere)
    faults = {}
    for process in halt.processes:
        if process.index in elsewhere:
            where = _describe_elsewhere(halt, process)
            message = f"{halt.timed_out}{halt.doing(process)}: {where}, while {others}"
            cause = cause_of("stall", message, _ELSEWHERE_ADVICE)
            faults[process.index] = halt.with_stack(process, message, cause)
        elif process in halt.busy:
            message = f"{halt.timed_out}{halt.place(process)}, waiting for {awaited}"
            faults[process.index] = halt.stopped(process, message)
    return faults


def _never_started(halt: Halt, unstarted: list[Process]) -> dict[int, Fault]:
    faults = {}
    for process in halt.busy:
        faults[process.index] = halt.stopped(process, f"{halt.timed_out}{halt.place(process)}")
    ranks = name_ranks(process.index for process in unstarted)
    message = f"{halt.timed_out}: the launcher had not started {ranks}"
    fault = Fault(message, cause_of("launcher", message), _LAST, halt.launcher_output, "error")
    for process in unstarted:
        faults[process.index] = fault
    return faults


def _describe_elsewhere(halt: Halt, process: Process) -> str:
    where = halt.place(process) if process in halt.busy else " as it had already finished"
    return f"rank {process.rank} was elsewhere,{where or ' with no Python stack'}"


def _describe_others(halt: Halt, elsewhere: set[int]) -> str:
    others = [other for other in halt.busy if other.index not in elsewhere]
    if not others:
        return "the others had finished"
    place = halt.place(others[0])
    alike = [other.index for other in others if halt.place(other) == place]
    return f"{name_ranks(alike)} waited{place}"


def _launcher(halt: Halt) -> dict[int, Fault]:
    missing = [process for process in halt.processes if not process.launched]
    message = halt.detail
    if missing and len(missing) < len(halt.processes):
        message = f"{missing[0].title} never started, and {message}"
    cause = diagnose_exit(message, halt.launcher_output, "launcher")
    if cause.category == "user-code":
        cause = replace(cause_of("launcher", message), error=cause.error)
    concerned = missing or halt.busy or halt.processes
    fault = Fault(message, cause, _LAST, halt.launcher_output, "error")
    return {process.index: fault for process in concerned}


_EXPLAINERS: dict[HaltCause, Callable[[Halt], dict[int, Fault]]] = {
    "crash": _crash,
    "blocked": _blocked,
    "left": _left,
    "timeout": _timeout,
    "launcher": _launcher,
}
