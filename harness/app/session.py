"""What every command that starts processes does first: check its inputs, and choose a runtime."""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.app.runtimes import choose_runtime
from harness.builders.indexes import index_settings
from harness.builders.packages import Package, load_package
from harness.builders.protocol import Runtime
from harness.cli.options import Controls, Inputs
from harness.cli.project import config_words, refuse_unhonoured
from harness.execution.run import RunOptions
from harness.plan.jobs import Plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.sources.checkouts import check_checkouts
from harness.util.concurrency import Cancel, Cancelled
from harness.util.errors import Interruption
from harness.util.masking import learn_secrets
from harness.util.text import count_of

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Session:
    runtime: Runtime
    packages: list[Package]
    checkouts: dict[str, Path]
    cancel: Cancel
    console: Console

    def run_options(self, controls: Controls) -> RunOptions:
        return RunOptions(
            controls.out, self.checkouts, self.packages, controls.jobs, controls.strict
        )


@contextlib.contextmanager
def session_for(plan: Plan, inputs: Inputs, console: Console) -> Iterator[Session]:
    refuse_unhonoured(plan)
    check_checkouts(plan.project, dict(inputs.sources))
    packages = [load_package(name, path, plan.project.cells) for name, path in inputs.packages]
    cancel = Cancel()
    learn_secrets(index_settings(os.environ))
    with _cancelling_on_signals(cancel):
        runtime, why = choose_runtime(
            inputs.runtime, plan.project, os.environ, cancel, inputs.registry
        )
        console.line((f"runtime: {runtime.name}, {why}", "dim"))
        if cleared := runtime.clear_leftovers():
            console.line((f"cleared {count_of(cleared, 'leftover')} of a killed run", "dim"))
        try:
            yield Session(runtime, packages, dict(inputs.sources), cancel, console)
        except Cancelled:
            raise Interruption(cancel.signal_name) from None


def rerun_prefix(
    config: Path | None, inputs: Inputs, runtime: str, selection: Selection
) -> list[str]:
    carried = Selection(ranks=selection.ranks, sweep=selection.sweep, refresh=selection.refresh)
    words = [*_own_command(), "run", *config_words(config), "--runtime", runtime]
    return [*words, *carried.words(), *inputs.words()]


def _own_command() -> list[str]:
    """Under make we are not on PATH, and a command to paste has to say where we are."""
    called, on_path = Path(sys.argv[0]).absolute(), shutil.which("harness")
    if called.suffix == ".py":
        return [sys.executable, "-m", "harness"]
    if on_path and Path(on_path).resolve() == called.resolve():
        return ["harness"]
    is_near = called.parent != Path.cwd() and called.is_relative_to(Path.cwd())
    return [str(called.relative_to(Path.cwd()) if is_near else called)]


@contextlib.contextmanager
def _cancelling_on_signals(cancel: Cancel) -> Iterator[None]:
    def handle(number: int, _frame: object) -> None:
        cancel.request(signal.Signals(number).name)

    # Under nohup a hang-up is ignored, and stays so.
    wanted = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
