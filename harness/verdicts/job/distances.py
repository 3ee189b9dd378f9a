"""Measure how far apart two runs of one model are. docs/guides/verify.md derives the tolerances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from harness.results.training import Step, Training

_T = TypeVar("_T")
_Figure = Literal["loss", "batch", "labels", "outputs"]

# Later, rounding alone can drive two correct runs far apart.
STEPS = 10
# The gap between 1 and the next number. float64 gets float32's, since its data often is float32.
_EPSILON = {
    "float64": 2**-23,
    "float32": 2**-23,
    "tf32": 2**-10,
    "float16": 2**-10,
    "bfloat16": 2**-7,
}
# Figures that were computed from the same numbers, in another order, are as near as this.
SAME = 1e-5
# A gradient below this share of the first keeps the rounding errors of a larger one.
_VANISHED = 0.01
# An adaptive optimizer gives a full step to a weight whose gradient is only rounding noise.
_ADAPTIVE_TOLERANCE = 0.25


@dataclass(frozen=True)
class _Run:
    training: Training

    def at(self, number: int) -> list[Step]:
        """Return one step of each rank, or none if a rank lacks it."""
        steps: list[Step] = []
        for series in self.training.series:
            steps += [step for step in series.steps if step.number == number]
        return steps if len(steps) == len(self.training.series) else []

    def gradient_norms(self, number: int) -> list[float]:
        """Return each rank's. A model that is all shards has one, over all of them."""
        steps = self.at(number)
        if self.training.size:
            return _known([step.gradient_norm for step in steps])
        shards = _known([step.local_gradient_norm for step in steps])
        # A shard may have replicas, whose norms are equal bit for bit.
        return [math.hypot(*set(shards))] if shards else []

    def figures(self, name: _Figure, number: int) -> list[float]:
        return _known([getattr(step, name) for step in self.at(number)])

    def sketch(self, number: int) -> tuple[float, ...]:
        return self.at(number)[0].sketch

    def ends_apart_at(self, number: int) -> bool:
        """An average of the weights that follows the last step is not recorded."""
        is_last = number == self.training.series[0].count
        return is_last and len({step.weight_norm for step in self.at(number)}) > 1

    @property
    def count(self) -> int:
        return max(series.count for series in self.training.series)

    def plotted(self) -> tuple[Step, ...]:
        steps = self.training.series[0].steps
        return tuple(replace(step, sketch=()) for step in steps if step.number <= STEPS)


class Distances:
    """One model in two runs. Its methods measure, and change nothing."""

    def __init__(self, own: Training, other: Training) -> None:
        self.own = _Run(own)
        self.other = _Run(other)
        self.epsilon = max(_EPSILON[own.precision], _EPSILON[other.precision])
        self._weight_epsilon = max(_EPSILON[own.weight_type], _EPSILON[other.weight_type])

    def gradient_tolerance(self, number: int) -> float:
        """Half of the type's digits must agree at the first step. Errors then add up."""
        return math.sqrt(self.epsilon * number)

    def weight_tolerance(self, number: int) -> float:
        """As a fraction of how far the weights have moved from their start."""
        of_gradients = math.sqrt(self.gradient_tolerance(number))
        if "SGD" in self.own.training.optimizer:
            return of_gradients
        return of_gradients + _ADAPTIVE_TOLERANCE

    def length_tolerance(self, number: int) -> float:
        """Noise turns an adaptive optimizer's step more than it stretches it."""
        of_gradients = math.sqrt(self.gradient_tolerance(number))
        return min(self.weight_tolerance(number), math.hypot(of_gradients, _ADAPTIVE_TOLERANCE))

    def weight_distance(self, number: int) -> float:
        return _distance(self.own.sketch(number), self.other.sketch(number))

    def has_figures(self, number: int) -> bool:
        """Weights that are finite in only one run are a difference."""
        runs = (self.own, self.other)
        if not all(run.at(number) for run in runs):
            return False
        has_gradients = all(run.gradient_norms(number) for run in runs)
        return has_gradients or any(run.at(number)[0].weight_norm for run in runs)

    def has_same(self, name: _Figure, number: int, noise: float = SAME) -> bool | None:
        """Compare a sum over the rows of the global batch. Return None if it is not known."""
        own = self.own.figures(name, number)
        other = self.other.figures(name, number)
        if not (own and other):
            return None
        is_divided = math.isclose(sum(own), sum(other), rel_tol=noise)
        is_repeated = math.isclose(max(own + other), min(own + other), rel_tol=noise)
        return is_divided or is_repeated

    def has_same_loss(self, number: int, scale: float = 1, noise: float = SAME) -> bool | None:
        """Equal losses show the same data and random draws, whether ranks give means or sums."""
        own = self.own.figures("loss", number)
        other = self.other.figures("loss", number)
        if not (own and other):
            return None
        scales = (scale, scale * len(own) / len(other))
        return any(math.isclose(sum(own), sum(other) * one, rel_tol=noise) for one in scales)

    def gradient_ratio(self, number: int) -> float | None:
        """Return the ratio of the gradient norms, on the rank where it is furthest from 1."""
        pairs = paired(self.own.gradient_norms(number), self.other.gradient_norms(number))
        ratios = [ratio_of(ours, theirs) for ours, theirs in pairs]
        return max(ratios, key=lambda ratio: abs(ratio - 1), default=None)

    def has_equal_gradients(self, number: int) -> bool:
        ratio = self.gradient_ratio(number)
        return ratio is not None and abs(ratio - 1) <= SAME

    def gradient_error(self, number: int) -> float:
        own = self.own.gradient_norms(number)
        other = self.other.gradient_norms(number)
        gap = max((abs(ours - theirs) for ours, theirs in paired(own, other)), default=0)
        least = _VANISHED * max(self.other.gradient_norms(1), default=0)
        return gap and gap / max(*own, *other, least)

    def moved(self, number: int) -> list[float]:
        """Return how far each run's weights are from their start."""
        return [_distance(run.sketch(number), run.sketch(0)) for run in (self.own, self.other)]

    def weight_error(self, number: int) -> float:
        """Measure by the way that the weights have come. Beside their size, any step is small."""
        return self._share_of_the_way(self.weight_distance(number), number)

    def length_error(self, number: int) -> float:
        """Compare only how far the weights have come, in whichever direction."""
        if not (self.own.sketch(number) and self.other.sketch(number)):
            return 0
        own, other = self.moved(number)
        return self._share_of_the_way(abs(own - other), number)

    def _share_of_the_way(self, gap: float, number: int) -> float:
        rounding = self.rounding(number)
        return (gap - rounding) / max(*self.moved(number), gap) if gap > rounding else 0

    def rounding(self, number: int) -> float:
        """It is that of the weights' own type, which mixed precision leaves alone."""
        return 4 * self._weight_epsilon * (self.own.at(number)[0].weight_norm or 0)


def _known(figures: Sequence[float | None]) -> list[float]:
    """Return all the ranks' figures, or none if one is unknown."""
    known = [figure for figure in figures if figure is not None]
    return known if len(known) == len(figures) else []


def paired(own: Sequence[_T], other: Sequence[_T]) -> list[tuple[_T, _T]]:
    """Pair rank with rank. If the runs have different ranks, pair each with the other's first."""
    if len(own) == len(other):
        return list(zip(own, other, strict=True))
    return [(ours, other[0]) for ours in own] if other else []


def ratio_of(own: float, other: float) -> float:
    if other:
        return own / other
    return math.inf if own else 1


def _distance(own: Sequence[float], other: Sequence[float]) -> float:
    return math.dist(own, other) if len(own) == len(other) else 0
