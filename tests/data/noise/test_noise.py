"""Correct training, which benchmarks/noise.py runs on several ranks and on one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.set_num_threads(1)
GLOBAL_BATCH = 24

MODELS = {
    "dense": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    ),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(8, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Flatten(), nn.Linear(480, 4)
    ),
    "transformer": lambda: nn.Sequential(
        nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True),
        nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True),
        nn.Flatten(),
        nn.Linear(256, 4),
    ),
}
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, lr=0.03, momentum=0.9),
    "Adam": lambda weights: torch.optim.Adam(weights, lr=0.003),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_trains(precision, optimizer, model, seed):
    torch.manual_seed(seed)
    network = DistributedDataParallel(MODELS[model]())
    stepper = OPTIMIZERS[optimizer](network.parameters())
    own = slice(dist.get_rank(), None, dist.get_world_size())
    for _ in range(10):
        inputs = torch.randn(GLOBAL_BATCH, 8, 32)
        labels = inputs[:, 0, :4].argmax(1)
        stepper.zero_grad()
        with torch.autocast("cpu", getattr(torch, precision), enabled=precision != "float32"):
            loss = nn.functional.cross_entropy(network(inputs[own]), labels[own])
        loss.backward()
        stepper.step()
