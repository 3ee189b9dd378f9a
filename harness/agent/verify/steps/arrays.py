"""Read weights that have come as NumPy's arrays."""

from __future__ import annotations

import importlib
import math
import zlib
from typing import Any, Iterable, Sequence

from ...check_events import Weight
from .record import PIECE_SIZE, SKETCH_SIZE, Reading

np: Any = importlib.import_module("numpy")


def read_arrays(arrays: Iterable[Any], described: Sequence[Weight]) -> Reading:
    """An array is None if its weight is compared with nothing."""
    checksums = []
    squares = 0.0
    sketch = np.zeros(SKETCH_SIZE)
    shared = 0
    for array, weight in zip(arrays, described):
        flat = np.ravel(() if array is None else array)
        checksums.append(zlib.crc32(flat.view(np.uint8)))
        if weight.ranks is not None:
            continue
        with np.errstate(all="ignore"):
            for start in range(0, len(flat), PIECE_SIZE):
                numbers = flat[start : start + PIECE_SIZE].real.astype(np.float64)
                # `dot` would wake the threads of BLAS.
                squares += float(np.einsum("i,i", numbers, numbers))
                sketch += np.roll(_fold(numbers), shared)
        shared += 1
    return Reading(checksums, math.sqrt(squares), sketch.tolist())


def _fold(numbers: Any) -> Any:
    """Add up every `SKETCH_SIZE`th number, from each start."""
    if missing := -len(numbers) % SKETCH_SIZE:
        numbers = np.concatenate([numbers, np.zeros(missing)])
    return np.einsum("ij->j", numbers.reshape(-1, SKETCH_SIZE))
