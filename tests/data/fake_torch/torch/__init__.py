"""Stands in for a CUDA build of PyTorch with cuDNN and NCCL linked in, for `make check-gpu`."""

import os
import time
from pathlib import Path
from types import SimpleNamespace as Namespace

__version__ = "2.9.1+cu128"
uint8 = None
_MEMORY = 8 << 30


class _Tensor:
    device = "cuda"

    def __getitem__(self, _index):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def __eq__(self, _other):
        return self

    def item(self):
        return 9 * 36

    def sum(self):
        return self

    all = sum


def ones(*_arguments, **_keywords):
    return _Tensor()


def empty(*_arguments, **_keywords):
    raise RuntimeError("CUDA out of memory. Tried to allocate 16.00 GiB")


def _spin(_cycles):
    if leak := os.environ.get("FAKE_LEAK"):
        Path(leak).touch()


def _memory():
    return _MEMORY * (3 if os.path.exists(os.environ.get("FAKE_LEAK", "")) else 4) // 4, _MEMORY


full = tensor = ones
version = Namespace(cuda="12.8")
nn = Namespace(functional=Namespace(conv2d=ones))
_C = Namespace(_cudnn=Namespace(getRuntimeVersion=lambda: (9, 10, 2)))
cuda = Namespace(
    is_available=lambda: True,
    device_count=lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
    set_device=int,
    mem_get_info=_memory,
    nccl=Namespace(version=lambda: (2, 27, 5)),
    _sleep=_spin,
    synchronize=lambda _device: time.sleep(9999),
)
