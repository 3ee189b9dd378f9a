"""Show the stacks of stuck ranks, and tell the rank that is elsewhere from those that wait."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from harness.agent.layout import TESTS_FOLDER
from harness.agent.protocol import Frame
from harness.agent.stacks import FRAME, TEST_RUNNER

# A process's threads, with the main one first. In each, the innermost frame comes first.
Threads = Sequence[Sequence[Frame]]

_JOB_FOLDER = re.compile(rf"^.*?/harness-[^/]*/{TESTS_FOLDER}/")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3")
_COLLECTIVE = re.compile(
    r"/horovod/|/mpi4py/|\bhvd\.\w+\(|import MPI\b"
    r"|\b(all_?reduce|all_?gather|all_?to_?all|bcast|broadcast|barrier|reduce_?scatter)\w*\("
    r"|\b(comm\w*|world)\.(reduce|gather|scatter|send|recv|scan|split|dup)\w*\(",
    re.IGNORECASE,
)


def format_stack(threads: Threads) -> str:
    lines = []
    for number, frames in enumerate(threads):
        lines.append(f"{'Thread' if number else 'Stack'} (most recent call first):\n")
        for file, line, function, source in frames:
            lines.append(f'  File "{file}", line {line} in {function}\n')
            lines += [f"    {source}\n"] if source else []
    return "".join(lines)


def position(threads: Threads) -> str | None:
    """Name the innermost line of the tests' own code."""
    frames = threads[0] if threads else []
    own = [frame for frame in frames if not _LIBRARY.search(frame.file)] or frames
    if not own:
        return None
    file, line, function, source = own[0]
    return f"{file}:{line} in {function}" + (f" ({source})" if source else "")


def dying_stack(output: str) -> Threads:
    """Find the stack that Python printed on a fatal signal, less the test runner's frames."""
    _, is_fatal, dump = output.rpartition("Fatal Python error")
    blocks = [block for block in dump.split("\n\n") if FRAME.search(block)]
    if not (is_fatal and blocks):
        return []
    # A thread of native code has no stack, and then the main thread's is the best clue.
    thread = next((block for block in blocks if "Current thread" in block), blocks[-1])
    frames = [
        Frame(_JOB_FOLDER.sub("", file), int(line), function)
        for file, line, function in FRAME.findall(thread)
        if not TEST_RUNNER.search(file)
    ]
    return [frames]


def ranks_elsewhere(stacks: Mapping[int, Threads], finished: list[int]) -> list[int]:
    """Given the stuck ranks and those that are through, name the ones that hold the rest up."""
    waiting = [rank for rank, threads in stacks.items() if _is_in_collective(threads)]
    others = [rank for rank in stacks if rank not in waiting]
    if others and (waiting or finished):
        return others
    if finished:
        return finished
    places = {rank: position(threads) for rank, threads in stacks.items()}
    sizes = Counter(places.values())
    # On a tie, rank 0's place counts as the usual one.
    usual = max(places.values(), key=sizes.__getitem__, default=None)
    return [rank for rank, place in places.items() if place != usual]


def _is_in_collective(threads: Threads) -> bool:
    for frame in threads[0] if threads else ():
        if _COLLECTIVE.search(f"{frame.file} {frame.source}"):
            return True
        if not _LIBRARY.search(frame.file):
            # Further out, a collective only has this code among its arguments.
            return False
    return False
