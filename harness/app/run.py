"""Carry out a plan with its progress shown and its reports written."""

import os
from dataclasses import replace
from pathlib import Path

from harness.app.session import Session
from harness.backends.local.machine import inspect_machine
from harness.execution.run import Execution, RunOptions
from harness.history.database import opened
from harness.history.regressions import with_news
from harness.plan.jobs import Plan
from harness.reports.files import write_reports, write_results
from harness.reports.progress import showing_progress
from harness.reports.terminal import print_summary
from harness.results.folder import claimed
from harness.results.model import Results, Sweep


def execute(
    plan: Plan,
    run_options: RunOptions,
    session: Session,
    *,
    history: Path | None = None,
    sweep: Sweep | None = None,
    earlier: Results | None = None,
    earlier_failures: dict[str, tuple[str, ...]] | None = None,
    with_summary: bool = True,
) -> Results:
    """With `earlier`, go on from those results, and keep the jobs whose inputs are unchanged."""
    run_options = replace(run_options, history=history)
    out, console = run_options.out, session.console
    kept = {job.name: job for job in earlier.jobs} if earlier else {}

    def whole(results: Results) -> Results:
        return replace(results, sweep=sweep, earlier_failures=earlier_failures or {})

    if history:
        # Find out that it is unusable before the run, and not after.
        with opened(history):
            pass
    with claimed(out, resuming=bool(earlier)) as reserve:

        def save(results: Results) -> None:
            try:
                write_results(whole(results), out)
            except OSError:
                reserve.unlink(missing_ok=True)
                write_results(whole(results), out)

        machine = inspect_machine(os.environ)
        with showing_progress(console, out) as progress:
            execution = Execution(
                plan, run_options, session.runtime, machine, os.environ, session.cancel, progress
            )
            results = whole(execution.run(save, kept))
        try:
            reserve.unlink(missing_ok=True)
            results = with_news(results, history) if history else results
        finally:
            try:
                write_reports(results, out)
            finally:
                if with_summary:
                    print_summary(console, results, out)
    return results
