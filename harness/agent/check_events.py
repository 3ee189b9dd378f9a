"""The events of the checks that `verify` turns on. They are part of protocol.py's `Event`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Sequence

# Events of training, from a test process or any of its descendants. They come through a file.


class Weight(NamedTuple):
    """One tensor of a model."""

    name: str
    shape: Sequence[int]
    # The ranks that are to hold equal copies of it. With only this rank, it is local or a shard.
    ranks: Sequence[int] | None = None


class TrainingStarted(NamedTuple):
    """An optimizer is about to make its first step in this test."""

    process_index: int
    # Names this series of steps, among all that the process and its descendants record.
    series: str
    rank: int
    world_size: int
    framework: str
    optimizer: str
    weights: Sequence[Weight]
    # A wrapper such as DDP has said that other ranks train this model too.
    is_distributed: bool = False
    # The line of the project's code that led to the step.
    file: str | None = None
    line: int | None = None
    # What `local_weights` would call that code and its callers, the innermost first.
    callers: Sequence[str] = ()


class Stepped(NamedTuple):
    """The weights at a recorded step. Step 0 is before the first."""

    process_index: int
    series: str
    step: int
    # "after" is straight after the step. "settled" is before the next, if the program has changed
    # the weights since. "last" is when the series ends.
    moment: Literal["after", "settled", "last"]
    # One for each weight.
    checksums: Sequence[int]
    # The loss, the norms and the like, by name.
    figures: dict[str, float]
    sketch: Sequence[float] = ()
    # The types in use, "dropout", "batch-norm", "no-gradient", and "joined" for uneven inputs.
    traits: Sequence[str] = ()
    # At the end: a checksum of a few numbers of each weight, taken straight after the last step,
    # and whether the program has changed the weights since.
    samples: Sequence[int] = ()
    has_changed: bool = False


class StepsLost(NamedTuple):
    """A hook has failed, so the record is incomplete."""

    process_index: int
    reason: str


# Events about collectives. The first two go no further than the coordinator, which makes the rest.


class Calls(NamedTuple):
    """What a node's processes have recorded, as the lines of call_records.py."""

    # Each distinct line once, and then the index of each line in turn.
    lines: list[str]
    order: list[int]


class FlightRecord(NamedTuple):
    """The calls in PyTorch's flight recorder, of one process that is being halted."""

    process_index: int
    world: str
    rank: int
    is_child: bool
    # By process group, as the fields of `flight_recorder.Group`.
    groups: dict[str, Any]


class Mismatched(NamedTuple):
    """The members of a communicator or a process group have made different calls."""

    # None outside any test.
    test: str | None
    # Names the call, as in "Call 3 on COMM_WORLD".
    call: str
    # What some ranks did, and what others did.
    sides: list[tuple[list[int], str]]
    # The process index, the rank, the file and the line of each one at fault.
    blamed: list[tuple[int, int, str | None, int | None]]
    hint: str = ""
    # A call that raised an error counts only "if failed", since the test may have meant it to.
    # One made while handling an error may only follow from that, and so counts "if alone".
    counts: Literal["always", "if failed", "if alone"] = "always"


class CallsCompared(NamedTuple):
    """What the check of collectives saw of one test. `results.Evidence` describes the fields."""

    test: str | None
    calls: int
    ranks: list[int]
    absent: list[int]
    gap: str
    notice: str
