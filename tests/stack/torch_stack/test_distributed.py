"""PyTorch's collectives give the right values, and DDP trains every rank alike."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from world import DEVICE, RANK, SIZE, assert_close, data_of, data_of_all, gathered

BATCH = (8, 1, 6, 6)


# A few numbers, and enough for another algorithm.
@pytest.mark.parametrize("length", [3, 1 << 20])
@pytest.mark.parametrize(
    ("op", "combine"), [("SUM", torch.sum), ("MAX", torch.amax)], ids=["sum", "max"]
)
def test_all_reduce(op, combine, length):
    tensor = data_of(RANK, length).to(DEVICE)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    assert_close(tensor, combine(data_of_all(length), 0))


def test_broadcast_from_the_last_rank():
    tensor = data_of(RANK, 5).to(DEVICE)
    dist.broadcast(tensor, SIZE - 1)
    assert_close(tensor, data_of(SIZE - 1, 5))


def test_all_gather():
    assert_close(gathered(data_of(RANK, 2, 3).to(DEVICE)), data_of_all(2, 3))


def test_reduce():
    tensor = data_of(RANK, 5).to(DEVICE)
    dist.reduce(tensor, 0)
    dist.broadcast(tensor, 0)
    assert_close(tensor, data_of_all(5).sum(0))


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 1))


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(inputs).squeeze(1) - inputs.sum((1, 2, 3))).square().mean()
        loss.backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def test_ddp_weights_are_equal_after_training():
    # Each rank starts from other weights, and has other data.
    model = DistributedDataParallel(new_model(RANK).to(DEVICE))
    before = parameters_to_vector(model.parameters()).detach().clone()
    weights = gathered(train(model, data_of(RANK, *BATCH).to(DEVICE)))
    assert weights.isfinite().all(), "The weights are not finite"
    assert not torch.equal(weights[RANK], before.cpu()), "Training changed nothing"
    assert (weights == weights[0]).all(), "The ranks' weights differ"


def test_ddp_trains_as_one_process_would_on_all_the_data():
    alone = new_model(0)
    model = DistributedDataParallel(copy.deepcopy(alone).to(DEVICE))
    assert_close(
        train(model, data_of(RANK, *BATCH).to(DEVICE)),
        train(alone, data_of_all(*BATCH).flatten(0, 1)),
        "The gradients were not averaged",
    )
