"""Read data through the benchmark's loader, as its evaluation does, and check every value.

Run it in the benchmark's folder. Each argument is FOLDER=GLOBAL_BATCH.
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
from make_data import DENSE, KEYS, VOCABULARY

# As in main.py.
PREFETCH = 20


def open_loader(folder: Path, global_batch: int) -> Any:
    metadata = json.loads((folder / "metadata.json").read_text())
    return importlib.import_module("dataset").BinaryDataset(
        *(folder / f"{part}.bin" for part in ("label", "dense", "category")),
        batch_size=global_batch // hvd.size(),
        drop_last=False,
        global_rank=hvd.rank(),
        global_size=hvd.size(),
        prefetch=PREFETCH,
        hotness_per_table=metadata["hotness_per_table"],
        log=metadata["dense_log"],
    )


def checked_rows(batch: Any, raw: np.ndarray) -> np.ndarray:
    """Compare a batch with the rows that it was split from, and return their numbers."""
    (dense, tables), labels = batch
    keys = np.hstack([table.to_tensor() for table in tables])
    rows = keys[:, 0] * VOCABULARY + keys[:, 1]
    np.testing.assert_array_equal(labels, raw[rows, :1], "The labels differ")
    logs = np.log(raw[rows, 1:-KEYS] + 3.0)
    np.testing.assert_allclose(dense, logs, rtol=1e-5, err_msg="The dense features differ")
    np.testing.assert_array_equal(keys, raw[rows, -KEYS:], "The keys differ")
    return rows


def check(folder: Path, global_batch: int) -> None:
    raw = np.memmap(folder / "raw.bin", np.int32, "r").reshape(-1, 1 + DENSE + KEYS)
    remainder = len(raw) % global_batch
    # The loader drops a last batch that has no sample for some rank.
    wanted = len(raw) - (remainder if remainder < hvd.size() else 0)
    loader = open_loader(folder, global_batch)
    # Training evaluates many times with one loader, whose queue outlives each pass.
    for _ in range(2):
        rows = np.concatenate([checked_rows(batch, raw) for batch in loader])
        everyone = np.sort(hvd.allgather(rows))
        np.testing.assert_array_equal(everyone, np.arange(wanted), "Rows were lost or repeated")
    if hvd.rank() == 0:
        print(f"{folder}: {hvd.size()} ranks read {wanted} of {len(raw)} samples, each once")


if __name__ == "__main__":
    sys.path.append(".")
    hvd.init()
    for argument in sys.argv[1:]:
        name, _, size = argument.partition("=")
        check(Path(name), int(size))
