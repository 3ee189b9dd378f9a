"""Run the trials of a bisection, each into a folder of its own under OUT/bisect."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.app.run import execute
from harness.execution.context import Context
from harness.plan.jobs import Plan
from harness.reports.console import Console
from harness.results.folder import claim_file, claimed, discard, is_run_folder
from harness.results.model import TRIALS_MARKER, Results
from harness.util.errors import Interruption

# Runs a plan, given a name for its folder.
RunTrial = Callable[[Plan, Context, str], Results]


@contextlib.contextmanager
def open_trials(out: Path, console: Console) -> Iterator[RunTrial]:
    """Claim the folder, and clear it of an earlier bisection's trials."""
    home = out / "bisect"
    numbers = itertools.count(1)

    def run_trial(plan: Plan, context: Context, name: str) -> Results:
        folder = home / "jobs" / f"{next(numbers)}-{name}"
        request = replace(context.request, out=folder, no_check=True, history=None)
        context = replace(context, request=request, project=plan.project)
        results = execute(plan, context, console, is_trial=True)
        if results.interrupted:
            raise Interruption(results.interrupted)
        return results

    with claimed(home):
        claim_file(home, TRIALS_MARKER)
        for earlier in filter(is_run_folder, home.glob("jobs/*")):
            discard(earlier)
        yield run_trial
