"""Split a job's tests into shards by their recorded times, and freeze the split as one word."""

import base64
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic import TypeAdapter

from harness.agent.shard import Shard
from harness.agent.spec import file_of
from harness.plan.jobs import Job
from harness.util.errors import ConfigError

EVEN = "even"
_AUTO_SECONDS = 300
_MAX_AUTO_SHARDS = 16
# A test that was too quick to measure still costs something.
_MIN_TEST_SECONDS = 0.001
# Tests under this fraction of a shard's time stay beside their neighbours.
_SHORT_TEST_FRACTION = 0.08
# Shards are even enough once the fullest has at most this many times the mean load.
_EVEN_ENOUGH = 1.02
# Under ranks, each piece of a file costs a launch. So files stay whole if that loses only this.
_WHOLE_FILES_SLACK = 1.05
# Linux takes 128 KiB in one argument.
_MAX_WORD = 100_000
_MAX_SPLIT_BYTES = 1 << 24


def shards_of(job: Job) -> list[Job]:
    """Return a job's shards, or the job itself if its suite asks for none."""
    count = job.suite.shards
    if count == "auto":
        # More shards cannot finish sooner than the longest test.
        shard_seconds = max([_AUTO_SECONDS, *job.times.values()])
        count = min(math.ceil(sum(job.times.values()) / shard_seconds), _MAX_AUTO_SHARDS)
    if job.suite.command:
        count = min(count, len(job.suite.variants))
    if count <= 1 or job.shard or job.tests:
        return [job]
    first = split(job.times, count)
    return [replace(job, shard=replace(first, index=index + 1)) for index in range(count)]


def split(times: Mapping[str, float], count: int, index: int = 1) -> Shard:
    """Cut the sorted test ids into ranges, and give each range to one shard."""
    if not times:
        return Shard(index, count)
    seconds = {test: max(times[test], _MIN_TEST_SECONDS) for test in sorted(times)}
    by_file = _whole_files(seconds, count)
    by_test = _long_tests_first(seconds, count)
    is_close = _slowest(by_file, seconds) <= _WHOLE_FILES_SLACK * _slowest(by_test, seconds)
    owner_of = by_file if is_close else by_test
    starts = []
    owners = []
    previous = None
    for test in seconds:
        if previous is None:
            starts.append("")
            owners.append(owner_of[test] + 1)
        elif owner_of[test] != owner_of[previous]:
            starts.append(_start_between(previous, test))
            owners.append(owner_of[test] + 1)
        previous = test
    return Shard(index, count, tuple(starts), tuple(owners))


def file_seconds(times: Mapping[str, float]) -> dict[str, float]:
    files: dict[str, float] = defaultdict(float)
    for test, seconds in times.items():
        files[file_of(test)] += seconds
    return dict(files)


def frozen(shard: Shard) -> str:
    """Return the word for --split."""
    if not shard.starts:
        return EVEN
    text = json.dumps([shard.count, shard.starts, shard.owners], separators=(",", ":"))
    word = base64.urlsafe_b64encode(zlib.compress(text.encode(), 9)).decode()
    if len(word) > _MAX_WORD:
        raise ConfigError(f"A split into {shard.count} is too long to pass on. Lower `shards`.")
    return word


def decode_split(word: str, index: int, count: int) -> Shard:
    """Read the word of --split."""
    if word == EVEN:
        return Shard(index, count)
    try:
        text = zlib.decompressobj().decompress(base64.urlsafe_b64decode(word), _MAX_SPLIT_BYTES)
        shape = TypeAdapter(tuple[int, tuple[str, ...], tuple[int, ...]])
        split_count, starts, owners = shape.validate_json(text)
        if starts != tuple(sorted({"", *starts})) or len(starts) != len(owners):
            raise ValueError(starts)
        if not all(1 <= owner <= split_count for owner in owners):
            raise ValueError(owners)
    except (ValueError, zlib.error):
        raise ConfigError(
            "--split: not a split, or cut short. Copy it whole from `harness pipeline`."
        ) from None
    if split_count != count:
        raise ConfigError(f"--split is for {split_count} shards. Give --shard I/{split_count}.")
    return Shard(index, count, starts, owners)


