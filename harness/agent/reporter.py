"""Tells the supervisor of each test as it starts, fails and ends, and waits at the barrier."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import traceback
import unittest
from typing import Any, Generator

import pytest

from .channel import Channel
from .clock import monotonic
from .exceptions import describe, place_of
from .probe import Probe
from .spec import AttemptSpec, enclosing_ids, is_selected


class Reporter:
    def __init__(self, channel: Channel, spec: AttemptSpec) -> None:
        self._channel = channel
        self._probe = Probe(spec, channel.send)
        self._only = None if spec.only is None else set(spec.only)
        self._has_ranks = bool(spec.ranks)
        self._deselected = 0
        self._outcome, self._reason = "", ""
        self._error: BaseException | None = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._channel.send("collecting", test=collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed or not self._holds_selected_tests(report.nodeid):
            return
        if report.skipped:
            self._channel.send("skipped_file", test=report.nodeid, reason=_skip_reason(report))
        else:
            message = _marked_lines(report.longreprtext)
            self._channel.send_failure(report.nodeid, "collect", message, report.longreprtext, "")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if unwanted := [item for item in items if not is_selected(item.nodeid, self._only)]:
            config.hook.pytest_deselected(items=unwanted)
            items[:] = [item for item in items if is_selected(item.nodeid, self._only)]

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += len(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # pytest also comes here on its way out with an error, such as a bad -k expression.
        if sys.exc_info()[0] is None:
            self._probe.glance(urgent=True)
            tests = [item.nodeid for item in session.items]
            self._channel.send("collected", tests=tests, deselected=self._deselected)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        # The barrier comes before setup, or a rank whose setup fails would run ahead.
        self._channel.wait_at_barrier(item.nodeid)
        self._outcome, self._reason, self._error = "", "", None
        began = monotonic()
        result = yield
        if result.excinfo:
            if _is_lost_controller(result.excinfo[1]):
                # It is not the test's fault. The supervisor names the controller, and ends us.
                threading.Event().wait()
            self._send_exception(item, result.excinfo[1])
            self._outcome = "failed"
            item.session.testsfailed += 1
        duration = monotonic() - began
        self._probe.glance(urgent=self._outcome == "failed")
        self._channel.send(
            "finish",
            test=item.nodeid,
            outcome=self._outcome or "skipped",
            reason=self._reason if self._outcome else "pytest never called the test",
            duration=duration,
        )

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._report_before_teardown(item)
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        yield
        self._error = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        error, self._error = self._error, None
        is_subtest = hasattr(report, "context")
        if report.failed:
            # pytest 9 ends with a passed report for a test whose subtest failed.
            self._outcome = "failed"
            message = describe(error) if error else _marked_lines(report.longreprtext)
            place = place_of(error) if error else ""
            phase = "subtest" if is_subtest else str(report.when)
            self._channel.send_failure(report.nodeid, phase, message, report.longreprtext, place)
        elif str(report.outcome) == "rerun":
            # pytest-rerunfailures is about to start the test again.
            self._channel.send("rerun", test=report.nodeid)
        elif is_subtest or self._outcome == "failed":
            return
        elif report.skipped:
            self._outcome, self._reason = "skipped", _skip_reason(report)
        elif report.when == "call":
            self._outcome = "passed"

    def pytest_internalerror(self, excrepr: object, excinfo: Any) -> None:
        # A rank that leaves before the others is stopped, so its exit status would never tell.
        if self._has_ranks:
            error = excinfo.value
            self._channel.send_failure(None, "internal", describe(error), str(excrepr), "")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, None]:
        # The last barrier: a rank that left first would get the others killed mid-test.
        self._channel.wait_at_barrier(None)
        self._probe.conclude()
        yield

    def _holds_selected_tests(self, collector: str) -> bool:
        if self._only is None or not collector or is_selected(collector, self._only):
            return True
        return any(collector in enclosing_ids(test) for test in self._only)

    def _report_before_teardown(self, item: Any) -> None:
        """unittest runs tearDown before pytest hears of a failure, and tearDown may block."""
        case = getattr(item, "cls", None)
        if not (inspect.isclass(case) and issubclass(case, unittest.TestCase)):
            return
        method = item.obj
        may_fail = item.get_closest_marker("xfail") or any(
            getattr(owner, "__unittest_expecting_failure__", False) for owner in (case, method)
        )
        if may_fail or inspect.iscoroutinefunction(method):
            return

        @functools.wraps(method)
        def reporting(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            try:
                return method(*args, **kwargs)
            except (unittest.SkipTest, pytest.skip.Exception, pytest.xfail.Exception):
                raise
            except (Exception, pytest.fail.Exception) as error:
                self._send_exception(item, error, phase="early")
                raise

        item.obj = reporting

    def _send_exception(self, item: pytest.Item, error: BaseException, phase: str = "call") -> None:
        frames = error.__traceback__ and error.__traceback__.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames))
        self._channel.send_failure(item.nodeid, phase, describe(error), details, place_of(error))


def _is_lost_controller(error: BaseException) -> bool:
    """An xdist worker finds out when it next reports to its controller."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, OSError) and "sendevent" in callers


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"xfail: {report.wasxfail}"
    reason = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr)
    return reason[len("Skipped: ") :] if reason.startswith("Skipped: ") else reason


def _marked_lines(text: str) -> str:
    """Return the exception in pytest's account of a failure, which marks it with an E."""
    marked = [line[1:].strip() for line in text.splitlines() if line.startswith("E  ")]
    return "\n".join(marked) or text.strip()
