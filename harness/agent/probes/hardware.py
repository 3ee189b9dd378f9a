"""A program that says what its node is made of, so that only like figures are compared."""

from __future__ import annotations

import os
import platform
import re
from collections import Counter

from ..encoding import print_event
from ..protocol import Probed
from ..spec import HardwareSpec
from . import native


def _cpu() -> str:
    with open("/proc/cpuinfo", errors="replace") as file:
        fields = dict(re.findall(r"(?m)^(.+?)\s*: (.+)$", file.read()))
    # Clouds give one name to several generations, and Arm processors have only a part number.
    name = fields.get("model name") or fields.get("cpu") or platform.machine()
    model = fields.get("model") or fields.get("CPU part")
    return " ".join(name.split()) + (f" (model {model})" if model else "")


def main(_arguments: list[str]) -> int:
    """No launcher starts this, so a pin that changes how ranks are bound changes no hardware."""
    gpus = native.cuda_gpus() if HardwareSpec.load().has_gpus else []
    parts = [f"{len(os.sched_getaffinity(0))} x {_cpu()}"]
    parts += [f"{count} x {name}" for name, count in sorted(Counter(gpus).items())]
    print_event(Probed(0, True, {"hardware": ", ".join(parts)}, {}, {}, {}))
    return 0
