"""What every PyTorch test needs: the process group started, and this rank's device."""

import atexit
import os

import torch
import torch.distributed as dist

_GPUS = torch.cuda.device_count()
DEVICE = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % _GPUS}" if _GPUS else "cpu")
if _GPUS:
    torch.cuda.set_device(DEVICE)
# NCCL needs a whole GPU for each rank.
dist.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= _GPUS else "gloo")
atexit.register(dist.destroy_process_group)
RANK, SIZE = dist.get_rank(), dist.get_world_size()
# TensorFloat-32 would round too coarsely for comparisons with the CPU.
torch.backends.cudnn.allow_tf32 = False


def data_of(rank, *shape):
    """Each rank has other numbers, and any rank can work out those of another."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(rank)) * 2 - 1


def data_of_all(*shape):
    return torch.stack([data_of(rank, *shape) for rank in range(SIZE)])


def gathered(tensor):
    tensors = [torch.empty_like(tensor) for _ in range(SIZE)]
    dist.all_gather(tensors, tensor)
    return torch.stack(tensors).cpu()


def assert_close(actual, expected, message="The values are wrong"):
    torch.testing.assert_close(
        actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5, msg=lambda why: f"{message}\n{why}"
    )
