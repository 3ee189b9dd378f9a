"""Print, as JSON, every reason for which the test files below this folder can skip."""

import ast
import json
from pathlib import Path

CALLS = {"skipTest", "SkipTest", "skip", "skipIf", "skipif", "skipUnless", "importorskip", "xfail"}


def reason_of(call):
    given = [word.value for word in call.keywords if word.arg in ("reason", "msg")]
    for reason in given or call.args[-1:]:
        parts = reason.values if isinstance(reason, ast.JoinedStr) else [reason]
        if isinstance(parts[0], ast.Constant):
            return parts[0].value
    # No pattern allows this, so a person has to look at it.
    return ast.unparse(call)


reasons = {
    reason_of(node): f"{file.name}:{node.lineno}"
    for file in (*Path().rglob("*_test.py"), *Path().rglob("test_*.py"))
    for node in ast.walk(ast.parse(file.read_bytes()))
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in CALLS
}
print(json.dumps(reasons))
