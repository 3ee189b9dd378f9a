"""Tell from the stacks of a test's own processes which of them hold up the rest."""

import re
from itertools import takewhile

from harness.agent.process_events import Child, Frame, Raised
from harness.util.text import name_ranks
from harness.verdicts.attempt.children import Family, Mishap
from harness.verdicts.attempt.stacks import (
    Threads,
    format_stack,
    is_in_library,
    is_waiting,
    main_thread,
    position,
    ranks_elsewhere,
)

# Code in these files waits for another process or thread.
_WAITING_FILE = re.compile(
    r"/(multiprocessing|concurrent|asyncio|horovod/runner|torch/distributed/elastic)/"
    r"|/(subprocess|threading|queue|selectors|common_distributed)\.py"
)
_WAITING_CALL = re.compile(r"\bos\.(wait\w*|system)\(|\.(acquire|accept|recv\w*|read(line)?)\(")
_THREAD_FILES = ("/threading.py", "/queue.py")
_JOINS = ("join", "_shutdown")
_MAX_STACKS_SHOWN = 8
_MAX_PLACES_NAMED = 3


class Hang:
    """The children that had not finished when a test timed out, or gave up on them."""

    def __init__(self, family: Family, waits_for_children: bool) -> None:
        self._family = family
        self._waits_for_children = waits_for_children
        self._stuck = _stuck(family)
        self._running = [child for child in self._stuck if not waits_for_others(child.threads)]
        # Those in a collective, or at a line of the tests' own code. An idle helper is not.
        self._waiting = [child for child in self._stuck if _is_held_up(child)]
        self.culprits = self._find_culprits()

    @property
    def rank(self) -> int | None:
        """Name a rank only if the stacks set it apart."""
        places = {position(child.threads) for child in self.culprits}
        are_others_waiting = any(child not in self.culprits for child in self._waiting)
        if len(self.culprits) == 1 or (len(places) == 1 and are_others_waiting):
            return self._family.rank_of(self.culprits[0])
        return None

    def may_follow_from(self, mishap: Mishap) -> bool:
        """Say whether this is what the others, or the test itself, are waiting for in vain."""
        # One that is stuck in its own code, and holds up others, has a fault of its own.
        if self._waiting and any(one in self._running for one in self.culprits):
            return False
        child = mishap.child
        is_awaited = self._waits_for_children and not self._running
        if child is None:
            return is_awaited
        if mishap.error and mishap.is_death and is_of_a_pool(child):
            # Its initializer has failed, as that of each new worker will.
            return self._waits_for_children
        waiting = [one for one in self._waiting if one.pid != child.pid and are_peers(one, child)]
        if mishap.error and not mishap.is_death:
            return bool(waiting) and _has_done_nothing_since(child, mishap.error)
        if any(one.started < (child.reaped or mishap.time) for one in waiting):
            return True
        if self._family.has_shell_gone_on(child):
            return False
        if child.reaped is None:
            # Nobody has noticed, so the test may be polling for what it was to do.
            return is_awaited or not self._waits_for_children
        # `subprocess` has told the test of the failure, and multiprocessing has not.
        is_latest = child.reaped > self._family.last_started
        return is_awaited and child.is_worker and (is_latest or is_of_a_pool(child))

    def describe(self) -> str:
        by_place = _by_place(self.culprits)
        places = [
            f"{self._names(children)} {'were' if len(children) > 1 else 'was'} {place}"
            for place, children in by_place.items()
        ]
        text = "; ".join(places[:_MAX_PLACES_NAMED])
        others = [child for child in self._waiting if child not in self.culprits]
        others.sort(key=lambda child: child.rank is None)
        for place, children in list(_by_place(others).items())[:1]:
            text += f", while {self._names(children)} waited {place}"
        return text

    def _find_culprits(self) -> list[Child]:
        if elsewhere := self._ranks_elsewhere():
            # A rank may in turn wait for a child of its own, such as a DataLoader's worker.
            pids = {child.pid for child in elsewhere if child not in self._running}
            below = [child for child in self._running if pids.intersection(child.ancestors)]
            return below or elsewhere
        # One that has children of its own, and none of the tests' code on its stack, is a launcher.
        parents = {pid for child in self._stuck for pid in child.ancestors}
        running = [one for one in self._running if one.pid not in parents or _has_own_code(one)]
        if not self._waits_for_children:
            # The test may be polling its workers. Any other child may only be a server.
            return [one for one in running if any(are_peers(one, peer) for peer in self._waiting)]
        ranks = [child for child in running if child.rank is not None]
        if running:
            return ranks or running
        waiting = [child for child in self._waiting if child.pid not in parents]
        # One that waits for a lock or a thread of its own holds up those that wait for it.
        return [child for child in waiting if _waits_for_itself(child)] or waiting

    def _ranks_elsewhere(self) -> list[Child]:
        stuck = {child.rank: child for child in self._stuck if child.rank is not None}
        waiting = [child for child in stuck.values() if is_waiting(child.threads)]
        if not waiting:
            return []
        began = min(child.started for child in waiting)
        finished = {
            child.rank: child
            for child in self._family.children
            if child.rank is not None and child.rank not in stuck and self._has_left(child, began)
        }
        stacks = {rank: child.threads for rank, child in stuck.items()}
        ranks = {**finished, **stuck}
        return [ranks[rank] for rank in ranks_elsewhere(stacks, list(finished))]

    def _has_left(self, child: Child, since: float) -> bool:
        """Say whether a rank has ended well, or is in MPI_Finalize, where it has no stack."""
        if child.ended is None or self._family.is_orphan(child):
            return not main_thread(child.threads)
        return child.status == 0 and child.ended > since

    def _names(self, children: list[Child]) -> str:
        first = self._family.name(children[0])
        ranks = [child.rank for child in children if child.rank is not None]
        if first.startswith("rank") and len(ranks) == len(children):
            return name_ranks(ranks)
        return f"{first} and {len(children) - 1} more" if len(children) > 1 else first


