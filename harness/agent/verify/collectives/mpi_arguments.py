"""Read from the arguments of mpi4py's collectives what has to be equal on all ranks.

Whatever MPI lets differ, or that cannot be told for sure, is None.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Callable, NamedTuple, Sequence

from .writer import Signature

_TWO_BUFFERS = ("sendbuf", "recvbuf")
_BLOCKING = {
    "Barrier": (),
    "Bcast": ("buf", "root"),
    **dict.fromkeys(("Gather", "Gatherv", "Scatter", "Scatterv"), (*_TWO_BUFFERS, "root")),
    **dict.fromkeys(("Allgather", "Allgatherv", "Alltoall"), _TWO_BUFFERS),
    **dict.fromkeys(("Allreduce", "Scan", "Exscan", "Reduce_scatter_block"), (*_TWO_BUFFERS, "op")),
    "Reduce": (*_TWO_BUFFERS, "op", "root"),
    "Reduce_scatter": (*_TWO_BUFFERS, "recvcounts", "op"),
    # In these, each pair of ranks may have its own type.
    **dict.fromkeys(("Alltoallv", "Alltoallw", "Neighbor_allgather", "Neighbor_allgatherv"), ()),
    **dict.fromkeys(("Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw"), ()),
}
# The parameters of each method, as far as they matter.
COLLECTIVES: dict[str, Sequence[str]] = {
    **_BLOCKING,
    **{f"I{name.lower()}": parameters for name, parameters in _BLOCKING.items()},
    **dict.fromkeys(("barrier", "allgather", "alltoall"), ()),
    **dict.fromkeys(("neighbor_allgather", "neighbor_alltoall"), ()),
    **dict.fromkeys(("bcast", "gather", "scatter"), ("sendobj", "root")),
    **dict.fromkeys(("allreduce", "scan", "exscan"), ("sendobj", "op")),
    "reduce": ("sendobj", "op", "root"),
}
_SYNONYMS = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup", "Idup_with_info": "Idup"}
_BROADCASTING = {"Bcast", "Ibcast"}
_SCATTERING = {"Scatter", "Scatterv", "Iscatter", "Iscatterv"}
_GATHERING = {"Gather", "Gatherv", "Igather", "Igatherv"}
_OF_ONE_LENGTH = re.compile(r"i?(bcast|(all)?reduce|(ex)?scan)", re.IGNORECASE)
_OPERATORS = "MAX MIN SUM PROD LAND BAND LOR BOR LXOR BXOR MAXLOC MINLOC REPLACE NO_OP"
_DATATYPES = {
    "int": "SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T",
    "uint": "UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG UINT16_T UINT32_T UINT64_T",
    "float": "FLOAT DOUBLE LONG_DOUBLE",
    "complex": "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX",
}
# The codes of the buffer protocol.
_FORMATS = {
    **dict.fromkeys("bhilq", "int"),
    **dict.fromkeys("HILQ", "uint"),
    **dict.fromkeys("efdg", "float"),
}
# Bytes may stand for data of any type, so they are not among these.
_NUMBER = re.compile(r"(?!uint8)(u?int|b?float|complex)\d+")

_SEQUENCES = list, tuple
_UNKNOWN = None, None


class Members(NamedTuple):
    """Ranks in COMM_WORLD. Only an intercommunicator has remote ones."""

    own: int
    local: list[int]
    remote: list[int] | None


# Its arguments start with the communicator.
Reader = Callable[["tuple[Any, ...]", "dict[str, Any]", Members], Signature]


class Arguments:
    """One serves a process. It asks MPI for nothing before the first call, when MPI has started."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._handle_of = mpi._handleof
        self._operators = {mpi._handleof(getattr(mpi, name)): name for name in _OPERATORS.split()}
        self._kinds = {}
        for kind, names in _DATATYPES.items():
            for name in names.split():
                self._kinds[mpi._handleof(getattr(mpi, name))] = kind
        self._kinds.pop(mpi._handleof(mpi.DATATYPE_NULL), None)

    def reader(self, name: str) -> Reader:
        """Return what reads a call of this method. It gives the root's rank in COMM_WORLD."""
        parameters = COLLECTIVES.get(name)
        if not parameters:
            signature = _SYNONYMS.get(name, name), None, None, None, None
            return lambda *_: signature
        parameters = ("self", *parameters)
        has_op = "op" in parameters
        has_root = "root" in parameters
        has_buffer = "sendobj" not in parameters
        has_one_length = bool(_OF_ONE_LENGTH.fullmatch(name))
        op_at = parameters.index("op") if has_op else 0
        root_at = parameters.index("root") if has_root else 0
        defaults = {"op": self._mpi.SUM, "root": 0}
        omitted = tuple(map(defaults.get, parameters))

        def read(
            arguments: tuple[Any, ...], keywords: dict[str, Any], members: Members
        ) -> Signature:
            given = arguments + omitted[len(arguments) :]
            if keywords:
                given = tuple(map(keywords.get, parameters, given))
            op = self._operator(given[op_at]) if has_op else None
            root = None
            if has_root:
                root = self._root(given[root_at], members)
                # On an intercommunicator, the root's neighbours take no part.
                op = None if root is None else op
            if not has_buffer or members.remote is not None:
                return name, op, None, None, root
            dtype, length = self._contents(self._buffer(name, given, root == members.own))
            return name, op, dtype, length if has_one_length else None, root

        return read

    def _operator(self, op: object) -> str:
        handle = self._handle_of(op) if isinstance(op, self._mpi.Op) else None
        return self._operators.get(handle, "user-defined")

    def _root(self, root: Any, members: Members) -> int | None:
        if not hasattr(root, "__index__"):
            return None
        number = root.__index__()
        if members.remote is not None and number == self._mpi.ROOT:
            return members.own
        ranks = members.remote or members.local
        return ranks[number] if 0 <= number < len(ranks) else None

    def _buffer(self, name: str, given: Sequence[Any], is_root: bool) -> object:
        """Return the buffer whose type has to match the other ranks'."""
        if name in _BROADCASTING:
            return given[1]
        sent = given[1]
        received = given[2]
        if name in _SCATTERING:
            return sent if is_root else received
        is_gathering = is_root and name in _GATHERING
        return received if is_gathering or sent is None or sent is self._mpi.IN_PLACE else sent

    def _contents(self, buffer: object) -> tuple[str | None, int | None]:
        """Return a buffer's type, and its length. With nothing in it, any type matches."""
        if not isinstance(buffer, _SEQUENCES):
            dtype, length = _contents_of_array(buffer)
            return (dtype, length) if length else _UNKNOWN
        if not 2 <= len(buffer) <= 4:
            return _UNKNOWN
        dtype, length = _contents_of_array(buffer[0])
        counts = buffer[1:]
        last = buffer[-1]
        if isinstance(last, (self._mpi.Datatype, str)):
            counts = buffer[1:-1]
            declared = self._datatype(last)
            length = length if declared == dtype or length == 0 else None
            dtype = declared
        if length == 0 or (counts and not _sends_something(counts[0])):
            return _UNKNOWN
        if counts:
            length = counts[0] if isinstance(counts[0], int) else None
        return (dtype, length) if dtype else _UNKNOWN

    def _datatype(self, datatype: Any) -> str | None:
        """A derived datatype may match many others."""
        if isinstance(datatype, str):
            return None
        kind = self._kinds.get(self._handle_of(datatype))
        return kind and f"{kind}{8 * datatype.Get_size()}"


def _sends_something(count: object) -> bool:
    """The count may be one for each rank, or come with displacements."""
    if isinstance(count, tuple) and len(count) == 2:
        count = count[0]
    if isinstance(count, list):
        return all(isinstance(one, int) and one > 0 for one in count)
    return isinstance(count, int) and count > 0


def _contents_of_array(array: Any) -> tuple[str | None, int | None]:
    try:
        if (dtype := getattr(array, "dtype", None)) is not None:
            length = array.size
            # PyTorch's `size` is a method.
            if not isinstance(length, int):
                length = array.numel()
            name = _name_of_dtype(dtype)
        else:
            with memoryview(array) as view:
                kind = _FORMATS.get(view.format.lstrip("@=<"))
                name = kind and f"{kind}{8 * view.itemsize}"
                length = view.nbytes // view.itemsize
    except Exception:
        # It is mpi4py's to refuse.
        return _UNKNOWN
    return name, length if name or not length else None


@lru_cache(maxsize=256)
def _name_of_dtype(dtype: object) -> str | None:
    name = str(dtype).rpartition(".")[2]
    return name if _NUMBER.fullmatch(name) else None
