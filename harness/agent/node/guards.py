"""Find why a line such as `pytest.fail("no")` ran, which the line itself does not say."""

from __future__ import annotations

import ast
import linecache
import os
import re

from ..layout import TESTS_FOLDER, in_root

_ALWAYS_FAILS = re.compile(r"raise\b|assert (False|0)\s*(,|$)|(\w+\.)*(fail|_?exit)\(")
_MAX_GUARD = 300


def guard_of(file: str, line: int) -> str:
    """Return the condition of the `if`, or the type of the `except`, that holds such a line."""
    source = "".join(linecache.getlines(os.path.join(in_root(TESTS_FOLDER), file)))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ""
    for node in ast.walk(tree):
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
