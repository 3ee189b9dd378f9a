"""Pair off the calls that the members of one communicator or process group have made."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Callable, Literal, Sequence

from ..call_records import Call
from ..check_events import Mismatched
from .differences import differing_fields, mismatch

# How a process has left a test. After a failure, its calls may stop anywhere. One that is busy has
# left a thread at work.
Ending = Literal["done", "busy", "failed"]

MAX_CALLS_AHEAD = 200_000


@dataclass(eq=False)
class Made:
    """A process's call. One object stands for all its repeats, so that a loop is compared once."""

    call: Call
    test: str | None
    # How many tests its process had finished by then.
    finished: int
    # Who raised an error from it. A wrong argument does so before the call reaches other ranks.
    raised: Literal["", "argument", "library"] = ""


@dataclass(eq=False)
class Caller:
    """A process that records its calls, from its first record until the attempt ends."""

    process_index: int
    is_child: bool
    finished: int = 0
    # By test, with the count above.
    endings: dict[str | None, tuple[Ending, int]] = field(default_factory=dict)
    exit: Ending | None = None

    def ending_of(self, test: str | None, unpaired: Made | None) -> Ending | None:
        """Return None if it may yet make a call of that test's, or may have made it elsewhere."""
        if test not in self.endings:
            return None if unpaired else self.exit
        ending, finished = self.endings[test]
        if unpaired and unpaired.finished < finished:
            return None
        if ending != "busy":
            return ending
        if not unpaired:
            return self.exit
        return None if unpaired.call.is_in_thread else "done"


