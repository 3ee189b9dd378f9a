"""A test's runs as reports show them: like ranks together, and the one at fault first."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from harness.results.model import JobResult
from harness.results.outcomes import Run, Test, cause_key
from harness.util.text import count_of, first_line, name_ranks

NATIVE_HEADING = "Native frames below it (most recent call first):\n"

_T = TypeVar("_T")
_MAX_NODES_NAMED = 3
_NATIVE = re.compile(rf"{re.escape(NATIVE_HEADING)}((?:  .*\n?)*)")
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) .*most recent call first)", re.MULTILINE)
# Addresses and temporary folders.
_PER_PROCESS = re.compile(r"\b0x[0-9a-fA-F]+|/harness-[\w-]+/")
# Thread ids, ranks and values differ within one stack. Line numbers and exit codes do not.
_NUMBER = re.compile(
    r"((?:\bline |\bcode |\.[a-z]{1,3}:)\d+)|-?(?<!\w)\d+(?:\.\d*)?(?:e[-+]?\d+)?(?!\w)"
)


@dataclass(frozen=True)
class RankGroup:
    """The runs of one attempt that ended alike. The first stands for them all."""

    runs: Sequence[Run]
    shows_nodes: bool

    @property
    def lead(self) -> Run:
        return self.runs[0]

    @property
    def title(self) -> str:
        """Name the ranks, as in "rank 3 on node2". It is empty for a lone run without a rank."""
        ranks = [run.rank for run in self.runs if run.rank is not None]
        if not ranks:
            return count_of(len(self.runs), "run") if len(self.runs) > 1 else ""
        if self.shows_nodes:
            return name_ranks(ranks) + _on_nodes(self.runs)
        return name_ranks(ranks)

    @property
    def message(self) -> str:
        """Return the lead's message, without the name of its own rank in front."""
        predicate = self.lead.predicate
        return predicate.text if predicate else self.lead.message

    @property
    def summary(self) -> str:
        title = self.title
        text = first_line(self.message) or self.lead.outcome
        return f"{title}: {text}" if title else text

    def split(self, key: Callable[[Run], Hashable]) -> list["RankGroup"]:
        """Divide the runs by a key, and leave out those whose key is empty."""
        having = [run for run in self.runs if key(run)]
        return [RankGroup(runs, self.shows_nodes) for runs in _grouped(having, key)]

    def other_wordings(self) -> list["RankGroup"]:
        """Return the ranks whose message has other values in it than the lead's, rarest first."""
        differing = [run for run in self.runs if run.message != self.lead.message]
        groups = RankGroup(differing, self.shows_nodes).split(_wording)
        usual = _wording(self.lead)
        return _rarest_first(group for group in groups if _wording(group.lead) != usual)

    def differences(self) -> list[tuple[str, str]]:
        """Return the ranks and the text of each message and native stack that the lead lacks."""
        if len(self.runs) < 2 or not (self.lead.message or self.lead.details):
            return []
        usual = _native_key(self.lead)
        stacks = [group for group in self.split(_native_key) if _native_key(group.lead) != usual]
        found = [(group.title, group.message) for group in self.other_wordings()]
        found += [(group.title, _native_frames(group.lead)) for group in _rarest_first(stacks)]
        return found


def has_several_nodes(job: JobResult) -> bool:
    nodes = set()
    for test in job.tests:
        for run in test.runs:
            if run.node:
                nodes.add(run.node)
        if len(nodes) > 1:
            return True
    return False


def tries_of(test: Test, shows_nodes: bool) -> list[list[RankGroup]]:
    """Return the groups of each attempt that ran the test, from the earliest attempt."""
    in_order = sorted(test.runs, key=lambda run: run.attempt)
    attempts = _grouped(in_order, lambda run: run.attempt)
    return [group_ranks(runs, shows_nodes) for runs in attempts]


