"""Judge one attempt's training steps, for the check `replicas`, and keep them for the others."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.agent.check_events import Stepped, StepsLost, TrainingStarted
from harness.diagnosis import cause_of
from harness.results.outcomes import Run
from harness.results.training import MAX_STORED, Training
from harness.results.verification import Evidence
from harness.util.text import count_of, name_ranks, printable
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.replicas import Divergence, find_divergence
from harness.verdicts.attempt.runs import AttemptRuns
from harness.verdicts.attempt.trainings import (
    Recorded,
    as_models,
    as_training,
    without_working_copies,
)

# For one test. The agent thins out the optimizers of one shape that are past the first of these.
_ALL_RECORDED = 100
_MAX_FAULTS = 5
_MAX_NOTICES = 3

_SAME_BATCH = (
    "every rank got the same batches, so equal weights do not show that gradients are averaged"
)
_THINNED_OUT = f"of a shape's optimizers past the first {_ALL_RECORDED}, only a few are checked"
_NO_GRADIENT_ADVICE = (
    "Make the optimizer from the parameters of the model that is called, after that model has been "
    "copied, moved or wrapped, and call `zero_grad` before `backward`."
)

_Model = Sequence[Recorded]


class StepRecorder:
    """Takes the events of training from an `AttemptRecorder`.

    `conclude` is called once, when the attempt is over. It fills `trainings` and `evidence`.
    """

    def __init__(self, attempt: int, judges_replicas: bool) -> None:
        self.trainings: list[Training] = []
        self.evidence: list[Evidence] = []
        self._attempt = attempt
        self._judges_replicas = judges_replicas
        # By process index and name.
        self._recorded: dict[tuple[int, str], Recorded] = {}
        # By test.
        self._gaps: dict[str, str] = {}

    def observe(self, event: TrainingStarted | Stepped | StepsLost, test: str) -> None:
        if isinstance(event, StepsLost):
            self._gaps.setdefault(test, printable(event.reason))
        elif isinstance(event, TrainingStarted):
            self._recorded[event.process_index, event.series] = Recorded(event, test)
        elif recorded := self._recorded.get((event.process_index, event.series)):
            recorded.add(event)

    def forget(self, tests: set[str]) -> None:
        self._recorded = {key: one for key, one in self._recorded.items() if one.test not in tests}

    def conclude(
        self, runs: AttemptRuns, processes: Sequence[Process], order: Iterator[int]
    ) -> None:
        """Fail each test in which the ranks parted. `order` numbers the attempt's faults."""
        by_test: dict[str, list[Recorded]] = defaultdict(list, {test: [] for test in self._gaps})
        for one in self._recorded.values():
            if one.count:
                by_test[one.test].append(one)
        runs_by_test = runs.by_test() if by_test else {}
        for test, recorded in by_test.items():
            its_runs = runs_by_test.get(test, [])
            seconds = max((run.seconds for run in its_runs), default=0)
            for divergence in self._judge(test, recorded, its_runs)[:_MAX_FAULTS]:
                process = processes[divergence.odd.started.process_index]
                runs.add_failed(test, process, [_as_fault(divergence, next(order))], seconds)
        self._recorded = {}
        self._gaps = {}

    def _judge(self, test: str, recorded: list[Recorded], runs: list[Run]) -> list[Divergence]:
        models = as_models(without_working_copies(recorded))
        has_failed = any(run.is_failure for run in runs)
        found = [find_divergence(model, has_failed) for model in models]
        self._store(models, found)
        # A test that is marked to fail, or that was skipped, vouches for nothing.
        is_skipped = bool(runs) and all(run.outcome == "skipped" for run in runs)
        if is_skipped or any(run.xfailed for run in runs):
            return []
        self.evidence.append(self._evidence(test, models))
        if not self._judges_replicas:
            return []
        if any(found) or has_failed:
            return list(filter(None, found))
        return _without_gradients(models)

    def _store(self, models: Sequence[_Model], found: Sequence[Divergence | None]) -> None:
        places = sorted(range(len(models)), key=lambda place: found[place] is None)
        for place in sorted(places[:MAX_STORED]):
            divergence = found[place]
            parting = divergence.parting if divergence else None
            self.trainings.append(as_training(models[place], self._attempt, parting))

    def _evidence(self, test: str, models: Sequence[_Model]) -> Evidence:
        compared = [model for model in models if len(model) > 1]
        ranks: set[int] = set()
        absent: set[int] = set()
        gap = self._gaps.get(test, "")
        notices: dict[str, None] = {}
        # A test may train a reference on all the data, beside a model that divides it.
        batches = [equal for model in compared for equal in _equal_batches(model)]
        if batches and all(batches):
            notices[_SAME_BATCH] = None
        if len(models) >= _ALL_RECORDED:
            notices[_THINNED_OUT] = None
        # Ranks that each train a model of their own have nothing in common to compare.
        for model in compared or models[:1]:
            ranks.update(one.rank for one in model)
            absent |= _absent_from(model)
        for model in models:
            notices.update(dict.fromkeys(_notices(model)))
            missing = _absent_from(model)
            if missing and model[0].started.is_distributed and not gap:
                trainers = name_ranks(one.rank for one in model)
                gap = f"{name_ranks(missing)} made no step with a model that {trainers} trained"
        return Evidence(
            "replicas",
            test,
            count=max((model[0].count for model in compared or models), default=0),
            ranks=tuple(sorted(ranks)),
            absent=tuple(sorted(absent - ranks)),
            gap=gap,
            notice="; ".join(list(notices)[:_MAX_NOTICES]),
        )


