"""Describe a failure: its message, where it came from, and the errors behind it."""

from __future__ import annotations

import ast
import linecache
import os
import traceback
from typing import Any, Sequence

from ..child.hooks import describe as describe
from ..child.hooks import headline
from ..layout import TESTS_FOLDER, in_root
from ..process_events import Frame

# Python 3.8 keeps a script's path as it was typed, and the script may change folder.
_INITIAL_FOLDER = os.getcwd()


CAPTURED_HEADING = "\n\nThe program's output:\n"
_MAX_ERRORS = 200
_MAX_OUTPUT = 8_000


def place_of(error: BaseException) -> str:
    """Identify what was raised and along which path. Ranks in step give the same answer."""
    lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__))
    return f"{type(error).__name__} {hash(lines)}"


def origin_of(error: BaseException) -> Frame | None:
    """Return the innermost line of the tests' own code that an exception passed through."""
    tests_folder = in_root(TESTS_FOLDER, "")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = os.path.normpath(os.path.join(_INITIAL_FOLDER, frame.filename))
        if path.startswith(tests_folder) and frame.line:
            return Frame(path[len(tests_folder) :], frame.lineno or 0, frame.name, frame.line)
    return None


def captured_output(error: BaseException) -> str:
    """Return the end of what a failed program printed, which its exception does not show."""
    if type(error).__name__ != "CalledProcessError":
        return ""
    output = getattr(error, "stderr", None) or getattr(error, "output", None) or ""
    text = output.decode(errors="replace") if isinstance(output, bytes) else str(output)
    return CAPTURED_HEADING + text[-_MAX_OUTPUT:] if text else ""


def skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"xfail: {report.wasxfail}"
    # A tuple holds the file, the line and the message.
    message = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    reason = str(message)
    prefix = "Skipped: "
    return reason[len(prefix) :] if reason.startswith(prefix) else reason


def marked_lines(text: str) -> str:
    """Return the exception in pytest's account of a failure, which marks it with an E."""
    marked = [line[1:].strip() for line in text.splitlines() if line.startswith("E  ")]
    return "\n".join(marked) or text.strip()


def errors_in(error: BaseException) -> list[str]:
    """Return the type and message of each error behind a failure, the last to be raised first.

    An [[expect]] has to declare each of these. An exception that was handled is not among them, so
    it cannot excuse the one that its handler raised.
    """
    texts: dict[str, None] = {}
    queue = [error]
    for current in queue:
        members = _group_members(current)
        if not members:
            texts[headline(current)] = None
        related = list(members)
        displaced = _displaced_by(current)
        if displaced is not None:
            related.append(displaced)
        queue += [other for other in related if not _is_among(other, queue)]
        if len(texts) > _MAX_ERRORS:
            return [*texts, f"More than {_MAX_ERRORS} different errors"]
    return list(texts)


def errors_in_collection(report: Any) -> list[str]:
    """Return the errors of a file that could not be collected, if pytest has kept them."""
    call = getattr(report, "call", None)
    excinfo = getattr(call, "excinfo", None)
    if not excinfo:
        return []
    error = excinfo.value
    # pytest wraps an ImportError or a SyntaxError in an error that quotes the whole traceback.
    if type(error).__name__ in ("CollectError", "ConftestImportFailure"):
        error = error.__cause__ or error
    errors = errors_in(error)
    # pytest shows a class with its module, and people declare what they are shown.
    module = type(error).__module__
    if module != "builtins" and not _group_members(error):
        errors[0] = f"{module}.{errors[0]}"
    return errors


def _group_members(error: BaseException) -> Sequence[BaseException]:
    # Before Python 3.11, exception groups come from a package. So go by the class's name.
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return getattr(error, "exceptions", ()) if is_group else ()


def _is_among(error: BaseException, errors: list[BaseException]) -> bool:
    """Unlike `in`, this does not call the exception's own `__eq__`."""
    return any(error is other for other in errors)


def _displaced_by(error: BaseException) -> BaseException | None:
    """Find an exception that was propagating when a `finally` or an `__exit__` raised this one."""
    chain = [error]
    # The clean-up may have handled errors of its own on the way.
    while (earlier := chain[-1].__context__) and not _is_among(earlier, chain):
        if _was_propagating(earlier, error):
            return earlier
        chain.append(earlier)
    return None


def _was_propagating(earlier: BaseException, error: BaseException) -> bool:
    if earlier.__traceback__ is None or isinstance(earlier, GeneratorExit):
        return False
    if isinstance(earlier, SystemExit) and not earlier.code:
        return False
    # An exception's traceback starts in the last frame that it reached.
    frame = earlier.__traceback__.tb_frame
    lines = [line for passed, line in traceback.walk_tb(error.__traceback__) if passed is frame]
    if not lines:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return False
    clean_up = _clean_up_between(tree, earlier.__traceback__.tb_lineno, lines[-1])
    # A context manager may well translate an exception, or judge it as `assertRaises` does.
    is_deliberate = error.__suppress_context__ or isinstance(error, AssertionError)
    return clean_up == "finally" or (clean_up == "with" and not is_deliberate)


def _clean_up_between(tree: ast.AST, first: int, second: int) -> str | None:
    """Name the statement that took an exception from the first line to the second."""
    found = None
    for node in ast.walk(tree):
        if isinstance(node, (ast.With, ast.AsyncWith)):
            # Before Python 3.10, `__exit__` has a line of the body.
            if not found and _has_line(node.body, first) and _has_line([node], second):
                found = "with"
        elif hasattr(node, "finalbody"):
            statement: Any = node
            if _has_line(statement.body, first) and _has_line(statement.handlers, second):
                return None
            is_before_finally = _has_line([node], first) and not _has_line(
                statement.finalbody, first
            )
            if is_before_finally and _has_line(statement.finalbody, second):
                found = "finally"
    return found


def _has_line(nodes: Sequence[Any], line: int) -> bool:
    return any(node.lineno <= line <= node.end_lineno for node in nodes)
