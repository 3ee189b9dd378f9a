"""Read the numbers of PyTorch's tensors, on any device, without NumPy."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import zlib
from typing import Any, Iterable, Iterator

from .record import PIECE_SIZE, SKETCH_SIZE, sample_stride

torch: Any = importlib.import_module("torch")
_modes: Any = importlib.import_module("torch.utils._mode_utils")


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide our operations from the program's dispatch modes, which count or trace its own."""
    with _modes.no_dispatch():
        yield


def is_a(value: object, name: str) -> bool:
    """Ask without importing the class, which moves between versions."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def has_data(tensor: Any) -> bool:
    """Say whether its numbers lie in its own memory, unlike those of a fake or a freed tensor."""
    part = getattr(tensor, "_local_tensor", tensor)
    if _is_wrapper(part) or is_a(part, "UninitializedTensorMixin"):
        return False
    if part.layout != torch.strided or part.is_meta:
        return False
    return bool(part.untyped_storage().size() or not part.numel())


def is_opaque(tensor: Any) -> bool:
    """Say whether it has real numbers that we cannot read, as a quantized weight does."""
    part = getattr(tensor, "_local_tensor", tensor)
    is_symbolic = is_a(part, "FakeTensor") or is_a(part, "FunctionalTensor")
    return _is_wrapper(part) and not (is_symbolic or is_a(part, "ShardedTensor"))


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def type_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def pieces_of(tensor: Any) -> Iterator[Any]:
    """Yield a tensor's numbers in order, in contiguous pieces on the CPU."""
    if has_data(tensor):
        for piece in _own_part(tensor).reshape(-1).split(PIECE_SIZE):
            yield piece.cpu().contiguous()


def checksum_of(piece: Any, start: int = 0) -> int:
    size = piece.numel() * piece.element_size()
    if not size:
        return start
    return zlib.crc32((ctypes.c_char * size).from_address(piece.data_ptr()), start)


def as_float64(piece: Any) -> Any:
    if piece.is_complex():
        piece = torch.view_as_real(piece.resolve_conj()).reshape(-1)
    return piece.double()


def folded(numbers: Any) -> Any:
    """Add up every `SKETCH_SIZE`th number, from each start."""
    if missing := -len(numbers) % SKETCH_SIZE:
        numbers = torch.cat([numbers, numbers.new_zeros(missing)])
    return numbers.view(-1, SKETCH_SIZE).sum(0)


class Sample:
    """A copy of a few numbers of each tensor, as they were when it was made.

    One follows every step, so it is one small copy for each device and type, and waits for none.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        views: dict[object, list[Any]] = {}
        self._sizes = []
        for tensor in tensors:
            part = _own_part(tensor)
            # An expanded tensor has fewer numbers in memory than it shows.
            count = min(part.numel(), 1) if 0 in part.stride() else part.numel()
            stride = sample_stride(count)
            kind = part.device, part.dtype
            views.setdefault(kind, []).append(part.as_strided((count // stride,), (stride,)))
            self._sizes.append((kind, count // stride))
        self._joined = {kind: torch.cat(its_views) for kind, its_views in views.items()}

    def checksums(self) -> list[int]:
        rest = {kind: numbers.cpu() for kind, numbers in self._joined.items()}
        checksums = []
        for kind, size in self._sizes:
            checksums.append(checksum_of(rest[kind][:size]))
            rest[kind] = rest[kind][size:]
        return checksums


def _own_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor).detach()
