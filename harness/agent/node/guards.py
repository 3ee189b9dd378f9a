"""Read the code around a line that failed, for what the line itself does not say."""

from __future__ import annotations

import ast
import linecache
import os
import re
from typing import Any, Iterable

from ..layout import TESTS_FOLDER, in_root

_ALWAYS_FAILS = re.compile(r"raise\b|assert (False|0)\s*(,|$)|(\w+\.)*(fail|_?exit)\(")
_STATUS = r"((return|exit)_?code|\.wait\([^()]*\))"
_EXPECTS_A_FAILURE = re.compile(
    rf"\bassert\b.*{_STATUS}\s*((!=|<|>) ?0|== ?(?! |0|None)|in\b|not in\b)"
    rf"|\bassert [\w.]*{_STATUS}\s*(,|$)"
    rf"|assertEqual\(.*{_STATUS}, ?(?! |0|None)|assertNotEqual\(.*{_STATUS}, ?0"
    r"|(raises|assertRaises\w*)\(",
    re.MULTILINE,
)
_MAX_GUARD = 300


def guard_of(file: str, line: int) -> str:
    """Return the condition of the `if`, or the type of the `except`, that holds such a line."""
    source = "".join(_lines_of(file))
    for node in _nodes_in(source):
        if isinstance(node, ast.If):
            guard = node.test
            block = node.body + node.orelse
        elif isinstance(node, ast.ExceptHandler) and node.type:
            guard = node.type
            block = node.body
        else:
            continue
        for statement in block:
            is_here = statement.lineno <= line <= (statement.end_lineno or 0)
            if is_here and _ALWAYS_FAILS.match(ast.get_source_segment(source, statement) or ""):
                return (ast.get_source_segment(source, guard) or "")[:_MAX_GUARD]
    return ""


def expects_a_failure_before(file: str, line: int) -> bool:
    """Say whether the function that holds a line has checked, above it, that something fails."""
    lines = _lines_of(file)
    for node in _nodes_in("".join(lines)):
        is_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        if is_function and node.lineno <= line <= (node.end_lineno or 0):
            return bool(_EXPECTS_A_FAILURE.search("".join(lines[node.lineno : line - 1])))
    return False


def _lines_of(file: str) -> list[str]:
    return linecache.getlines(os.path.join(in_root(TESTS_FOLDER), file))


def _nodes_in(source: str) -> Iterable[Any]:
    try:
        return ast.walk(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return ()
