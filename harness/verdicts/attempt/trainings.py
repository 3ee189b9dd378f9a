"""Gather each rank's steps, find the series that belong to one model, and make the stored form."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

from harness.agent.check_events import Stepped, TrainingStarted, Weight
from harness.results.training import Parting, Series, Step, Training

FIRST_STEPS = 10
# Besides these, a stored series has its last step and the two between which the ranks parted.
_LATER_STEPS = 5
# A test of checkpoints may also start from a model's weights, but not at so many steps in a row.
_COPIED_STEPS = 3
_LEAST_PRECISE_FIRST = ("bfloat16", "float16", "tf32", "float32", "float64")
_STORED_TRAITS = {"dropout", "batch-norm"}


@dataclass(eq=False)
class Recorded:
    """One rank's series of steps, which grows with each of its events."""

    started: TrainingStarted
    test: str
    # By step. `Stepped.moment` describes these three.
    after: dict[int, Stepped] = field(default_factory=dict)
    settled: dict[int, Stepped] = field(default_factory=dict)
    last: Stepped | None = None
    traits: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.weights = [_as_weight(*fields) for fields in self.started.weights]
        self.rank = self.started.rank

    def add(self, event: Stepped) -> None:
        self.traits.update(event.traits)
        if event.moment == "last":
            self.last = event
        elif event.moment == "settled":
            self.settled[event.step] = event
        else:
            self.after[event.step] = event

    @property
    def count(self) -> int:
        return self.last.step if self.last else max(self.after, default=0)

    @property
    def steps(self) -> dict[int, Stepped]:
        if self.last:
            return {self.last.step: self.last} | self.after
        return self.after

    @property
    def shared(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.ranks is None]

    def places_of(self, ranks: Sequence[int] | None) -> list[int]:
        """Find the weights that just these ranks share."""
        return [place for place, weight in enumerate(self.weights) if weight.ranks == ranks]

    @property
    def groups(self) -> list[Sequence[int] | None]:
        """List each set of ranks with which it shares a weight. None is all of them."""
        groups = dict.fromkeys(weight.ranks for weight in self.weights)
        return [ranks for ranks in groups if ranks != (self.rank,)]


def _as_weight(name: str, shape: Sequence[int], ranks: Sequence[int] | None = None) -> Weight:
    return Weight(name, tuple(shape), None if ranks is None else tuple(ranks))


def without_working_copies(recorded: Sequence[Recorded]) -> list[Recorded]:
    """Leave out the copies of a model that a rank trains alone, as in MAML's inner loop.

    One line of the program trains them, each from the weights that the model has at another step.
    """
    starts: dict[Hashable, set[Hashable]] = defaultdict(set)
    for one in recorded:
        if not one.started.is_distributed:
            starts[_origin_of(one)].add(_weights_after(one, 0))
    starts = {origin: its for origin, its in starts.items() if len(its) >= _COPIED_STEPS}
    copying: set[Hashable] = set()
    for model in recorded:
        firsts = {_weights_after(model, step) for step in range(_COPIED_STEPS)}
        if model.count >= len(firsts) == _COPIED_STEPS and None not in firsts:
            others = starts.keys() - {_origin_of(model)}
            copying.update(origin for origin in others if firsts <= starts[origin])
    return [one for one in recorded if one.started.is_distributed or _origin_of(one) not in copying]


def _origin_of(one: Recorded) -> Hashable:
    return one.rank, one.started.file, one.started.line, _shapes_of(one)


def _weights_after(one: Recorded, step: int) -> Hashable:
    event = one.settled.get(step) or one.after.get(step)
    return tuple(event.checksums) if event and event.checksums else None


def as_models(recorded: Sequence[Recorded]) -> list[list[Recorded]]:
    """Put together the series that the ranks of one test recorded for one optimizer.

    A rank may train models that others lack, so their order does not tell.
    """
    by_shapes: dict[Hashable, list[Recorded]] = defaultdict(list)
    for one in recorded:
        by_shapes[_shapes_of(one)].append(one)
    models: list[list[Recorded]] = []
    for alike in by_shapes.values():
        models += _matched(alike)
    models = _with_uneven_shards_joined(models)
    order = {one: number for number, one in enumerate(recorded)}
    models = [sorted(model, key=lambda one: one.rank) for model in models]
    return sorted(models, key=lambda model: (model[0].rank, order[model[0]]))


