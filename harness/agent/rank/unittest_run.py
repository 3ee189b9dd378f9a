"""Tell the node agent of each test in a run of unittest, as it starts, fails and ends."""

from __future__ import annotations

import os
import re
import sys
import traceback
from _thread import RLock
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Literal

from .. import private_apis
from ..clock import monotonic
from ..protocol import Finished, Stage, Started, TestsFound
from ..verify.endings import end_test
from .ancestors import own_after_failure
from .channel import Channel
from .failures import describe

_MAX_NAME = 500
_FIXTURE = re.compile(r"(setUp|tearDown)(Class|Module) \((.*)\)")
# unittest quotes a failed import's traceback in an error of its own. The real error follows this.
_BEFORE_ERROR = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)+")
_NO_OUTCOME = "unittest gave the test no outcome"


@dataclass
class _Test:
    """One test, from the set-up of its module or class to their tear-down, as under pytest."""

    name: str
    # Only its class is kept, so that the case is freed as early as it would be without us.
    kind: type
    since: float
    # unittest has called `startTest`, and has yet to call `stopTest`.
    is_running: bool = False
    has_run: bool = False
    outcome: Literal["passed", "skipped", "failed"] | None = None
    reason: str = ""
    has_xfailed: bool = False
    has_passed_a_subtest: bool = False
    skipped_subtests: list[str] = field(default_factory=list)


