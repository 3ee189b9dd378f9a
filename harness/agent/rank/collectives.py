"""Tell from a thread's frames whether it is in a collective, and which ranks that needs.

A wrong yes would stop a rank that is still working, so in doubt the answer is no.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any, Sequence

_NAME = r"(all_?(reduce|gather|to_?all)|barrier|bcast|broadcast|reduce|gather|scatter)\w*"
_COLLECTIVE = re.compile(_NAME, re.IGNORECASE)
_MPI_COLLECTIVE = re.compile(rf"{_NAME}|(ex)?scan|dup|clone|split(_type)?", re.IGNORECASE)
_HOROVOD_OPERATION = re.compile(rf"horovod_?(grouped_?)?{_NAME}", re.IGNORECASE)
_GLOBAL_PROCESS_SET = 0
_PYTORCH_WAITS = re.compile(
    r"/torch/(distributed/(distributed_c10d|utils)|nn/parallel/distributed|autograd/\w+)\.py$"
)
_AGENT = "/harness_agent/"


def members_awaited(frame: FrameType, ranks: int) -> Sequence[int] | None:
    """Return the ranks of the collective that a thread is in, or None if it is in none.

    `frame` is the innermost one of a thread that is in native code. The ranks are empty where only
    PyTorch's flight recorder can tell whether it waits, and for whom.
    """
    # With `verify`, one of our wrappers has made the call.
    while _AGENT in frame.f_code.co_filename and frame.f_back:
        frame = frame.f_back
    if _in_horovod(frame, ranks) or _in_pytorch(frame):
        return range(ranks)
    if _PYTORCH_WAITS.search(frame.f_code.co_filename):
        return ()
    # Parse only if need be. In Python 3.11, that can break a parse in another thread.
    if not any(name == "wait" or _MPI_COLLECTIVE.fullmatch(name) for name in frame.f_code.co_names):
        return None
    call = _current_call(frame)
    if not (call and isinstance(call.func, ast.Attribute)):
        return None
    callee = call.func
    if callee.attr == "wait":
        if call.args or call.keywords:
            # It has a timeout of its own, whose error a test may expect.
            return None
        return () if type(_value(callee.value, frame)).__name__ == "Work" else None
    if _MPI_COLLECTIVE.fullmatch(callee.attr):
        return _members_of(_value(callee.value, frame))
    return None


def _in_horovod(frame: FrameType, ranks: int) -> bool:
    file = frame.f_code.co_filename
    function = frame.f_code.co_name
    if file.endswith("/horovod/torch/mpi_ops.py"):
        # A handle does not tell its process set. Of two ranks, there is only one to wait for.
        return function == "synchronize" and ranks == 2
    if function == "quick_execute":
        operation = frame.f_locals["op_name"]
        function = operation.decode() if isinstance(operation, bytes) else operation
    if not _HOROVOD_OPERATION.fullmatch(function):
        return False
    caller: FrameType | None = frame
    while caller and not caller.f_code.co_filename.endswith("/horovod/tensorflow/mpi_ops.py"):
        caller = caller.f_back
    process_set = caller.f_locals.get("process_set") if caller else None
    return getattr(process_set, "process_set_id", None) == _GLOBAL_PROCESS_SET


def _in_pytorch(frame: FrameType) -> bool:
    code = frame.f_code
    return (
        code.co_filename.endswith("/torch/distributed/distributed_c10d.py")
        and bool(_COLLECTIVE.fullmatch(code.co_name))
        and ".wait()" in linecache.getline(code.co_filename, frame.f_lineno)
        and frame.f_locals["group"] in (None, frame.f_globals["GroupMember"].WORLD)
    )


def _members_of(communicator: Any) -> Sequence[int] | None:
    """mpi4py has no frames of its own, so this is what its caller is calling a method of."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and isinstance(communicator, mpi.Intracomm)):
        return None
    if communicator == mpi.COMM_WORLD:
        return range(communicator.Get_size())
    return world_ranks(mpi, communicator.Get_group())


def world_ranks(mpi: Any, group: Any) -> list[int] | None:
    """Return a group's ranks in COMM_WORLD, unless one is from elsewhere. This frees the group."""
    world = mpi.COMM_WORLD.Get_group()
    ranks: list[int] = mpi.Group.Translate_ranks(group, range(group.Get_size()), world)
    world.Free()
    group.Free()
    return None if mpi.UNDEFINED in ranks else ranks


@lru_cache(maxsize=4)
def _nodes_in(file: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))


def _current_call(frame: FrameType) -> ast.Call | None:
    """Return the source of the call that a frame is making, if only one can be meant."""
    code = frame.f_code
    line = frame.f_lineno
    nodes = _nodes_in(code.co_filename)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    # Python 3.11 and later know the columns of each instruction, which takes two bytes.
    if positions := getattr(code, "co_positions", None):
        _, end_line, _, end_column = list(positions())[frame.f_lasti // 2]
        end = (end_line, end_column)
        calls = [call for call in calls if (call.end_lineno, call.end_col_offset) == end]
    else:
        calls = [call for call in calls if _spans(call, line)]
        # An operator, such as a product of matrices, may be running native code too.
        for node in nodes:
            if isinstance(node, (ast.BinOp, ast.AugAssign)) and _spans(node, line):
                return None
    return calls[0] if len(calls) == 1 else None


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _value(node: ast.expr, frame: FrameType) -> Any:
    """Look up a dotted name without running any of the tests' code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if not isinstance(node, ast.Attribute):
        return None
    owner = _value(node.value, frame)
    if isinstance(owner, ModuleType):
        return vars(owner).get(node.attr)
    from inspect import getattr_static

    return getattr_static(owner, node.attr, None)
