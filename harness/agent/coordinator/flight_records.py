"""Find in the flight records of hung processes the call in which they wait for each other."""

from __future__ import annotations

import math
from typing import Collection, Iterable, Iterator, Mapping

from ..call_records import OF_DDP, Call
from ..check_events import FlightRecord, Mismatched
from ..flight_recorder import Entry, Group
from .differences import differing_fields, mismatch

_OF_ONE_LENGTH = ("all_reduce", "broadcast", "reduce")
_HINT = "This is from PyTorch's flight recorder, which counts calls from the start of the group."


def mismatches_in(
    records: Iterable[FlightRecord], tests: Mapping[int, str | None], through: Collection[int]
) -> Iterator[Mismatched]:
    """Both go by process index: the latest test of each, and those that are through with it."""
    groups: dict[tuple[str, str, tuple[int, ...]], dict[int, tuple[FlightRecord, Group]]] = {}
    for record in records:
        for name, (ranks, entries, last_number) in record.groups.items():
            group = Group(ranks, [Entry(*entry) for entry in entries], last_number)
            groups.setdefault((record.world, name, tuple(ranks)), {})[record.rank] = record, group
    for (_, name, _), members in groups.items():
        if found := _first_mismatch(name, members, tests, through):
            # A child that has failed goes on to other calls, which the record does not tell apart.
            yield found._replace(hint=_HINT, counts="if alone")


def _first_mismatch(
    name: str,
    members: Mapping[int, tuple[FlightRecord, Group]],
    tests: Mapping[int, str | None],
    through: Collection[int],
) -> Mismatched | None:
    by_number: dict[int, dict[int, Entry]] = {}
    for rank, (_, group) in members.items():
        for entry in group.entries:
            by_number.setdefault(entry.number, {})[rank] = entry
    indexes = {rank: record.process_index for rank, (record, _) in members.items()}
    for number, entries in sorted(by_number.items()):
        # A call that all have finished holds nobody up.
        if all(entry.is_finished for entry in entries.values()):
            continue
        calls = {rank: _as_call(entry) for rank, entry in entries.items()}
        lacking = []
        for rank, (record, group) in members.items():
            is_through = record.process_index in through and not record.is_child
            if is_through and group.last_number is not None and group.last_number < number:
                lacking.append(rank)
        if lacking or differing_fields(calls.values()):
            by_ddp = [rank for rank, entry in entries.items() if entry.is_by_ddp]
            if lacking or len(by_ddp) < len(entries):
                calls.update({rank: calls[rank]._replace(length=OF_DDP) for rank in by_ddp})
            title = "the default process group" if name == "0" else f"process group {name}"
            test = tests.get(indexes[min(calls)])
            return mismatch(test, f"Call {number} on {title}", calls, lacking, indexes)
    return None


def _as_call(entry: Entry) -> Call:
    length = None
    if entry.name in _OF_ONE_LENGTH and entry.sizes:
        length = math.prod(entry.sizes[0])
    dtype = entry.dtype or None
    return Call("torch", "", entry.name, None, dtype, length, None, entry.file, entry.line)
