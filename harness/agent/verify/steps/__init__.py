"""Record training steps: checksums of the weights, the gradient norm, the loss and the batch.

The hooks only read, and each rank keeps its record to itself. So they cannot cause a hang.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

from ...probes.frameworks import followed_by
from ...rank.channel import Channel
from ...spec import AttemptSpec
from .record import Record

# Each library's module, and the module and function of ours that hook it.
_HOOKS = {
    "torch": ("pytorch", "hook_torch"),
    "torch._dynamo.eval_frame": ("pytorch", "hook_compiled_modules"),
    "torch.distributed.pipelining.stage": ("pytorch", "hook_pipeline_stages"),
    "tensorflow.python.client.session": ("sessions", "hook_sessions"),
    "keras": ("keras", "hook_keras"),
    "tf_keras": ("keras", "hook_keras"),
}


def hooks(
    spec: AttemptSpec, process_index: int, channel: Channel | None
) -> dict[str, Callable[[Any], None]]:
    record = Record(spec, process_index, is_child=channel is None)

    def hook(ours: str, function: str, library: Any) -> None:
        with record.guard():
            getattr(importlib.import_module(f".{ours}", __name__), function)(record, library)

    def end_after(path: str, library: Any) -> None:
        """Ranks may make different numbers of steps until this call, so count afresh after it."""
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, library)
        setattr(owner, name, followed_by(getattr(owner, name), record.end_uneven))

    found = {library: functools.partial(hook, *ours) for library, ours in _HOOKS.items()}
    return {
        **found,
        "torch.distributed.algorithms.join": functools.partial(end_after, "Join.__exit__"),
        "horovod.torch": functools.partial(end_after, "join"),
        "horovod.tensorflow": functools.partial(end_after, "join"),
        "horovod.common.elastic": functools.partial(end_after, "State.on_reset"),
    }
