"""A player for the fake backend that calls a project's test functions in this process.

It knows plain functions, `pytest.skip`, `os.environ`, `--test` and a `-k` of one word. It has no
ranks, fixtures, output or artifacts, and a script always passes. Use it for rules of the harness,
and test with real processes whatever pytest or the agent decides.
"""

import os
import traceback
from unittest import mock

import pytest

from harness.agent import layout, protocol
from harness.agent.spec import in_order, is_selected, lies_in


def play(call):
    if call.program != "supervisor":
        return []
    assert not call.spec.ranks, "The fake agent has no ranks"
    events = [protocol.Launched(0)]
    if not call.spec.script:
        with mock.patch.dict(os.environ, call.environment):
            events += _run_pytest(call)
    return [*events, protocol.Exited(0, 0, False, clean=True), protocol.Ended()]


def _run_pytest(call):
    spec = call.spec
    functions = {}
    left_out = []
    for file in _test_files(call):
        if spec.pytest.files is not None and not is_selected(file, spec.pytest.files):
            left_out.append(file)
            continue
        yield protocol.Collecting(0, file, None)
        try:
            functions.update(_import(file, call.copied(file)))
        except Exception as error:
            yield _failed(file, "collect", error)

    selected = [test for test in functions if _is_wanted(test, spec)]
    deselected = [test for test in functions if test not in selected]
    if spec.pytest.order:
        selected = in_order(list(functions), spec.pytest.order, selected)
    yield protocol.Collected(0, selected, len(deselected), left_out + deselected, [], {})
    if "--collect-only" in spec.pytest.args:
        selected = []
    for test in selected:
        yield from _run_test(test, functions[test])
    yield protocol.Started(0, None)


def _test_files(call):
    for name in sorted(call.files):
        file = name.removeprefix(f"{layout.TESTS_FOLDER}/")
        is_in_suite = any(lies_in(file, path) for path in call.spec.pytest.paths)
        if is_in_suite and os.path.basename(file).startswith("test_"):
            yield file


def _import(file, source):
    """Return a file's test functions by their ids."""
    module = {}
    exec(compile(source, file, "exec"), module)
    return {f"{file}::{name}": value for name, value in module.items() if name.startswith("test_")}


def _is_wanted(test, spec):
    if spec.pytest.keyword and spec.pytest.keyword not in test:
        return False
    return is_selected(test, spec.pytest.only)


def _run_test(test, function):
    yield protocol.Started(0, test)
    outcome = "passed"
    reason = ""
    try:
        function()
    except pytest.skip.Exception as skip:
        outcome = "skipped"
        reason = skip.msg
    except Exception as error:
        outcome = "failed"
        yield _failed(test, "call", error)
    yield protocol.Finished(0, test, outcome, reason, 0, [], False, [])


def _failed(test, stage, error):
    message = traceback.format_exception_only(error)[-1].strip()
    return protocol.Failed(0, test, stage, message, message, "")