class UnittestRun:
    """One outermost run of a runner or a suite.

    Making it reports the tests that are due. It then listens to the first result that it is given,
    and so not to that of a run inside a test. A test is finished only when the next one begins, or
    at `end`, since the tear-down of its class may yet fail it.
    """

    def __init__(
        self, script: str, channel: Channel, found: Counter[str], tests: Iterator[Any]
    ) -> None:
        self.result: Any = None
        # The test for which the suite is changing its fixtures.
        self.upcoming: Any = None
        self._script = script
        self._channel = channel
        self._found = found
        self._begun = found.copy()
        self._due = dict.fromkeys(_numbered(self._name_of(case), found) for case in tests)
        # By the `id` of their cases. There are several if a suite runs its tests in threads.
        self._open: dict[int, _Test] = {}
        self._last: _Test | None = None
        # The classes and modules whose set-up did not pass, each with what to repeat for a test.
        self._not_set_up: dict[object, list[Callable[[_Test], None]]] = {}
        self._replaced: dict[str, Any] = {}
        self._lock = RLock()
        channel.send(
            TestsFound(channel.process_index, list(self._due), os.getpid(), own_after_failure())
        )

    def listen_to(self, result: Any) -> None:
        """Hook the object and not its class, as a subclass need not call its base's methods."""
        if self.result is not None or not hasattr(result, "__dict__"):
            return
        self.result = result
        listeners: dict[str, Callable[..., None]] = {
            "startTest": self._on_start,
            "stopTest": self._on_stop,
            "addSuccess": self._on_success,
            "addFailure": self._on_failure,
            "addError": self._on_failure,
            "addSubTest": self._on_subtest,
            "addSkip": self._on_skip,
            "addExpectedFailure": self._on_expected_failure,
            "addUnexpectedSuccess": self._on_unexpected_success,
        }
        for name, listener in listeners.items():
            if hasattr(result, name):
                self._replaced[name] = vars(result).get(name)
                setattr(result, name, self._preceded_by(listener, getattr(result, name)))

    def begin_upcoming(self) -> None:
        if self.upcoming is not None:
            self._begin(self.upcoming, self._name_of(self.upcoming))
            self.upcoming = None

    def report_early(self, case: Any, error: BaseException) -> None:
        """Report a failure before the test's `tearDown`, which may block."""
        test = self._open.get(id(case))
        if test and not _stands_for_an_import(case):
            details = _traceback_of(error)
            self._channel.send_failure(test.name, "early", describe(error), details, error)

    def end(self, has_returned: bool) -> None:
        for name, own in self._replaced.items():
            vars(self.result).pop(name, None)
            if own:
                setattr(self.result, name, own)
        for test in self._open.values():
            # What escaped from a test without an outcome is the script's to report.
            if has_returned or test.outcome:
                self._finish(test)
        self._found |= self._begun
        index = self._channel.process_index
        if has_returned and not getattr(self.result, "shouldStop", False):
            for name in self._due:
                reason = "its suite did not run it"
                self._channel.send(Started(index, name), wait=False)
                self._channel.send(Finished(index, name, "skipped", reason, 0, [], False, []))
        if has_returned or not self._last or self._last.outcome:
            self._channel.send(Started(index, self._script))

    def _preceded_by(
        self, listener: Callable[..., None], plain: Callable[..., Any]
    ) -> Callable[..., Any]:
        def call(*arguments: object, **keywords: object) -> object:
            with self._lock:
                listener(*arguments, **keywords)
            return plain(*arguments, **keywords)

        return call

    def _name_of(self, case: Any) -> str:
        kind = type(case)
        name = " ".join(str(case.id()).split())[:_MAX_NAME]
        prefix = f"{kind.__module__}.{kind.__qualname__}."
        if not name.startswith(prefix):
            return f"{self._script}::{name}"
        method = name[len(prefix) :]
        if _stands_for_an_import(case):
            return f"{self._script}::(import {method})"
        return f"{self._script}::{_module_name(kind.__module__)}::{kind.__qualname__}::{method}"

    def _test_of(self, case: Any) -> _Test:
        return self._open.get(id(case)) or self._begin(case, self._name_of(case))

    def _begin(self, case: Any, name: str) -> _Test:
        for key, earlier in list(self._open.items()):
            if not earlier.is_running:
                self._finish(self._open.pop(key))
        name = _numbered(name, self._begun)
        self._due.pop(name, None)
        self._channel.send(Started(self._channel.process_index, name))
        self._last = self._open[id(case)] = _Test(name, type(case), monotonic())
        return self._last

    def _finish(self, test: _Test) -> None:
        if not (test.has_run or test.outcome):
            kind = test.kind
            for report in self._not_set_up.get(kind.__module__) or self._not_set_up.get(kind, []):
                report(test)
        end_test()
        finished = Finished(
            self._channel.process_index,
            test.name,
            outcome=test.outcome or "skipped",
            reason=test.reason if test.outcome else _NO_OUTCOME,
            duration=monotonic() - test.since,
            skipped_subtests=test.skipped_subtests,
            xfailed=test.has_xfailed,
            properties=[],
        )
        # The next event follows at once, and waits for both.
        self._channel.send(finished, wait=False)

    def _on_start(self, test: Any) -> None:
        started = self._test_of(test)
        if started.has_run:
            started = self._begin(test, self._name_of(test))
        started.is_running = True
        started.has_run = True

    def _on_stop(self, test: Any) -> None:
        stopped = self._test_of(test)
        stopped.is_running = False
        # unittest reports no success for a test that has skipped a subtest.
        if stopped.skipped_subtests and stopped.has_passed_a_subtest:
            stopped.outcome = stopped.outcome or "passed"
        elif stopped.skipped_subtests:
            _skip(stopped, stopped.skipped_subtests[0])

    def _on_success(self, test: Any, **_details: object) -> None:
        passed = self._test_of(test)
        passed.outcome = passed.outcome or "passed"

    def _on_failure(self, test: Any, err: Any = None, details: Any = None, **_more: object) -> None:
        if err is None:
            # testtools gives texts in place of the exception.
            contents = (details or {}).values()
            texts = [one.as_text() for one in contents if one.content_type.type == "text"]
            self._fail_quoted(self._test_of(test), "call", "\n".join(texts))
            return
        error = err[1]
        if hasattr(test, "test_case"):
            # A result may hand a subtest's failure on to its own `addFailure`.
            self._on_subtest(test.test_case, test, (None, error))
        elif fixture := _FIXTURE.fullmatch(test.id()):
            stage: Stage = "setup" if fixture[1] == "setUp" else "teardown"
            self._on_fixture(test, fixture, lambda each: self._fail(each, stage, error))
        elif _stands_for_an_import(test):
            self._fail_quoted(self._test_of(test), "setup", describe(error))
        else:
            self._fail(self._test_of(test), "call", error)

    def _on_subtest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            label = subtest.id()[len(test.id()) :].strip()
            self._fail(self._test_of(test), "subtest", err[1], f" in the subtest {label}")
        else:
            self._test_of(test).has_passed_a_subtest = True

    def _on_skip(self, test: Any, reason: object = "", **_details: object) -> None:
        if hasattr(test, "test_case"):
            reasons = self._test_of(test.test_case).skipped_subtests
            if str(reason) not in reasons:
                reasons.append(str(reason))
        elif fixture := _FIXTURE.fullmatch(test.id()):
            self._on_fixture(test, fixture, lambda each: _skip(each, str(reason)))
        else:
            _skip(self._test_of(test), str(reason))

    def _on_expected_failure(self, test: Any, *_error: object, **_details: object) -> None:
        failed = self._test_of(test)
        failed.has_xfailed = True
        _skip(failed, "xfail: expected failure")

    def _on_unexpected_success(self, test: Any, **_details: object) -> None:
        passed = self._test_of(test)
        passed.outcome = "failed"
        message = "Unexpected success: the test is marked as an expected failure"
        self._channel.send_failure(passed.name, "call", message, "")

    def _on_fixture(
        self, holder: Any, fixture: re.Match[str], report: Callable[[_Test], None]
    ) -> None:
        """Give a tear-down's outcome to the last test, and a set-up's to each that it stops."""
        step, scope, owner = fixture.groups()
        test = self._last
        if not test or (step == "setUp" and test.has_run):
            # The suite has another result, which passes things on to ours.
            test = self._begin(holder, f"{self._script}::({step}{scope} {owner})")
        elif step == "setUp":
            key = test.kind if scope == "Class" else test.kind.__module__
            self._not_set_up.setdefault(key, []).append(report)
        report(test)

    def _fail(self, test: _Test, stage: Stage, error: BaseException, where: str = "") -> None:
        test.outcome = "failed"
        first, newline, rest = describe(error).partition("\n")
        message = f"{first}{where}{newline}{rest}"
        self._channel.send_failure(test.name, stage, message, _traceback_of(error), error)

    def _fail_quoted(self, test: _Test, stage: Stage, text: str) -> None:
        test.outcome = "failed"
        message = _BEFORE_ERROR.split(text)[-1].strip()
        self._channel.send_failure(test.name, stage, message, text)


