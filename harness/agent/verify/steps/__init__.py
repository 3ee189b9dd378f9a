"""Record training steps: checksums of the weights, the gradient norm, the loss and the batch.

The hooks only read, and each rank keeps its record to itself. So they cannot cause a hang.
"""

from __future__ import annotations

import importlib
from functools import partial, reduce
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
    "tensorflow": ("keras", "hook_tensorflow"),
    "keras": ("keras", "hook_keras"),
    "tf_keras": ("keras", "hook_keras"),
}
# Ranks may make different numbers of steps until these calls, so count afresh after them.
_JOINS = {
    "torch.distributed.algorithms.join": "Join.__exit__",
    "horovod.torch": "join",
    "horovod.tensorflow": "join",
    "horovod.common.elastic": "State.on_reset",
}
# Calls that show training which no hook can record.
_UNSEEN = {
    "optax": ("apply_updates", "with Optax"),
    "equinox": ("apply_updates", "with Equinox"),
    "torch.nn.parallel.distributed": (
        "DistributedDataParallel._register_fused_optim",
        "with an optimizer that is fused into DDP",
    ),
}


def hooks(
    spec: AttemptSpec, process_index: int, channel: Channel | None
) -> dict[str, Callable[[Any], None]]:
    record = Record(spec, process_index, is_child=channel is None)
    found: dict[str, Callable[[Any], None]] = {}
    for library, ours in _HOOKS.items():
        found[library] = partial(_hook, record, *ours)
    for library, path in _JOINS.items():
        found[library] = partial(_follow, path, record.end_uneven)
    for library, (path, how) in _UNSEEN.items():
        found[library] = partial(_follow, path, partial(record.note_unseen, how))
    return found


def _hook(record: Record, ours: str, function: str, library: Any) -> None:
    with record.guard():
        getattr(importlib.import_module(f".{ours}", __name__), function)(record, library)


def _follow(path: str, follow: Callable[..., None], library: Any) -> None:
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, library)
    setattr(owner, name, followed_by(getattr(owner, name), follow))
