"""The pytest plugin: sets pytest up for its part in the attempt.

PYTEST_DONT_REWRITE: it has no assertions, and rewriting it would delay every rank's start.
"""

from __future__ import annotations

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any, Generator

import pytest

from .. import private_apis
from ..child.hooks import watch_test
from ..layout import HASH_SEED_VARIABLE, OWN_TMPDIR_VARIABLE, PROCESS_INDEX_VARIABLE, keeper_command
from ..probes.probe import hook_worlds
from ..protocol import DurationsAsked, Summarising
from ..spec import AttemptSpec
from ..stacks import offer_stack
from ..verify import install_checks
from .channel import own_channel
from .collection import Collection, ImportGuard, ParallelMarker
from .coverage import CoveragePlugin
from .exit_status import own_exit_status
from .keeper import worker_command
from .preloaded import require_likeness_to_cold
from .reporter import Reporter
from .stall_warning import StallWarning
from .survey import Survey
from .warnings import Warnings

_SPEC = AttemptSpec.load()
_PROCESS_INDEX = int(os.environ[PROCESS_INDEX_VARIABLE])
_IS_CONTROLLER = _SPEC.workers == _PROCESS_INDEX
_IS_WORKER = bool(_SPEC.workers) and not _IS_CONTROLLER
_OTHER_PATHS = [path for path in _SPEC.pytest.suite_paths if path not in _SPEC.pytest.paths]
_REPORTER = "harness-reporter"
_DEFAULT_DURATIONS_MIN = 0.005
# Other jobs may share a suite's own TMPDIR, and pytest empties the folder that it is given.
_PRIVATE_TMPDIR = None if OWN_TMPDIR_VARIABLE in os.environ else os.environ["TMPDIR"]
_PID = os.getpid()

if _IS_WORKER:
    # This runs before any conftest.py can hang. xdist has pointed our stdout at /dev/null.
    offer_stack(_PROCESS_INDEX)
    watch_test(_PROCESS_INDEX)
    os.dup2(2, 1)
    own_channel()
if not _IS_CONTROLLER:
    # A forked child gets these from us, and its rank from them.
    hook_worlds()
    install_checks(_SPEC, _PROCESS_INDEX, own_channel())


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Under plain pytest, the options and markers that one path's conftest.py adds serve all paths.
    paths = early_config.known_args_namespace.file_or_dir
    paths.extend(_SPEC.path_to(path) for path in _OTHER_PATHS)
    early_config.pluginmanager.register(StallWarning(early_config, _SPEC.timeout), "harness-stall")


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, None]:
    # The suite decides how tests are spread and that all of them run, whatever `addopts` says.
    config.option.maxfail = 0
    if _IS_CONTROLLER:
        config.option.numprocesses = _SPEC.workers
        config.option.maxworkerrestart = "0"
        # The other modes may change the order.
        if config.option.dist in ("no", "each") or _SPEC.pytest.order:
            config.option.dist = "load"
    elif hasattr(config.option, "numprocesses"):
        config.option.numprocesses = None
        config.option.dist = "no"
        config.option.tx = []
    if _PRIVATE_TMPDIR and not config.option.basetemp:
        # This is shorter than pytest's own choice, so a socket's path that fits there fits here.
        config.option.basetemp = os.path.join(_PRIVATE_TMPDIR, f"pytest-{_PROCESS_INDEX}")
    yield


def _worker_spec(process_index: int) -> str:
    worker = worker_command(sys.executable, _SPEC.test_processes)
    return "popen//python=" + shlex.join(keeper_command(process_index, worker))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    register = config.pluginmanager.register
    if pytest_cov := private_apis.pytest_cov_plugin(config):
        register(CoveragePlugin(pytest_cov, own_channel(), _IS_WORKER), "harness-coverage")
    register(ParallelMarker(), "harness-parallel")
    if not _IS_WORKER:
        register(own_exit_status(), "harness-exit-status")
        _hand_over_durations(config)
    if _IS_CONTROLLER:
        # After 10 s xdist would kill a worker that is slow to exit. The watchdog has the limit.
        private_apis.set_worker_exit_timeout(24 * 3600)
        config.option.tx = [_worker_spec(index) for index in range(_SPEC.test_processes)]
        return
    # A plugin may pass these on to a pytest that it starts.
    config.option.plugins = [name for name in config.option.plugins if name != __name__]
    register(Warnings(own_channel()), "harness-warnings")
    collection = Collection(own_channel(), _SPEC)
    register(collection, "harness-collection")
    register(ImportGuard(), "harness-import-guard")
    if _SPEC.pytest.is_survey:
        register(Survey(), "harness-survey")
    register(Reporter(own_channel(), _SPEC, collection), _REPORTER)


