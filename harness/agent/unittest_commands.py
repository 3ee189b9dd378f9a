"""Tell from a command's text, and that of the scripts it names, whether it starts unittest."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Callable, Iterator, Sequence

_STARTS_UNITTEST = (
    r"-m\s*unittest\b|\b(unittest|absltest|test)\.main\b|\b(TestProgram|\w*TestRunner|run_tests)\b"
    r"|from unittest import .*\bmain\b"
)
_RUNNER = re.compile(
    r"unittest\.(main|TestProgram|TextTestRunner)|absl\.testing\.absltest\.main"
    r"|tensorflow\.([\w.]+\.)?(google)?test\.main|torch\.testing\.[\w.]+\.run_tests"
)
_COMMAND_LINE = re.compile(r"argv|args|flags|options|opts", re.IGNORECASE)
_MAX_SCRIPT_BYTES = 1 << 20


def starts_unittest(command: Sequence[str], find: Callable[[str], Path | None]) -> bool:
    """`find` returns the file that a path in the command stands for."""
    texts = [" ".join(command)]
    for word in texts[0].split():
        module = word.replace(".", "/")
        for script in (word, f"{module}.py", f"{module}/__main__.py"):
            file = find(script)
            if file and file.is_file():
                with file.open("rb") as content:
                    texts.append(content.read(_MAX_SCRIPT_BYTES).decode(errors="replace"))
    return any(re.search(_STARTS_UNITTEST, text) for text in texts)


def calls_unittest(source: bytes) -> bool:
    """Say whether a script calls unittest's runner, other than as a choice on its command line."""
    tree = ast.parse(source)
    imported = _imported_names(tree)
    for callee in _callees(tree):
        first, dot, rest = _dotted_name(callee).partition(".")
        if _RUNNER.fullmatch(imported.get(first, "") + dot + rest):
            return True
    return False


def _imported_names(tree: ast.AST) -> dict[str, str]:
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                names[alias.asname or name] = name
    return names


def _callees(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.If) and _COMMAND_LINE.search(ast.dump(node.test)):
        return
    if isinstance(node, ast.Call):
        yield node.func
    for child in ast.iter_child_nodes(node):
        yield from _callees(child)


def _dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
