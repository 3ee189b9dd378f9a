"""Which of the tests that pytest finds belong to this attempt, and the name of each.

This includes mpi-pytest's `parallel` marker, by which a test asks for its own numbers of ranks.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections import Counter
from typing import Any, Generator, Iterable, Sequence

import pytest
from _pytest.reports import CollectReport

from .. import private_apis
from ..layout import sequence_file
from ..protocol import ORDER_BARRIER, Collected, Collecting, SkippedFile
from ..spec import AttemptSpec, enclosing_ids, file_of, in_order, is_selected, lies_in
from .channel import Channel
from .failures import describe, errors_in, errors_in_collection, marked_lines, skip_reason

# mpi-pytest's name for the parameter, and its count for a marker that gives none.
_NPROCS_PARAMETER = "_nprocs"
_DEFAULT_NPROCS = 3
_MAX_RANKS = 1024


class Collection:
    """A pytest plugin for one session, in each rank or xdist worker. plugin.py registers it.

    pytest walks the folders by its own rules, and this only keeps it from importing some files.
    It then selects and orders the items, and sends `Collected`. While the tests run, the reporter
    gets their names from `take_name`.
    """

    def __init__(self, channel: Channel, spec: AttemptSpec) -> None:
        self._channel = channel
        self._spec = spec
        self._runs_one_file = spec.pytest.isolation != "job"
        self._has_peers = (spec.ranks or 0) > 1
        self._only = None if spec.pytest.only is None else set(spec.pytest.only)
        # This attempt's one file. If it is still None, it is the first that is not done.
        self._file = spec.pytest.only_file
        if not self._file and self._runs_one_file:
            self._file = _first_file(spec)
        # These two are ordered sets.
        self._deferred: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._other_ranks: dict[str, int] = {}
        self._deselected = 0
        # These two are keyed by an item's `id`. An item has one name for each time that it runs.
        self._collected_order: dict[int, int] = {}
        self._names: dict[int, list[str]] = {}

    def take_name(self, item: pytest.Item) -> str:
        """Return the name for an item's next run. A plugin may list one item several times."""
        names = self._names.get(id(item), [item.nodeid])
        return names.pop(0) if len(names) > 1 else names[0]

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> CollectReport | None:
        is_file = collects_a_file(collector)
        if is_file and not self._claim_file(collector.nodeid):
            return CollectReport(collector.nodeid, "passed", None, [])
        # From pytest 8, collecting a folder imports its conftest.py.
        folder_type = getattr(pytest, "Directory", pytest.Package)
        if is_file or isinstance(collector, folder_type):
            self._keep_imports_in_step()
            event = Collecting(self._channel.process_index, collector.nodeid, self._file)
            self._channel.send(event)
        return None

    def pytest_collectreport(self, report: CollectReport) -> None:
        if report.passed or not self._holds_selected_tests(report.nodeid):
            return
        if report.skipped:
            event = SkippedFile(self._channel.process_index, report.nodeid, skip_reason(report))
            self._channel.send(event)
        else:
            text = report.longreprtext
            errors = getattr(report, "harness_errors", ())
            self._channel.send_failure(
                report.nodeid, "collect", marked_lines(text), text, errors=errors
            )

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected_order[id(item)] = len(self._collected_order)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, Any, None]:
        """Select last, when every other plugin has added, renamed and reordered the items."""
        yield
        by_name = dict(zip(self._unique_names(items), items))
        kept = self._choose(dict(zip(by_name, _ranks_asked_for(config, items))))
        wanted = {*kept, *self._other_ranks}
        if unwanted := [item for name, item in by_name.items() if name not in wanted]:
            config.hook.pytest_deselected(items=unwanted)
        for name in kept:
            self._names.setdefault(id(by_name[name]), []).append(name)
        items[:] = [by_name[name] for name in kept]

    def _choose(self, ranks_asked: dict[str, int | None]) -> list[str]:
        """Return the tests to run, in their order. Record what becomes of the others."""
        spec = self._spec.pytest
        in_shard = spec.shard.take(ranks_asked, spec.dealt) if spec.shard else ranks_asked
        fitting = []
        kept = []
        for name, ranks in ranks_asked.items():
            fits = not ranks or ranks == (self._spec.ranks or 1)
            if fits:
                fitting.append(name)
            if name not in in_shard or not is_selected(name, self._only):
                self._left_out[name] = None
            elif ranks and not fits:
                self._other_ranks[name] = ranks
            else:
                kept.append(name)
        if spec.order:
            return in_order(fitting, spec.order, set(kept))
        kept.sort(key=self._seconds_of_file, reverse=True)
        if first := set(spec.first):
            kept.sort(key=lambda name: not is_selected(name, first))
        return kept

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += len(items)
        # What the suite's own -m or a conftest.py drops is no part of the job.
        is_by_keyword = self._spec.pytest.keyword and private_apis.is_deselecting_by_keyword()
        if is_by_keyword or self._spec.pytest.has_own_options:
            self._left_out.update(dict.fromkeys(item.nodeid for item in items))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # pytest also comes here on its way out with an error, such as a bad -k expression.
        if sys.exc_info()[0] is not None:
            return
        self._keep_imports_in_step()
        tests = self._names_of(session.items)
        event = Collected(
            self._channel.process_index,
            tests=tests,
            deselected=self._deselected,
            left_out=list(self._left_out),
            deferred=list(self._deferred),
            other_ranks=self._other_ranks,
        )
        self._channel.send(event)
        if self._has_peers:
            self._follow_rank_0(session.items, tests)
        if self._spec.pytest.isolation == "test":
            # The harness launches again for the rest.
            del session.items[1:]

    def _keep_imports_in_step(self) -> None:
        """A rank whose import has failed must not meet the others' collectives in the next file."""
        if self._has_peers and not self._runs_one_file:
            self._channel.wait_at_barrier(ORDER_BARRIER)

    def _seconds_of_file(self, test: str) -> float:
        file = file_of(test)
        return self._spec.pytest.file_seconds.get(file, 0)

    def _names_of(self, items: list[pytest.Item]) -> list[str]:
        """Name each run in the final list. An item that a plugin added late has its plain id."""
        unused = {key: list(names) for key, names in self._names.items()}
        tests = []
        for item in items:
            if names := unused.get(id(item)):
                tests.append(names.pop(0))
            else:
                tests.append(item.nodeid)
        return tests

    def _follow_rank_0(self, items: list[pytest.Item], names: list[str]) -> None:
        self._channel.wait_at_barrier(ORDER_BARRIER)
        with contextlib.suppress(FileNotFoundError), open(sequence_file(), "rb") as file:
            by_name = dict(zip(names, items))
            items[:] = [by_name[name] for name in json.load(file)]

    def _claim_file(self, file: str) -> bool:
        """Say whether this attempt imports a file. If not, record it as left out or deferred."""
        if not is_selected(file, self._spec.pytest.files):
            self._left_out[file] = None
            return False
        if not self._runs_one_file:
            return True
        # With one launch a shard imports every file, since one import may change another's tests.
        if self._spec.pytest.shard and not self._spec.pytest.shard.has_share_of(file):
            self._left_out[file] = None
            return False
        if self._file is None and file not in self._spec.pytest.done_files:
            self._file = file
        if file != self._file:
            self._deferred[file] = None
        return file == self._file

    def _unique_names(self, items: list[pytest.Item]) -> list[str]:
        """Number the items that share an id, in their order before any shuffle."""

        def collected_position(index: int) -> int:
            # An item that a plugin added comes last.
            return self._collected_order.get(id(items[index]), sys.maxsize)

        names = [""] * len(items)
        seen: Counter[str] = Counter()
        for index in sorted(range(len(items)), key=collected_position):
            name = items[index].nodeid
            seen[name] += 1
            names[index] = name if seen[name] == 1 else f"{name} #{seen[name]}"
        return names

    def _holds_selected_tests(self, collector: str) -> bool:
        if self._only is None or collector in ("", ".") or is_selected(collector, self._only):
            return True
        tests = [*self._only, *self._spec.pytest.order]
        return any(collector in enclosing_ids(test) for test in tests)


