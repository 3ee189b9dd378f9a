"""When two runs trained the same model, a different one, or cannot be compared."""

from dataclasses import replace

import pytest
from support.trainings import training

from harness.results.training import Series, Step
from harness.verdicts.job.agreement import Pair, compare

ONE_RANK = Pair("one-rank", "test", "one rank")
CELL = Pair("reference_cell", "test", "old", is_other_cell=True)


def against_one_rank(**changes):
    shared = {name: changes[name] for name in ("traits", "precision") if name in changes}
    return compare(ONE_RANK, [training(ranks=2, **changes)], [training(ranks=1, **shared)])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gradient": 1 + 1e-4},
        {"gradient": 1.02, "precision": "bfloat16"},
        {"moved": 1.1},
        {"moved": 1.6, "precision": "bfloat16"},
        {"traits": ("dropout",)},
        # Every rank has the whole batch, whose mean gradient is the same.
        {"batch": 2},
        {"batch": None},
        {"steps": 30},
    ],
)
def test_runs_that_differ_only_by_rounding_agree(changes):
    assert against_one_rank(**changes).outcome == "agrees"


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ({"gradient": 2}, 1, "gradient norm is 2 times as large, on 2 ranks"),
        ({"gradient": 0.5, "loss": 0.5}, 1, "0.5 times as large, on 2 ranks"),
        ({"gradient": 2, "batch": 2}, 1, "2 times as large"),
        ({"gradient": 2, "precision": "bfloat16"}, 1, "2 times as large"),
        ({"gradient": 1.002}, 1, "1.002 times"),
        ({"gradient": 0.85, "since": 4}, 4, "0.85 times"),
        ({"gradient": 1.2, "by_rank": 0.1}, 1, "were not averaged"),
        ({"gradient": 1.2, "loss": 1.2}, 1, "the loss differs too"),
        ({"gradient": 1.2, "loss": 1.1}, 1, "the loss differs too"),
        # Other labels could not have done these.
        ({"gradient": 1.2, "loss": 1.2, "labels": None}, 1, "the loss differs too"),
        ({"gradient": 1.2, "loss": 1.1, "labels": None, "outputs": 1.1}, 1, "loss differs too"),
        ({"gradient": 1.2, "labels": None}, 1, "1.2 times"),
        ({"gradient": 1.2, "labels": 1.1}, 1, "1.2 times"),
        ({"gradient": 1.2, "loss": 1.001, "labels": None, "precision": "bfloat16"}, 1, "1.2 times"),
        ({"moved": 2}, 1, "moved 2 times as far, though the gradient norms agree"),
        ({"moved": 2, "precision": "bfloat16"}, 1, "moved 2 times as far"),
        ({"moved": 0.5, "precision": "bfloat16"}, 1, "moved 0.5 times as far"),
        ({"moved": -1}, 1, "in another direction"),
        ({"moved": 1.1, "optimizer": "SGD"}, 1, "1.1 times as far"),
        ({"moved": None}, 1, "not finite here"),
        # An equal loss shows that neither the data nor a random draw explains it.
        ({"gradient": 2, "batch": None}, 1, "2 times as large"),
        ({"gradient": 2, "traits": ("dropout",)}, 1, "2 times as large"),
        ({"gradient": 2, "traits": ("sharded",)}, 1, "2 times as large"),
        ({"moved": 2, "traits": ("batch-norm",)}, 1, "2 times as far"),
    ],
)
def test_a_difference_names_its_step(changes, step, words):
    found = against_one_rank(**changes)
    assert (found.outcome, found.parted_at) == ("differs", step)
    assert words in found.remark


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batch": 1.01}, "other data"),
        ({"batch": 1.9, "rows": 2}, "64 rows in a step here and 32 there"),
        ({"start": 1.001}, "other weights"),
        ({"start_by_rank": 0.01}, "ranks start from different weights"),
        ({"size": 7}, "7 weights here"),
        ({"traits": ("dropout",)}, "dropout"),
        ({"traits": ("batch-norm",)}, "BatchNorm"),
        ({"traits": ("sharded",)}, "sharded"),
        ({"batch": None}, "nothing shows that the data is the same"),
    ],
)
def test_what_could_explain_a_difference_is_no_divergence(changes, words):
    found = against_one_rank(gradient=1.1, loss=1.1, **changes)
    assert found.outcome == "not-compared"
    assert words in found.remark


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"labels": 1.01}, "other labels for the same inputs"),
        ({"labels": 1.01, "since": 3}, "other labels for the same inputs"),
        ({"labels": None}, "the labels are not known"),
        ({"labels": None, "outputs": None}, "the labels are not known"),
    ],
)
def test_other_labels_are_other_data(changes, words):
    found = against_one_rank(gradient=1.2, loss=1.1, **changes)
    assert found.outcome == "not-compared"
    assert words in found.remark


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gradient": 2}, "summed in place of averaged"),
        ({"gradient": 0.5}, "once too often"),
        ({"gradient": None, "moved": None}, "Look for a NaN"),
        ({"gradient": 1.2, "batch": 1.2, "precision": "float16"}, "Lower its initial scale"),
    ],
)
def test_the_advice_fits_the_difference(changes, words):
    assert words in against_one_rank(**changes).advice


