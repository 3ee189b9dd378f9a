"""The first line of a failure's message, which is all that most reports show of it."""

import pytest

from harness.diagnosis import diagnose_exception
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.runs import AttemptRuns


@pytest.mark.parametrize(
    ("message", "line"),
    [
        (
            "AssertionError: assert not ('2' == '2'\n  \n    2 and '3' == '3'\n  \n    3)",
            "AssertionError: assert not ('2' == '2' and '3' == '3')",
        ),
        ("OSError: Could not load: \n  libfoo.so", "OSError: Could not load: libfoo.so"),
        ("ValueError: shapes (1,\n 2) differ", "ValueError: shapes (1, 2) differ"),
        ("ValueError: one\ntwo", "ValueError: one"),
        (
            "UnknownError: Graph execution error:\n\nIncompatible shapes",
            "UnknownError: Graph execution error: [UnknownError: Incompatible shapes]",
        ),
    ],
)
def test_an_error_of_several_lines_is_said_once(message, line):
    attempt = AttemptRuns(1)
    fault = Fault(message, diagnose_exception(message, "", ""), 0)
    attempt.add_failed("a", Process(0, 0, "Rank 0", "a"), [fault], 1)
    (run,) = attempt.by_test()["a"]
    assert run.message.splitlines() == [line, *message.splitlines()[1:]]