def waits_for_others(threads: Threads) -> bool:
    """Say whether a process is in a collective, or waits for a process, a queue or a lock."""
    frames = main_thread(threads)
    if not frames or is_waiting(threads):
        return True
    innermost = frames[0]
    if is_in_library(innermost) and _WAITING_FILE.search(innermost.file):
        return True
    return bool(_WAITING_CALL.search(innermost.source))


def is_of_a_pool(child: Child | None) -> bool:
    """A `multiprocessing.Pool` replaces a worker that dies, and waits for its task for ever."""
    return child is not None and child.is_worker and child.name == "worker"


def stacks_of(family: Family, without: Child | None = None) -> str:
    """Show each different stack once, and those with the tests' own code first."""
    by_stack: dict[str, list[Child]] = {}
    for child in sorted(_stuck(family), key=lambda child: not _has_own_code(child)):
        if not (without and child.pid == without.pid):
            by_stack.setdefault(format_stack(child.threads), []).append(child)
    sections = []
    for stack, children in list(by_stack.items())[:_MAX_STACKS_SHOWN]:
        more = f" and {len(children) - 1} more" if len(children) > 1 else ""
        sections.append(f"In {family.name(children[0])}{more}:\n{stack}")
    return "\n".join(sections)


def _stuck(family: Family) -> list[Child]:
    """List those that still run. If none of them is busy, add those that were stopped last."""
    with_stack = [_as_awaited(child) for child in family.children if main_thread(child.threads)]
    newer = [child for child in with_stack if not child.is_older]
    if any(_has_own_code(child) and not child.ancestors for child in newer):
        # What an earlier test has left hanging is not what this one waits for.
        with_stack = newer
    running = [child for child in with_stack if child.ended is None]
    stopped = [child for child in with_stack if family.was_stopped(child)]
    if any(map(_has_own_code, running)):
        return running
    return running + [child for child in stopped if (child.ended or 0) > family.last_started]


def _as_awaited(child: Child) -> Child:
    """If its main thread only joins another that is in the tests' own code, put that one first."""
    main, *others = child.threads
    if not any(frame.function in _JOINS for frame in takewhile(_is_in_threading, main)):
        return child
    for frames in others:
        if not all(map(is_in_library, frames)) and not waits_for_others([frames]):
            others.remove(frames)
            return child._replace(threads=[frames, main, *others])
    return child


def _is_in_threading(frame: Frame) -> bool:
    return frame.file.endswith(_THREAD_FILES)


def _is_flushing(child: Child) -> bool:
    """A worker cannot exit until what it has put into a queue has been read."""
    return any(frame.function == "_finalize_join" for frame in main_thread(child.threads))


def are_peers(one: Child, other: Child) -> bool:
    are_ranks = one.rank is not None and other.rank is not None
    return are_ranks or one.name == other.name or one.pid in other.ancestors


def _has_done_nothing_since(child: Child, error: Raised) -> bool:
    """Say whether a worker has gone back to wait for a task, where it caught its error."""
    if not waits_for_others(child.threads) or is_waiting(child.threads):
        return False
    own = [frame for frame in main_thread(child.threads) if not is_in_library(frame)]
    return not own or own[0].function in [frame.function for frame in error.frames[-1:]]


def _waits_for_itself(child: Child) -> bool:
    frames = main_thread(child.threads)
    in_libraries = takewhile(is_in_library, frames)
    is_threading = all(map(_is_in_threading, in_libraries))
    is_lock = is_in_library(frames[0]) or ".acquire(" in frames[0].source
    return is_threading and is_lock and not is_waiting(child.threads)


def _is_held_up(child: Child) -> bool:
    if is_waiting(child.threads) or _is_flushing(child):
        return True
    return waits_for_others(child.threads) and _has_own_code(child)


def _has_own_code(child: Child) -> bool:
    return not all(map(is_in_library, main_thread(child.threads)))


def _by_place(children: list[Child]) -> dict[str, list[Child]]:
    by_place: dict[str, list[Child]] = {}
    for child in children:
        by_place.setdefault(_place_of(child), []).append(child)
    return by_place


def _place_of(child: Child) -> str:
    if child.ended is not None and child.status == 0:
        return "already finished"
    if _is_flushing(child):
        return "at its exit, with data in a queue that nobody had read"
    if not (found := position(child.threads)):
        return "elsewhere, with no Python stack"
    if waits_for_others(child.threads) and not _is_held_up(child):
        return "idle, with no task" if child.is_worker else f"idle at {found}"
    return f"at {found}"
