"""What happens when a test needs something that this machine lacks."""

import os

import pytest


def missing(what):
    """Skip the test, except where everything must run."""
    if os.environ.get("HARNESS_TESTS_MAY_NOT_SKIP"):
        pytest.fail(f"{what}, and HARNESS_TESTS_MAY_NOT_SKIP is set", pytrace=False)
    pytest.skip(what)
