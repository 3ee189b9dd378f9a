"""Evidence that a suite's `wrapper` really started the script that it was given."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from .layout import SCRATCH_FOLDER, SLOT_PLACEHOLDER, in_root
from .spec import AttemptSpec

# These load the program themselves, so a shell script cannot stand in its place.
_LOADERS = {"valgrind", "gdb", "cuda-gdb", "lldb"}


def witnessed_script(spec: AttemptSpec) -> list[str]:
    """Return the script's command, behind a stub that leaves a mark when it is started."""
    assert spec.script
    program, *arguments = spec.script
    if not _takes_a_stub(spec):
        return spec.script
    for slot in range(spec.test_processes):
        stub = Path(_stub(str(slot), program))
        stub.parent.mkdir(exist_ok=True)
        lines = ["#!/bin/sh", f": >{shlex.quote(_mark(slot))}", f'exec {shlex.quote(program)} "$@"']
        stub.write_bytes(os.fsencode("\n".join(lines) + "\n"))
        stub.chmod(0o755)
    return [_stub(SLOT_PLACEHOLDER, program), *arguments]


def note_python_start(spec: AttemptSpec, slot: int) -> None:
    """Leave the mark for a Python file that the wrapper runs itself, as `coverage run` does."""
    if _is_python_file(spec):
        Path(_mark(slot)).touch()


def has_started(spec: AttemptSpec, slot: int) -> bool:
    """Where no mark can be left, the wrapper is trusted."""
    return not (_takes_a_stub(spec) or _is_python_file(spec)) or os.path.exists(_mark(slot))


def _is_python_file(spec: AttemptSpec) -> bool:
    return bool(spec.wrapper and spec.script and spec.script[0].endswith(".py"))


def _takes_a_stub(spec: AttemptSpec) -> bool:
    if not (spec.wrapper and spec.script) or _is_python_file(spec):
        return False
    program = spec.script[0]
    is_input = os.path.isfile(program) and not os.access(program, os.X_OK)
    is_loaded = spec.wrapper[-1] in ("-m", "-c") or _LOADERS & set(
        map(os.path.basename, spec.wrapper)
    )
    may_execute = not os.statvfs(in_root(SCRATCH_FOLDER)).f_flag & os.ST_NOEXEC
    return may_execute and not (is_input or is_loaded)


def _stub(slot: str, program: str) -> str:
    return in_root(SCRATCH_FOLDER, f"start-{slot}", os.path.basename(program))


def _mark(slot: int) -> str:
    return in_root(SCRATCH_FOLDER, f"started-{slot}")
