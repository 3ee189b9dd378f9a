"""Compare the ranks' copies of one model's weights, and say where and why they parted."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from harness.agent.check_events import Stepped
from harness.results.training import Parting
from harness.util.text import count_of, name_ranks, printable, truncated
from harness.verdicts.attempt.trainings import FIRST_STEPS, Recorded

# Ranks add up the same gradients in float64, though perhaps in another order.
_GRADIENT_TOLERANCE = 1e-9
_NAMES_IN_MESSAGE = 3
_NAMES_IN_DETAILS = 40
_RANKS_IN_DETAILS = 8

_LOCAL = " If these weights are meant to differ, name them in the suite's `local_weights`."
_AVERAGE_ADVICE = (
    "Average the gradients before each step. Call the model through DDP's wrapper and outside "
    "`no_sync`, or use Horovod's DistributedOptimizer or DistributedGradientTape."
)
_KERAS_3_ADVICE = (
    "Under Keras 3, `fit` never calls the method in which Horovod's DistributedOptimizer averages "
    "the gradients. Install tf-keras and set TF_USE_LEGACY_KERAS=1, or use TensorFlow 2.15."
)
_BROADCAST_ADVICE = (
    "Broadcast the weights and the optimizer's state from one rank before training, and after "
    "loading a checkpoint."
)
_UPDATE_ADVICE = (
    "Look for a learning rate or an optimizer's state that differs between the ranks, a step that "
    "one of them skips, and code that changes the weights on only some."
)
_WRITE_ADVICE = (
    "Make whatever changes the weights by hand the same on all ranks. It may depend on a rank's "
    "own data, gradients or random numbers."
)
_COUNT_ADVICE = (
    "Make every rank take each step, or use the library's `join` if their inputs are uneven."
)


@dataclass(frozen=True)
class Divergence:
    """A fault in one model's training."""

    odd: Recorded
    message: str
    advice: str
    details: str = ""
    parting: Parting | None = None


def find_divergence(model: Sequence[Recorded], has_failed: bool) -> Divergence | None:
    """Return the earliest difference within any set of ranks that share some weights.

    In a test that has failed, a rank may rightly have stopped before the others.
    """
    members: dict[Sequence[int] | None, list[Recorded]] = defaultdict(list)
    for one in model:
        for ranks in one.groups:
            members[ranks].append(one)
    found = []
    for ranks, its_members in members.items():
        if len(its_members) > 1:
            found.append(_Replicas(its_members, ranks).divergence(has_failed))
    return min(filter(None, found), key=_first_step, default=None)


def _first_step(divergence: Divergence) -> int:
    return divergence.parting.differed if divergence.parting else 0


