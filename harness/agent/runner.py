"""Runs pytest in one rank, or as the xdist controller."""

from __future__ import annotations

import os
import sys

from .layout import SLOT_VARIABLE
from .spec import AttemptSpec
from .stacks import offer_stack
from .tuning import on_a_roomy_stack

_TESTS_FAILED, _INTERRUPTED, _NO_TESTS = 1, 2, 5


def main(_arguments: list[str]) -> int:
    offer_stack(int(os.environ[SLOT_VARIABLE]))
    spec = AttemptSpec.load()
    # As `python -m pytest` would, so that tests can import the modules around them.
    sys.path.insert(1, os.getcwd())
    import pytest

    class Ending:
        finished = False
        failures = 0

        def pytest_sessionfinish(self, session: pytest.Session) -> None:
            self.finished, self.failures = True, session.testsfailed

    if spec.workers:
        # pytest would only say that it does not know an option.
        __import__("xdist")
    ending = Ending()
    options = [
        *("-p", f"{__package__}.plugin"),
        f"--rootdir={os.getcwd()}",
        # Capturing would lose what native code prints just before a crash or a hang.
        "--capture=no",
        "--continue-on-collection-errors",
        "--tb=short",
        "--color=no",
        "--no-summary",
        "--quiet",
    ]
    arguments = [*options, *spec.pytest_args]
    status = on_a_roomy_stack(lambda: int(pytest.main(arguments, plugins=[ending])))
    if not ending.finished:
        # A normal exit would wait in MPI_Finalize for ranks that are waiting for us.
        sys.stdout.flush()
        os._exit(status or 1)
    explained = status == _NO_TESTS or (ending.failures and status in (_TESTS_FAILED, _INTERRUPTED))
    return 0 if explained else status