def collects_a_file(collector: pytest.Collector) -> bool:
    # Before pytest 8, a package is a kind of file.
    return isinstance(collector, pytest.File) and not isinstance(collector, pytest.Package)


def _first_file(spec: AttemptSpec) -> str | None:
    """Choose among a folder's files one that is to run before the others."""
    for test in spec.pytest.first:
        file = file_of(test)
        if file in spec.pytest.done_files:
            continue
        if any(lies_in(file, path) for path in spec.pytest.paths) and os.path.isfile(
            spec.path_to(file)
        ):
            return file
    return None


class ImportGuard:
    """A pytest plugin that keeps the errors of a file that could not be imported."""

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """Fail a file that calls `sys.exit` as it is imported. pytest would end the session."""
        result = yield
        if result.excinfo:
            error = result.excinfo[1]
            # Write it as pytest would: the last frame, and the exception marked with an E.
            lines = traceback.format_tb(error.__traceback__)[-1:]
            lines += [f"E   {line}\n" for line in describe(error).splitlines()]
            text = "".join(lines)
            errors = errors_in(error)
            report = CollectReport(collector.nodeid, "failed", text, [], harness_errors=errors)
            result.force_result(report)
        elif result.get_result().failed:
            # pytest drops the exception before it passes the report on.
            failed = result.get_result()
            failed.harness_errors = errors_in_collection(failed)