def _whole_files(seconds: Mapping[str, float], count: int) -> dict[str, int]:
    owners = _packed(file_seconds(seconds), [0.0] * count)
    return {test: owners[file_of(test)] for test in seconds}


def _long_tests_first(seconds: Mapping[str, float], count: int) -> dict[str, int]:
    """Place the long tests one by one, and then fill each shard up with a run of short ones."""
    loads = [0.0] * count
    mean_load = sum(seconds.values()) / count
    long_tests = {
        test: time for test, time in seconds.items() if time > _SHORT_TEST_FRACTION * mean_load
    }
    owners = _packed(long_tests, loads)
    short_tests = [test for test in seconds if test not in owners]
    seconds_left = sum(seconds[test] for test in short_tests)
    # The last of these is the one that is being filled.
    unfilled = sorted(range(count), key=lambda shard: loads[shard])
    target = _target_load([loads[shard] for shard in unfilled], seconds_left)
    for test in short_tests:
        while len(unfilled) > 1 and loads[unfilled[-1]] + seconds[test] / 2 > target:
            unfilled.pop()
            target = _target_load([loads[shard] for shard in unfilled], seconds_left)
        owners[test] = unfilled[-1]
        loads[unfilled[-1]] += seconds[test]
        seconds_left -= seconds[test]
    return owners


def _target_load(ascending_loads: Sequence[float], added: float) -> float:
    """Return the load that the emptiest shards reach when they share the added time evenly."""
    counts = range(1, len(ascending_loads) + 1)
    return min((sum(ascending_loads[:count]) + added) / count for count in counts)


def _packed(seconds: Mapping[str, float], loads: list[float]) -> dict[str, int]:
    """Give each item, longest first, to the emptiest shard, and add its time to `loads`.

    Then swap items between shards while that relieves the fullest.
    """
    owners = {}
    for name in sorted(seconds, key=lambda name: -seconds[name]):
        emptiest = loads.index(min(loads))
        owners[name] = emptiest
        loads[emptiest] += seconds[name]
    for _ in range(len(loads)):
        fullest = loads.index(max(loads))
        if loads[fullest] <= _EVEN_ENOUGH * sum(loads) / len(loads):
            break
        swap = max(_swaps(seconds, owners, loads, fullest), default=None)
        if swap is None or swap.relief <= 0:
            break
        other = owners[swap.shorter]
        loads[fullest] -= swap.moved
        loads[other] += swap.moved
        owners[swap.longer] = other
        owners[swap.shorter] = fullest
    return owners


class _Swap(NamedTuple):
    # How much sooner the slower of the two shards would end.
    relief: float
    # The seconds that would leave the fullest shard.
    moved: float
    longer: str
    shorter: str


def _swaps(
    seconds: Mapping[str, float], owners: Mapping[str, int], loads: Sequence[float], fullest: int
) -> Iterator[_Swap]:
    """Yield each way to trade an item of the fullest shard for a shorter one."""
    in_fullest = [name for name in owners if owners[name] == fullest]
    for longer in in_fullest:
        for shorter, other in owners.items():
            moved = seconds[longer] - seconds[shorter]
            if moved > 0:
                relief = min(moved, loads[fullest] - loads[other] - moved)
                yield _Swap(relief, moved, longer, shorter)


def _slowest(owners: Mapping[str, int], seconds: Mapping[str, float]) -> float:
    loads: dict[int, float] = defaultdict(float)
    for test, owner in owners.items():
        loads[owner] += seconds[test]
    return max(loads.values())


def _start_between(previous: str, test: str) -> str:
    """Cut at the start of a file where possible, so that only one shard has to launch it."""
    start_of_file = f"{file_of(test)}::"
    return start_of_file if previous < start_of_file <= test else test
