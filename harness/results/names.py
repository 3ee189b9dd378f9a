"""Synthetic tests, which report what goes wrong outside a real test. Their ids have brackets."""

import re
from collections.abc import Iterable

from harness.results.verification import CHECKS
from harness.util.masking import is_masked

BUILD = "(build)"
PINS = "(pins)"
SETUP = "(setup)"
START_UP = "(start-up)"
EXIT = "(exit)"
COVERAGE = "(coverage)"
OUTPUT = "(output)"
NO_TESTS = "(no tests)"
MISSING = "(missing)"
SHARDS = "(shards)"
SKIPS = "(skips)"
ENVIRONMENT = "(environment)"
EXPECTED_FAILURE = "(expected failure)"
JUNIT = "(junit)"
REST = "(rest)"

_SYNTHETIC = re.compile(r"(?:^|::)\(([\w -]+|(?:metric|import|setUp\w+|tearDown\w+) [\w.+-]+)\)$")


def exit_of(file: str | None) -> str:
    return f"{file}::{EXIT}" if file else EXIT


def in_script(script: str, test: str) -> str:
    """Name a test that a script's own runner has run."""
    return f"{script}::{test}"


def script_of(test: str) -> str:
    return test.partition("::")[0]


def has_tests(script: str, tests: Iterable[str]) -> bool:
    """Say whether this is the name of a script, and some of these tests are its own."""
    return "::" not in script and any(test.startswith(f"{script}::") for test in tests)


def metric_of(name: str, test: str | None) -> str:
    return f"{test}::(metric {name})" if test else f"(metric {name})"


def is_metric(test: str) -> bool:
    found = _SYNTHETIC.search(test)
    return found is not None and found[1].startswith("metric ")


def check_of(check: str, test: str | None = None) -> str:
    """Name the result of a check of `verify`, for one test or for the whole job."""
    return f"{test}::({check})" if test else f"({check})"


def is_check(test: str) -> bool:
    found = _SYNTHETIC.search(test)
    return found is not None and found[1] in CHECKS


def is_synthetic(test: str) -> bool:
    return _SYNTHETIC.search(test) is not None


def selector_of(test: str) -> str | None:
    """Return the --test that reruns a test, or None if it takes the whole job."""
    selector = _SYNTHETIC.sub("", test)
    if is_masked(selector):
        # An id with a secret in it is not stored, so take in its neighbours too.
        selector = selector.partition("[")[0]
    if not selector or is_masked(selector):
        return None
    return selector
