"""Whether two runs of a test trained the same model in their first steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.results.training import Training
from harness.results.verification import Comparison
from harness.util.text import count_of
from harness.verdicts.job.distances import SAME, STEPS, Distances, paired, ratio_of

# A difference in the gradients is made up for if less than this share of it reaches the weights.
_MADE_UP = 0.01

_START_ADVICE = "Give every rank of both runs the same first weights, with a fixed seed or a file."
_DATA_ADVICE = (
    "Give both runs the same global batch at each step: seed the data, and divide a batch of a "
    "fixed size among the ranks."
)
_MODEL_ADVICE = "Train the same models in both runs, or turn the check off for this suite."
_COUNT_ADVICE = "Those steps agree. Look for what ends the training early in one run."
_RANDOM_ADVICE = "Give this check a variant or a suite in which that is turned off."
_SKIP_ADVICE = (
    "In float16, a loss scale skips each batch that overflows, and the runs may have skipped "
    "different ones. Lower its initial scale."
)
_DIVIDED_ADVICE = (
    "The gradients are divided by the number of ranks once too often, as when they are averaged "
    "though the loss is a sum over the batch, or is already divided by the global batch."
)
_SUMMED_ADVICE = (
    "Gradients are summed in place of averaged, or the loss is scaled by the number of ranks."
)
_GRADIENT_ADVICE = "Check that the gradients are averaged once, and before they are clipped."
_LOSS_ADVICE = "The same weights and data gave another loss. Check how it is computed and reduced."
_LABELS_ADVICE = (
    "Check that both runs have the same labels. If they do, the loss is computed or reduced in "
    "another way. Labels are seen only if the framework's own loss functions are given them."
)
_UPDATE_ADVICE = "The optimizer made another update. Check its learning rate and its defaults."
_FINITE_ADVICE = "Look for a NaN or an overflow in the loss, in its gradients or in the update."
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
        self._apart = Distances(own, other)
        self._own = self._apart.own
        self._other = self._apart.other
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
        for number in range(1, STEPS + 1):
            if not self._apart.has_figures(number):
                continue
            if by_weights and self._own.ends_apart_at(number):
                break
            has_other_data = self._apart.has_same("batch", number) is False
            if has_other_data and not self._apart.has_equal_gradients(number):
                if agreed:
                    break
                return pair.not_compared(*self._describe_data(number))
            gap = None if by_weights else self._gap_in_gradient(number)
            if gap := gap or self._gap_in_weights(number, by_weights):
                return self._explain(gap)
            agreed.append(number)
            if number < STEPS and (early_end := self._describe_early_end(number)):
                return pair.not_compared(early_end, _COUNT_ADVICE)
        if not agreed:
            why = "the first step has no finite gradient or weights"
            return pair.not_compared(why, "Look for a NaN, or for a step with no gradient.")
        remark = f"Agrees with {pair.other} in {count_of(len(agreed), 'step')}"
        return replace(
            Comparison(pair.check, pair.test, pair.other, "agrees", remark),
            gradient_error=0 if by_weights else max(map(self._apart.gradient_error, agreed)),
            weight_error=max(map(self._apart.weight_error, agreed)),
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
        if self._apart.weight_distance(0) > SAME * norm:
            return "it starts from other weights", _START_ADVICE
        # In another cell, each rank may rightly start as the same rank does there.
        for ours, theirs in paired(own, other):
            if not math.isclose(ours.weight_norm or 0, theirs.weight_norm or 0, rel_tol=SAME):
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
        if not (self._apart.has_figures(1) and self._gap_in_gradient(1)):
            return False
        if not (self._own.sketch(1) and self._other.sketch(1)) or self._own.ends_apart_at(1):
            return False
        # The step has to be large enough for the gradients' difference to have shown in it.
        shown = self._apart.gradient_error(1) * min(self._apart.moved(1))
        return max(self._apart.weight_distance(1), self._apart.rounding(1)) < _MADE_UP * shown

    def _describe_early_end(self, number: int) -> str | None:
        counts = (self._own.count, self._other.count)
        if min(counts) == number < max(counts):
            return f"it made {count_of(counts[0], 'step')} here, and {counts[1]} there"
        return None

    def _describe_data(self, number: int) -> tuple[str, str]:
        why = "it has other data"
        rows = sum(step.rows or 0 for step in self._own.at(number))
        other_rows = sum(step.rows or 0 for step in self._other.at(number))
        if rows != other_rows:
            why += f", with {rows} rows in a step here and {other_rows} there"
        if "float16" in (self._own.training.precision, self._other.training.precision):
            return f"{why}, or a loss scale skipped a batch", f"{_DATA_ADVICE} {_SKIP_ADVICE}"
        return why, _DATA_ADVICE

    def _gap_in_gradient(self, number: int) -> _Gap | None:
        ratio = self._apart.gradient_ratio(number)
        tolerance = self._apart.gradient_tolerance(number)
        if ratio is None or self._apart.gradient_error(number) <= tolerance:
            return None
        text = f"the gradient norm is {ratio:.4g} times as large"
        ranks = len(self._own.training.series)
        is_scaled = any(
            math.isclose(ratio, scale, rel_tol=tolerance) for scale in (ranks, 1 / ranks)
        )
        if is_scaled:
            advice = _SUMMED_ADVICE if ratio > 1 else _DIVIDED_ADVICE
            return _Gap(number, f"{text}, on {ranks} ranks", advice, "scale")
        own = self._own.gradient_norms(number)
        if max(own) > min(own) * (1 + tolerance):
            text += ". The ranks' gradients differ from each other, so they were not averaged"
        elif number == 1 and self._apart.has_same_loss(1) is False:
            return _Gap(number, f"{text}, and the loss differs too", _LOSS_ADVICE, "gradient")
        return _Gap(number, text, _GRADIENT_ADVICE, "gradient")

    def _gap_in_weights(self, number: int, ignores_gradients: bool) -> _Gap | None:
        norm = self._own.at(number)[0].weight_norm
        other_norm = self._other.at(number)[0].weight_norm
        if (norm is None) != (other_norm is None):
            where = "here" if norm is None else "there"
            return _Gap(number, f"the weights are not finite {where}", _FINITE_ADVICE, "weights")
        tolerance = self._apart.weight_tolerance(number)
        is_near = self._apart.weight_error(number) <= tolerance
        if is_near and self._apart.length_error(number) <= self._apart.length_tolerance(number):
            return None
        ratio = ratio_of(*self._apart.moved(number))
        how = "in another direction"
        if is_near or abs(ratio - 1) > tolerance:
            how = f"{ratio:.3g} times as far"
        text = f"the weights have moved {how}"
        if not ignores_gradients and self._apart.gradient_ratio(number) is not None:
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
        if gap.step == 1 and gap.kind == "weights" and self._apart.has_equal_gradients(1):
            return None
        has_same_loss = self._apart.has_same_loss(gap.step)
        # A layer that starts at zero, as in LoRA, hides the draws from the first loss.
        has_same_draws = has_same_loss and (gap.step > 1 or gap.kind == "scale")
        if "dropout" in self._traits and not has_same_draws:
            return "dropout or another random layer draws other numbers there", _RANDOM_ADVICE
        if "batch-norm" in self._traits and self._has_other_ranks:
            return "BatchNorm takes its statistics from each rank's own batch", _RANDOM_ADVICE
        if "sharded" in self._traits and not (gap.step == 1 and has_same_loss):
            return "its sharded weights, which are not recorded, may differ", _START_ADVICE
        if self._apart.has_same("batch", gap.step) is None and not self._apart.has_same_loss(1):
            return "the numbers differ, but nothing shows that the data is the same", _DATA_ADVICE
        return self._doubt_about_labels(gap)

    def _doubt_about_labels(self, gap: _Gap) -> tuple[str, str] | None:
        for number in range(1, gap.step + 1):
            if self._apart.has_same("labels", number) is False and not self._apart.has_same_loss(
                number
            ):
                return "it has other labels for the same inputs", _DATA_ADVICE
        if gap.kind == "scale" or self._apart.has_same("labels", 1):
            return None
        # Labels neither change a model's outputs, nor scale the loss and the gradient alike.
        noise = max(SAME, 2 * self._apart.epsilon)
        if self._apart.has_same("outputs", 1, noise) is False:
            return None
        for scale in (1, self._apart.gradient_ratio(1) or 1):
            if self._apart.has_same_loss(1, scale, noise) is not False:
                return None
        return "the first loss differs, and the labels are not known", _LABELS_ADVICE
