"""Find out that the ranks which remain in a test wait for ones that have left it."""

from __future__ import annotations

from typing import NamedTuple

from ..orders import AskBlocked
from ..protocol import BlockedAnswer

_SECONDS_BETWEEN_ROUNDS = 0.2
_MAX_SECONDS_BETWEEN_ROUNDS = 5
# Ranks seldom finish a healthy test at the same moment.
_SECONDS_BEFORE_ASKING = 0.3
# One round is not enough: a rank that was descheduled may not have had its turn to go on.
_BLOCKED_ROUNDS_FOR_DEADLOCK = 2


class Parting(NamedTuple):
    """Some of the ranks have left a test, and the others remain in it."""

    left: frozenset[int]
    ranks: int
    # One that left has failed. So the test is red, whatever the others are still to do.
    has_failed: bool
    # A script's rank that has left has no Python to answer.
    can_ask_all: bool

    @property
    def remaining(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank not in self.left]

    @property
    def asked(self) -> list[int]:
        return list(range(self.ranks)) if self.can_ask_all else self.remaining


class DeadlockDetector:
    """Finds out whether the remaining ranks are all blocked at the same time, by asking in rounds.

    The watchdog has one. It calls `next_round` often, and gives each answer to `observe`. The count
    of rounds starts again whenever the ranks in question change.

    Each answer covers the time since the previous round. A round starts only when all have answered
    the previous one, so the times that the answers cover overlap.
    """

    def __init__(self) -> None:
        # At a deadlock, the ranks that have left and may be members of what the others wait in.
        self.awaited: set[int] = set()
        self._round = 0
        self._blocked_rounds = 0
        self._next_round_at = 0.0
        self._parting: Parting | None = None
        self._parted_at = 0.0
        # None between rounds.
        self._answers: dict[int, BlockedAnswer] | None = None

    def is_deadlocked(self, parting: Parting) -> bool:
        return parting == self._parting and self._blocked_rounds >= _BLOCKED_ROUNDS_FOR_DEADLOCK

    def next_round(self, parting: Parting | None, now: float) -> AskBlocked | None:
        """Return the order for a new round, if one is due."""
        if parting != self._parting:
            self.reset()
            self._parting = parting
            self._parted_at = now
            self._next_round_at = now
            if parting and not parting.has_failed:
                self._next_round_at += _SECONDS_BEFORE_ASKING
        if not parting or self._answers is not None or now < self._next_round_at:
            return None
        self._round += 1
        self._answers = {}
        return AskBlocked(parting.asked, self._round, sorted(parting.left))

    def reset(self) -> None:
        """Forget all answers, as when a new test starts."""
        self._parting = None
        self._answers = None
        # The first round does not count, since its answers cover an earlier time.
        self._blocked_rounds = -1

    def observe(self, event: BlockedAnswer, now: float) -> None:
        parting = self._parting
        answers = self._answers
        if not parting or answers is None or event.round != self._round:
            return
        answers[event.process_index] = event
        if len(answers) < (parting.ranks if parting.can_ask_all else len(parting.remaining)):
            return
        self._answers = None
        remaining = [answers[rank] for rank in parting.remaining]
        left = [answers[rank] for rank in parting.left if rank in answers]
        may_yet_join = not parting.has_failed and not all(answer.is_blocked for answer in left)
        if not may_yet_join and all(_waits_in_vain(one, left, parting) for one in remaining):
            self._blocked_rounds += 1
            self.awaited = set()
            for answer in remaining:
                self.awaited |= parting.left.intersection(answer.members or parting.left)
        else:
            self._blocked_rounds = 0
        pause = _SECONDS_BETWEEN_ROUNDS
        if not (self._blocked_rounds or parting.has_failed):
            # A rank may rightly work alone for minutes, and each question disturbs it a little.
            pause = min(max(pause, (now - self._parted_at) / 10), _MAX_SECONDS_BETWEEN_ROUNDS)
        self._next_round_at = now + pause


def _waits_in_vain(answer: BlockedAnswer, left: list[BlockedAnswer], parting: Parting) -> bool:
    if not answer.is_blocked:
        return False
    for group, number in (answer.calls or {}).items():
        if any((other.calls or {}).get(group, number) < number for other in left):
            return True
    if answer.members is not None and parting.left.isdisjoint(answer.members):
        return False
    # A broadcast's root or a reduce's sender rightly leaves while the others still work on it.
    return parting.has_failed or answer.is_overdue