def _shapes_of(one: Recorded) -> Hashable:
    weights = one.shared or [weight for weight in one.weights if weight.ranks != (one.rank,)]
    return one.started.world_size, tuple((weight.shape, weight.ranks) for weight in weights)


def _matched(alike: Sequence[Recorded]) -> list[list[Recorded]]:
    """Give each rank's series to the models that they are most like. The rest are new models."""
    by_rank: dict[int, list[Recorded]] = defaultdict(list)
    for one in alike:
        by_rank[one.rank].append(one)
    models: list[list[Recorded]] = []
    for series in sorted(by_rank.values(), key=len):
        pairs = []
        for (place, model), (other_place, one) in product(enumerate(models), enumerate(series)):
            pairs.append((_unlikeness(model[0], one), abs(place - other_place), place, other_place))
        free_models = dict(enumerate(models))
        free_series = dict(enumerate(series))
        for *_, place, other_place in sorted(pairs):
            if place in free_models and other_place in free_series:
                free_models.pop(place).append(free_series.pop(other_place))
        models += [[one] for one in free_series.values()]
    return models


def _unlikeness(one: Recorded, other: Recorded) -> tuple[bool, ...]:
    first = one.started
    second = other.started
    return (
        first.is_distributed != second.is_distributed,
        one.steps[one.count].checksums != other.steps[other.count].checksums,
        first.optimizer != second.optimizer,
        (first.file, first.line) != (second.file, second.line),
        one.count != other.count,
    )


def _with_uneven_shards_joined(models: list[list[Recorded]]) -> list[list[Recorded]]:
    """A model with a shard that was made by hand may have another shape on each rank."""
    by_names: dict[Hashable, list[list[Recorded]]] = defaultdict(list)
    for model in models:
        names = tuple(weight.name for weight in model[0].shared)
        by_names[model[0].started.world_size, names].append(model)
    joined = []
    for parts in by_names.values():
        whole = [one for part in parts for one in part]
        has_each_rank = sorted(one.rank for one in whole) == list(
            range(whole[0].started.world_size)
        )
        tensors = zip(*(one.shared for one in whole), strict=True)
        if has_each_rank and any(len(set(copies)) == 1 for copies in tensors):
            joined.append(whole)
        else:
            joined += parts
    return joined


def as_training(model: Sequence[Recorded], attempt: int, parting: Parting | None) -> Training:
    first = model[0]
    seen = set().union(*(one.traits for one in model))
    traits = seen & _STORED_TRAITS
    if len(first.shared) < len(first.weights):
        traits.add("sharded")
    weight_types = {trait.removesuffix(" weights") for trait in seen if trait.endswith(" weights")}
    kept = [parting.agreed, parting.differed] if parting else []
    return Training(
        first.test,
        attempt,
        first.started.framework,
        first.started.optimizer,
        first.started.world_size,
        size=sum(math.prod(weight.shape) for weight in first.shared),
        precision=_least_precise(seen),
        traits=tuple(sorted(traits)),
        series=tuple(_as_series(one, kept, has_sketch=one is first) for one in model),
        parting=parting,
        weight_type=_least_precise(weight_types),
    )


def _least_precise(names: set[str]) -> str:
    return next((name for name in _LEAST_PRECISE_FIRST if name in names), "float32")


def _as_series(one: Recorded, kept: Iterable[int], has_sketch: bool) -> Series:
    recorded = one.steps
    later = sorted(number for number in recorded if FIRST_STEPS < number < one.count)
    stride = max(1, math.ceil(len(later) / _LATER_STEPS))
    numbers = {*range(FIRST_STEPS + 1), *later[::stride], *kept, one.count}
    steps = []
    for number in sorted(numbers & recorded.keys()):
        figures = recorded[number].figures
        weights = one.settled.get(number, recorded[number])
        rows = _finite(figures.get("rows"))
        has_sums = has_sketch and all(map(math.isfinite, weights.sketch))
        step = Step(
            number,
            loss=_finite(figures.get("loss")),
            gradient_norm=_finite(figures.get("gradient_norm")),
            local_gradient_norm=_finite(figures.get("local_gradient_norm")),
            batch=_finite(figures.get("batch")),
            rows=None if rows is None else int(rows),
            weight_norm=_finite(weights.figures.get("weight_norm")),
            sketch=tuple(weights.sketch) if has_sums else (),
            labels=_finite(figures.get("labels")),
            outputs=_finite(figures.get("outputs")),
        )
        steps.append(step)
    return Series(one.rank, tuple(steps))


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