def _as_fault(divergence: Divergence, order: int) -> Fault:
    started = divergence.odd.started
    cause = cause_of("divergence", divergence.message, divergence.advice)
    return Fault(
        divergence.message,
        replace(cause, rank=started.rank),
        order,
        divergence.details,
        file=started.file,
        line=started.line,
    )


def _absent_from(model: _Model) -> set[int]:
    """Find the ranks that should have trained it too. One that joined may have had no input."""
    if any("joined" in one.traits for one in model):
        return set()
    owing: set[int] = set()
    for one in model:
        for ranks in one.groups:
            owing.update(ranks or range(one.started.world_size))
    return owing - {one.rank for one in model}


def _notices(model: _Model) -> Iterator[str]:
    first = model[0]
    if missing := _absent_from(model):
        trainers = name_ranks(one.rank for one in model)
        yield f"a model that {trainers} trained has no match on {name_ranks(missing)}"
    if len(model) == 1:
        return
    if not any(one.groups for one in model):
        yield "all of a model's weights are sharded or local, so none was compared"
        return
    if all(map(_has_never_changed, model)):
        yield "a model's weights never changed"
    if not math.isfinite(first.steps[first.count].figures.get("weight_norm", 0)):
        yield "a model's weights are not finite"
    if not all(one.last for one in model):
        yield "a process was stopped before it had recorded its last weights"


def _equal_batches(model: _Model) -> Iterator[bool]:
    """For each step whose batches are known, say whether all ranks had the same."""
    for number in model[0].after:
        events = [one.after.get(number) for one in model]
        batches = [event.figures.get("batch", math.nan) if event else math.nan for event in events]
        if all(map(math.isfinite, batches)):
            yield len(set(batches)) == 1


def _has_never_changed(one: Recorded) -> bool:
    checksums = {tuple(event.checksums) for event in one.steps.values() if event.checksums}
    return 0 in one.after and len(checksums) == 1


def _without_gradients(models: Sequence[_Model]) -> list[Divergence]:
    """Find a test whose backward passes reached none of its optimizers, so that nothing learnt."""
    recorded = [one for model in models for one in model]
    if not all(_has_never_changed(one) and "gradient" not in one.traits for one in recorded):
        return []
    for one in recorded:
        if "no-gradient" in one.traits and one.count > 1:
            message = (
                f"The weights never changed in {count_of(one.count, 'step')}: `backward` gave no "
                f"gradient to any of those that {one.started.optimizer} holds."
            )
            return [Divergence(one, message, _NO_GRADIENT_ADVICE)]
    return []
