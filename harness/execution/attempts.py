"""Launch a job's processes as often as it takes for every test to have a result."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.agent.spec import AttemptSpec
from harness.execution.agent import Site, run_agent
from harness.execution.logs import JobLogs
from harness.pins.loaded import gpu_library_files
from harness.plan.jobs import Job
from harness.results.model import Attempt
from harness.results.names import START_UP
from harness.sources.workload import Launch, files_asked_for
from harness.util.processes import Silent
from harness.util.text import count_of
from harness.verdicts.journal import Event, Journal
from harness.verdicts.ledger import Ledger

_NO_START_ADVICE = (
    "Mend the failure that ended the launch. If there is none, check pytest's options."
)
_LIMIT_ADVICE = "Mend the failures before it, or raise the suite's `max_relaunches`."
_Kind = Literal["first", "relaunch", "retry"]


@dataclass
class _Progress:
    """How far one launch has got, over all its attempts."""

    launch: Launch
    # The tests that it is to run, once pytest has collected them.
    due: dict[str, None] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    # The files and folders that killed the process which imported them.
    killers: list[str] = field(default_factory=list)
    # Under ranks, the files that pytest found beside this launch's own.
    deferred: dict[str, None] = field(default_factory=dict)
    is_collected: bool = False
    # One attempt ran all its tests, and pytest had its say on them together.
    is_judged: bool = False


class Attempts:
    def __init__(
        self,
        job: Job,
        site: Site,
        workers: int | None,
        pinned: list[str] | None,
        ledger: Ledger,
        logs: JobLogs,
        on_progress: Callable[[str], None],
    ) -> None:
        self._job, self._site, self._workers, self._pinned = job, site, workers, pinned
        self._ledger, self._logs, self._on_progress = ledger, logs, on_progress
        self._relaunches_left = job.suite.max_relaunches
        self._paths: list[str] = []
        self._done_files: list[str] = []

    def run(self, launches: Sequence[Launch]) -> None:
        self._paths = [path for launch in launches for path in launch.paths]
        waiting = deque(launches)
        while waiting:
            progress = _Progress(waiting.popleft())
            if progress.launch.file in self._done_files:
                continue
            self._run_with_retries(progress)
            launch = progress.launch
            if self._job.suite.ranks and launch.paths == self._paths and len(self._paths) > 1:
                break
            self._done_files += [launch.file] if launch.file else []
            waiting.extendleft(Launch(f, launch.paths, f) for f in reversed(progress.deferred))
        # A command that is not Python, or that leaves by `os._exit`, tells us nothing.
        if self._ledger.attempts and not self._ledger.loaded.is_complete:
            spec = self._spec(_Progress(Launch("probe")), None)
            run_agent(self._site, "probes.probe", spec, self._note_what_loaded)

    def _run_with_retries(self, progress: _Progress) -> None:
        self._run_to_the_end(progress, list(self._job.tests) or None, "first")
        self._ledger.is_listed &= progress.is_collected or bool(progress.launch.script)
        for _ in range(self._job.suite.retries):
            if failed := self._ledger.worth_retrying(progress.due):
                self._run_to_the_end(replace(progress, due={}, done=set()), failed, "retry")

    def _run_to_the_end(self, progress: _Progress, only: list[str] | None, kind: _Kind) -> None:
        """Launch again until every test that is due has a result, or no more can be had."""
        while True:
            journal = self._attempt(progress, only, kind)
            runs = journal.runs.by_test()
            progress.done.update(runs)
            remaining = [test for test in progress.due if test not in progress.done]
            progress.is_judged |= kind == "first" and not remaining
            # A file that kills its importer is left out, so that the other files still run.
            killers = [] if journal.collected else self._killers_among(runs, progress)
            if not remaining and not killers:
                return
            if not (killers or runs.keys() & progress.due.keys()):
                why = "its launch ended before any test"
                self._ledger.give_up_on(remaining, why, _NO_START_ADVICE)
                return
            # Under ranks the next file has a launch of its own anyway.
            is_next_file = bool(killers and self._job.suite.ranks)
            has_failure = any(its_runs[0].is_failure for its_runs in runs.values())
            self._relaunches_left -= has_failure and not is_next_file
            if self._relaunches_left < 0 and not is_next_file:
                limit = count_of(self._job.suite.max_relaunches, "relaunch")
                why = f"the job reached its limit of {limit}"
                self._ledger.give_up_on(remaining or [START_UP], why, _LIMIT_ADVICE)
                return
            progress.killers += killers
            only = remaining or only
            kind = kind if kind == "retry" or is_next_file else "relaunch"

    def _killers_among(self, failed: Iterable[str], progress: _Progress) -> list[str]:
        launch, files = progress.launch, self._site.files
        if launch.file or launch.script:
            return []
        killers = [
            name
            for name in failed
            if name not in progress.killers
            and (name in files or any(file.startswith(f"{name}/") for file in files))
        ]
        self._done_files += killers
        return killers if set(launch.paths) - {*killers, *progress.killers} else []

    def _attempt(self, progress: _Progress, only: list[str] | None, kind: _Kind) -> Journal:
        number, began, title = (
            len(self._ledger.attempts) + 1,
            time.monotonic(),
            progress.launch.title,
        )
        spec = self._spec(progress, only)
        journal = Journal(number, spec)
        self._logs.begin_attempt(number, f"{title} ({kind})")
        self._on_progress(f"starting {title}")

        def on_event(event: Event) -> None:
            journal.feed(event)
            self._note_what_loaded(event)
            self._logs.write(event)
            if event["kind"] == "start" and event["test"]:
                self._on_progress(event["test"])

        try:
            ending = run_agent(self._site, "supervisor", spec, on_event)
            if not journal.ended:
                journal.lose_agent(
                    f"the agent ended with status {ending.status}", ending.out_of_memory
                )
        except Silent as silence:
            journal.lose_agent(f"the agent froze, with {silence}", out_of_memory=False)
        finally:
            seconds = round(time.monotonic() - began, 3)
            self._record(
                progress,
                journal,
                Attempt(number, kind, journal.file or title, seconds, journal.halted_by),
            )
        return journal

    def _record(self, progress: _Progress, journal: Journal, attempt: Attempt) -> None:
        launch = progress.launch
        collected = (
            [launch.title]
            if launch.script
            else [t for own in journal.collected.values() for t in own]
        )
        progress.due.update(dict.fromkeys(collected))
        self._ledger.record(attempt, collected, journal.runs.by_test())
        if progress.is_collected or not journal.collected:
            return
        progress.is_collected, progress.deferred = True, journal.deferred
        self._ledger.deselected += journal.deselected + len(journal.left_out)
        self._ledger.left_out.update(journal.left_out)
        if self._job.suite.ranks and journal.has_all_files:
            progress.launch = Launch(self._job.suite_name, self._paths)
        elif journal.file:
            progress.launch = Launch(journal.file, launch.paths, journal.file)

    def _note_what_loaded(self, event: Event) -> None:
        if event["kind"] == "probe":
            self._ledger.loaded.add(event)
        elif event["kind"] == "world":
            self._ledger.loaded.add_world(event["slot"], event["library"], event["size"])
        elif event["kind"] == "stale":
            self._ledger.loaded.add_stale(event["packages"])

    def _spec(self, progress: _Progress, only: list[str] | None) -> AttemptSpec:
        job, suite, launch, killers = self._job, self._job.suite, progress.launch, progress.killers
        return AttemptSpec(
            timeout=suite.timeout,
            startup_timeout=suite.startup_seconds,
            grace=suite.grace,
            ranks=suite.ranks,
            launcher=job.launcher,
            workers=self._workers and min(self._workers, len(only or ()) or self._workers),
            wrapper=suite.wrapper,
            services=[(service.command, service.port) for service in suite.services],
            script=launch.script,
            script_name=launch.title if launch.script else None,
            pytest_args=[*suite.pytest_args, *(f"--ignore={name}" for name in killers)],
            paths=[path for path in launch.paths if path not in killers],
            keyword=job.keyword,
            only=only,
            files=files_asked_for(job),
            only_file=launch.file,
            done_files=self._done_files,
            other_paths=[p for p in self._paths if p not in (*launch.paths, *self._done_files)],
            is_coverage_judged=progress.is_judged,
            # One look at the cell's packages serves the whole job.
            pinned=None if self._ledger.attempts else self._pinned,
            gpu_libraries=gpu_library_files(job.cell),
        )