def _hand_over_durations(config: pytest.Config) -> None:
    """pytest's own table would have only this attempt's tests."""
    options = config.option
    if options.durations is None:
        return
    minimum = options.durations_min
    if minimum is None:
        minimum = _DEFAULT_DURATIONS_MIN
    own_channel().send(DurationsAsked(_PROCESS_INDEX, options.durations, minimum))
    options.durations = None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_newgateway(gateway: Any) -> None:
    # A daemon that a test forked keeps the worker's pipes open.
    private_apis.skip_waiting_for_pipes(gateway)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    require_likeness_to_cold(map(_warning_filters, items))
    if HASH_SEED_VARIABLE in os.environ and not _SPEC.ranks:
        # Tests may start ranks of their own, which must not share a seed.
        os.environ.pop("PYTHONHASHSEED", None)


def _warning_filters(item: pytest.Item) -> list[str]:
    filters: list[str] = []
    for mark in item.iter_markers("filterwarnings"):
        filters.extend(mark.args)
    return filters


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_node_collection_finished() -> None:
    require_likeness_to_cold()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, None]:
    """Hide our --quiet from the tests. pytest-isolate-mpi would pass it on as a path, "-"."""
    options = session.config.option
    verbosity = options.verbose
    if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
        # Otherwise it would follow the verbosity, and print each file's name among the output.
        terminal.showfspath = verbosity >= 0
    options.verbose = max(verbosity, 0)
    yield
    options.verbose = verbosity


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    # Under --forked the test runs in a child, so that is the stack to show.
    if os.getpid() != _PID:
        offer_stack(_PROCESS_INDEX)
        watch_test(_PROCESS_INDEX)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_terminal_summary() -> Generator[None, object, None]:
    """Mark out what plugins print here. pytest's own wrapper is further out, with its warnings."""
    if _IS_WORKER:
        yield
        return
    own_channel().send(Summarising(_PROCESS_INDEX, has_begun=True))
    yield
    sys.stdout.flush()
    own_channel().send(Summarising(_PROCESS_INDEX, has_begun=False))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if _SPEC.searches_output:
        # pytest's own handlers would keep log records from the output, where the patterns look.
        logging.getLogger().addHandler(logging.StreamHandler(sys.__stderr__))
    # Each failure is in the log already. Plugins' own summaries stay, as some set the exit status.
    if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
        private_apis.silence_failure_summaries(terminal)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, object, None]:
    if not _IS_WORKER:
        own_exit_status().begin_finish()
    if reporter := session.config.pluginmanager.get_plugin(_REPORTER):
        reporter.finish_session()
    yield


def _is_other_file(path: Path, config: pytest.Config) -> bool | None:
    """Keep pytest out of other folders and their conftest.py. None leaves the decision to it."""
    wanted = config.rootpath / (_SPEC.pytest.only_file or "")
    if not wanted.is_file():
        return None
    # Before pytest 8, a package is collected through its __init__.py.
    on_the_way = path.parent if path.name == "__init__.py" else path
    if path == wanted or on_the_way in wanted.parents:
        return None
    return True


if hasattr(pytest, "version_tuple"):

    def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
        return _is_other_file(collection_path, config)

else:
    # pytest 6 has another name and type for the argument.
    def pytest_ignore_collect(path: str, config: pytest.Config) -> bool | None:  # type: ignore[misc]
        return _is_other_file(Path(path), config)


@pytest.hookimpl(hookwrapper=True)
def pytest_report_teststatus() -> Generator[None, Any, None]:
    """Count the report but print no progress letter, which would land in the test's output."""
    result = yield
    if not result.excinfo and result.get_result():
        category = result.get_result()[0]
        result.force_result((category, "", ""))
