"""Silent faults from public reports, rebuilt for PyTorch. Each docstring names its report.

Each runs as reported, and fixed. None has an assertion: finding the fault is the harness's work.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

pytestmark = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "fixed"])
BATCH = 16


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def samples(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 8, generator=generator)
    return inputs, inputs[:, :4].sin() + torch.randn(count, 4, generator=generator) / 4


def batches(count):
    """Yield this rank's share of each global batch."""
    inputs, targets = samples(count * BATCH)
    share = slice(dist.get_rank(), None, dist.get_world_size())
    for x, y in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        yield x[share], y[share]


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def average(tensor):
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def test_forward_past_the_wrapper(faulty):
    """huggingface/trl#7245"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters())
    forward = model.module if faulty else model
    for x, y in batches(20):
        step(optimizer, mse_loss(forward(x), y))


def test_adapter_outside_the_wrapper(faulty):
    """kohya-ss/sd-scripts#989"""
    base = network().requires_grad_(False)
    adapter = nn.Linear(8, 4)
    optimizer = torch.optim.Adam(adapter.parameters())
    for x, y in batches(20):
        optimizer.zero_grad()
        mse_loss(base(x) + adapter(x), y).backward()
        if not faulty:
            for weight in adapter.parameters():
                average(weight.grad)
        optimizer.step()


def test_no_sync_off_by_one(faulty):
    """modelscope/FunASR#3472"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for number, (x, y) in enumerate(batches(40)):
        is_last = number % 2 == 1
        with model.no_sync() if is_last == faulty else contextlib.nullcontext():
            mse_loss(model(x), y).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()


def test_plateau_of_the_local_loss(faulty):
    """lucidrains/DALLE-pytorch#268"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    for number, (x, y) in enumerate(batches(200), 1):
        loss = mse_loss(model(x), y)
        step(optimizer, loss)
        if number % 10 == 0:
            schedule.step(loss.item() if faulty else average(loss.detach()).item())


def test_divided_by_all_tokens_and_averaged_too(faulty):
    """meta-pytorch/torchtune#2172"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(20):
        tokens = torch.tensor(len(x))
        dist.all_reduce(tokens)
        scale = 1 if faulty else dist.get_world_size()
        step(optimizer, cross_entropy(model(x), y.argmax(1), reduction="sum") * scale / tokens)


def test_gather_that_cuts_the_gradient(faulty):
    """facebookresearch/vissl#123"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, _ in batches(20):
        own = model(x)
        if faulty and dist.get_world_size() > 1:
            everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, own.detach())
        else:
            everyone = torch.distributed.nn.all_gather(own)
        places = torch.arange(len(own)) + dist.get_rank() * len(own)
        step(optimizer, cross_entropy(own @ torch.cat(everyone).T, places))


def test_shards_clipped_by_their_own_norm(faulty):
    """sgl-project/SpecForge#663"""
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches(20):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        shards = [weight.grad.to_local() for weight in model.parameters()]
        squares = sum(shard.square().sum() for shard in shards)
        if not faulty:
            dist.all_reduce(squares)
        for shard in shards:
            shard.mul_(min(1, 0.1 / squares.sqrt()))
        optimizer.step()


def test_same_order_in_each_epoch(faulty):
    """pytorch/pytorch#31771"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    dataset = TensorDataset(*samples(4 * BATCH))
    sampler = DistributedSampler(dataset)
    for epoch in range(5):
        if not faulty:
            sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, BATCH // dist.get_world_size(), sampler=sampler):
            step(optimizer, mse_loss(model(x), y))


def test_allreduce_of_different_types(faulty):
    """pytorch/pytorch#150248. Gloo refuses types of different sizes, so these have one size."""
    kind = torch.float16 if faulty and dist.get_rank() else torch.bfloat16
    dist.all_reduce(torch.tensor([0.1], dtype=kind))


def test_metrics_gathered_in_each_rank_s_order(faulty):
    """EvolvingLMMs-Lab/lmms-eval#1089"""
    names = ["recall", "precision"] if dist.get_rank() else ["precision", "recall"]
    for name in names if faulty else sorted(names):
        dist.all_gather_object([None] * dist.get_world_size(), float(len(name)))


def test_a_local_update_by_hand(faulty):
    """iCog-Labs-Dev/PC-Transformers#135"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches(20):
        update = x.T @ x / len(x) / 100
        with torch.no_grad():
            model.module[0].weight[:8] += update if faulty else average(update)
        step(optimizer, mse_loss(model(x), y))


def test_optimizer_resumed_on_one_rank(faulty):
    """horovod/horovod#526"""
    model = DistributedDataParallel(network())
    saved = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9).state_dict()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if dist.get_rank() == 0 or not faulty:
        optimizer.load_state_dict(saved)
    for x, y in batches(20):
        step(optimizer, mse_loss(model(x), y))


def test_accumulation_that_ignores_the_world(faulty):
    """Lightning-AI/litgpt#1927"""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters())
    micro_batch = 4
    passes = BATCH // micro_batch // (1 if faulty else dist.get_world_size())
    dataset = TensorDataset(*samples(24 * BATCH))
    loader = DataLoader(dataset, micro_batch, sampler=DistributedSampler(dataset, shuffle=False))
    for number, (x, y) in enumerate(loader, 1):
        (mse_loss(model(x), y) / passes).backward()
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
