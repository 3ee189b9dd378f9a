"""Find the GPUs that we may use."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    compute_capability: tuple[int, int]


@dataclass(frozen=True)
class GpuInventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None


def find_gpus(environ: Mapping[str, str]) -> GpuInventory:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return GpuInventory()
    try:
        gpus = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver = str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return GpuInventory()
    finally:
        pynvml.nvmlShutdown()
    return GpuInventory(visible_gpus(gpus, environ.get("CUDA_VISIBLE_DEVICES")), driver)


def visible_gpus(gpus: Sequence[Gpu | None], setting: str | None) -> tuple[Gpu, ...]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: indexes or UUID prefixes, up to a bad entry."""
    if setting is None:
        return tuple(filter(None, gpus))
    chosen: list[Gpu | None] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            found = list(gpus[int(entry) : int(entry) + 1])
        else:
            found = [gpu for gpu in gpus if gpu and entry and gpu.uuid.startswith(entry)]
        if len(found) != 1:
            break
        chosen += found
    return tuple(dict.fromkeys(filter(None, chosen)))


def _describe(index: int) -> Gpu | None:
    """A GPU that has failed, or that we may not open, still holds its index."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        name = pynvml.nvmlDeviceGetName(handle)
        return Gpu(pynvml.nvmlDeviceGetUUID(handle), name, (major, minor))
    return None