def _has_mpi_pytest(config: pytest.Config) -> bool:
    names = (getattr(plugin, "__name__", "") for plugin in config.pluginmanager.get_plugins())
    return "pytest_mpi.plugin" in names


class ParallelMarker:
    """A pytest plugin that does what mpi-pytest does at collection, in a cell that lacks it."""

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "parallel(nprocs): run the test on this many ranks")

    def pytest_generate_tests(self, metafunc: Any) -> None:
        counts = _rank_counts(metafunc.definition.get_closest_marker("parallel"))
        if len(counts) > 1 and not _has_mpi_pytest(metafunc.config):
            metafunc.fixturenames.append(_NPROCS_PARAMETER)
            metafunc.parametrize(_NPROCS_PARAMETER, counts, ids=[f"nprocs={n}" for n in counts])


def _ranks_asked_for(config: pytest.Config, items: Sequence[pytest.Item]) -> list[int | None]:
    """Give each test's number of ranks, or None if the suite decides."""
    markers = [item.get_closest_marker("parallel") for item in items]
    # Without the plugin, a bare marker of this name is more likely the project's own.
    is_in_use = any(markers) and _has_mpi_pytest(config)
    asked: list[int | None] = []
    for item, marker in zip(items, markers):
        callspec = getattr(item, "callspec", None)
        chosen = getattr(callspec, "params", {}).get(_NPROCS_PARAMETER)
        counts = [chosen] if marker and chosen else _rank_counts(marker)
        if len(counts) > 1 or not all(1 <= count <= _MAX_RANKS for count in counts):
            raise pytest.UsageError(
                f"{item.nodeid}: its `parallel` marker must give numbers from 1 to {_MAX_RANKS}, "
                "and only a test function can have several."
            )
        if counts:
            asked.append(int(counts[0]))
        elif not is_in_use:
            asked.append(None)
        elif marker:
            asked.append(_DEFAULT_NPROCS)
        else:
            # mpi-pytest refuses to run a test with no marker on several ranks.
            asked.append(1)
    return asked


def _rank_counts(marker: Any) -> list[int]:
    """Return the numbers that a `parallel` marker gives. Anything else counts as none."""
    if not marker:
        return []
    given = marker.args[0] if marker.args else marker.kwargs.get("nprocs")
    counts = list(given) if isinstance(given, Iterable) else [given]
    if all(hasattr(count, "__index__") and not isinstance(count, bool) for count in counts):
        return counts
    return []
