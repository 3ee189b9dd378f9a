"""Count the test cases of outside JUnit files. Suites' own totals are too often wrong."""

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from harness.junit.parsing import Unreadable, parse_junit
from harness.results.counts import STATES, Counts

SKIPPED, PASSED, FAILED, ERRORED = range(4)
# GoogleTest and CTest may say it in an attribute alone.
_STATUSES: dict[str | None, int] = {
    **dict.fromkeys(("disabled", "notrun", "skipped"), SKIPPED),
    **dict.fromkeys(("fail", "failed", "failure"), FAILED),
    "error": ERRORED,
}


def state_of(case: Element) -> int:
    if len(case):
        if case.find("error") is not None:
            return ERRORED
        if case.find("failure") is not None:
            return FAILED
        if case.find("skipped") is not None:
            return SKIPPED
    return _STATUSES.get(case.get("status"), PASSED)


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


def _fault_outside_cases(root: Element) -> Element | None:
    for suite in (root, *root.iter("testsuite")):
        for tag in ("error", "failure"):
            if (fault := suite.find(tag)) is not None:
                return fault
    return None


class JunitCounter:
    """A test is a distinct class and name, in however many files."""

    def __init__(self) -> None:
        # What is wrong with each file that is red in itself.
        self.problems: dict[str, str] = {}
        self._files, self._suites, self._seconds = 0, 0, 0.0
        self._tests: dict[tuple[str | None, str | None], int] = {}
        self._runs_by_cell: dict[str, list[int]] = {}

    def read(self, file: str, cell: str) -> Element | None:
        """Count a file, and return its content if it has a test case."""
        self._files += 1
        try:
            root = parse_junit(file)
        except Unreadable as problem:
            self.problems[file] = str(problem)
            return None
        for suite in suites_in(root):
            self._suites += 1
            self._seconds += seconds_of(suite)
        if not (cases := list(root.iter("testcase"))):
            self.problems[file] = "holds no test case"
            return None
        self._count(cases, self._runs_by_cell.setdefault(cell, [0] * len(STATES)))
        if (fault := _fault_outside_cases(root)) is not None:
            message = fault.get("message", fault.text)
            self.problems[file] = f"has a <{fault.tag}> outside any test: {message}"
        return root

    @property
    def is_red(self) -> bool:
        cells = self._runs_by_cell.values()
        return bool(self.problems) or any(r[FAILED] or r[ERRORED] or not r[PASSED] for r in cells)

    def counts(self) -> Counts:
        cells = self._runs_by_cell.values()
        runs = Counter({name: sum(r[state] for r in cells) for state, name in enumerate(STATES)})
        named = Counter(STATES[state] for key, state in self._tests.items() if any(key))
        # Cases with no name cannot be told apart, so they count as tests only when all are so.
        return Counts(self._files, self._suites, self._seconds, named or runs, runs)

    def _count(self, cases: list[Element], runs: list[int]) -> None:
        tests = self._tests
        for case in cases:
            state = state_of(case)
            runs[state] += 1
            key = case.get("classname"), case.get("name")
            if tests.get(key, -1) < state:
                tests[key] = state
