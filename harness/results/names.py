"""Tests that stand for what goes wrong outside any real test. Their names are in parentheses."""

import re

from harness.util.masking import MASK

BUILD = "(build)"
PINS = "(pins)"
START_UP = "(start-up)"
EXIT = "(exit)"
NO_TESTS = "(no tests)"
MISSING = "(missing)"
SKIPS = "(skips)"
ENVIRONMENT = "(environment)"
EXPECTED_FAILURE = "(expected failure)"

_STAND_IN = re.compile(r"(?:^|::)\([\w -]+\)$")


def exit_of(file: str | None) -> str:
    return f"{file}::{EXIT}" if file else EXIT


def is_stand_in(test: str) -> bool:
    return _STAND_IN.search(test) is not None


def selector_of(test: str) -> str | None:
    """Return the --test that reruns a test, or None if it takes the whole job."""
    selector = _STAND_IN.sub("", test)
    if MASK in selector:
        # An id with a secret in it is not stored, so take in its neighbours too.
        selector = selector.partition("[")[0]
    return selector if selector and MASK not in selector else None