def _skip(test: _Test, reason: str) -> None:
    if test.outcome is None:
        test.outcome = "skipped"
        test.reason = reason


def _stands_for_an_import(case: Any) -> bool:
    """The loader makes up a test for each module that fails or skips as it is imported."""
    return type(case).__module__ == "unittest.loader"


def _module_name(module: str) -> str:
    """Name a file that was started as a script as it would be if it were imported."""
    if module != "__main__":
        return module
    file = getattr(sys.modules[module], "__file__", None) or module
    return re.sub(r".*/|\.py$", "", file)


def _numbered(name: str, counts: Counter[str]) -> str:
    """Tell apart the tests that have one id, such as the instances of one case."""
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}[{counts[name]}]"


def _traceback_of(error: BaseException) -> str:
    """Format an error without unittest's frames around those of the test, as unittest does."""
    frames = error.__traceback__
    while frames and private_apis.is_of_unittest(frames.tb_frame):
        frames = frames.tb_next
    inner = [frame for frame, _ in traceback.walk_tb(frames)]
    while isinstance(error, AssertionError) and inner and private_apis.is_of_unittest(inner[-1]):
        inner.pop()
    limit = None if error.__cause__ or error.__context__ else len(inner)
    return "".join(traceback.format_exception(type(error), error, frames, limit))
