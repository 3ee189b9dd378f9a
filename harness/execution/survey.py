"""One launch that collects all of a suite's files, so that those with nothing to run get none."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from harness.agent import protocol
from harness.agent.spec import AttemptSpec, file_of, lies_in
from harness.execution.agent import AgentClient
from harness.execution.logs import JobLogs
from harness.execution.warm_starts import SpoiltAttempt
from harness.plan.jobs import Job
from harness.sources.workload import Target
from harness.util.processes import Silent

COLLECT_ONLY = "--collect-only"
_SELECTING_OPTIONS = ("-k", "-m", "--deselect")


def only_lists(job: Job) -> bool:
    return COLLECT_ONLY in job.pytest_args


def needs_survey(job: Job, targets: Collection[Target]) -> bool:
    if job.suite.command or job.suite.launches_for_each == "job":
        return False
    if len(targets) == 1 and all(target.file for target in targets):
        return False
    if job.shard and not job.shard.starts:
        # Shards that take tests in turn count them file by file, and must all count the same.
        return False
    has_filter = any(word.startswith(_SELECTING_OPTIONS) for word in job.pytest_options)
    return bool(job.keyword) or has_filter or only_lists(job)


@dataclass
class Survey:
    """What the launch has told. `take_survey` feeds it each event, and it is only read afterwards.

    It gives no verdict. A file that failed or skipped in it may only have disliked the company, so
    it gets its own launch.
    """

    # The selected tests and the others, as ordered sets.
    tests: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)
    # The files and folders that pytest came to, and those of which it cannot be believed.
    visited: set[str] = field(default_factory=set)
    doubtful: set[str] = field(default_factory=set)
    collectors: set[int] = field(default_factory=set)

    def feed(self, event: protocol.Event) -> None:
        match event:
            case protocol.Collecting():
                self.visited.add(event.test)
            case protocol.Collected():
                self.collectors.add(event.process_index)
                self.tests.update(dict.fromkeys([*event.tests, *event.other_ranks]))
                self.left_out.update(dict.fromkeys(event.left_out))
            case protocol.Failed() | protocol.SkippedFile():
                self.doubtful.add(file_of(event.test or "."))
            case protocol.Cold() if event.spoils_attempt:
                raise SpoiltAttempt

    def settled(self, runs_tests: bool) -> set[str]:
        """Name the files and folders that need no launch."""
        unsettled = set(self.doubtful)
        if runs_tests:
            unsettled.update(map(file_of, self.tests))
        return {name for name in self.visited if not _overlaps(name, unsettled)}


def take_survey(agent: AgentClient, logs: JobLogs, spec: AttemptSpec) -> Survey:
    """Return an empty survey unless every process got to the end of its collection."""
    survey = Survey()

    def on_event(stamped: protocol.Stamped) -> None:
        survey.feed(stamped.event)

    logs.write_quietly(None, "harness: collecting all files, to see which have tests to run")
    try:
        agent.run_attempt(spec, on_event)
    except (Silent, SpoiltAttempt):
        return Survey()
    if len(survey.collectors) < spec.test_processes:
        return Survey()
    return survey


def _overlaps(name: str, others: Iterable[str]) -> bool:
    return any(lies_in(name, other) or lies_in(other, name) for other in others)
