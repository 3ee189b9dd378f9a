"""Evidence that the kernel killed a process for lack of memory."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator


def oom_kills() -> int:
    """Count the out-of-memory kills in our cgroup so far; 0 where the kernel does not say."""
    for path in _counter_files():
        with contextlib.suppress(OSError), open(path) as file:
            if match := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(match[1])
    return 0


def _counter_files() -> Iterator[str]:
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
        for line in file.read().splitlines():
            _, controllers, group = line.split(":", 2)
            # A container has its own group mounted at the top, whatever its name.
            for folder in (group, ""):
                if "memory" in controllers.split(","):
                    yield f"/sys/fs/cgroup/memory{folder}/memory.oom_control"
                elif not controllers:
                    yield f"/sys/fs/cgroup{folder}/memory.events"
