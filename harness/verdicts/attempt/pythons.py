"""The Pythons that one rank's command has started, and what they leave unproved."""

import re
from dataclasses import dataclass

from harness.agent import protocol
from harness.util.text import first_line, printable

_NO_TESTS = "unittest ran no test"
# What unittest and pytest print at the end. It is all that shows of a run that our hooks miss.
_SUMMARY = re.compile(r"^Ran (\d+) tests? in \S+\s+(\w+)(?: \(skipped=(\d+)\))?", re.MULTILINE)
_PYTEST_SUMMARY = re.compile(r"\b\d+ passed\b.* in [\d.]+s")


@dataclass
class _Python:
    command: str = ""
    starts_unittest: bool = False
    owes_tests: bool = False
    is_loading: bool = False
    has_started_a_run: bool = False
    has_tests: bool = False
    has_failed_tests: bool = False
    ending: protocol.PythonEnding | None = None

    @property
    def is_accounted_for(self) -> bool:
        """Say whether it ran tests, and ended as their results would have it."""
        if self.ending == "status":
            return self.has_failed_tests
        return self.ending == "well" and self.has_tests


class Pythons:
    """Is given each of one rank's events with `observe`, and is asked after the attempt."""

    def __init__(self) -> None:
        self._by_pid: dict[int, _Python] = {}
        # The last to start a run of unittest, and what the command does after that one fails.
        self._latest = _Python()
        self._after_failure: protocol.AfterFailure = "nothing"

    def observe(self, event: protocol.Event) -> None:
        if isinstance(event, protocol.PythonStarted):
            command = first_line(printable(event.detail))
            self._by_pid[event.pid] = _Python(command, event.starts_unittest, event.owes_tests)
        elif isinstance(event, protocol.PythonEnded):
            self._python(event.pid).ending = event.ending
        elif isinstance(event, protocol.LoadingTests):
            self._python(event.pid).is_loading = event.has_begun
        elif isinstance(event, protocol.TestsFound):
            self._latest = self._python(event.pid)
            self._latest.has_started_a_run = True
            self._latest.has_tests |= bool(event.tests)
            self._after_failure = event.after_failure
        elif isinstance(event, protocol.Finished):
            self._latest.has_tests = True
            if event.outcome == "failed":
                # The event does not say which of several that run at once it is from.
                for python in self._by_pid.values():
                    python.has_failed_tests |= python.has_started_a_run and not python.ending

    @property
    def ends_with_its_tests(self) -> bool:
        return self._after_failure in ("nothing", "make")

    @property
    def sets_its_own_status(self) -> bool:
        """Say whether a shell or make, and not unittest's driver, may have chosen the status."""
        return self._after_failure != "nothing"

    def why_no_tests(self) -> str | None:
        """Name a Python that was to run tests, and had none in any of its runs."""
        for python in self._by_pid.values():
            where = f" in `{python.command}`" if len(self._by_pid) > 1 else ""
            if python.is_loading:
                return f"{_NO_TESTS}{where}: Python ended while it was loading the tests"
            if python.has_started_a_run and not python.has_tests:
                return f"{_NO_TESTS}{where}"
            # A lone Python that reports no end may have replaced itself with a launcher.
            has_failed = python.ending != "well" and (python.ending or where)
            if python.starts_unittest and has_failed and not python.has_tests:
                return f"{_NO_TESTS}{where}: Python ended before it came to the tests"
        return None

    def why_unproved(self, output: str) -> str | None:
        """Say why a command that exited with 0 has not passed, going by its output too."""
        summaries = _SUMMARY.findall(output)
        if not self._by_pid and any(word == "FAILED" for _, word, _ in summaries):
            return "unittest printed FAILED, and the command exited with code 0"
        counts = [int(ran) - int(skipped or 0) for ran, _, skipped in summaries]
        has_run_a_test = any(counts) or _PYTEST_SUMMARY.search(output)
        is_seen = self._latest.has_started_a_run
        if has_run_a_test and not is_seen:
            # A script's children have run its tests.
            return None
        for python in self._by_pid.values():
            if python.owes_tests and python.ending == "well" and not python.has_started_a_run:
                return f"{_NO_TESTS}: `{python.command}` ended before it came to the tests"
        return _NO_TESTS if summaries and not is_seen else None

    def doubt(self) -> str | None:
        """Say why failed tests may not be the whole reason for the command's exit status."""
        if self._after_failure == "unknown":
            return "it is unknown whether what follows the tests ran and passed"
        pythons = list(self._by_pid.values())
        if len(pythons) == 1:
            return None
        for python in pythons if self._after_failure == "goes on" else [self._latest]:
            if not python.is_accounted_for:
                return f"it is unknown whether `{python.command}` failed too, outside any test"
        return None

    def _python(self, pid: int) -> _Python:
        return self._by_pid.setdefault(pid, _Python())
