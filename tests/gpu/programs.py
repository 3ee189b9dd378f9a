"""What `make check-gpu` runs on the GPU. The argument names one function here."""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

MIB = 1 << 20


def signals():
    return Path(os.environ["CHECK_GPU_SIGNALS"])


def compute():
    images, kernel = torch.ones(1, 1, 8, 8, device="cuda"), torch.ones(1, 1, 3, 3, device="cuda")
    assert torch.nn.functional.conv2d(images, kernel).sum().item() == 9 * 36
    assert torch.cuda.device_count() == 1, "The job sees more GPUs than it has leased"
    (signals() / "free").write_text(str(torch.cuda.mem_get_info()[0] // MIB))


def hold():
    torch.ones(1, device="cuda")
    (signals() / "holding").touch()
    while not (signals() / "release").exists():
        time.sleep(0.1)


def nccl():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    size = dist.get_world_size()
    total = torch.full((MIB,), dist.get_rank() + 1.0, device="cuda")
    dist.all_reduce(total)
    assert (total == size * (size + 1) / 2).all().item()
    dist.destroy_process_group()


def out_of_memory():
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def device_assert():
    torch.ones(4, device="cuda")[torch.tensor([4], device="cuda")].item()


def hang():
    """Take a quarter of the free memory, and wait for a kernel that spins for about ten minutes."""
    held = torch.ones(torch.cuda.mem_get_info()[0] // 4, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(1 << 40)
    torch.cuda.synchronize(held.device)


def replicas():
    """Train on two ranks that share the GPU, as Gloo allows. A second argument adds a fault."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train, (f"file://{folder}/store", "drift" in sys.argv), 2)


def _train(rank, store, drifts):
    device = os.environ.get("CHECK_GPU_DEVICE", "cuda")
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    layer = torch.nn.Linear(512, 512, device=device)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    for step in range(1, 21):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(torch.randn(8, 512, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        if drifts and (rank, step) == (1, 18):
            layer.weight.data[3, 5] += 1e-4
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
