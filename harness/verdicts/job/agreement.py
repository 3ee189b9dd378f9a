"""Whether two runs of a test trained the same model in their first steps.

docs/guides/verify.md derives the tolerances.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from harness.results.training import Step, Training
from harness.results.verification import Comparison
from harness.util.text import count_of

_T = TypeVar("_T")

# Later, rounding alone can drive two correct runs far apart.
_STEPS = 10
# The gap between 1 and the next number. float64 gets float32's, since its data often is float32.
_EPSILON = {
    "float64": 2**-23,
    "float32": 2**-23,
    "tf32": 2**-10,
    "float16": 2**-10,
    "bfloat16": 2**-7,
}
# Figures that were computed from the same numbers, in another order, are as near as this.
_SAME = 1e-5
# A gradient below this share of the first keeps the rounding errors of a larger one.
_VANISHED = 0.01
# An adaptive optimizer gives a full step to a weight whose gradient is only rounding noise.
_ADAPTIVE_TOLERANCE = 0.25
# A difference in the gradients is made up for if less than this share of it reaches the weights.
_MADE_UP = 0.01

_START_ADVICE = "Give every rank of both runs the same first weights, with a fixed seed or a file."
_DATA_ADVICE = (
    "Give both runs the same global batch at each step: seed the data, and divide a batch of a "
    "fixed size among the ranks."
)
_MODEL_ADVICE = "Train the same models in both runs, or turn the check off for this suite."
_RANDOM_ADVICE = "Give this check a variant or a suite in which that is turned off."
_SCALE_ADVICE = (
    "Gradients are summed in place of averaged, or the loss is scaled by the number of ranks."
)
_GRADIENT_ADVICE = "Check that the gradients are averaged once, and before they are clipped."
_LOSS_ADVICE = (
    "The same weights and inputs gave another loss. Check how it is reduced, and that the labels "
    "are the same, since those are not recorded."
)
_UPDATE_ADVICE = "The optimizer made another update. Check its learning rate and its defaults."
_BISECT_ADVICE = "`harness bisect {other} CELL` names the pin or variable that does it."


@dataclass(frozen=True)
class Pair:
    """Names a test in two runs."""

    check: str
    test: str
    # As in `Comparison`.
    other: str
    is_other_cell: bool = False

    def not_compared(self, why: str, advice: str) -> Comparison:
        remark = f"Cannot be compared with {self.other}: {why}"
        return Comparison(self.check, self.test, self.other, "not-compared", remark, advice)


def compare(pair: Pair, own: Sequence[Training], others: Sequence[Training]) -> Comparison:
    """Compare each model that a test trained. A difference goes before a doubt."""
    if len(own) != len(others):
        counts = f"{count_of(len(own), 'optimizer')} made steps here, and {len(others)} there"
        return pair.not_compared(counts, _MODEL_ADVICE)
    found = [_Runs(pair, ours, theirs).compare() for ours, theirs in zip(own, others, strict=True)]
    order = ("differs", "not-compared", "agrees")
    return min(found, key=lambda comparison: order.index(comparison.outcome))


def _gradient_tolerance(precision: str, step: int) -> float:
    """Half of the type's digits must agree at the first step. Errors then add up."""
    return math.sqrt(_EPSILON[precision] * step)


def _weight_tolerance(precision: str, step: int, optimizer: str) -> float:
    """As a fraction of how far the weights have moved from their start."""
    of_gradients = math.sqrt(_gradient_tolerance(precision, step))
    return of_gradients if "SGD" in optimizer else max(of_gradients, _ADAPTIVE_TOLERANCE)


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

    def batch(self, number: int) -> list[float]:
        return _known([step.batch for step in self.at(number)])

    def loss(self, number: int) -> list[float]:
        return _known([step.loss for step in self.at(number)])

    def sketch(self, number: int) -> tuple[float, ...]:
        return self.at(number)[0].sketch

    def ends_apart_at(self, number: int) -> bool:
        """An average of the weights that follows the last step is not recorded."""
        is_last = number == self.training.series[0].count
        return is_last and len({step.weight_norm for step in self.at(number)}) > 1

    def plotted(self) -> tuple[Step, ...]:
        steps = self.training.series[0].steps
        return tuple(replace(step, sketch=()) for step in steps if step.number <= _STEPS)


