"""A sweep's table in harness.toml, and the cells that it spans."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from harness.cache import digest
from harness.config.cell import Cell
from harness.config.fields import OneOrMore, Size, Table, Text, Word
from harness.text import hide_credentials

MAX_CELLS = 2000
MAX_RANKS = 1024
RANKS = "ranks"
_KINDS = ("arg", "env")
_LABEL = "name"
_MAX_NAME = 120


def _flattened(table: object) -> object:
    """TOML reads `env.NAME = ...` as a table named env."""
    if not isinstance(table, dict):
        return table
    flat = {}
    for key, value in table.items():
        is_kind = key in _KINDS and isinstance(value, dict)
        flat.update({f"{key}.{k}": v for k, v in value.items()} if is_kind else {key: value})
    return flat


def _ranks_as_text(value: object) -> str:
    """Spell 4, "4" and "04" alike. A bad value is refused later, where its line is known."""
    return re.sub(r"^0+(?=[0-9]+$)", "", str(value))


def _read_together(table: object) -> object:
    if isinstance(table, dict) and RANKS in table:
        table = {**table, RANKS: _ranks_as_text(table[RANKS])}
    return _flattened(table)


def _read_axes(axes: object) -> object:
    if isinstance(axes, dict) and isinstance(values := axes.get(RANKS), list):
        axes = {**axes, RANKS: [v if isinstance(v, dict) else _ranks_as_text(v) for v in values]}
    return _flattened(axes)


@dataclass(frozen=True)
class Assignment:
    """One value that an axis gives to one name."""

    # As written: NAME, arg.NAME, env.NAME or ranks.
    name: str
    value: str
    # The way to it from the sweep's `axes`, in harness.toml.
    keys: tuple[str, ...]


_Together = Annotated[dict[Text, Word], BeforeValidator(_read_together)]
_Axis = Annotated[list[Word | _Together], Field(min_length=1)]


class SweepSettings(Table):
    base: Text
    axes: Annotated[dict[Text, _Axis], BeforeValidator(_read_axes), Field(min_length=1)]
    suites: OneOrMore[Text] = []
    max_cache: Size | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> "SweepSettings":
        if (cells := math.prod(map(len, self.axes.values()))) > MAX_CELLS:
            raise ValueError(f"{cells:,} cells are more than {MAX_CELLS:,}. Split the sweep")
        owners: dict[str, str] = {}
        for axis, values in self.axes.items():
            labels = [_label(value) for value in values]
            if len(set(labels)) < len(labels):
                raise ValueError(f"the axis {axis} has one value or name twice. Remove one")
            for name in (name for value in values for name in _settings(axis, value)):
                if owners.setdefault(name, axis) != axis:
                    raise ValueError(
                        f"the axes {owners[name]} and {axis} both set {name}. Keep one"
                    )
        return self

    def assignments(self, axis: str) -> Iterator[Assignment]:
        for value in self.axes[axis]:
            for name, text in _settings(axis, value).items():
                path = axis if isinstance(value, str) else f"{axis}.{name}"
                yield Assignment(name, text, tuple(path.split(".")))

    def bad_ranks(self) -> Assignment | None:
        """Find a value of `ranks` that is no number of ranks."""
        given = (one for axis in self.axes for one in self.assignments(axis) if one.name == RANKS)
        return next((one for one in given if not _is_ranks(one.value)), None)


def split_kind(name: str) -> tuple[str | None, str]:
    """Split arg.NAME or env.NAME in two. A bare name has no kind."""
    prefix, _, rest = name.partition(".")
    return (prefix, rest) if prefix in _KINDS and rest else (None, name)


def span(
    name: str, sweep: SweepSettings, base: Cell, known: Sequence[Cell]
) -> list[tuple[Cell, dict[str, str]]]:
    """Return each cell with its label on each axis. A cell's name depends on its labels only."""
    args = {arg for cell in known for arg in cell.args}
    variables = {variable for cell in known for variable in cell.environment}
    spanned = []
    for values in itertools.product(*sweep.axes.values()):
        point = dict(zip(sweep.axes, values, strict=True))
        settings = {
            k: v for axis, value in point.items() for k, v in _settings(axis, value).items()
        }
        labels = {axis: _label(value) for axis, value in point.items()}
        ranks = settings.pop(RANKS, None)
        cell = replace(
            base,
            name="-".join([name, *map(_slug, labels.values())])[:_MAX_NAME],
            profiles=(),
            args={**base.args, **_of_kind("arg", settings, args, variables)},
            environment={**base.environment, **_of_kind("env", settings, variables, args)},
            ranks=int(ranks) if ranks else None,
        )
        spanned.append((cell, labels))
    uses = Counter(cell.name for cell, _ in spanned)
    return [
        (
            replace(cell, name=f"{cell.name}-{digest(labels)[:6]}")
            if uses[cell.name] > 1
            else cell,
            labels,
        )
        for cell, labels in spanned
    ]


def _is_ranks(text: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,3}", text)) and int(text) <= MAX_RANKS


def _settings(axis: str, value: str | Mapping[str, str]) -> dict[str, str]:
    if isinstance(value, str):
        return {axis: value}
    return {name: text for name, text in value.items() if name != _LABEL}


def _of_kind(
    kind: str, settings: Mapping[str, str], own: set[str], other: set[str]
) -> dict[str, str]:
    """A bare name is what the matrix uses it as. One that the matrix lacks is set both ways."""
    chosen = {}
    for written, value in settings.items():
        given, name = split_kind(written)
        if given == kind or (given is None and (name in own or name not in other)):
            chosen[name] = value
    return chosen


def _label(value: str | Mapping[str, str]) -> str:
    if isinstance(value, str):
        return hide_credentials(value) or "unset"
    return value.get(_LABEL) or " ".join(map(_label, value.values())) or "base"


def _slug(label: str) -> str:
    """Keep only the version of an exact pin."""
    return re.sub(r"[^A-Za-z0-9.]+", "_", re.sub(r"[\w.-]+==", "", label)).strip("_") or "x"
