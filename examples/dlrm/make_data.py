"""Make up clicks, in the binary format that NVIDIA's DLRM reads, in the folder given."""

from __future__ import annotations

import json
import random
import struct
import sys
from pathlib import Path

SAMPLES = {"train": 32768, "test": 2048}
NUMERICAL = [f"number_{n}" for n in range(13)]
CARDINALITIES = {"category_0": 10, "category_1": 30, "category_2": 50, "category_3": 100}


def write_part(folder: Path, part: str) -> list[dict[str, object]]:
    """Write one file for each group of features, and describe the files."""
    chance, samples = random.Random(part), SAMPLES[part]
    ids = {name: chance.choices(range(size), k=samples) for name, size in CARDINALITIES.items()}
    groups = [
        # An id decides the click, so that a model has something to learn.
        (["label"], "?", [id_ % 2 for id_ in ids["category_3"]]),
        (NUMERICAL, "e", [chance.random() for _ in range(samples * len(NUMERICAL))]),
        *(([name], "h", values) for name, values in ids.items()),
    ]
    (folder / part).mkdir(parents=True)
    files = []
    for features, code, values in groups:
        name = f"{part}/{features[0]}.bin"
        (folder / name).write_bytes(struct.pack(f"<{len(values)}{code}", *values))
        files.append({"type": "split_binary", "features": features, "files": [name]})
    return files


def write(folder: Path) -> None:
    spec = {
        "source_spec": {part: write_part(folder, part) for part in SAMPLES},
        "feature_spec": {
            "label": {"dtype": "bool"},
            **{name: {"dtype": "float16"} for name in NUMERICAL},
            **{name: {"dtype": "int16", "cardinality": n} for name, n in CARDINALITIES.items()},
        },
        "channel_spec": {
            "label": ["label"],
            "numerical": NUMERICAL,
            "categorical": list(CARDINALITIES),
        },
    }
    # JSON is also YAML.
    (folder / "feature_spec.yaml").write_text(json.dumps(spec))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
