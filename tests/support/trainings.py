"""Made-up records of training. Each figure is that of a correct run, times the factor given."""

from harness.agent import check_events
from harness.results.training import Series, Step, Training

_FIGURES = ("loss", "gradient_norm", "batch", "rows", "weight_norm")


def training(test="test", ranks=2, steps=10, size=100, traits=(), **changes):
    optimizer = changes.pop("optimizer", "Adam")
    precision = changes.pop("precision", "float32")
    series = []
    for rank in range(ranks):
        own = [step_of(number, rank, ranks, **changes) for number in range(steps + 1)]
        series.append(Series(rank, tuple(own)))
    return Training(test, 1, "PyTorch", optimizer, ranks, size, precision, traits, tuple(series))


def step_of(number, rank, ranks, since=1, start=1, start_by_rank=0, by_rank=0, **factors):
    """The factors hold from the step `since`. None makes a figure unknown."""

    def figure(name, right):
        factor = factors.get(name, 1) if number >= since else 1
        return None if factor is None else right * factor

    first = start + start_by_rank * rank
    if not number:
        return Step(0, weight_norm=first, sketch=(first, 0))
    moved = figure("moved", 0.1 * number)
    return Step(
        number,
        loss=figure("loss", 3 / number),
        gradient_norm=figure("gradient", (1 + by_rank * rank) / number),
        batch=figure("batch", (50 + number) / ranks),
        labels=figure("labels", 70 / ranks),
        outputs=figure("outputs", 90 / ranks),
        rows=figure("rows", 32 // ranks),
        weight_norm=None if moved is None else first,
        sketch=() if moved is None else (first, moved),
    )


def events_of(process_index, rank, ranks, drift=0, steps=3, model=0, **changes):
    """Yield what the agent would send of one rank. With `drift`, the ranks' weights part."""
    weights = [check_events.Weight("kernel", [100])]
    series = f"model-{model}-{rank}"
    yield check_events.TrainingStarted(
        process_index, series, rank, ranks, "PyTorch", "Adam", weights
    )
    for number in range(steps + 1):
        step = step_of(number, rank, ranks, **changes)
        figures = {name: getattr(step, name) for name in _FIGURES if getattr(step, name)}
        checksums = [number + 100 * rank * drift * number]
        yield check_events.Stepped(
            process_index, series, number, "after", checksums, figures, step.sketch
        )
    yield check_events.Stepped(process_index, series, steps, "last", checksums, figures)
