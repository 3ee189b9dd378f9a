"""One process's record of training, whatever the framework."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import sys
import traceback
from collections import Counter
from fnmatch import fnmatchcase
from json import dumps
from os import O_APPEND, O_WRONLY, close, getpid, write
from os import open as open_descriptor
from typing import Callable, Iterator, Literal, NamedTuple, Protocol, Sequence

from ...check_events import Stepped, StepsLost, TrainingStarted, Weight
from ...child.record import at_end
from ...encoding import to_dict
from ...layout import TESTS_FOLDER, in_root, steps_file
from ...protocol import Event
from ...spec import AttemptSpec
from ..endings import after_each_test

# Each of the first steps is recorded, and after them each whose number is a power of two.
FIRST_STEPS = 10
# A prime, so that a sum does not follow one row or column of a tensor.
SKETCH_SIZE = 17
# How many numbers of each weight are copied after every step.
SAMPLE_SIZE = 32
# Tensors are read in pieces that fit a CPU's cache, and need little memory on a GPU.
PIECE_SIZE = SKETCH_SIZE * 8192
# Irrational, so that its multiples give each column of a batch a factor of its own.
COLUMN_FACTOR = 2**0.5
# In one test, optimizers of one shape past this many are thinned out as steps are.
_FIRST_SERIES = 100
_SEPARATOR = re.compile(r"[./]")
# An entry of `local_weights` that names a caller, and not a weight.
_CALLER = re.compile(r".*(\(\)|\.py:\d+)")
_MAX_CALLERS = 16


class World(NamedTuple):
    rank: int
    size: int


class _Caller(NamedTuple):
    file: str
    line: int
    # As `local_weights` has it: "train()", or "train.py:42" outside of any named function.
    name: str


class Reading(NamedTuple):
    """The weights as they are now. The norm and the sketch are of those that all ranks share."""

    checksums: list[int]
    norm: float
    sketch: list[float]


class Weights(Protocol):
    """A framework's access to one optimizer's weights."""

    framework: str
    described: list[Weight]
    is_distributed: bool

    def read(self) -> Reading: ...

    def sample_checksums(self) -> list[int]:
        """Return a checksum of each weight's sample, which was taken after the latest step."""

    def have_changed(self) -> bool:
        """Say whether the program has written to the weights since the latest step."""


def is_due(number: int, first: int = FIRST_STEPS) -> bool:
    return number <= first or number & (number - 1) == 0


def is_named_by(pattern: str, caller: str) -> bool:
    """An entry of `local_weights` may leave out a file's folders."""
    return fnmatchcase(f"/{caller}", f"*/{pattern}")


def traits_of_weights(type_name: str) -> tuple[str, str]:
    """Weights are computed in their type, but under mixed precision in others too."""
    return type_name, f"{type_name} weights"


