"""Which lines report.html draws together, and what reports say of a job's checks."""

from dataclasses import replace

from support.results import compared, steps_of, trained

from harness.reports.plots import plots_of
from harness.reports.wording import notices
from harness.results import model
from harness.results.verification import Evidence


def plotted(*jobs):
    plots = plots_of(model.Results(1, jobs=jobs))
    return [[(line.label, line.parted_at) for line in plot.lines] for plot in plots]


def test_the_odd_rank_is_among_the_few_that_are_drawn_and_is_held_against_a_usual_one():
    (last,) = plotted(trained("c", 64, odd=63))
    assert last[:3] == [("rank 0", None), ("rank 63", 3), ("rank 1", None)]
    assert len(last) == 8
    assert plotted(trained("c", 3, odd=0)) == [[("rank 1", None), ("rank 0", 3), ("rank 2", None)]]


def test_ranks_are_not_said_to_agree_unless_they_were_checked():
    job = replace(trained("c", comparisons=(compared("one-rank", "one rank", 1),)), checks=())
    assert plotted(job) == [[("one rank", None), ("2 ranks", 1)]]


def test_ranks_are_not_said_to_agree_if_some_or_all_could_not_be_compared():
    job = trained("c")
    (part,) = job.parts
    lacking = replace(part, evidence=(Evidence("replicas", "train.py", 9, (0, 1), absent=(2,)),))
    sharded = replace(part, trainings=(replace(part.trainings[0], size=0),))
    jobs = tuple(replace(job, parts=(one,)) for one in (part, lacking, sharded))
    outcomes = [plot.outcome for plot in plots_of(model.Results(1, jobs=jobs))]
    assert outcomes == ["not compared", "not compared", "agrees"]


def test_a_cell_is_drawn_only_against_the_reference_s_record_of_the_same_model():
    first = compared("reference_cell", "old")
    second = replace(compared("reference_cell", "old", 4), other_steps=steps_of(3, 1))
    jobs = trained("a", 1, comparisons=(first,)), trained("b", 1, comparisons=(second,))
    assert plotted(*jobs) == [[("old", None), ("b", 4)], [("old", None), ("a", None)]]


def test_all_cells_are_drawn_with_their_reference_and_those_that_differ_first():
    jobs = []
    for n in range(9):
        comparison = compared("reference_cell", "old", 4 if n == 8 else None)
        jobs.append(trained(f"c{n}", 1, comparisons=(comparison,)))
    first, second = plotted(*jobs)
    assert first[:3] == [("old", None), ("c8", 4), ("c0", None)]
    assert second == [("old", None), ("c6", None), ("c7", None)]


def test_a_check_that_was_waived_or_weakened_is_a_notice():
    checks = (
        model.Check("verify", "one-rank", "waived", "It has nothing to compare."),
        model.Check("verify", "replicas", "met", "It saw 9 steps.", ("All had one batch.",)),
        model.Check("floor", "90", "waived"),
    )
    results = model.Results(1, jobs=(model.JobResult("c", "s", "passed", checks=checks),))
    assert list(notices(results)) == ["c/s: It has nothing to compare.", "c/s: All had one batch."]
