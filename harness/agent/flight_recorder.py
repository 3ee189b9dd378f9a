"""Read PyTorch's flight recorder, which keeps a process's latest collectives with no hook on them.

A hung process's main thread cannot answer. So each process that has a process group keeps a thread
asleep on a pipe, through which the node agent asks for the record.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from _thread import start_new_thread
from typing import Any, Collection, NamedTuple, Sequence

from . import private_apis
from .check_events import FlightRecord
from .layout import SCRATCH_FOLDER, in_root
from .probes.frameworks import followed_by
from .user_lines import first_user_line

C10D = "torch.distributed.distributed_c10d"
_DDP_FILES = ("/torch/autograd/graph.py", "/torch/nn/parallel/distributed.py")
_PREFIX = "flight-"
_MAX_NAME = 300
_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.02
# A rank that waits in a call is at most this many behind another.
_MAX_CALLS_SENT = 200

# When this process left its previous world. Group names start again in each.
_world_since = 0
_answering_pid = 0


class Entry(NamedTuple):
    """One call."""

    # From 1 in each group, and equal on the ranks that make the call together.
    number: int
    name: str
    dtype: str
    sizes: Sequence[Sequence[int]]
    is_finished: bool
    timeout: float
    file: str | None
    line: int | None
    is_by_ddp: bool


class Group(NamedTuple):
    ranks: Sequence[int]
    entries: Sequence[Entry]
    # The number of its last call, unless the recorder has dropped that.
    last_number: int | None


def group_key(name: str, ranks: Sequence[int]) -> str:
    """Groups with different members may be given one name."""
    return f"{name} {hash(tuple(ranks))}"


def world_name(c10d: Any) -> str:
    """Tell a process's world from others that exist at the same time."""
    store = private_apis.rendezvous_store(c10d)
    # Each rank may know the store's host by another name.
    path = getattr(store, "path", "")
    place = getattr(store, "port", None) or (path and os.path.realpath(path))
    return f"torch {place}"[-_MAX_NAME:]


def read_groups(with_lines: bool) -> dict[str, Group]:
    """Return this process's calls by group. With no recorder, or one that is off, it has none."""
    c10d = sys.modules.get(C10D)
    if not c10d:
        return {}
    entries = private_apis.flight_recorder_entries(with_lines)
    is_whole = min((entry["record_id"] for entry in entries), default=0) == 0
    by_group: dict[str, list[Entry]] = {}
    for entry in entries:
        if not entry["is_p2p"] and entry["time_created_ns"] >= _world_since:
            by_group.setdefault(entry["process_group"][0], []).append(_entry(entry))
    groups = {}
    for name, ranks in private_apis.process_groups(c10d).values():
        latest = by_group.get(name, [])[-_MAX_CALLS_SENT:]
        last_number = max((entry.number for entry in latest), default=0 if is_whole else None)
        groups[name] = Group(ranks, latest, last_number)
    return groups


def _entry(entry: dict[str, Any]) -> Entry:
    frames = entry.get("frames", [])
    file, line = first_user_line((frame["filename"], frame["line"]) for frame in frames)
    files = (frame["filename"] for frame in frames if "/harness_agent/" not in frame["filename"])
    innermost = next(files, "")
    return Entry(
        entry["collective_seq_id"],
        entry["profiling_name"].rpartition(":")[2],
        "".join(entry["input_dtypes"][:1]),
        entry["input_sizes"],
        entry["retired"],
        entry["timeout_ms"] / 1000,
        file,
        line,
        innermost.endswith(_DDP_FILES),
    )


def offer_record(process_index: int, rank_pid: int | None, c10d: Any) -> None:
    """Hook `distributed_c10d`. Any process but `rank_pid` is one that a test has started."""

    def after_init(*_: object, **__: object) -> None:
        global _answering_pid
        if _answering_pid != os.getpid():
            _answering_pid = os.getpid()
            pipe = in_root(SCRATCH_FOLDER, f"{_PREFIX}{process_index}-{os.getpid()}")
            os.mkfifo(pipe)
            # `threading` does not list such a thread, so a test's check for leaked ones passes.
            start_new_thread(answer, (pipe,))

    def answer(pipe: str) -> None:
        with contextlib.suppress(Exception):
            # This returns once the node agent has opened the other end.
            os.close(os.open(pipe, os.O_RDONLY))
            fields: list[object] = []
            with contextlib.suppress(Exception):
                is_child = os.getpid() != rank_pid
                groups = read_groups(with_lines=True)
                fields = [process_index, world_name(c10d), c10d.get_rank(), is_child, groups]
            with open(f"{pipe}.new", "w", encoding="utf-8") as file:
                json.dump(fields, file)
            os.rename(f"{pipe}.new", f"{pipe}.json")

    def note_time(*_: object, **__: object) -> None:
        global _world_since
        if not c10d.is_initialized():
            _world_since = now()

    now = time.time_ns
    for name, follow in ("init_process_group", after_init), ("destroy_process_group", note_time):
        replace_function(c10d, name, followed_by(getattr(c10d, name), follow))


def replace_function(c10d: Any, name: str, function: object) -> None:
    """After a `preload`, the package has already imported the module's functions."""
    package = sys.modules["torch.distributed"]
    if getattr(package, name, None) is getattr(c10d, name):
        setattr(package, name, function)
    setattr(c10d, name, function)


def take_records(processes: Collection[int]) -> list[FlightRecord]:
    """In the node agent, get the record of each of these processes, and of their descendants."""
    answers = []
    for name in os.listdir(in_root(SCRATCH_FOLDER)):
        parts = name.split("-")
        if name.startswith(_PREFIX) and parts[2].isdecimal() and int(parts[1]) in processes:
            # This fails for a process that has ended.
            with contextlib.suppress(OSError):
                os.close(os.open(in_root(SCRATCH_FOLDER, name), os.O_WRONLY | os.O_NONBLOCK))
                answers.append(in_root(SCRATCH_FOLDER, f"{name}.json"))
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not all(map(os.path.exists, answers)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    records = []
    for path in filter(os.path.exists, answers):
        with open(path, encoding="utf-8") as file:
            if fields := json.load(file):
                records.append(FlightRecord(*fields))
    return records