class CallGroup:
    """One communicator or process group, from when its first member enters it.

    Each call is given to `add`, and is dropped once every member has made it. `review` settles the
    calls that some member will never make. After a difference, or an error that leaves it unknown
    which calls met, the rest of that test's calls are not compared.
    """

    def __init__(
        self,
        title: str,
        size: int,
        on_mismatch: Callable[[Mismatched, list[Caller]], None],
        on_doubt: Callable[[str | None, str, bool], None],
    ) -> None:
        """`on_mismatch` also gets the members that have made no later call here.

        `on_doubt` gets a test, why its calls are not compared, and whether that is a gap.
        """
        self.size = size
        self.callers: dict[int, Caller] = {}
        self._title = title
        self._on_mismatch = on_mismatch
        self._on_doubt = on_doubt
        # By rank, the calls that are not yet paired. No queue is empty.
        self._queues: dict[int, deque[Made]] = {}
        self._given_up: set[str | None] = set()
        self._test: str | None = None
        self._paired = 0
        # Since which call the members have been on different lines, and what they called then.
        self._parted: tuple[int, dict[int, Made]] | None = None

    @property
    def has_unpaired_calls(self) -> bool:
        return bool(self._queues)

    def add(self, rank: int, calls: Sequence[Made]) -> None:
        """All these are of one test."""
        test = calls[0].test
        if test in self._given_up:
            return
        self._queues.setdefault(rank, deque()).extend(calls)
        while len(self._queues) == self.size:
            if not self._drop_matching():
                self._settle_first(is_final=False)
        if len(self._queues.get(rank, ())) > MAX_CALLS_AHEAD:
            reason = f"rank {rank} got over {MAX_CALLS_AHEAD:,} calls ahead on {self._title}"
            self._on_doubt(test, reason, True)
            self._give_up(test)

    def review(self, is_final: bool) -> None:
        """With `is_final`, no more calls will come, so those that are there are compared."""
        while self._queues and self._settle_first(is_final):
            pass

    def lose_track(self, test: str | None) -> None:
        reason = f"A call on {self._title} raised an error, so later ones were not compared"
        self._on_doubt(test, reason, False)
        self._give_up(test)

    def _drop_matching(self) -> bool:
        """Quickly drop the first calls as far as they plainly match. Say whether there were any."""
        count = 0
        for calls in zip(*self._queues.values()):
            if not _plainly_match(calls):
                break
            self._count(calls[0].test, calls)
            count += 1
        for rank, queue in list(self._queues.items()):
            if len(queue) == count:
                del self._queues[rank]
                continue
            for _ in range(count):
                queue.popleft()
        return count > 0

    def _settle_first(self, is_final: bool) -> bool:
        """Deal with the first unpaired call. Return False if it has to wait for more."""
        heads = {rank: queue[0] for rank, queue in self._queues.items()}
        tests = {made.test for made in heads.values()}
        if len(heads) < self.size or len(tests) > 1:
            for test in sorted(tests, key=str):
                if self._settle_left_over(test, heads, is_final):
                    return True
            if len(heads) < self.size and not is_final:
                return False
        self._compare(heads)
        return True

    def _settle_left_over(self, test: str | None, heads: dict[int, Made], is_final: bool) -> bool:
        having = {rank: made for rank, made in heads.items() if made.test == test}
        endings = {}
        for rank, caller in self.callers.items():
            if rank not in having:
                endings[rank] = caller.ending_of(test, heads.get(rank))
        if "failed" in endings.values():
            self._give_up(test)
            return True
        lacking = [rank for rank, ending in endings.items() if ending]
        is_complete = len(having) + len(lacking) == self.size
        if not lacking or not (is_complete or is_final):
            return False
        if not self._drop_refused(having):
            self._report(test, having, lacking)
        return True

    def _compare(self, heads: dict[int, Made]) -> None:
        tests = [made.test for made in heads.values()]
        test = next(filter(None, tests), None)
        raised = [bool(made.raised) for made in heads.values()]
        if differing_fields([made.call for made in heads.values()]):
            if not self._drop_refused(heads):
                self._report(test, heads, [])
            return
        if any(raised) and not all(raised):
            self.lose_track(test)
        else:
            self._count(test, tuple(heads.values()))
        for rank, made in heads.items():
            self._drop(rank, made)

    def _drop_refused(self, heads: dict[int, Made]) -> bool:
        refused = {rank: made for rank, made in heads.items() if made.raised == "argument"}
        for rank, made in refused.items():
            self._drop(rank, made)
        return bool(refused)

    def _drop(self, rank: int, made: Made) -> None:
        queue = self._queues.get(rank)
        if queue and queue[0] is made:
            queue.popleft()
            if not queue:
                del self._queues[rank]

    def _count(self, test: str | None, calls: tuple[Made, ...]) -> None:
        """`calls` has one from each queue, in their order."""
        self._begin(test)
        self._paired += 1
        if _are_on_one_line(calls):
            self._parted = None
        elif not self._parted:
            self._parted = self._paired, dict(zip(self._queues, calls))

    def _begin(self, test: str | None) -> None:
        if test != self._test:
            self._test = test
            self._paired = 0
            self._parted = None

    def _report(self, test: str | None, heads: dict[int, Made], lacking: list[int]) -> None:
        self._begin(test)
        calls = {rank: made.call for rank, made in heads.items()}
        indexes = {rank: caller.process_index for rank, caller in self.callers.items()}
        title = f"Call {self._paired + 1} on {self._title}"
        found = mismatch(test, title, calls, lacking, indexes)._replace(hint=self._hint())
        if any(made.raised for made in heads.values()):
            found = found._replace(counts="if failed")
            self.lose_track(test)
        waiting = [self.callers[rank] for rank in heads if len(self._queues.get(rank, ())) == 1]
        self._on_mismatch(found, waiting)
        for made in heads.values():
            self._give_up(made.test)

    def _hint(self) -> str:
        """A rank with one more batch pairs its last with what the others call after the loop."""
        if not self._parted:
            return ""
        number, heads = self._parted
        first_at: dict[str, int] = {}
        for rank, made in sorted(heads.items()):
            if made.call.file:
                first_at.setdefault(f"{made.call.file}:{made.call.line}", rank)
        places = [f"rank {rank} at {place}" for place, rank in first_at.items()]
        if len(places) < 2:
            return ""
        return f"They have been on different lines since call {number}: {places[0]}, {places[1]}."

    def _give_up(self, test: str | None) -> None:
        self._given_up.add(test)
        for rank, queue in list(self._queues.items()):
            self._queues[rank] = deque(made for made in queue if made.test != test)
            if not self._queues[rank]:
                del self._queues[rank]


@lru_cache(maxsize=256)
def _plainly_match(calls: tuple[Made, ...]) -> bool:
    if any(made.raised or made.test != calls[0].test for made in calls):
        return False
    return not differing_fields([made.call for made in calls])


@lru_cache(maxsize=256)
def _are_on_one_line(calls: tuple[Made, ...]) -> bool:
    return len({(made.call.file, made.call.line) for made in calls}) == 1
