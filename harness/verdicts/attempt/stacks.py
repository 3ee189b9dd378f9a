"""Show the stacks of stuck and dying processes, and tell from them which ranks block the rest."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from statistics import multimode

from harness.agent.layout import TESTS_FOLDER
from harness.agent.process_events import Frame
from harness.agent.stacks import FRAME, TEST_RUNNER
from harness.results.outcomes import Run
from harness.results.ranks import NATIVE_HEADING, group_ranks

# A process's threads, with the main one first. In each, the innermost frame comes first.
Threads = Sequence[Sequence[Frame]]

_JOB_FOLDER = re.compile(rf"^.*?/harness-[^/]*/{TESTS_FOLDER}/")
_TRACEBACK_FRAME = re.compile(
    r'(?m)^(?:  File "(.*)", line (\d+), |(\S+):(\d+): )in (.*)(?:\n(    .*))?'
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3")


def is_in_library(frame: Frame) -> bool:
    return bool(_LIBRARY.search(frame.file))


def main_thread(threads: Threads) -> Sequence[Frame]:
    return threads[0] if threads else []


def format_stack(threads: Threads, native: Sequence[Frame] = ()) -> str:
    lines = []
    for number, frames in enumerate(threads):
        is_main = number == 0
        heading = "Stack" if is_main else "Thread"
        lines.append(f"{heading} (most recent call first):\n")
        for file, line, function, source in frames:
            lines.append(f'  File "{file}", line {line} in {function}\n')
            if source:
                lines.append(f"    {source}\n")
        if is_main and native:
            lines.append(NATIVE_HEADING)
            lines += [f"  {frame.function} ({frame.file})\n" for frame in native]
    return "".join(lines)


def distinct_stacks(stacks: Mapping[int, str]) -> Iterator[tuple[int, str]]:
    """Yield each of the ranks' stacks once, rarest first, with the lowest rank that has it."""
    runs = [Run(0, rank, "stopped", details=text) for rank, text in sorted(stacks.items()) if text]
    for group in group_ranks(runs):
        others = "".join(f"On {title}: {text}\n" for title, text in group.differences())
        yield group.lead.rank or 0, f"harness: stack of {group.title}\n{group.lead.details}{others}"


def position(threads: Threads) -> str | None:
    """Name the innermost line of the tests' own code, or else the innermost of all."""
    frames = main_thread(threads)
    if not frames:
        return None
    outside_libraries = [frame for frame in frames if not is_in_library(frame)]
    file, line, function, source = (outside_libraries or frames)[0]
    place = f"{file}:{line} in {function}"
    return f"{place} ({source})" if source else place


def project_line(threads: Threads) -> tuple[str, int] | tuple[None, None]:
    """Return the innermost place in the copied files, which alone have relative paths."""
    for frame in main_thread(threads):
        if not frame.file.startswith(("/", "<")):
            return frame.file, frame.line
    return None, None


def dying_stack(output: str) -> Threads:
    """Find the stack that Python printed on a fatal signal, less the test runner's frames."""
    _, is_fatal, dump = output.rpartition("Fatal Python error")
    return faulthandler_stack(dump) if is_fatal else []


def faulthandler_stack(dump: str) -> Threads:
    blocks = [block for block in dump.split("\n\n") if FRAME.search(block)]
    if not blocks:
        return []
    # A thread of native code has no stack, and then the main thread's is the best clue.
    current = [block for block in blocks if "Current thread" in block]
    thread = current[0] if current else blocks[-1]
    return _own_frames(Frame(file, int(line), name) for file, line, name in FRAME.findall(thread))


def traceback_stack(text: str) -> Threads:
    """Read a traceback in Python's form, or in pytest's short one."""
    frames = [
        Frame(file or short_file, int(line or short_line), function, source.strip())
        for file, line, short_file, short_line, function, source in _TRACEBACK_FRAME.findall(text)
    ]
    return _own_frames(reversed(frames))


def _own_frames(frames: Iterable[Frame]) -> Threads:
    own = (frame for frame in frames if not TEST_RUNNER.search(frame.file))
    return [[frame._replace(file=_JOB_FOLDER.sub("", frame.file)) for frame in own]]


# ---- Which ranks block the rest


