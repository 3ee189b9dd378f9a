"""Read from the arguments of PyTorch's collectives what has to be equal on all ranks."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Sequence

from .writer import Signature

# By method of `ProcessGroup`: the call's name, and the position of an argument whose type counts.
COLLECTIVES: dict[str, tuple[str, int | None]] = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce_coalesced", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "allgather": ("all_gather", 1),
    "_allgather_base": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "allgather_coalesced": ("all_gather_coalesced", None),
    "allgather_into_tensor_coalesced": ("all_gather_coalesced", None),
    "all_gather_single_coalesced": ("all_gather_coalesced", None),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", 0),
    "_reduce_scatter_base": ("reduce_scatter", 0),
    "reduce_scatter_single": ("reduce_scatter", 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_coalesced", None),
    "reduce_scatter_single_coalesced": ("reduce_scatter_coalesced", None),
    "alltoall": ("all_to_all", None),
    "alltoall_base": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "barrier": ("barrier", None),
    "monitored_barrier": ("monitored_barrier", None),
}
_OF_ONE_LENGTH = ("all_reduce", "broadcast", "reduce")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_SEQUENCES = list, tuple

# It gets the arguments after the group, the keywords, and the members' global ranks.
Reader = Callable[[Sequence[Any], "dict[str, Any]", "list[int]"], Signature]


def reader(c10d: Any, method: str) -> Reader:
    name, position = COLLECTIVES[method]
    # To look up what a call's options lack is slow.
    has_op = "reduce" in name
    has_root = name in _ROOTED
    has_one_length = name in _OF_ONE_LENGTH
    usual_op = c10d.ReduceOp.SUM

    def read(arguments: Sequence[Any], keywords: dict[str, Any], ranks: list[int]) -> Signature:
        options = keywords.get("opts") or (arguments[-1] if arguments else None)
        op = getattr(options, "reduceOp", None) if has_op else None
        if op is not None:
            op = "SUM" if op == usual_op else _name_of(getattr(op, "op", op))
        root = getattr(options, "rootRank", None) if has_root else None
        if root is not None:
            root = ranks[root] if 0 <= root < len(ranks) else None
        if position is None or position >= len(arguments):
            return name, op, None, None, root
        tensor: Any = arguments[position]
        while isinstance(tensor, _SEQUENCES) and tensor:
            tensor = tensor[0]
        dtype = getattr(tensor, "dtype", None)
        if dtype is None or not (length := tensor.numel()):
            return name, op, None, None, root
        return name, op, _name_of(dtype), length if has_one_length else None, root

    return read


@lru_cache(maxsize=256)
def _name_of(constant: object) -> str:
    """As in `torch.float32` or `RedOpType.MAX`."""
    return str(constant).rpartition(".")[2]
