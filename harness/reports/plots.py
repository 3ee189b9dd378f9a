"""Choose the lines that report.html draws together: the ranks of a test, or compared runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.results.model import JobResult, Results
from harness.results.training import Step, Training
from harness.results.verification import REFERENCE_CELL, Comparison
from harness.results.verified import standing_comparisons, standing_evidence, standing_trainings
from harness.util.text import count_of

Outcome = Literal["differs", "not compared", "agrees"]

# The page has this many colours.
_MAX_LINES = 8
_GRAVEST_FIRST: tuple[Outcome, ...] = ("differs", "not compared", "agrees")
_OUTCOMES: dict[str, Outcome] = {
    "differs": "differs",
    "not-compared": "not compared",
    "agrees": "agrees",
}


@dataclass(frozen=True)
class Line:
    label: str
    # Each step's number, gradient norm, weight norm and loss.
    steps: list[tuple[int, float | None, float | None, float | None]]
    # The step by which it had parted from the plot's first line.
    parted_at: int | None = None


@dataclass(frozen=True)
class Plot:
    suite: str
    test: str
    # Those whose result it explains.
    cells: list[str]
    title: str
    outcome: Outcome
    remarks: list[str]
    # The others are held against the first.
    lines: list[Line]


def plots_of(results: Results) -> list[Plot]:
    """Those in which the lines part come first."""
    plots: list[Plot] = []
    by_reference: dict[tuple[str, str, str, tuple[Step, ...]], list[tuple[str, Comparison]]] = {}
    for job in results.jobs:
        if any((check.kind, check.name) == ("verify", "replicas") for check in job.checks):
            trainings = [one for one in standing_trainings(job.parts) if len(one.series) > 1]
            plots += [_of_ranks(job, training) for training in trainings]
        for comparison in standing_comparisons(job.parts):
            if not (comparison.steps and comparison.other_steps):
                continue
            if comparison.check == REFERENCE_CELL:
                # A test may train several models, and cells may part in different ones.
                key = (job.suite, comparison.test, comparison.other, comparison.other_steps)
                by_reference.setdefault(key, []).append((job.cell, comparison))
            else:
                plots.append(_of_one_rank(job, comparison))
    for (suite, *_), compared in by_reference.items():
        plots += _of_cells(suite, compared)
    return sorted(plots, key=lambda plot: _GRAVEST_FIRST.index(plot.outcome))


def _of_ranks(job: JobResult, training: Training) -> Plot:
    parting = training.parting
    odd_ranks = set(parting.odd_ranks if parting else ())
    usual = [series for series in training.series if series.rank not in odd_ranks]
    odd = [series for series in training.series if series.rank in odd_ranks]
    shown = (usual[:1] + odd + usual[1:])[:_MAX_LINES]
    lines = [_line(f"rank {series.rank}", series.steps) for series in shown]
    remarks = []
    if parting:
        remarks.append(f"The ranks' weights were first seen to differ at step {parting.differed}.")
        # With no majority, no rank is the odd one, and each has parted from the first.
        for index, series in enumerate(shown[1:], 1):
            if series.rank in odd_ranks or not odd_ranks:
                lines[index] = replace(lines[index], parted_at=parting.differed)
    if rest := len(training.series) - len(shown):
        remarks.append(f"The plot leaves out {count_of(rest, 'more rank')}.")
    title = f"The ranks of {job.cell}, with {training.optimizer}"
    outcome: Outcome = "differs" if parting else "agrees"
    if not parting and (reason := _why_not_compared(job, training)):
        outcome = "not compared"
        remarks.append(reason)
    return Plot(job.suite, training.test, [job.cell], title, outcome, remarks, lines)


def _why_not_compared(job: JobResult, training: Training) -> str | None:
    if not training.size:
        return "No weight is shared by all the ranks."
    for one in standing_evidence(job.parts):
        if (one.check, one.test) == ("replicas", training.test) and (one.absent or one.gap):
            return "A rank's record is missing or incomplete."
    return None


def _of_one_rank(job: JobResult, comparison: Comparison) -> Plot:
    label = count_of(job.ranks, "rank") if job.ranks else "all ranks"
    lines = [
        _line(comparison.other, comparison.other_steps),
        _line(label, comparison.steps, comparison.parted_at),
    ]
    title = f"{job.cell} against {comparison.other}"
    outcome = _OUTCOMES[comparison.outcome]
    return Plot(job.suite, comparison.test, [job.cell], title, outcome, [comparison.remark], lines)


def _of_cells(suite: str, compared: Sequence[tuple[str, Comparison]]) -> Iterator[Plot]:
    """Each plot has the reference, and as many cells as the other colours allow."""
    in_order = sorted(compared, key=lambda one: _GRAVEST_FIRST.index(_OUTCOMES[one[1].outcome]))
    for start in range(0, len(in_order), _MAX_LINES - 1):
        some = in_order[start : start + _MAX_LINES - 1]
        _, first = some[0]
        lines = [_line(first.other, first.other_steps)]
        lines += [_line(cell, one.steps, one.parted_at) for cell, one in some]
        remarks = [f"{cell}: {one.remark}" for cell, one in some if one.outcome != "agrees"]
        cells = [cell for cell, _ in some]
        title = f"Cells against {first.other}"
        yield Plot(suite, first.test, cells, title, _OUTCOMES[first.outcome], remarks, lines)


def _line(label: str, steps: Sequence[Step], parted_at: int | None = None) -> Line:
    figures = [(step.number, step.gradient_norm, step.weight_norm, step.loss) for step in steps]
    return Line(label, figures, parted_at)
