"""Record each collective of mpi4py and `torch.distributed`. The coordinator compares the ranks."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from ...flight_recorder import C10D
from ...rank.channel import Channel
from ...spec import AttemptSpec
from ..endings import after_each_test
from .mpi import MpiHooks
from .pytorch import PytorchHooks
from .writer import Writer


def hooks(
    spec: AttemptSpec, process_index: int, channel: Channel | None
) -> dict[str, Callable[[Any], None]]:
    writer = Writer(process_index, is_child=channel is None)
    after_each_test.append(writer.end_test)
    return {
        "mpi4py.MPI": partial(writer.guarded, MpiHooks(writer, spec.ranks).install),
        C10D: partial(writer.guarded, PytorchHooks(writer).install),
    }
