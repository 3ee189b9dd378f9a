"""Runs pytest in one rank, or as the xdist controller."""

from __future__ import annotations

import importlib.util
import os
import sys

from ..child.hooks import watch_test
from ..layout import CWD_LAST_VARIABLE, TESTS_FOLDER, in_root
from ..probes.probe import watch_worlds
from ..spec import AttemptSpec
from ..stacks import offer_stack
from .blocked_check import BlockedCheck
from .channel import own_channel
from .preloaded import inherited, require_likeness_to_cold

_PLUGIN = f"{__package__}.plugin"


def main(_arguments: list[str]) -> int:
    add_working_folder()
    return run_pytest()


def add_working_folder() -> None:
    """As `python -m pytest` would, so that tests can import the modules around them."""
    if CWD_LAST_VARIABLE in os.environ:
        sys.path.append(os.getcwd())
    else:
        # The agent's own folder is first.
        sys.path.insert(1, os.getcwd())


def run_pytest() -> int:
    spec = AttemptSpec.load()
    channel = own_channel()
    offer_stack(channel.process_index)
    watch_test(channel.process_index)
    if spec.ranks:
        watch_worlds(channel.process_index, channel.send)
    BlockedCheck(channel.process_index, spec).start()
    if spec.pdb:
        from ..debugger import UserInput

        sys.stdin = UserInput(channel.ask_for_line)
    # Imported late, so that a hang in the import has a stack.
    import pytest

    from .exit_status import own_exit_status

    # pytest would only say that it does not know an option. To import it would set off a warning.
    if spec.workers and not importlib.util.find_spec("xdist"):
        raise ModuleNotFoundError("No module named 'xdist'")
    # Some plugins pass our `-p` on to a pytest that they start, and only xdist's workers need it.
    plugins: list[object] = [] if spec.workers else [_PLUGIN]
    status = int(pytest.main(_pytest_arguments(spec), plugins))
    if not own_exit_status().has_finished:
        # pytest gave up early. After a warm start, the cause may be the preloading.
        require_likeness_to_cold()
        # A normal exit would wait in MPI_Finalize for ranks that are waiting for us.
        sys.stdout.flush()
        os._exit(status or 1)
    own_exit_status().end(status)
    return 0


def _pytest_arguments(spec: AttemptSpec) -> list[str]:
    arguments = [
        f"--rootdir={in_root(TESTS_FOLDER)}",
        # Capturing would lose what native code prints just before a crash or a hang.
        "--capture=no",
        "--continue-on-collection-errors",
        "--tb=short",
        "--color=no",
        "--quiet",
    ]
    if spec.workers:
        # Plugins such as pytest-cov look at this before any hook of ours is called.
        arguments += ["-p", _PLUGIN, f"--numprocesses={spec.workers}"]
    arguments += spec.pytest.args
    if spec.pytest.keyword:
        arguments += ["-k", spec.pytest.keyword]
    if spec.searches_output or spec.pdb:
        # These need the output, whatever the suite's own options say.
        arguments.append("--capture=no")
    if inherited():
        # A preloaded package may have a pytest plugin.
        arguments.append("-Wignore:Module already imported so cannot be rewritten")
    if spec.pdb:
        arguments.append("--pdb")
    arguments += [spec.path_to(path) for path in spec.pytest.paths]
    return arguments
