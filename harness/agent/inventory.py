"""Prints the Python distributions that a cell has installed."""

from __future__ import annotations

import json
from importlib.metadata import distributions

from .layout import EVENT_PREFIX


def main(_arguments: list[str]) -> int:
    # Of two copies, the one earlier on the path is the one imported.
    found = reversed([distribution.metadata for distribution in distributions()])
    packages = {metadata["Name"]: metadata["Version"] for metadata in found if metadata["Name"]}
    print(EVENT_PREFIX + json.dumps({"kind": "inventory", "packages": packages}))
    return 0