def last_failure(test: Test, shows_nodes: bool) -> list[RankGroup]:
    """Return the groups of the last attempt in which the test failed."""
    return group_ranks(_last_failed_attempt(test), shows_nodes)


def _last_failed_attempt(test: Test) -> list[Run]:
    last = max((run.attempt for run in test.runs if run.is_failure), default=None)
    return [run for run in test.runs if run.attempt == last]


def message_of(test: Test, shows_nodes: bool) -> str:
    """Return a test's message, with the nodes of the ranks that it starts with."""
    if not (shows_nodes and test.cause and test.named_ranks):
        return test.message
    key = cause_key(test.cause)
    runs = [run for run in _last_failed_attempt(test) if run.cause and cause_key(run.cause) == key]
    if {run.rank for run in runs} != set(test.named_ranks):
        # The message is about another fault than these runs had.
        return test.message
    end = len(name_ranks(test.named_ranks))
    return test.message[:end] + _on_nodes(runs) + test.message[end:]


def group_ranks(runs: Sequence[Run], shows_nodes: bool = False) -> list[RankGroup]:
    """Group one attempt's runs. The leading failure comes first, and then the rarest."""
    if len({(run.outcome, run.message, run.details) for run in runs}) == 1:
        return [RankGroup(runs, shows_nodes)]
    # Most texts recur, and a stack may be long.
    key_of = cache(_stack_key)

    def likeness(run: Run) -> Hashable:
        return run.outcome, key_of(_message_without_node(run)), key_of(run.details)

    def order(group: Sequence[Run]) -> tuple[bool, bool, bool, bool, int]:
        lead = group[0]
        is_follow_on = lead.cause is not None and lead.cause.follow_on
        is_first = lead is runs[0] and lead.outcome not in ("passed", "skipped", "stopped")
        is_stopped = lead.outcome == "stopped"
        return not lead.is_failure, is_stopped, is_follow_on, not is_first, len(group)

    groups = sorted(_grouped(runs, likeness), key=order)
    return [RankGroup(group, shows_nodes) for group in groups]


def _stack_key(text: str) -> tuple[str, ...]:
    """Return a key that is equal for the same stack in two processes.

    Native frames do not count: only some ranks have them, and those of a spinning rank change.
    """
    plain = _PER_PROCESS.sub("#", _NATIVE.sub("", text))
    plain = _NUMBER.sub(lambda found: found[1] or "#", plain)
    main, *others = _THREAD.split(plain)
    return main.strip(), *sorted(thread.strip() for thread in others)


def _message_without_node(run: Run) -> str:
    """Drop the node from "rank 1 on node2", which a library may write in either case."""
    if not run.node:
        return run.message
    rank = f"ank {run.rank}"
    return run.message.replace(f"{rank} on {run.node}", rank)


def _wording(run: Run) -> str:
    """Return a key that is equal for messages that differ only in who wrote them."""

    def without_own_rank(number: re.Match[str]) -> str:
        return "#" if number[0] == str(run.rank) else number[0]

    message = re.sub(r"(?<=[Rr]ank )\d+", without_own_rank, _message_without_node(run))
    return _PER_PROCESS.sub("#", message)


def _native_frames(run: Run) -> str:
    found = _NATIVE.search(run.details)
    return found[0].rstrip("\n") if found else ""


def _native_key(run: Run) -> str:
    return _PER_PROCESS.sub("#", _native_frames(run))


def _on_nodes(runs: Sequence[Run]) -> str:
    in_order = sorted(runs, key=lambda run: run.rank or 0)
    nodes = list(dict.fromkeys(run.node for run in in_order if run.node))
    if len(nodes) > _MAX_NODES_NAMED:
        return f" on {len(nodes)} nodes"
    return f" on {', '.join(nodes)}" if nodes else ""


def _rarest_first(groups: Iterable[RankGroup]) -> list[RankGroup]:
    return sorted(groups, key=lambda group: (len(group.runs), group.lead.rank or 0))


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
