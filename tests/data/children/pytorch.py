"""Rank 1 goes wrong under `mp.spawn`, in a pool and under `torchrun`."""

import ctypes
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

FAULTS = ["raises", "crashes", "hangs"]


def train(fault, is_pooled=False):
    dist.barrier()
    if dist.get_rank() == 1:
        if fault == "hangs" or is_pooled:
            # The test will time out, so let the agent's clock race.
            open("hung", "w").close()
        if fault == "raises":
            raise ValueError("the batch is empty")  # raises
        if fault == "crashes":
            ctypes.string_at(0)  # crashes
        if fault == "hangs":
            time.sleep(9999)  # hangs
    dist.all_reduce(torch.ones(1))


def join_world(number, file):
    dist.init_process_group("gloo", f"file://{file}", rank=number, world_size=2)


def spawned(index, file, fault):
    # The rank is what torch.distributed says, and not the order of the processes.
    join_world(1 - index, file)
    train(fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_spawn(fault, tmp_path):
    mp.spawn(spawned, (tmp_path / "store", fault), nprocs=2)


@pytest.fixture
def pool(tmp_path):
    with mp.get_context("spawn").Pool(2) as pool:
        pool.starmap(join_world, [(number, tmp_path / "store") for number in (0, 1)], 1)
        yield pool


@pytest.mark.parametrize("fault", FAULTS)
def test_pool(fault, pool):
    pool.starmap(train, [(fault, True)] * 2, 1)


def test_torchrun():
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    subprocess.run([*launcher, __file__], check=True)


class Rows:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return ctypes.string_at(0)  # loads


def test_loader():
    list(torch.utils.data.DataLoader(Rows(), num_workers=1))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train("raises")