def test_a_first_loss_that_dropout_cannot_reach_proves_nothing():
    assert against_one_rank(gradient=1.1, traits=("dropout",)).outcome == "not-compared"


@pytest.mark.parametrize(
    ("norms", "outcome"), [((3, 4), "agrees"), ((3, 4, 3, 4), "agrees"), ((6, 8), "differs")]
)
def test_shards_add_up_once_each(norms, outcome):
    def sharded(*norms):
        series = []
        for rank, norm in enumerate(norms):
            series.append(Series(rank, (Step(0), Step(1, loss=1, local_gradient_norm=norm))))
        return [replace(training(size=0, traits=("sharded",)), series=tuple(series))]

    assert compare(ONE_RANK, sharded(*norms), sharded(5)).outcome == outcome


def test_a_wide_tolerance_does_not_pass_other_data_or_another_start():
    for changes in ({"batch": 1.01}, {"start": 1.001}):
        found = against_one_rank(gradient=1.01, precision="bfloat16", **changes)
        assert found.outcome == "not-compared"


def test_steps_count_until_the_data_parts():
    found = against_one_rank(gradient=1.5, batch=1.2, since=4)
    assert (found.outcome, found.remark) == ("agrees", "Agrees with one rank in 3 steps")


@pytest.mark.parametrize(("kept_in", "outcome"), [("float32", "differs"), ("bfloat16", "agrees")])
def test_small_steps_under_mixed_precision_are_not_taken_for_rounding(kept_in, outcome):
    def run(ranks, moved):
        made = training(ranks=ranks, precision="bfloat16", optimizer="SGD", moved=moved)
        return [replace(made, weight_type=kept_in)]

    assert compare(ONE_RANK, run(2, 0.02), run(1, 0.01)).outcome == outcome


@pytest.mark.parametrize(("own", "other"), [(3, 12), (10, 9)])
def test_a_run_that_ends_before_the_other_does_not_agree(own, other):
    found = compare(CELL, [training(steps=own)], [training(steps=other)])
    assert found.outcome == "not-compared"
    assert f"it made {own} steps here, and {other} there" in found.remark


def test_noise_may_turn_an_adaptive_step_further_than_it_may_stretch_it():
    def run(sketch):
        start = Step(0, weight_norm=1, sketch=(0, 0))
        series = Series(0, (start, Step(1, gradient_norm=1, weight_norm=1, sketch=sketch)))
        return [replace(training(ranks=1, precision="bfloat16"), series=(series,))]

    assert compare(CELL, run((0.875, 0.484)), run((1, 0))).outcome == "agrees"
    assert compare(CELL, run((0.5, 0)), run((1, 0))).outcome == "differs"


def test_later_steps_are_not_judged():
    own = training(ranks=2, steps=20, gradient=1.5, since=11)
    assert compare(ONE_RANK, [own], [training(ranks=1, steps=20)]).outcome == "agrees"


def test_runs_that_are_both_not_finite_do_not_agree():
    own = training(ranks=2, gradient=None, moved=None)
    other = training(ranks=1, gradient=None, moved=None)
    assert compare(ONE_RANK, [own], [other]).outcome == "not-compared"


def test_batch_norm_explains_nothing_between_cells_with_the_same_ranks():
    own = training(gradient=1.1, loss=1.1, traits=("batch-norm",))
    found = compare(CELL, [own], [training(traits=("batch-norm",))])
    assert found.outcome == "differs"
    assert "harness bisect old" in found.advice


def test_each_model_of_a_test_is_compared():
    assert compare(CELL, [training(), training(gradient=3)], [training()] * 2).outcome == "differs"
    assert compare(CELL, [training()], [training()] * 2).outcome == "not-compared"


@pytest.mark.parametrize(
    ("changes", "framework", "outcome"),
    [
        # The learning rate is divided by the ranks, or the weights are averaged.
        ({"gradient": 2}, "PyTorch", "agrees"),
        ({"gradient": 1.2, "by_rank": 0.1}, "PyTorch", "agrees"),
        ({"gradient": 2, "moved": 2}, "PyTorch", "differs"),
        ({"gradient": 1.002, "moved": 1.002}, "PyTorch", "differs"),
        ({"gradient": 2, "since": 2}, "PyTorch", "differs"),
        # Its SGD may clip.
        ({"gradient": 2}, "Keras 2", "differs"),
    ],
)
def test_sgd_may_make_up_for_other_gradients(changes, framework, outcome):
    own = replace(training(optimizer="SGD", **changes), framework=framework)
    assert compare(ONE_RANK, [own], [training(ranks=1, optimizer="SGD")]).outcome == outcome


def test_a_learning_rate_of_zero_makes_up_for_nothing():
    own = training(optimizer="SGD", gradient=2, moved=0)
    other = training(ranks=1, optimizer="SGD", moved=0)
    assert compare(ONE_RANK, [own], [other]).outcome == "differs"
