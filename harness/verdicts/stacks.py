"""Compare the stacks of stuck ranks, to tell the one that is elsewhere from those that wait."""

import re
from collections import Counter
from collections.abc import Mapping

from harness.agent.layout import TESTS_FOLDER
from harness.agent.stacks import MACHINERY

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)\n(?:    (.*)\n)?')
_JOB_FOLDER = re.compile(rf"^.*?/harness-[^/]*/{TESTS_FOLDER}/")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3")
_COLLECTIVE = re.compile(
    r"/horovod/|/mpi4py/|\bhvd\.\w+\(|import MPI\b"
    r"|\b(all_?reduce|all_?gather|all_?to_?all|bcast|broadcast|barrier|reduce_?scatter)\w*\("
    r"|\b(comm\w*|world)\.(reduce|gather|scatter|send|recv|scan|split|dup)\w*\(",
    re.IGNORECASE,
)


def position(stack: str) -> str | None:
    """Name the innermost line of the tests' own code."""
    frames = _main_frames(stack)
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
    if not own:
        return None
    file, line, function, source = own[0]
    return f"{file}:{line} in {function}" + (f" ({source})" if source else "")


def dying_stack(output: str) -> str:
    """Find the stack that Python printed on a fatal signal, less the test runner's frames."""
    _, is_fatal, dump = output.rpartition("Fatal Python error")
    threads = [block for block in dump.split("\n\n") if _FRAME.search(f"{block}\n")]
    if not (is_fatal and threads):
        return ""
    # A thread of native code has no stack, and then the main thread's is the best clue.
    thread = next((block for block in threads if "Current thread" in block), threads[-1])
    frames = [
        f'  File "{_JOB_FOLDER.sub("", file)}", line {line} in {function}\n'
        for file, line, function, _ in _FRAME.findall(f"{thread}\n")
        if not MACHINERY.search(file)
    ]
    return "".join(["Stack (most recent call first):\n", *frames])


def ranks_elsewhere(stacks: Mapping[int, str], finished: list[int]) -> list[int]:
    """Given the stuck ranks and those that are through, name the ones that hold the rest up."""
    waiting = [rank for rank, stack in stacks.items() if _is_in_collective(stack)]
    others = [rank for rank in stacks if rank not in waiting]
    if others and (waiting or finished):
        return others
    if finished:
        return finished
    places = {rank: position(stack) for rank, stack in stacks.items()}
    sizes = Counter(places.values())
    # On a tie, rank 0's place counts as the usual one.
    usual = max(places.values(), key=sizes.__getitem__, default=None)
    return [rank for rank, place in places.items() if place != usual]


def _is_in_collective(stack: str) -> bool:
    for file, _, _, source in _main_frames(stack):
        if _COLLECTIVE.search(f"{file} {source}"):
            return True
        if not _LIBRARY.search(file):
            # Further out, a collective only has this code among its arguments.
            return False
    return False


def _main_frames(stack: str) -> list[tuple[str, str, str, str]]:
    return _FRAME.findall(stack.partition("Thread (most recent")[0])
