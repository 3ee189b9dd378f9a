"""Stands in for NVIDIA's driver. FAKE_GPUS is the number of GPUs, FAKE_DRIVER its version."""

import os


class NVMLError(Exception):
    pass


_CALLS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetCount": lambda: int(os.environ["FAKE_GPUS"]),
    "nvmlSystemGetDriverVersion": lambda: os.environ.get("FAKE_DRIVER", "550.54.15"),
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
    "nvmlDeviceGetName": lambda index: "Stand-in",
    "nvmlDeviceGetCudaComputeCapability": lambda index: (int(os.environ.get("FAKE_SM", 8)), 0),
}
globals().update(_CALLS)