class _Waiting(IntEnum):
    """How sure it is that a rank waits for another."""

    NO = 0
    # NCCL's collectives and those in a graph return at once, and block whatever needs their result.
    FOR_A_RESULT = 1
    # DDP reduces the gradients here.
    IN_BACKWARD = 2
    IN_COLLECTIVE = 3


_COLLECTIVE_CALL = re.compile(
    r"import MPI\b|\bMPI\.(init|finalize)\w*\("
    r"|\bhvd\.(init|shutdown|join|synchronize|grouped_\w+|(add|remove)_process_set)\("
    r"|\b(all_?reduce|all_?gather|all_?to_?all|bcast|barrier|reduce_?scatter)\w*\("
    # NumPy's broadcasting is about shapes.
    r"|\bbroadcast(?!_(to|arrays|tensors|\w*shapes?)\()\w*\("
    r"|\b(comm\w*|world)\.(reduce|gather|scatter|send|recv|scan|split|dup)\w*\(",
    re.IGNORECASE,
)
# Whatever runs below a frame in one of these files is a part of a collective.
_COLLECTIVE_FILE = re.compile(
    r"/horovod/|/mpi4py/|/torch/distributed/(distributed_c10d|_functional_collectives)\.py"
)
# These also call the user's model, so they count only as the innermost frame.
_DDP_FILE = re.compile(r"/torch/(nn/parallel/distributed|distributed/utils)\.py")
# These functions do not communicate.
_QUERY = re.compile(
    r"_?((local_|cross_)?(size|rank)(_op)?|(get|is)_\w+|\w+_(built|enabled|supported))"
)
_BACKWARD = re.compile(r"/torch/autograd/\S+ (_engine_run_)?backward ")
_RESULT = re.compile(
    r"/torch/cuda/\S+ synchronize |/tensorflow/\S+ (quick_execute|_call_tf_sessionrun) "
    # With no frame below it, such a call is in native code, and most likely MPI's or PyTorch's.
    r"|\.(item|cpu|tolist|numpy)\(\)|\.([Ww]ait(all|any|some)?|[Rr]ecv|S?[Ss]end(recv)?|Split)\("
)


def ranks_elsewhere(
    stacks: Mapping[int, Threads], finished: list[int], exiting: Collection[int] = ()
) -> list[int]:
    """Given the stuck ranks and those that have finished, name the ones that block the rest."""
    waiting = {rank: _waiting(threads) for rank, threads in stacks.items()}
    # MPI_Finalize waits for the other ranks after Python has ended, so it leaves no stack.
    for rank in exiting:
        if not position(stacks[rank]):
            waiting[rank] = _Waiting.FOR_A_RESULT
    least = min(waiting.values(), default=_Waiting.IN_COLLECTIVE)
    suspects = [rank for rank in stacks if waiting[rank] == least]
    if finished:
        return suspects if least < _Waiting.IN_BACKWARD else finished
    if len(suspects) < len(stacks):
        return suspects
    places = {rank: position(threads) for rank, threads in stacks.items()}
    usual = multimode(places.values())
    if len(usual) != 1:
        # On a tie, the stacks do not show who waits for whom.
        return []
    return [rank for rank, place in places.items() if place not in usual]


def is_waiting(threads: Threads) -> bool:
    return _waiting(threads) != _Waiting.NO


def is_in_collective(threads: Threads) -> bool:
    return _waiting(threads) >= _Waiting.IN_BACKWARD


def _waiting(threads: Threads) -> _Waiting:
    frames = main_thread(threads)
    if not frames:
        return _Waiting.NO
    for frame in frames:
        if _is_collective(frame):
            return _Waiting.IN_COLLECTIVE
        if not is_in_library(frame):
            # Further out, a collective only has this code among its arguments.
            break
    innermost = f"{frames[0].file} {frames[0].function} {frames[0].source}"
    if _DDP_FILE.search(innermost):
        return _Waiting.IN_COLLECTIVE
    if _BACKWARD.search(innermost):
        return _Waiting.IN_BACKWARD
    if _RESULT.search(innermost):
        return _Waiting.FOR_A_RESULT
    return _Waiting.NO


def _is_collective(frame: Frame) -> bool:
    if is_in_library(frame) and _COLLECTIVE_FILE.search(frame.file):
        return not _QUERY.fullmatch(frame.function)
    return bool(_COLLECTIVE_CALL.search(frame.source))
