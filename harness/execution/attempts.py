"""Launch a job's processes as often as it takes for every test to have a result."""

import time
from collections.abc import Callable, Sequence
from typing import Literal

from harness.agent.spec import AttemptSpec
from harness.execution.agent import Site, run_agent
from harness.execution.logs import JobLogs
from harness.execution.workload import Launch
from harness.plan import Job
from harness.results.journal import Event, Journal
from harness.results.ledger import Ledger
from harness.results.loaded import gpu_library_files
from harness.results.model import Attempt, Run
from harness.runtimes.protocol import Silent
from harness.text import count_of

_NO_START_ADVICE = (
    "Mend the failure that ended the launch. If there is none, check pytest's options."
)
_LIMIT_ADVICE = "Mend the failures before it, or raise the suite's `max_relaunches`."
_Kind = Literal["first", "relaunch", "retry"]


class Attempts:
    def __init__(
        self,
        job: Job,
        site: Site,
        workers: int | None,
        ledger: Ledger,
        logs: JobLogs,
        on_progress: Callable[[str], None],
    ) -> None:
        self._job, self._site, self._workers = job, site, workers
        self._ledger, self._logs, self._on_progress = ledger, logs, on_progress
        self._relaunches_left = job.suite.max_relaunches

    def run(self, launch: Launch) -> None:
        tests = self._run_to_the_end(launch, list(self._job.tests) or None, "first")
        for _ in range(self._job.suite.retries):
            if failed := self._ledger.worth_retrying(tests):
                self._run_to_the_end(launch, failed, "retry")

    def probe_if_no_test_did(self) -> None:
        """A command that is not Python, or that leaves by `os._exit`, tells us nothing."""
        if self._ledger.attempts and not self._ledger.loaded.is_complete:
            run_agent(self._site, "probe", self._spec(Launch("probe"), None, []), self._note_probe)

    def _run_to_the_end(self, launch: Launch, only: list[str] | None, kind: _Kind) -> list[str]:
        """Return the tests that were due."""
        due: dict[str, None] = dict.fromkeys([launch.title] if launch.script else [])
        done: set[str] = set()
        broken_files: list[str] = []
        while True:
            collected, runs = self._attempt(launch, only, broken_files, kind)
            due.update(dict.fromkeys(collected or ()))
            done.update(runs)
            remaining = [test for test in due if test not in done]
            has_failure = any(its_runs[0].is_failure for its_runs in runs.values())
            # A file that kills its importer is left out, so that the other files still run.
            suspects = list(runs) if collected is None else []
            killers = self._files_among(suspects, launch, broken_files)
            if not remaining and not killers:
                break
            if not (killers or runs.keys() & due.keys()):
                self._ledger.give_up_on(
                    remaining, "its launch ended before any test", _NO_START_ADVICE
                )
                break
            # Ranks that differ only in a skip need a fresh launch too, but that is no fault.
            self._relaunches_left -= has_failure
            if self._relaunches_left < 0:
                limit = count_of(self._job.suite.max_relaunches, "relaunch")
                self._ledger.give_up_on(
                    remaining, f"the job reached its limit of {limit}", _LIMIT_ADVICE
                )
                break
            broken_files += killers
            only = remaining or only
            kind = "retry" if kind == "retry" else "relaunch"
        return list(due)

    def _files_among(self, tests: Sequence[str], launch: Launch, known: Sequence[str]) -> list[str]:
        if launch.file or launch.script:
            return []
        files = [test for test in tests if test in self._site.files and test not in known]
        return files if set(launch.paths) - {*files, *known} else []

    def _attempt(
        self, launch: Launch, only: list[str] | None, ignored: Sequence[str], kind: _Kind
    ) -> tuple[list[str] | None, dict[str, list[Run]]]:
        """Return the collected tests, or None if no process got that far, and their runs."""
        number, began = len(self._ledger.attempts) + 1, time.monotonic()
        spec = self._spec(launch, only, ignored)
        journal = Journal(number, spec, launch.file)
        self._logs.begin_attempt(number, f"{launch.title} ({kind})")
        self._on_progress(f"starting {launch.title}")

        def on_event(event: Event) -> None:
            journal.feed(event)
            self._note_probe(event)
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
            attempt = Attempt(number, kind, launch.title, seconds, journal.halted_by)
            collected, runs = _collected(journal), journal.runs.by_test()
            self._ledger.record(attempt, collected, runs)
            self._ledger.deselected += journal.deselected
        return collected if journal.collected else None, runs

    def _note_probe(self, event: Event) -> None:
        if event["kind"] == "probe":
            self._ledger.loaded.add(event)

    def _spec(self, launch: Launch, only: list[str] | None, ignored: Sequence[str]) -> AttemptSpec:
        job, suite = self._job, self._job.suite
        arguments = [*suite.pytest_args, *(f"--ignore={file}" for file in ignored)]
        if job.keyword:
            arguments += ["-k", job.keyword]
        arguments += [f"./{path}" for path in launch.paths if path not in ignored]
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
            pytest_args=arguments,
            only=only,
            only_file=launch.file,
            gpu_libraries=gpu_library_files(job.cell),
        )


def _collected(journal: Journal) -> list[str]:
    return list(dict.fromkeys(test for tests in journal.collected.values() for test in tests))
