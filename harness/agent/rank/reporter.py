"""Tell the node agent of each test as it starts, fails and ends, and wait at the barrier."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
import traceback
import unittest
from collections import Counter
from typing import Any, Generator, Literal, Sequence

import pytest

from .. import private_apis
from ..clock import monotonic
from ..probes.probe import Probe
from ..protocol import Finished, Rerun, Stage
from ..spec import AttemptSpec
from ..verify.endings import end_test
from .channel import MESSAGE_LIMIT, Channel, shorten
from .collection import Collection
from .failures import describe, errors_in, marked_lines, skip_reason

# pytest 9 fails a test once more, with these words, for its failed subtests.
_SUBTESTS_SUMMARY = re.compile(r"contains \d+ failed subtests?")
_MAX_PROPERTY_NAMES = 1000
_MAX_VALUES_PER_PROPERTY = 1000


class Reporter:
    """A pytest plugin for one session, in each rank or xdist worker. plugin.py registers it.

    `pytest_runtest_protocol` surrounds each test. It waits at the barrier, and resets the state of
    the test. While the test runs, pytest's reports update that state, and each failure is sent at
    once. Afterwards it sends `Finished`. After the last test, plugin.py calls `finish_session`.
    """

    def __init__(self, channel: Channel, spec: AttemptSpec, collection: Collection) -> None:
        self._channel = channel
        self._collection = collection
        self._probe = Probe(spec.gpu_libraries, channel.process_index, channel.send)
        self._has_ranks = bool(spec.ranks)
        # The name of the running test.
        self._test: str | None = None
        self._reset_test_state()

    def _reset_test_state(self) -> None:
        self._outcome: Literal["passed", "skipped", "failed"] | None = None
        self._reason = ""
        self._has_xfailed = False
        # Their reasons, as an ordered set.
        self._skipped_subtests: dict[str, None] = {}
        self._has_failed_subtest = False
        self._properties: Sequence[tuple[str, object]] = ()
        self._call: pytest.CallInfo[None] | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_finish(self) -> Generator[None, Any, None]:
        self._probe.update(urgent=True)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, None]:
        name = self._collection.take_name(item)
        self._test = name
        # The barrier comes before setup, or a rank whose setup fails would run ahead.
        self._channel.wait_at_barrier(name)
        self._reset_test_state()
        started_at = monotonic()
        result = yield
        if result.excinfo:
            self._on_escaped_exception(result.excinfo[1])
        end_test()
        duration = monotonic() - started_at
        # An xdist worker holds back a line that has no end yet.
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        self._probe.update(urgent=self._outcome == "failed")
        finished = Finished(
            self._channel.process_index,
            name,
            outcome=self._outcome or "skipped",
            reason=self._reason if self._outcome else "pytest never called the test",
            duration=duration,
            skipped_subtests=list(self._skipped_subtests),
            xfailed=self._has_xfailed,
            properties=_properties(self._properties),
        )
        # After a pass, a rank does nothing until the next barrier, so it need only wait there.
        if self._has_ranks and nextitem and finished.outcome == "passed":
            self._channel.hold(finished)
        else:
            self._channel.send(finished)
        self._test = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._report_before_teardown(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        # Its exception is read later, when pytest's unittest support has put it there.
        self._call = call

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        call = self._call
        self._call = None
        error = call.excinfo.value if call and call.excinfo else None
        is_subtest = hasattr(report, "context")
        # Each report has all that was recorded until then.
        self._properties = report.user_properties or self._properties
        if report.failed:
            self._send_failed_report(report, error, is_subtest)
        elif str(report.outcome) == "rerun":
            # pytest-rerunfailures is about to start the test again.
            self._channel.send(Rerun(self._channel.process_index, self._test))
        elif is_subtest:
            if report.skipped:
                self._skipped_subtests[skip_reason(report)] = None
        elif self._outcome == "failed":
            # pytest 9 may end with a passed report for a test whose subtest failed.
            return
        elif report.skipped:
            self._outcome = "skipped"
            self._reason = skip_reason(report)
            self._has_xfailed = hasattr(report, "wasxfail")
        elif report.when == "call":
            self._outcome = "passed"

    def pytest_internalerror(self, excrepr: object, excinfo: Any) -> None:
        # A rank that leaves before the others is stopped, so its exit status would never tell.
        if self._has_ranks:
            error = excinfo.value
            self._channel.send_failure(
                None, "internal", describe(error), str(excrepr), errors=errors_in(error)
            )

    def finish_session(self) -> None:
        """Wait at the last barrier: a rank that left first would get the others killed mid-test."""
        self._channel.wait_at_barrier(None)
        self._probe.finish()

    def _on_escaped_exception(self, error: BaseException) -> None:
        """Fail the test for an exception that ends the session, such as `pytest.exit`."""
        if private_apis.is_lost_controller(error):
            # It is not the test's fault. The coordinator names the controller, and ends us.
            threading.Event().wait()
        # To quit the debugger at a failure is no second fault.
        if not (self._outcome == "failed" and str(error) == "Quitting debugger"):
            self._send_exception(error)
        self._outcome = "failed"

    def _send_failed_report(
        self, report: pytest.TestReport, error: BaseException | None, is_subtest: bool
    ) -> None:
        self._outcome = "failed"
        if self._has_failed_subtest and _SUBTESTS_SUMMARY.fullmatch(report.longreprtext):
            return
        message = describe(error) if error else marked_lines(report.longreprtext)
        phase: Stage = report.when
        if is_subtest:
            self._has_failed_subtest = True
            phase = "subtest"
        if self._test is None:
            message = f"{report.nodeid}: {message}"
            phase = "internal"
        # A report from another process, as under --forked, has only the last exception's text.
        crash = getattr(report.longrepr, "reprcrash", None)
        errors = [crash.message] if crash else []
        self._channel.send_failure(self._test, phase, message, report.longreprtext, error, errors)

    def _report_before_teardown(self, item: Any) -> None:
        """Report a unittest method's failure at once. Its tearDown comes first, and may block."""
        case = getattr(item, "cls", None)
        if not (inspect.isclass(case) and issubclass(case, unittest.TestCase)):
            return
        method = item.obj
        may_fail = (
            item.get_closest_marker("xfail")
            or private_apis.is_expected_failure(case)
            or private_apis.is_expected_failure(method)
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
                self._send_exception(error, phase="early")
                raise

        item.obj = reporting

    def _send_exception(self, error: BaseException, phase: Stage = "call") -> None:
        # The first frame is the one that caught it.
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        details = "".join(traceback.format_exception(type(error), error, frames))
        self._channel.send_failure(self._test, phase, describe(error), details, error)


def _properties(recorded: Sequence[tuple[str, object]]) -> list[tuple[str, str]]:
    """Keep the latest values of each name, since by default a metric is its last."""
    texts = []
    counts: Counter[str] = Counter()
    for pair in reversed(recorded):
        # A value that cannot be printed is no reason to lose the test's result.
        with contextlib.suppress(Exception):
            name, value = (shorten(str(part), MESSAGE_LIMIT) for part in pair)
            has_room_for_name = name in counts or len(counts) < _MAX_PROPERTY_NAMES
            if has_room_for_name and counts[name] < _MAX_VALUES_PER_PROPERTY:
                counts[name] += 1
                texts.append((name, value))
    texts.reverse()
    return texts
