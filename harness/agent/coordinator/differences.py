"""Say how the calls that ranks made at one place in their order differ, and who is the odd one."""

from __future__ import annotations

from collections import Counter
from typing import Collection, Mapping

from ..call_records import OF_DDP, Call
from ..check_events import Mismatched

_COMPARED = ("name", "op", "dtype", "length", "root")
_MAX_SIDES = 6


def differing_fields(calls: Collection[Call]) -> list[str]:
    distinct = set(calls)
    if len(distinct) == 1:
        return []
    fields = []
    for field in _COMPARED:
        if len({getattr(call, field) for call in distinct} - {None}) > 1:
            fields.append(field)
    return fields


def mismatch(
    test: str | None,
    title: str,
    calls: Mapping[int, Call],
    lacking: Collection[int],
    process_indexes: Mapping[int, int],
) -> Mismatched:
    """All go by rank. `lacking` are those that were through with the test without the call."""
    fields = differing_fields(calls.values())
    made = {rank: _describe(call, fields) for rank, call in calls.items()}
    absence = f"finished{' the test' if test else ''} without it"
    made.update(dict.fromkeys(lacking, absence))
    sides: dict[str, list[int]] = {}
    for rank in sorted(made):
        sides.setdefault(made[rank] + _circumstances(calls.get(rank)), []).append(rank)
    blamed = []
    for rank in _odd_ones(made, lacking):
        # One that lacks the call has no line of its own to show.
        call = calls.get(rank) or calls[min(calls)]
        blamed.append((process_indexes[rank], rank, call.file, call.line))
    rarest = sorted(sides, key=lambda text: len(sides[text]))[:_MAX_SIDES]
    shown = [(ranks, text) for text, ranks in sides.items() if text in rarest]
    found = Mismatched(test, title, shown, blamed)
    if any(call.handling for call in calls.values()):
        return found._replace(counts="if alone")
    return found


def _odd_ones(made: Mapping[int, str], lacking: Collection[int]) -> list[int]:
    (usual, count), *others = Counter(made.values()).most_common()
    if others and count > others[0][1]:
        return sorted(rank for rank in made if made[rank] != usual)
    return sorted(lacking or made)


def _describe(call: Call, fields: list[str]) -> str:
    name = call.name or "a collective from native code"
    if call.length == OF_DDP:
        return f"called {name} for DDP"
    if "name" in fields:
        return f"called {name}"
    values = [(field, getattr(call, field)) for field in fields]
    shown = ", ".join(f"{field}={value}" for field, value in values if value is not None)
    return f"called {name}({shown})" if shown else f"called {name}"


def _circumstances(call: Call | None) -> str:
    if not call:
        return ""
    place = f" at {call.file}:{call.line}" if call.file else ""
    return f"{place} while handling {call.handling}" if call.handling else place
