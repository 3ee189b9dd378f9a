"""The record of steps, with real PyTorch. tests/horovod/test_steps.py has Keras."""

import shutil

import pytest
from support.places import each
from support.project import DATA, REPOSITORY
from support.steps import (
    AVERAGE,
    START,
    assert_faults,
    first_step,
    ids_that_ran,
    notice,
    of_test,
    printed_figures,
)

FORKS = """
    import torch, torch.distributed as dist

    def train(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        global optimizer
        layer = torch.nn.Linear(4, 4)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 14):
            model(torch.ones(1, 4) * rank).sum().backward()
            optimizer.param_groups[0]["lr"] += rank * (step == 12)
            optimizer.step()

    def test_forked_ranks(tmp_path):
        torch.multiprocessing.start_processes(train, (tmp_path / "store",), 2, start_method="fork")
"""


def test_right_and_wrong_training_on_three_ranks(project):
    project.with_pytorch()
    shutil.copy(DATA / "steps/test_pytorch.py", project.root)
    local = ["expert/*", "train_baseline()"]
    keys = {"verify": ["replicas"], "local_weights": local, "startup_timeout": 200}
    project.add("suites", "it", paths=["test_pytorch.py"], ranks=3, launcher="torchrun", **keys)
    run = project.run()
    assert_faults(
        run,
        {
            "test_bypassed_wrapper": (1, "from step 1: 0.weight, 0.bias", AVERAGE),
            "test_undeclared_baseline": (1, AVERAGE),
            "test_wrapped_model_in_a_declared_function": (1, AVERAGE),
            "test_no_broadcast": (1, START),
            "test_noise_by_hand": (2, "writes to the weights between steps"),
            "test_other_rate": (0, "The gradients agreed"),
            "test_late_drift": (2, "from one of steps 65 to 75: 0.weight."),
            "test_skipped_step": (1, "Rank 1 made 12 steps, and rank 0 made 13"),
            "test_frozen_weights_differ": (2, ": 0.bias.", START),
            "test_wrong_in_a_subgroup": (2, "from those of rank 1", AVERAGE),
            "test_optimizer_holds_copies": (0, "never changed in 3 steps"),
            "test_compiled_step_without_average": (1, AVERAGE),
        },
        unseen={
            "test_cuda_graph": "in a CUDA graph",
            "test_fused_optimizer": "fused into DDP",
            "test_opaque_weights": "weights of the type Opaque",
        },
    )
    cause = run.tests["test_undeclared_baseline"]["cause"]
    assert 'local_weights = ["test_undeclared_baseline()"]' in cause["advice"]
    evidence = run.job["parts"][0]["evidence"]
    assert {one["test"] for one in evidence} == ids_that_ran(run)
    assert notice(run, "test_figures") == ""
    assert "the same batches" in notice(run, "test_same_batch")
    assert "never changed" in notice(run, "test_rate_of_zero")
    assert "not finite" in notice(run, "test_nan_everywhere")

    for name in ("test_figures", "test_loss_scale", "test_closure", "test_zero"):
        step = first_step(run, name, rank=1)
        assert [step["loss"], step["gradient_norm"]] == pytest.approx(printed_figures(run, 1), 1e-5)
    whole = first_step(run, "test_whole_batch")
    shares = [first_step(run, "test_figures", rank) for rank in range(3)]
    assert whole["batch"] == pytest.approx(sum(share["batch"] for share in shares))
    assert whole["sketch"] == pytest.approx(shares[0]["sketch"], abs=1e-5)
    whole = first_step(run, "test_labels_of_the_whole_batch")
    shares = [first_step(run, "test_labels", rank) for rank in range(3)]
    shuffled = first_step(run, "test_shuffled_labels")
    for name in ("labels", "outputs"):
        assert whole[name] == pytest.approx(sum(share[name] for share in shares))
    assert shuffled["labels"] != pytest.approx(whole["labels"], 1e-3)
    assert first_step(run, "test_labels_of_a_scaled_loss")["labels"] == whole["labels"]
    (mixed,) = of_test(run, "trainings", "test_dropout_batch_norm_and_autocast")
    assert (mixed["precision"], mixed["traits"]) == ("bfloat16", ["batch-norm", "dropout"])
    assert mixed["weight_type"] == "float32"
    (half,) = of_test(run, "trainings", "test_weights_in_bfloat16")
    assert half["weight_type"] == "bfloat16"


def test_ranks_that_a_script_spawns_and_that_a_warm_test_forks(project):
    """The scripts are those of `make check-gpu`."""
    project.with_pytorch()
    shutil.copy(REPOSITORY / "tests/gpu/programs.py", project.root)
    keys = {"verify": ["replicas"], "env": {"CHECK_GPU_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}}
    project.add("suites", "agrees", command="python programs.py replicas", **keys)
    project.add("suites", "drifts", command="python programs.py replicas drift", **keys)
    project.suite(FORKS, name="forks", preload=["torch"], **keys)
    jobs = project.run().jobs
    assert jobs["cell/agrees"]["status"] == "passed"
    for job, steps in (("cell/drifts", "17 to 20: weight."), ("cell/forks", "11 to 13: weight")):
        (test,) = jobs[job]["tests"]
        assert (test["cause"]["category"], test["cause"]["rank"]) == ("divergence", 1)
        assert f"rank 1 differ from those of rank 0 from one of steps {steps}" in test["message"]


@each("docker")
def test_each_check_of_steps_across_nodes(place):
    project = place.project
    project.cell("cell", environment={"RATE": "0.1"})
    project.cell("new", environment={"RATE": "0.2"})
    project.write("optax.py", "def apply_updates(): pass")
    shutil.copy(DATA / "steps/test_plain.py", project.root)
    keys = {"verify": ["replicas", "one-rank"], "reference_cell": "cell", "files": ["optax.py"]}
    project.add("suites", "it", paths=["test_plain.py"], ranks=2, nodes=2, **keys)
    jobs = place.run().jobs
    red = {}
    for name, job in jobs.items():
        failed = [test for test in job["tests"] if test["verdict"] != "passed"]
        red[name] = {test["id"].partition("::")[2]: test["message"] for test in failed}
    assert "moved 2 times as far" in red["new/it"].pop("test_rate_of_the_cell")
    assert "with Optax" in red["new/it"].pop("test_unseen_on_the_last_rank::(reference_cell)")
    for messages in (red["cell/it"], red["new/it"]):
        assert AVERAGE in messages["test_local"]
        assert "2 times as large, on 2 ranks" in messages["test_summed"]
        assert "with Optax" in messages["test_unseen_on_the_last_rank::(replicas)"]
        assert not any(name.startswith(("test_averaged", "test_rate")) for name in messages)
