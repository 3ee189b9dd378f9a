"""Record what a process does, for a suite's `verify`. The harness compares the records."""

from __future__ import annotations

import importlib
import os
from functools import partial

from ..flight_recorder import C10D, offer_record
from ..importing import after_import
from ..rank.channel import Channel
from ..spec import AttemptSpec


def install_checks(spec: AttemptSpec, process_index: int, channel: Channel | None) -> None:
    """Hook each library that is loaded, and each other as it is imported. Call this only once.

    A process that a test or a script has started has no channel.
    """
    # A hang is explained from PyTorch's own record, with or without `verify`.
    after_import(C10D, partial(offer_record, process_index, os.getpid() if channel else None))
    for name in spec.verify:
        recorder = importlib.import_module(f".{name}", __name__)
        for library, hook in recorder.hooks(spec, process_index, channel).items():
            after_import(library, hook)
