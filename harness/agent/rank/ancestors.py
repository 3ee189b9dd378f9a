"""What the processes between a script's keeper and one of its Pythons will do if that one fails."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import Iterator

from ..child.keepers import arguments_of, parent_of
from ..child.shells import SHELLS, script_of
from ..protocol import AfterFailure
from ..shell_failures import stops_at_failure
from ..shell_text import (
    Chain,
    after_failure_in_makefile,
    after_failure_in_script,
    ignores_failure_in_makefile,
    inline_script_index,
    starts,
)

_MAKES = {"make", "gmake"}
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
# A launcher's helper, whose arguments do not name what it starts.
_PROXIES = {"hydra_pmi_proxy"}
_FROM_LEAST_KNOWN: tuple[AfterFailure, ...] = ("unknown", "goes on", "make", "nothing")


@lru_cache(maxsize=None)
def own_after_failure() -> AfterFailure:
    chain = [arguments_of(os.getpid())]
    answers: list[AfterFailure] = ["nothing"]
    try:
        for pid, argv in _ancestors():
            answers.append(_after_failure_in(pid, argv, chain))
            chain.append(argv)
    except (OSError, IndexError):
        return "unknown"
    return min(answers, key=_FROM_LEAST_KNOWN.index)


def is_own_failure_tolerated() -> bool:
    """Say whether a shell or make goes on if this Python fails, and does not fail for that."""
    command = arguments_of(os.getpid())
    for pid, argv in _ancestors():
        if _tolerates(pid, argv, command):
            return True
        command = argv
    return False


def _tolerates(pid: int, argv: list[str], command: list[str]) -> bool:
    program = os.path.basename(argv[0])
    if program in _MAKES:
        return ignores_failure_in_makefile(_makefile_of(pid, argv), command)
    return program in SHELLS and not stops_at_failure(argv, script_of(pid, argv), command)


def _ancestors() -> Iterator[tuple[int, list[str]]]:
    """Stop at the keeper, or at the status recorder, above which is only the suite's wrapper."""
    own = arguments_of(os.getpid())
    pid = os.getppid()
    argv = arguments_of(pid)
    while argv != own and argv[4:5] not in (["rank.keeper"], ["status_recorder"]):
        parent = parent_of(pid)
        parent_argv = arguments_of(parent)
        # A subshell runs a part of its parent's script.
        if argv != parent_argv:
            yield pid, argv
        pid = parent
        argv = parent_argv


def _after_failure_in(pid: int, argv: list[str], chain: Chain) -> AfterFailure:
    program = os.path.basename(argv[0])
    if program in _MAKES:
        return after_failure_in_makefile(_makefile_of(pid, argv), argv[1:], chain)
    if program in SHELLS:
        if index := inline_script_index(argv):
            return after_failure_in_script(argv[index], argv[:index], chain)
        if not starts(argv[2:], chain):
            return after_failure_in_script(script_of(pid, argv), argv, chain)
    return "nothing" if program in _PROXIES or starts(argv, chain) else "unknown"


def _makefile_of(pid: int, argv: list[str]) -> str:
    named = [word for before, word in zip(argv, argv[1:]) if before in ("-f", "--file")]
    for name in named or _MAKEFILES:
        file = Path(f"/proc/{pid}/cwd", name)
        if file.is_file():
            return file.read_text(errors="replace")
    return ""
