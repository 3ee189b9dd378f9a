"""`harness run --watch`: run, and run again whenever a file is saved."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from harness.app.context import cancelling_on_signals, open_context
from harness.app.refusals import record_refusal
from harness.app.run import execute, keeping_failures, project_with_suites
from harness.execution.context import history_files
from harness.execution.warm_starts import Watch
from harness.plan.jobs import Plan
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest
from harness.reports.console import Console
from harness.sources.volumes import mounted_paths
from harness.sources.watcher import FileWatcher
from harness.util.cache import cache_root
from harness.util.concurrency import Cancel, Cancelled
from harness.util.errors import ExitStatus, HarnessError, Interruption
from harness.util.files import expand
from harness.util.text import count_of
from harness.verdicts.job.reruns import failures_in, orders_in


def run_watching(request: RunRequest, console: Console) -> ExitStatus:
    """Only a signal ends it, or an error in the options or settings that it starts with."""
    plan = _plan(request)
    cancel = Cancel()
    watcher = _watcher_for(plan, request)
    is_first = True
    with cancelling_on_signals(cancel), closing(Watch()) as watch, suppress(Cancelled):
        while True:
            try:
                if not is_first:
                    plan = _plan(request)
                    watcher = _watcher_for(plan, request)
                _run_once(plan, request, console, watch, cancel)
            except HarnessError as error:
                if is_first or isinstance(error, Interruption):
                    raise
                record_refusal(request.out, str(error))
                console.line(("error: ", "red"), str(error))
            cancel.check()
            console.line(("Watching for changes. Ctrl-C ends it.", "dim"))
            first, *others = watcher.wait(cancel)
            more = f" and {count_of(len(others), 'other file')}" if others else ""
            console.line()
            console.line(f"{time.strftime('%X')} changed: {os.path.relpath(first)}{more}")
            is_first = False
    return Interruption(cancel.signal_name).exit_status


def _plan(request: RunRequest) -> Plan:
    return make_plan(project_with_suites(request), request.selection)


def _run_once(
    plan: Plan, request: RunRequest, console: Console, watch: Watch, cancel: Cancel
) -> None:
    plan = plan.owing(watch.orders)
    with open_context(plan, request, console) as context:
        results = execute(plan, replace(context, watch=watch), console, keeping_failures(request))
    results = replace(results, earlier_jobs=())
    watch.failures = failures_in(results)
    watch.orders = orders_in(results)
    if context.cancel.requested:
        cancel.request(context.cancel.signal_name)


def _watcher_for(plan: Plan, request: RunRequest) -> FileWatcher:
    """Watch the project and every checkout, but nothing that a run writes."""
    project = plan.project
    roots: dict[str | None, Path] = {None: project.root}
    for name, source in project.settings.sources.items():
        if source.path:
            roots[name] = project.root / source.path
    for name, path in request.sources:
        roots[name] = path.absolute()
    # A suite may name files that git ignores.
    named = []
    for job in plan.jobs:
        if job.suite.source in roots:
            for pattern in (*job.suite.paths, *(job.suite.files or ())):
                named += expand(roots[job.suite.source], pattern)
    if request.test_paths:
        # Everything is copied, but the logs and caches that git ignores are no reason to run.
        named = [path for path in named if path != project.root]
    packages = (path.absolute() for _, path in request.packages)
    return FileWatcher(
        [*roots.values(), *packages], [*project.config_files, *named], {*_written(plan, request)}
    )


def _written(plan: Plan, request: RunRequest) -> Iterator[Path]:
    yield cache_root(os.environ)
    yield from history_files(plan.project, request)
    for cell in plan.cells:
        yield from mounted_paths(cell)
    # Our own output may go to a file.
    yield from (Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2))