@dataclass(frozen=True)
class _Gap:
    """How two runs differ at one step."""

    step: int
    text: str
    advice: str
    # With "scale", the gradient is off by the number of ranks.
    kind: Literal["scale", "gradient", "weights"]


class _Runs:
    """One model in two runs. Make it, and call `compare`."""

    def __init__(self, pair: Pair, own: Training, other: Training) -> None:
        self._pair = pair
        self._own = _Run(own)
        self._other = _Run(other)
        self._precision = max(own.precision, other.precision, key=_EPSILON.__getitem__)
        self._traits = {*own.traits, *other.traits}
        self._has_other_ranks = len(own.series) != len(other.series)

    def compare(self) -> Comparison:
        return replace(self._judge(), steps=self._own.plotted(), other_steps=self._other.plotted())

    def _judge(self) -> Comparison:
        pair = self._pair
        if obstacle := self._obstacle_at_start():
            return pair.not_compared(*obstacle)
        agreed: list[int] = []
        by_weights = self._makes_up_for_its_gradients()
        for number in range(1, _STEPS + 1):
            if not self._has_figures(number):
                continue
            if by_weights and self._own.ends_apart_at(number):
                break
            if self._has_other_data(number) and not self._has_equal_gradients(number):
                if agreed:
                    break
                return pair.not_compared(self._describe_data(number), _DATA_ADVICE)
            gap = None if by_weights else self._gap_in_gradient(number)
            if gap := gap or self._gap_in_weights(number, by_weights):
                return self._explain(gap)
            agreed.append(number)
        if not agreed:
            why = "the first step has no finite gradient or weights"
            return pair.not_compared(why, "Look for a NaN, or for a step with no gradient.")
        remark = f"Agrees with {pair.other} in {count_of(len(agreed), 'step')}"
        return replace(
            Comparison(pair.check, pair.test, pair.other, "agrees", remark),
            gradient_error=0 if by_weights else max(map(self._gradient_error, agreed)),
            weight_error=max(map(self._weight_error, agreed)),
        )

    def _obstacle_at_start(self) -> tuple[str, str] | None:
        size = self._own.training.size
        other_size = self._other.training.size
        if size != other_size:
            why = f"the ranks share {size:,} weights here, and {other_size:,} there"
            return why, _MODEL_ADVICE
        own = self._own.at(0)
        other = self._other.at(0)
        if not (own and other):
            return "the first weights were not recorded", _START_ADVICE
        norm = own[0].weight_norm or 0
        if _distance(own[0].sketch, other[0].sketch) > _SAME * norm:
            return "it starts from other weights", _START_ADVICE
        # In another cell, each rank may rightly start as the same rank does there.
        for ours, theirs in _paired(own, other):
            if not math.isclose(ours.weight_norm or 0, theirs.weight_norm or 0, rel_tol=_SAME):
                return "its ranks start from different weights", _START_ADVICE
        return None

    def _makes_up_for_its_gradients(self) -> bool:
        """Say whether other gradients led to the same first step, so that only weights can tell.

        A program may sum its gradients and divide the learning rate, or average the weights.
        Other optimizers than PyTorch's SGD could hide a wrong scale, by adapting or clipping.
        """
        training = self._own.training
        is_linear = (training.framework, training.optimizer) == ("PyTorch", "SGD")
        if not (is_linear and self._has_other_ranks) or "sharded" in self._traits:
            return False
        if not (self._has_figures(1) and self._gap_in_gradient(1)):
            return False
        own = self._own.sketch(1)
        other = self._other.sketch(1)
        if not (own and other) or self._own.ends_apart_at(1):
            return False
        # The step has to be large enough for the gradients' difference to have shown in it.
        shown = self._gradient_error(1) * min(self._moved(1))
        return max(_distance(own, other), self._rounding(1)) < _MADE_UP * shown

    def _has_figures(self, number: int) -> bool:
        """Weights that are finite in only one run are a difference."""
        runs = (self._own, self._other)
        if not all(run.at(number) for run in runs):
            return False
        has_gradients = all(run.gradient_norms(number) for run in runs)
        return has_gradients or any(run.at(number)[0].weight_norm for run in runs)

    def _has_other_data(self, number: int) -> bool:
        own = self._own.batch(number)
        other = self._other.batch(number)
        if not (own and other):
            return False
        is_divided = math.isclose(sum(own), sum(other), rel_tol=_SAME)
        is_repeated = math.isclose(max(own + other), min(own + other), rel_tol=_SAME)
        return not (is_divided or is_repeated)

    def _describe_data(self, number: int) -> str:
        rows = sum(step.rows or 0 for step in self._own.at(number))
        other_rows = sum(step.rows or 0 for step in self._other.at(number))
        if rows != other_rows:
            return f"it has other data, with {rows} rows in a step here and {other_rows} there"
        return "it has other data"

    def _gradient_ratio(self, number: int) -> float | None:
        """Return the ratio of the gradient norms, on the rank where it is furthest from 1."""
        pairs = _paired(self._own.gradient_norms(number), self._other.gradient_norms(number))
        ratios = [_ratio(ours, theirs) for ours, theirs in pairs]
        return max(ratios, key=lambda ratio: abs(ratio - 1), default=None)

    def _has_equal_gradients(self, number: int) -> bool:
        ratio = self._gradient_ratio(number)
        return ratio is not None and abs(ratio - 1) <= _SAME

    def _gap_in_gradient(self, number: int) -> _Gap | None:
        ratio = self._gradient_ratio(number)
        tolerance = _gradient_tolerance(self._precision, number)
        if ratio is None or self._gradient_error(number) <= tolerance:
            return None
        text = f"the gradient norm is {ratio:.4g} times as large"
        ranks = len(self._own.training.series)
        is_scaled = any(
            math.isclose(ratio, scale, rel_tol=tolerance) for scale in (ranks, 1 / ranks)
        )
        if is_scaled:
            return _Gap(number, f"{text}, on {ranks} ranks", _SCALE_ADVICE, "scale")
        own = self._own.gradient_norms(number)
        if max(own) > min(own) * (1 + tolerance):
            text += ". The ranks' gradients differ from each other, so they were not averaged"
        elif number == 1 and self._own.loss(1) and not self._has_same_loss(1):
            return _Gap(number, f"{text}, and the loss differs too", _LOSS_ADVICE, "gradient")
        return _Gap(number, text, _GRADIENT_ADVICE, "gradient")

    def _gradient_error(self, number: int) -> float:
        own = self._own.gradient_norms(number)
        other = self._other.gradient_norms(number)
        gap = max((abs(ours - theirs) for ours, theirs in _paired(own, other)), default=0)
        least = _VANISHED * max(self._other.gradient_norms(1), default=0)
        return gap and gap / max(*own, *other, least)

    def _moved(self, number: int) -> list[float]:
        """Return how far each run's weights are from their start."""
        return [_distance(run.sketch(number), run.sketch(0)) for run in (self._own, self._other)]

    def _weight_error(self, number: int) -> float:
        """Measure by the way that the weights have come. Beside their size, any step is small."""
        gap = _distance(self._own.sketch(number), self._other.sketch(number))
        rounding = self._rounding(number)
        return (gap - rounding) / max(*self._moved(number), gap) if gap > rounding else 0

    def _rounding(self, number: int) -> float:
        return 4 * _EPSILON[self._precision] * (self._own.at(number)[0].weight_norm or 0)

    def _gap_in_weights(self, number: int, ignores_gradients: bool) -> _Gap | None:
        norm = self._own.at(number)[0].weight_norm
        other_norm = self._other.at(number)[0].weight_norm
        if (norm is None) != (other_norm is None):
            where = "here" if norm is None else "there"
            return _Gap(number, f"the weights are not finite {where}", _UPDATE_ADVICE, "weights")
        tolerance = _weight_tolerance(self._precision, number, self._own.training.optimizer)
        if self._weight_error(number) <= tolerance:
            return None
        ratio = _ratio(*self._moved(number))
        how = "in another direction"
        if abs(ratio - 1) > tolerance:
            how = f"{ratio:.3g} times as far"
        text = f"the weights have moved {how}"
        if not ignores_gradients and self._gradient_ratio(number) is not None:
            text += ", though the gradient norms agree"
        return _Gap(number, text, _UPDATE_ADVICE, "weights")

    def _explain(self, gap: _Gap) -> Comparison:
        pair = self._pair
        if doubt := self._doubt_about(gap):
            return pair.not_compared(*doubt)
        remark = f"Trains a different model than {'in' if pair.is_other_cell else 'on'} "
        remark += f"{pair.other}: at step {gap.step} {gap.text}"
        advice = gap.advice
        if pair.is_other_cell:
            advice += " " + _BISECT_ADVICE.format(other=pair.other)
        return Comparison(pair.check, pair.test, pair.other, "differs", remark, advice, gap.step)

    def _doubt_about(self, gap: _Gap) -> tuple[str, str] | None:
        """Find what could make two correct runs differ so."""
        if gap.step == 1 and gap.kind == "weights" and self._has_equal_gradients(1):
            return None
        has_same_loss = self._has_same_loss(gap.step)
        # A layer that starts at zero, as in LoRA, hides the draws from the first loss.
        has_same_draws = has_same_loss and (gap.step > 1 or gap.kind == "scale")
        if "dropout" in self._traits and not has_same_draws:
            return "dropout or another random layer draws other numbers there", _RANDOM_ADVICE
        if "batch-norm" in self._traits and self._has_other_ranks:
            return "BatchNorm takes its statistics from each rank's own batch", _RANDOM_ADVICE
        if "sharded" in self._traits and not (gap.step == 1 and has_same_loss):
            return "its sharded weights, which are not recorded, may differ", _START_ADVICE
        has_batches = self._own.batch(gap.step) and self._other.batch(gap.step)
        if not (has_batches or self._has_same_loss(1)):
            return "the numbers differ, but nothing shows that the data is the same", _DATA_ADVICE
        return None

    def _has_same_loss(self, number: int) -> bool:
        """Equal losses show the same data and random draws, whether ranks give means or sums."""
        own = self._own.loss(number)
        other = self._other.loss(number)
        if not (own and other):
            return False
        scales = (1, len(own) / len(other))
        return any(math.isclose(sum(own), sum(other) * scale, rel_tol=_SAME) for scale in scales)


def _known(figures: Sequence[float | None]) -> list[float]:
    """Return all the ranks' figures, or none if one is unknown."""
    known = [figure for figure in figures if figure is not None]
    return known if len(known) == len(figures) else []


def _paired(own: Sequence[_T], other: Sequence[_T]) -> list[tuple[_T, _T]]:
    """Pair rank with rank. If the runs have different ranks, pair each with the other's first."""
    if len(own) == len(other):
        return list(zip(own, other, strict=True))
    return [(ours, other[0]) for ours in own] if other else []


def _ratio(own: float, other: float) -> float:
    if other:
        return own / other
    return math.inf if own else 1


def _distance(own: Sequence[float], other: Sequence[float]) -> float:
    return math.dist(own, other) if len(own) == len(other) else 0
