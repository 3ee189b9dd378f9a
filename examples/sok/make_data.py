"""Make up clicks for SOK's DLRM benchmark, and split them with the benchmark's own script.

Run it in the benchmark's folder. Each argument is FOLDER=SAMPLES.
"""

import random
import struct
import subprocess
import sys
from pathlib import Path

TABLES = 26
DENSE = 13
# The keys of one sample, in all tables together. split_bin.py fixes this number.
KEYS = 214
VOCABULARY = 4096
# Samples share their later keys, to be quick. A prime, so that no two batches are alike.
POOL = 251


def write_raw(path: Path, samples: int) -> None:
    """Write rows of int32: a label, the dense features, and the keys.

    The first two keys spell the row's number, so that a reader can tell which row it got.
    """
    chance = random.Random(0)
    pool = [
        struct.pack(f"<{KEYS - 2}i", *chance.choices(range(VOCABULARY), k=KEYS - 2))
        for _ in range(POOL)
    ]
    start = struct.Struct(f"<{1 + DENSE + 2}i")
    with path.open("wb") as file:
        for row in range(samples):
            # The shared keys decide the click, so that a model has something to learn.
            label = row % POOL % 2
            dense = chance.choices(range(100), k=DENSE)
            file.write(start.pack(label, *dense, *divmod(row, VOCABULARY)) + pool[row % POOL])


def make(folder: Path, samples: int) -> None:
    folder.mkdir(parents=True)
    write_raw(folder / "raw.bin", samples)
    sizes = f"--slot_size_array={[VOCABULARY] * TABLES}"
    split = [sys.executable, "preprocess/split_bin.py", folder / "raw.bin", folder, sizes]
    subprocess.run(split, check=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, count = argument.partition("=")
        make(Path(name), int(count))
