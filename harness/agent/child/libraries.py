"""The hooks that a child gets just before it imports a framework, which costs far more."""

from __future__ import annotations

import json

from ..encoding import to_dict
from ..layout import child_worlds_file
from ..probes.probe import hook_worlds, watch_worlds
from ..protocol import Event, World
from ..spec import AttemptSpec
from . import record


def install(process_index: int) -> None:
    # Imported late, since its recorders import this module.
    from ..verify import install_checks

    spec = AttemptSpec.load()
    if spec.script and spec.ranks:
        watch_worlds(process_index, list_world)
    hook_worlds()
    install_checks(spec, process_index, None)


def list_world(world: World) -> None:
    """A script may leave it to a child to be the rank, and then that child's world counts."""
    with open(child_worlds_file(world.process_index), "a", encoding="utf-8") as file:
        file.write(json.dumps(world) + "\n")


def send(event: Event) -> None:
    """Leave an event for the node agent, which emits it by the end of the test."""
    record.note("event", json.dumps(to_dict(event)))
