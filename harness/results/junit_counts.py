"""Count the test cases of outside JUnit files. Suites' own totals are too often wrong."""

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from harness.results.counts import STATES, Counts

SKIPPED, PASSED, FAILED, ERRORED = range(4)


def state_of(case: Element) -> int:
    if len(case):
        if case.find("error") is not None:
            return ERRORED
        if case.find("failure") is not None:
            return FAILED
        if case.find("skipped") is not None:
            return SKIPPED
    return SKIPPED if case.get("status") == "disabled" else PASSED


def suites_in(root: Element) -> Iterator[Element]:
    """Leave out suites that only hold other suites."""
    for suite in root.iter("testsuite"):
        if suite.find("testcase") is not None or suite.find("testsuite") is None:
            yield suite


def seconds_of(element: Element) -> float:
    try:
        seconds = float(element.get("time", "0").replace(",", ""))
    except ValueError:
        return 0
    return seconds if 0 < seconds < 1e9 else 0


class JunitCounter:
    """A test is a distinct class and name, in however many files."""

    def __init__(self) -> None:
        self.files = 0
        self._suites, self._seconds = 0, 0.0
        self._tests: dict[tuple[str | None, str | None], int] = {}
        self._runs = [0] * len(STATES)

    def add(self, root: Element) -> set[int]:
        """Return the states that the file's cases have."""
        for suite in suites_in(root):
            self._suites += 1
            self._seconds += seconds_of(suite)
        tests, runs, before = self._tests, self._runs, list(self._runs)
        for case in root.iter("testcase"):
            state = state_of(case)
            runs[state] += 1
            key = case.get("classname"), case.get("name")
            if tests.get(key, -1) < state:
                tests[key] = state
        return {state for state, count in enumerate(runs) if count > before[state]}

    def counts(self) -> Counts:
        runs = Counter(dict(zip(STATES, self._runs, strict=True)))
        named = Counter(STATES[state] for key, state in self._tests.items() if any(key))
        # Cases with no name cannot be told apart, so they count as tests only when all are so.
        return Counts(self.files, self._suites, self._seconds, named or runs, runs)
