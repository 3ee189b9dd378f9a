"""CUDA, cuDNN, NCCL and MPI: ask the native libraries in this process for their own versions."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Callable

from .framework import Facts

# A Python that was built without it can still run tests.
with contextlib.suppress(ImportError):
    import ctypes

_LIBRARY_PATH = re.compile(
    r"/.*/lib(cudart|cudnn|nccl|mpi|mpich)(?:-\w+)?\.so[.\d]*$", re.MULTILINE
)
_ALIASES = {"cudart": "cuda", "mpich": "mpi"}
_MAX_MPI_VERSION_BYTES = 8192


def add_libraries(facts: Facts) -> None:
    for name, path in _loaded_libraries().items():
        facts[name] = _version_of(name, path)
        facts[f"{name}.from"] = path


def add_unused_libraries(facts: Facts, file_names: dict[str, str]) -> None:
    """Load each pinned library that no test has loaded, to see whether it is there."""
    for name in [name for name in file_names if name not in facts]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(file_names[name])
        if path := _loaded_libraries().get(name):
            facts[name] = _version_of(name, path)
            facts[f"{name}.from"] = f"{path} (on the library path; no test loaded it)"
        else:
            facts[name] = "missing"


def _loaded_libraries() -> dict[str, str]:
    """Map cuda, cudnn, nccl and mpi to the file that this process has loaded."""
    with open("/proc/self/maps", errors="replace") as file:
        lines = [
            line for line in file if "/libcud" in line or "/libnccl" in line or "/libmpi" in line
        ]
    found = _LIBRARY_PATH.finditer("".join(lines))
    return {_ALIASES.get(one[1], one[1]): one[0] for one in found}


def _version_of(name: str, path: str) -> str:
    with contextlib.suppress(OSError, AttributeError):
        if version := _READERS[name](ctypes.CDLL(path, mode=os.RTLD_NOLOAD)):
            return version
    return path.rpartition(".so.")[2] if ".so." in path else "unknown"


def nccl_version(code: int) -> str:
    """Turn NCCL's version code into text.

    From 2.9, the code has two digits for the minor version.
    """
    return _decode(code, 10_000 if code >= 10_000 else 1000)


def cuda_gpus() -> list[str]:
    """Name the GPUs that the driver shows this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace"))
    return names


def _cuda(library: ctypes.CDLL) -> str:
    code = ctypes.c_int()
    library.cudaRuntimeGetVersion(ctypes.byref(code))
    return f"{code.value // 1000}.{code.value % 1000 // 10}" if code.value else ""


def _cudnn(library: ctypes.CDLL) -> str:
    code = library.cudnnGetVersion()
    return _decode(code, 10_000 if code >= 90_000 else 1000)


def _nccl(library: ctypes.CDLL) -> str:
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return nccl_version(code.value)


def _mpi(library: ctypes.CDLL) -> str:
    text = ctypes.create_string_buffer(_MAX_MPI_VERSION_BYTES)
    library.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    first = re.split(r"[,\n]", text.value.decode(errors="replace"))[0]
    return " ".join(first.replace("Version:", "").split())


def _decode(code: int, major: int) -> str:
    return f"{code // major}.{code % major // 100}.{code % 100}"


_READERS: dict[str, Callable[[ctypes.CDLL], str]] = {
    "cuda": _cuda,
    "cudnn": _cudnn,
    "nccl": _nccl,
    "mpi": _mpi,
}
