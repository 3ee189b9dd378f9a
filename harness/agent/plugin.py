"""The pytest plugin: sets pytest up for its part in the attempt."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Generator

import pytest

from .channel import Channel
from .keeper import worker_command
from .layout import SLOT_VARIABLE, keeper_command
from .reporter import Reporter
from .spec import AttemptSpec
from .stacks import offer_stack
from .tuning import collecting_rarely

_SPEC = AttemptSpec.load()
_SLOT = int(os.environ[SLOT_VARIABLE])
_IS_CONTROLLER = _SPEC.workers == _SLOT

if _SPEC.workers and not _IS_CONTROLLER:
    # This runs before any conftest.py can hang. xdist has pointed our stdout at /dev/null.
    offer_stack(_SLOT)
    os.dup2(2, 1)


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, None]:
    # The suite decides how tests are spread and that all of them run, whatever `addopts` says.
    config.option.maxfail = 0
    if _IS_CONTROLLER:
        config.option.numprocesses = None
        config.option.maxworkerrestart = "0"
        config.option.tx = [_worker_spec(slot) for slot in range(_SPEC.test_processes)]
        if config.option.dist in ("no", "each"):
            config.option.dist = "load"
    elif hasattr(config.option, "numprocesses"):
        config.option.numprocesses, config.option.dist, config.option.tx = None, "no", []
    yield


def _worker_spec(slot: int) -> str:
    return "popen//python=" + shlex.join(keeper_command(slot, worker_command(sys.executable)))


def pytest_configure(config: pytest.Config) -> None:
    if not _IS_CONTROLLER:
        config.pluginmanager.register(Reporter(Channel(_SLOT), _SPEC), "harness-reporter")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection() -> Generator[None, object, None]:
    with collecting_rarely():
        yield


def _is_other_file(path: Path, config: pytest.Config) -> bool | None:
    """None leaves the decision to pytest's own rules."""
    if _SPEC.only_file is None:
        return None
    wanted = config.rootpath / _SPEC.only_file
    # Before pytest 8, a package is collected through its __init__.py.
    on_the_way = path.parent if path.name == "__init__.py" else path
    return None if path == wanted or on_the_way in wanted.parents else True


if hasattr(pytest, "version_tuple"):

    def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
        return _is_other_file(collection_path, config)

else:
    # pytest 6 has another name and type for the argument.
    def pytest_ignore_collect(path: str, config: pytest.Config) -> bool | None:  # type: ignore[misc]
        return _is_other_file(Path(path), config)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str]:
    """Count the report but print no progress letter, which would land in the test's output."""
    counts = report.when == "call" or not report.passed
    return report.outcome if counts else "", "", ""