def sample_stride(size: int) -> int:
    return max(1, size // SAMPLE_SIZE)


class Record:
    """Appends a process's events to its file, which the node agent reads.

    One is made as the process starts. A forked child goes on with it, but without the parent's
    series. The end of each test, and of the process, ends every open series.
    """

    def __init__(self, spec: AttemptSpec, process_index: int, is_child: bool) -> None:
        self.process_index = process_index
        self.open_series: list[Series] = []
        self._own_world = World(0, 1)
        if spec.ranks and not is_child:
            self._own_world = World(process_index, spec.ranks)
        self._local_callers = list(filter(_CALLER.fullmatch, spec.local_weights))
        names = set(spec.local_weights).difference(self._local_callers)
        self._local_patterns = [_SEPARATOR.sub("/", pattern) for pattern in names]
        self._series_made = 0
        self._shapes_seen: Counter[object] = Counter()
        self._has_lost_steps = False
        os.register_at_fork(after_in_child=self._become_a_child)
        after_each_test.append(self.end_all)

    def world(self) -> World:
        """Ask the libraries that have started. Without any, a job's ranks are still ranks."""
        for ask in (_torch_world, _horovod_world, _mpi_world):
            with contextlib.suppress(Exception):
                if world := ask():
                    return world
        return self._own_world

    def describe(self, name: str, shape: Sequence[int], ranks: Sequence[int] | None) -> Weight:
        """`ranks` are those that a library keeps this weight equal on. None is all of them.

        A shard or a local weight has none, even in a world of one.
        """
        world = self.world()
        is_outside = ranks is not None and (world.rank not in ranks or max(ranks) >= world.size)
        is_own = ranks is None and self._has_declared_caller()
        if is_outside or is_own or self._is_declared_local(name):
            ranks = [world.rank]
        elif ranks is not None and len(ranks) == world.size:
            ranks = None
        return Weight(name, list(shape), None if ranks is None else sorted(ranks))

    def begin(self, optimizer: str, weights: Weights) -> Series:
        shapes = tuple(tuple(weight.shape) for weight in weights.described if not weight.ranks)
        self._shapes_seen[shapes] += 1
        self._series_made += 1
        series = Series(self, f"{getpid()}-{self._series_made}", weights)
        if not is_due(self._shapes_seen[shapes], _FIRST_SERIES):
            series.is_kept = False
        if self._series_made == 1:
            # Now, so that it runs before the handlers of the libraries that are loaded.
            atexit.register(self.end_all)
            at_end(self.end_all)
        self.open_series.append(series)
        series.start(optimizer)
        return series

    def end_all(self, *_: object) -> None:
        for series in list(self.open_series):
            series.end()
        self._shapes_seen.clear()
        self._has_lost_steps = False

    def end_uneven(self, *_: object, **__: object) -> None:
        for series in list(self.open_series):
            series.traits.add("joined")
            series.end()

    def send(self, event: Event) -> None:
        # One write to a file that is open for appending does not mix with another process's.
        descriptor = open_descriptor(steps_file(self.process_index), O_WRONLY | O_APPEND)
        try:
            write(descriptor, f"{dumps(to_dict(event))}\n".encode())
        finally:
            close(descriptor)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Keep a hook's error from the program, and report it in place of the steps."""
        try:
            yield
        except Exception as error:
            reason = traceback.format_exception_only(type(error), error)[-1].strip()
            self._lose(f"a hook raised {reason[:500]}")

    def note_unseen(self, how: str, /, *_: object, **__: object) -> None:
        """Report training that cannot be recorded, so that another model does not vouch for it."""
        self._lose(f"it trains {how}, and such steps are not seen")

    def _lose(self, reason: str) -> None:
        if not self._has_lost_steps:
            self._has_lost_steps = True
            with contextlib.suppress(OSError):
                self.send(StepsLost(self.process_index, reason))

    def _has_declared_caller(self) -> bool:
        return any(
            is_named_by(pattern, caller.name)
            for pattern in self._local_callers
            for caller in _callers()
        )

    def _is_declared_local(self, name: str) -> bool:
        """A pattern may leave out the start of a name, which wrappers and frameworks add to."""
        parts = _SEPARATOR.split(name)
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        tails += [f"{tail}:0" for tail in tails]
        return any(fnmatchcase(tail, pattern) for pattern in self._local_patterns for tail in tails)

    def _become_a_child(self) -> None:
        for series in self.open_series:
            series.is_open = False
        self.open_series = []
        self._own_world = World(0, 1)
        self._series_made = 0
        self._shapes_seen.clear()
        self._has_lost_steps = False


class Series:
    """The steps of one optimizer in one test.

    `Record.begin` makes it just before the first step. A framework's hook then calls `before_step`
    and `after_step` around each step. It is ended with its optimizer, its test or its process.
    """

    def __init__(self, record: Record, name: str, weights: Weights) -> None:
        self.count = 0
        self.is_open = True
        self.is_kept = True
        self.traits: set[str] = set()
        self._record = record
        self._name = name
        self._weights = weights
        # The latest step is recorded, as it was straight after the optimizer.
        self._may_settle = False
        self._last_figures: Callable[[], dict[str, float]] = dict

    def start(self, optimizer: str) -> None:
        if not self.is_kept:
            return
        weights = self._weights
        started = TrainingStarted(
            self._record.process_index,
            self._name,
            *self._record.world(),
            weights.framework,
            optimizer,
            weights.described,
            weights.is_distributed,
        )
        if callers := list(_callers()):
            names = [caller.name for caller in callers[:_MAX_CALLERS]]
            started = started._replace(file=callers[0].file, line=callers[0].line, callers=names)
        self._record.send(started)
        self._send_weights("after", {})

    def before_step(self) -> None:
        """A broadcast or an average may have followed the step that was recorded last."""
        if self._may_settle and (not self.count or self._weights.have_changed()):
            self._send_weights("settled", {})

    def after_step(self, figures: Callable[[], dict[str, float]], steps: int = 1) -> None:
        """One call of a compiled function may have made several steps."""
        has_passed_a_power_of_two = (self.count + steps).bit_length() > self.count.bit_length()
        is_early = self.count < FIRST_STEPS
        self.count += steps
        self._last_figures = figures
        self._may_settle = False
        if self.is_kept and (is_early or has_passed_a_power_of_two):
            self._send_weights("after", figures())

    def add_figures(self, step: int, figures: dict[str, float]) -> None:
        """Record a step in the middle of a compiled function, whose weights are gone by now."""
        if self.is_kept:
            index = self._record.process_index
            self._record.send(Stepped(index, self._name, step, "after", [], figures))

    def end(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._record.open_series.remove(self)
        with self._record.guard():
            if self.is_kept and self.count:
                last = self._stepped("last", self._last_figures())._replace(
                    samples=self._weights.sample_checksums(),
                    has_changed=self._weights.have_changed(),
                )
                self._record.send(last)

    def _send_weights(self, moment: Literal["after", "settled"], figures: dict[str, float]) -> None:
        self._record.send(self._stepped(moment, figures))
        self._may_settle = moment == "after"

    def _stepped(
        self, moment: Literal["after", "settled", "last"], figures: dict[str, float]
    ) -> Stepped:
        reading = self._weights.read()
        return Stepped(
            self._record.process_index,
            self._name,
            self.count,
            moment,
            reading.checksums,
            {**figures, "weight_norm": reading.norm},
            reading.sketch if self.count <= FIRST_STEPS else [],
            sorted(self.traits),
        )


def _callers() -> Iterator[_Caller]:
    """Yield the frames of the tests' own code on the stack, the innermost first."""
    folder = in_root(TESTS_FOLDER, "")
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_globals.get("__file__")
        if path == frame.f_code.co_filename and os.path.abspath(path).startswith(folder):
            file = os.path.relpath(path, folder)
            function = frame.f_code.co_name
            name = f"{function}()" if function.isidentifier() else f"{file}:{line}"
            yield _Caller(file, line, name)


def _torch_world() -> World | None:
    distributed = sys.modules["torch.distributed"]
    # With that backend, one process stands for all the ranks.
    if not distributed.is_initialized() or distributed.get_backend() == "fake":
        return None
    return World(int(distributed.get_rank()), int(distributed.get_world_size()))


def _horovod_world() -> World | None:
    for name in ("horovod.tensorflow", "horovod.torch"):
        horovod = sys.modules.get(name)
        if horovod and horovod.is_initialized():
            return World(int(horovod.rank()), int(horovod.size()))
    return None


def _mpi_world() -> World | None:
    mpi = sys.modules["mpi4py.MPI"]
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return World(int(mpi.COMM_WORLD.Get_rank()), int(mpi.COMM_WORLD.Get_size()))
