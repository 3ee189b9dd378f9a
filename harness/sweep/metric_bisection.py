"""Find the fewest pins, variables or ranks that make a number worse, though it is noisy."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.config.cell import Cell
from harness.sweep.bisection import Bisection, RunJob, Trial, culprits_of
from harness.sweep.ends import between, differences
from harness.sweep.meter import Meter


class MetricBisector:
    """Made for one bisection. `bisect` measures both ends, then runs the trials."""

    def __init__(
        self, metric: str, good: Cell, bad: Cell, run_job: RunJob, on_trial: Callable[[Trial], None]
    ) -> None:
        self._good = good
        self._bad = bad
        self._on_trial = on_trial
        self._found = Bisection(differences(good, bad), metric=metric)
        # Ends with different ranks rightly get different cores and GPUs.
        self._meter = Meter(self._found, good, bad, run_job, good.ranks == bad.ranks)

    def bisect(self, suites: Sequence[str]) -> Bisection:
        found = self._found
        if not found.differing:
            return replace(found, problem="The two have the same pins and variables")
        if problem := self._meter.compare_ends(suites):
            return replace(found, problem=problem)
        return culprits_of(found, self._good, self._bad, self._trial_fails)

    def _trial_fails(self, taken: tuple[str, ...]) -> bool:
        cell = between(self._good, self._bad, taken, f"trial-{len(self._found.trials) + 1}")
        trial = self._meter.try_at(cell, taken)
        self._found.trials.append(trial)
        self._on_trial(trial)
        return trial.outcome == "fails"