class _Replicas:
    """The ranks that are to hold equal copies of some weights. It is made for one comparison."""

    def __init__(self, members: Sequence[Recorded], ranks: Sequence[int] | None) -> None:
        self._members = members
        self._places = {one: one.places_of(ranks) for one in members}
        first = members[0]
        self._names = [first.weights[place].name for place in self._places[first]]
        self._norm: str | None = "gradient_norm"
        if ranks is not None:
            # That norm may cover other weights too.
            is_only_group = all(
                len(self._places[one]) == len(one.weights) - len(one.shared) for one in members
            )
            self._norm = "local_gradient_norm" if is_only_group else None

    def divergence(self, has_failed: bool) -> Divergence | None:
        differences = {}
        for step in sorted(set.intersection(*(set(one.steps) for one in self._members)) - {0}):
            if views := list(self._views_at(step)):
                # A broadcast or an average that follows a step is a part of it.
                differences[step] = set.intersection(*map(_differing, views)), views[-1]
        agreeing = [step for step, (differing, _) in differences.items() if not differing]
        agreed = 0
        if agreeing and self._is_first_broadcast(agreeing[0]):
            agreed = agreeing[0]
        for step, (differing, view) in differences.items():
            if differing and step > agreed:
                return self._explain(agreed, step, view, differing)
            agreed = max(agreed, step)
        return None if has_failed else self._of_uneven_ends(agreed)

    def _is_first_broadcast(self, step: int) -> bool:
        """Horovod has programs broadcast after their first batch, which may hold a few steps."""
        if step > FIRST_STEPS or not self._differing_at_start():
            return False
        return False not in map(self._gradients_agree, range(1, step))

    def _differing_at_start(self) -> set[int]:
        starts = [one.settled.get(0) or one.after.get(0) for one in self._members]
        if not all(starts):
            return set()
        return _differing(self._own([start.checksums for start in filter(None, starts)]))

    def _views_at(self, step: int) -> Iterator[list[list[int]]]:
        """Yield every rank's checksums, for each moment at which all of them have some."""
        lasts = [one.last for one in self._members if one.last and one.last.step == step]
        afters = [one.after.get(step) or _unchanged_last(one, step) for one in self._members]
        has_afters = all(after and after.checksums for after in afters)
        if len(lasts) == len(self._members):
            yield self._own([last.checksums for last in lasts])
            if not has_afters:
                yield self._own([last.samples for last in lasts])
        if has_afters:
            known = list(filter(None, afters))
            settled = [
                one.settled.get(step, at) for one, at in zip(self._members, known, strict=True)
            ]
            yield self._own([event.checksums for event in known])
            yield self._own([event.checksums for event in settled])

    def _own(self, checksums: Sequence[Sequence[int]]) -> list[list[int]]:
        """Keep only the weights that these ranks share."""
        view = []
        for one, its_checksums in zip(self._members, checksums, strict=True):
            view.append([its_checksums[place] for place in self._places[one]])
        return view

    def _of_uneven_ends(self, agreed: int) -> Divergence | None:
        """Compare the last weights of ranks that made different numbers of steps."""
        lasts = [one.last for one in self._members if one.last]
        counts = [one.count for one in self._members]
        has_joined = any("joined" in one.traits for one in self._members)
        if has_joined or len(lasts) < len(self._members) or len(set(counts)) == 1:
            return None
        differing = _differing(self._own([last.checksums for last in lasts]))
        if not differing:
            return None
        usual, odd = self._split(counts, prefer=[count < max(counts) for count in counts])
        headline = self._headline(odd, usual, "at the end", differing)
        message = f"{headline} {self._counts(odd, usual)}"
        parting = Parting(agreed, max(counts), tuple(one.rank for one in odd))
        details = self._details(parting, differing)
        return Divergence(odd[0], message, _COUNT_ADVICE, details, parting)

    def _explain(
        self, agreed: int, step: int, view: list[list[int]], differing: set[int]
    ) -> Divergence:
        values = [tuple(checksums[place] for place in differing) for checksums in view]
        usual, odd = self._split(values, prefer=[_is_suspect(one, step) for one in self._members])
        when = f"from step {step}"
        if step > agreed + 1:
            when = f"from one of steps {agreed + 1} to {step}"
        reason, advice = self._reason(agreed, step, differing)
        if odd[0].count != usual[0].count and odd[0].last and usual[0].last:
            reason = f"{reason} {self._counts(odd, usual)}"
        message = f"{self._headline(odd, usual, when, differing)} {reason}"
        parting = Parting(agreed, step, tuple(one.rank for one in odd))
        if advice != _KERAS_3_ADVICE:
            # Gradients that agree show a model that is shared, with or without a wrapper.
            is_shared = odd[0].started.is_distributed or self._gradients_agree(step)
            advice += _LOCAL if is_shared else _how_to_declare(odd[0].started.callers)
        return Divergence(odd[0], message, advice, self._details(parting, differing), parting)

    def _split(
        self, values: Sequence[Hashable], prefer: Sequence[bool]
    ) -> tuple[list[Recorded], list[Recorded]]:
        """Return the largest set of ranks that agree, and the others.

        In a tie, those that `prefer` marks are the odd ones, and failing that all but the first.
        """
        sets: dict[Hashable, list[Recorded]] = defaultdict(list)
        for one, value in zip(self._members, values, strict=True):
            sets[value].append(one)
        is_preferred = dict(zip(self._members, prefer, strict=True))
        usual = max(sets.values(), key=lambda same: (len(same), not is_preferred[same[0]]))
        return usual, [one for one in self._members if one not in usual]

    def _headline(
        self, odd: list[Recorded], usual: list[Recorded], when: str, differing: set[int]
    ) -> str:
        names = self._named(differing, _NAMES_IN_MESSAGE)
        return f"The weights of {_ranks(odd)} differ from those of {_ranks(usual)} {when}: {names}."

    def _counts(self, odd: list[Recorded], usual: list[Recorded]) -> str:
        steps = count_of(odd[0].count, "step")
        return f"Rank {odd[0].rank} made {steps}, and rank {usual[0].rank} made {usual[0].count}."

    def _reason(self, agreed: int, step: int, differing: set[int]) -> tuple[str, str]:
        began_apart = not agreed and differing & self._differing_at_start()
        verdicts = [
            self._gradients_agree(number) for number in self._members[0].steps if number > agreed
        ]
        if False in verdicts:
            reason = "The gradients differed: they are not averaged, or are changed afterwards."
            first = self._members[0].started
            advice = _AVERAGE_ADVICE
            if first.framework == "Keras 3" and first.is_distributed:
                reason = "The gradients differed: Horovod does not average them under Keras 3."
                advice = _KERAS_3_ADVICE
            if began_apart:
                reason += " The starting weights differed too."
            return reason, advice
        # A first broadcast writes to them once.
        if any(len(one.settled.keys() - {0}) > 1 for one in self._members):
            reason = "The program writes to the weights between steps, outside of the optimizer."
            if began_apart:
                reason += " They differed before the first step already."
                return reason, f"{_WRITE_ADVICE} {_BROADCAST_ADVICE}"
            return reason, _WRITE_ADVICE
        if began_apart and True in verdicts:
            reason = "Only the starting weights differed, and the gradients agreed."
            return reason, _BROADCAST_ADVICE
        if began_apart:
            return "The starting weights differed.", _BROADCAST_ADVICE
        if step == agreed + 1 and self._gradients_agree(step):
            return "The gradients agreed, and so did the weights before that step.", _UPDATE_ADVICE
        reason = "The starting weights agreed." if not agreed else f"They agreed at step {agreed}."
        return reason, f"{_UPDATE_ADVICE} One step's gradients may not have been averaged."

    def _gradients_agree(self, step: int) -> bool | None:
        figures = [one.steps[step].figures for one in self._members if step in one.steps]
        norms = [known[self._norm] for known in figures if self._norm in known]
        if len(norms) < len(self._members) or not any(map(math.isfinite, norms)):
            return None
        if not all(map(math.isfinite, norms)):
            return False
        # Opposite gradients have one norm.
        sums = [known.get("gradient_sum", 0) for known in figures]
        if self._norm != "gradient_norm":
            sums = [0]
        spread = max(max(norms) - min(norms), max(sums) - min(sums))
        return spread <= _GRADIENT_TOLERANCE * max(*norms, *map(abs, sums))

    def _named(self, differing: set[int], most: int) -> str:
        names = [truncated(printable(self._names[place]), 80) for place in sorted(differing)]
        named = ", ".join(names[:most])
        return f"{named} and {len(names) - most} more" if len(names) > most else named

    def _details(self, parting: Parting, differing: set[int]) -> str:
        first = self._members[0].started
        tensors = count_of(len(self._names), "tensor")
        lines = [
            f"{first.framework}, {first.optimizer}: {len(differing)} of {tensors} differ.",
            self._named(differing, _NAMES_IN_DETAILS),
        ]
        if parting.differed > parting.agreed + 1:
            lines.append(
                "Only some steps are recorded, so the first to differ is not known exactly."
            )
        odd_first = sorted(self._members, key=lambda one: one.rank not in parting.odd_ranks[:4])
        for one in sorted(odd_first[:_RANKS_IN_DETAILS], key=lambda one: one.rank):
            step = min(parting.differed, one.count)
            figures = one.steps[step].figures if step in one.steps else {}
            names = [name for name in ("loss", self._norm, "weight_norm") if name in figures]
            shown = ", ".join(f"{name.replace('_', ' ')} {figures[name]:.9g}" for name in names)
            lines.append(f"Rank {one.rank} at step {step}: {shown}")
        return "\n".join(lines)


def _how_to_declare(callers: Sequence[str]) -> str:
    """Nothing tells a model that is meant to be a rank's own from one that was left unwrapped."""
    if not callers:
        return _LOCAL
    tests = (caller for caller in callers if caller.startswith("test"))
    caller = truncated(printable(next(tests, callers[0])), 200)
    return (
        " If each rank is meant to train a model of its own, name what trains it in the suite: "
        f'`local_weights = ["{caller}"]`. That key also takes the names of single weights.'
    )


def _unchanged_last(one: Recorded, step: int) -> Stepped | None:
    is_it = one.last and one.last.step == step and not one.last.has_changed
    return one.last if is_it else None


def _differing(view: list[list[int]]) -> set[int]:
    copies = zip(*view, strict=False)
    return {place for place, checksums in enumerate(copies) if len(set(checksums)) > 1}


def _is_suspect(one: Recorded, step: int) -> bool:
    """Say whether a rank's weights are not finite, or were changed outside of its optimizer."""
    norm = one.steps[step].figures.get("weight_norm", 0)
    return not math.isfinite(norm) or step - 1 in one.settled


def _ranks(members: Sequence[Recorded]) -> str:
    return name_ranks(one.rank for one in members)
