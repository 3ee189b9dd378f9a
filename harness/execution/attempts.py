"""Launch a job's processes as often as it takes for every test to have a result."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.agent.protocol import Stamped, Started
from harness.agent.spec import AttemptSpec
from harness.execution.agent import PROBE, SUPERVISOR, Agent
from harness.execution.logs import JobLogs
from harness.pins.loaded import gpu_library_files
from harness.plan.jobs import Job
from harness.results.model import Attempt
from harness.results.names import START_UP
from harness.sources.workload import Target, Workload, files_asked_for
from harness.util.processes import Silent
from harness.util.text import count_of
from harness.verdicts.journal import Journal
from harness.verdicts.ledger import Ledger

_NO_START_ADVICE = (
    "Mend the failure that ended the launch. If there is none, check pytest's options."
)
_LIMIT_ADVICE = "Mend the failures before it, or raise the suite's `max_relaunches`."
_Kind = Literal["first", "relaunch", "retry"]


@dataclass
class _Progress:
    """How far one target has got, over all its attempts."""

    target: Target
    # The tests that it is to run, once pytest has collected them.
    due: dict[str, None] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    # The files and folders that killed the process which imported them.
    killers: list[str] = field(default_factory=list)
    # Under ranks, the files that pytest found beside this target's own.
    deferred: dict[str, None] = field(default_factory=dict)
    is_collected: bool = False
    # One attempt ran all its tests, and pytest had its say on them together.
    is_judged: bool = False


class Attempts:
    def __init__(
        self,
        job: Job,
        workload: Workload,
        agent: Agent,
        ledger: Ledger,
        logs: JobLogs,
        on_progress: Callable[[str], None],
    ) -> None:
        self._job, self._workload, self._agent = job, workload, agent
        self._ledger, self._logs, self._on_progress = ledger, logs, on_progress
        self._relaunches_left = job.suite.max_relaunches
        self._paths = [path for target in workload.targets for path in target.paths]
        self._done_files: list[str] = []
        self._workers: int | None = None
        self._pinned: list[str] | None = None

    def run(self, workers: int | None, pinned: list[str] | None) -> None:
        """Run every target. `AttemptSpec` describes the two arguments."""
        self._workers, self._pinned = workers, pinned
        waiting = deque(self._workload.targets)
        while waiting:
            progress = _Progress(waiting.popleft())
            if progress.target.file in self._done_files:
                continue
            self._run_with_retries(progress)
            target = progress.target
            if self._job.suite.ranks and target.paths == self._paths and len(self._paths) > 1:
                break
            self._done_files += [target.file] if target.file else []
            waiting.extendleft(Target(f, target.paths, f) for f in reversed(progress.deferred))
        environment = self._ledger.environment
        # A command that is not Python, or that leaves by `os._exit`, tells us nothing.
        if self._ledger.attempts and not environment.is_complete:
            spec = self._spec(_Progress(Target("probe")), None)
            self._agent.run(PROBE, spec, lambda stamped: environment.feed(stamped.event))

    def _run_with_retries(self, progress: _Progress) -> None:
        self._run_to_the_end(progress, list(self._job.tests) or None, "first")
        self._ledger.is_listed &= progress.is_collected or bool(progress.target.script)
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
            # Under ranks the next file has an attempt of its own anyway.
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
        target, files = progress.target, self._workload.files
        if target.file or target.script:
            return []
        killers = [
            name
            for name in failed
            if name not in progress.killers
            and (name in files or any(file.startswith(f"{name}/") for file in files))
        ]
        self._done_files += killers
        return killers if set(target.paths) - {*killers, *progress.killers} else []

    def _attempt(self, progress: _Progress, only: list[str] | None, kind: _Kind) -> Journal:
        number, title = len(self._ledger.attempts) + 1, progress.target.title
        spec, began = self._spec(progress, only), time.monotonic()
        journal = Journal(number, spec)
        self._logs.begin_attempt(number, f"{title} ({kind})")
        self._on_progress(f"starting {title}")

        def on_event(stamped: Stamped) -> None:
            journal.feed(stamped)
            self._ledger.environment.feed(event := stamped.event)
            self._logs.write(event)
            if isinstance(event, Started) and event.test:
                self._on_progress(event.test)

        try:
            ending = self._agent.run(SUPERVISOR, spec, on_event)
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
        target = progress.target
        collected = (
            [target.title]
            if target.script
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
            progress.target = Target(self._job.suite_name, self._paths)
        elif journal.file:
            progress.target = Target(journal.file, target.paths, journal.file)

    def _spec(self, progress: _Progress, only: list[str] | None) -> AttemptSpec:
        job, suite, target, killers = self._job, self._job.suite, progress.target, progress.killers
        return AttemptSpec(
            timeout=suite.timeout,
            startup_timeout=suite.startup_seconds,
            grace=suite.grace,
            ranks=suite.ranks,
            launcher=job.launcher,
            workers=self._workers and min(self._workers, len(only or ()) or self._workers),
            wrapper=suite.wrapper,
            services=[(service.command, service.port) for service in suite.services],
            script=target.script,
            script_name=target.title if target.script else None,
            pytest_args=[*suite.pytest_args, *(f"--ignore={name}" for name in killers)],
            paths=[path for path in target.paths if path not in killers],
            keyword=job.keyword,
            only=only,
            files=files_asked_for(job),
            only_file=target.file,
            done_files=self._done_files,
            suite_paths=self._paths,
            is_coverage_judged=progress.is_judged,
            # One look at the cell's packages serves the whole job.
            pinned=None if self._ledger.attempts else self._pinned,
            gpu_libraries=gpu_library_files(job.cell),
        )
