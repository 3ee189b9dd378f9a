"""What a job launches next, as a pure function of what its launches have shown.

A launch is an attempt that is yet to start. A target is one script, or the paths of one pytest run.

`next_launch` reads a schedule, and `advanced` gives the schedule after a launch. The targets run
one after another. Each gets a first round, and then a round for each retry or new measurement. A
round takes as many launches as it needs to give each of its tests a result.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.agent.shard import Shard
from harness.agent.spec import Isolation, file_of, lies_in
from harness.execution.rounds import (
    Kind,
    Progress,
    Round,
    beyond_replay,
    to_retry,
    with_measurements,
    with_retries,
)
from harness.plan.order import RunOrder
from harness.results.names import START_UP
from harness.results.parts import encloses
from harness.sources.workload import Target
from harness.util.text import count_of

_NO_START = (
    "its launch ended before any test",
    "Fix the failure that ended the launch. If there is none, check pytest's options.",
)
_NO_REPLAY = (
    "it has to pass behind the tests that it failed behind, and one of those now fails",
    "Fix the failure before it.",
)
_LIMIT_ADVICE = "Fix the failures before it, or raise the suite's `max_relaunches`."


@dataclass(frozen=True)
class Policy:
    """All that stays the same while a job runs."""

    retries: int = 0
    max_relaunches: int = 0
    exit_first: bool = False
    isolation: Isolation = "job"
    # Each --test.
    tests: tuple[str, ...] = ()
    shard: Shard | None = None
    # The files that are copied into the cell, and what each test file last took.
    files: Collection[str] = ()
    file_seconds: Mapping[str, float] = field(default_factory=dict)
    # Under --watch, the tests that failed last time.
    first: Sequence[str] = ()


@dataclass(frozen=True)
class Launch:
    target: Target
    kind: Kind
    # The only tests to run. None takes all that the target has.
    only: tuple[str, ...] | None
    # The files and folders that killed the process which imported them.
    fatal_imports: tuple[str, ...] = ()
    # The files that are not this launch's to choose from.
    done_files: tuple[str, ...] = ()
    # How many tests the earlier files had. Shards with no recorded times take tests in turn.
    dealt: int = 0
    # It is a retry without the earlier tests and the other files, or a replay of this order.
    is_alone: bool = False
    order: RunOrder | None = None


@dataclass(frozen=True)
class LaunchReport:
    """What one launch showed."""

    # The tests that it was to run. None if pytest never told.
    collected: tuple[str, ...] | None = None
    # All that it gave a result: tests, files that failed or skipped as a whole, and its exit.
    judged: tuple[str, ...] = ()
    has_failure: bool = False
    has_lost_a_node: bool = False
    # Of those: what is red now, what a retry could make good, and what needs another value.
    red: frozenset[str] = frozenset()
    retryable: frozenset[str] = frozenset()
    unsure: frozenset[str] = frozenset()
    # Those whose runs did not count, so that they need a replay.
    unproved: frozenset[str] = frozenset()
    # The order of each that is to run behind its earlier tests, if it runs again.
    orders: Mapping[str, RunOrder] = field(default_factory=dict)
    # If files are isolated: the file that it took, and the others that pytest found beside it.
    file: str | None = None
    deferred: tuple[str, ...] = ()
    # The tests that ask for another number of ranks, and those that were not selected.
    other_ranks: Mapping[str, int] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    # The files in which the ranks found different tests, so that none could start.
    disputed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Abandoned:
    tests: tuple[str, ...]
    why: str
    advice: str


@dataclass(frozen=True)
class Schedule:
    policy: Policy
    waiting: tuple[Target, ...]
    current: Progress | None = None
    done_files: tuple[str, ...] = ()
    relaunches: int = 0
    dealt: int = 0
    # The files that were not launched, since all their tests are other shards'.
    left_out: tuple[str, ...] = ()
    abandoned: tuple[Abandoned, ...] = ()
    # False once a target has ended without telling which tests it had.
    is_listed: bool = True
    # A test is red, and no retry is left for it.
    has_failed: bool = False


def schedule_of(
    policy: Policy, targets: Iterable[Target], settled: Collection[str] = ()
) -> Schedule:
    """`settled` are files and folders that are known to need no launch."""
    wanted = (target for target in targets if target.title not in settled)
    return _with_next_round(Schedule(policy, _in_order(policy, wanted), done_files=tuple(settled)))


def next_launch(schedule: Schedule) -> Launch | None:
    progress = schedule.current
    if not progress:
        return None
    current = progress.current_round
    done = (*schedule.done_files, *_shorter_files(schedule.policy, progress.target))
    return Launch(
        progress.target,
        current.kind,
        current.only,
        progress.fatal_imports,
        done,
        progress.dealt,
        current.is_alone,
        current.order,
    )


def advanced(schedule: Schedule, report: LaunchReport) -> Schedule:
    """Return the schedule after its next launch has given this report."""
    schedule = _with_collection(_with_verdicts(schedule, report), report)
    return _with_next_round(_with_rest_of_round(schedule, report))


def _progress(schedule: Schedule) -> Progress:
    assert schedule.current
    return schedule.current


def _with_verdicts(schedule: Schedule, report: LaunchReport) -> Schedule:
    progress = _progress(schedule)
    judged = set(report.judged)
    orders = {test: order for test, order in progress.orders.items() if test not in judged}
    in_vain = progress.in_vain.copy()
    for test in judged - report.unproved:
        del in_vain[test]
    progress = replace(
        progress,
        unproved=progress.unproved.difference(judged) | report.unproved,
        orders={**orders, **report.orders},
        in_vain=in_vain,
        due=tuple(dict.fromkeys([*progress.due, *(report.collected or ())])),
        red=progress.red.difference(report.judged) | report.red,
        retryable=progress.retryable.difference(report.judged) | report.retryable,
        unsure=progress.unsure.difference(report.judged) | report.unsure,
    )
    return replace(schedule, current=progress)


def _with_collection(schedule: Schedule, report: LaunchReport) -> Schedule:
    """Queue what a target's first collection has turned up."""
    progress = _progress(schedule)
    target = progress.target
    if progress.is_collected or report.collected is None:
        return schedule
    progress = replace(progress, is_collected=True)
    if target.ranks or target.script:
        return replace(schedule, current=progress)
    if report.file:
        progress = replace(progress, target=Target(report.file, target.paths, report.file))
    files = (Target(file, target.paths, file) for file in report.deferred)
    found_in = replace(target, fatal_imports=progress.fatal_imports)
    on_other_ranks = _on_other_ranks(schedule.policy, found_in, report.other_ranks)
    found = (*on_other_ranks, *_in_order(schedule.policy, files))
    count = len({*report.collected, *report.other_ranks, *report.left_out})
    return replace(
        schedule,
        current=progress,
        waiting=(*found, *schedule.waiting),
        dealt=schedule.dealt + count,
    )


def _with_rest_of_round(schedule: Schedule, report: LaunchReport) -> Schedule:
    """Go on with the round if it still owes results, and more can be had."""
    policy = schedule.policy
    current = _progress(schedule).current_round
    due = dict.fromkeys([*current.pending, *(report.collected or ())])
    done = current.done.union(report.judged)
    pending = tuple(test for test in due if test not in done)
    kind: Kind = "retry" if current.kind == "retry" else "relaunch"
    rest = replace(current, kind=kind, only=pending or current.only, pending=pending, done=done)
    if report.has_lost_a_node:
        return _with_round(schedule, rest)
    if report.collected is None:
        return _after_no_collection(schedule, report, rest)
    if not pending:
        return _with_round(schedule, None)
    if due.keys().isdisjoint(report.judged):
        return _abandoning(schedule, Abandoned(pending, *_NO_START))
    if policy.isolation == "test":
        # The next test has a launch of its own anyway.
        return _with_round(schedule, replace(rest, kind=current.kind))
    # With -x every failure ends its launch, and the first red one ends the job.
    return _relaunching(schedule, rest, is_counted=report.has_failure and not policy.exit_first)


def _after_no_collection(schedule: Schedule, report: LaunchReport, rest: Round) -> Schedule:
    """Leave out a file that killed its importer, so that the other files still run."""
    policy = schedule.policy
    progress = _progress(schedule)
    fatal_imports = _fatal_imports_among([*report.judged, *report.disputed], policy, progress)
    progress = replace(progress, fatal_imports=(*progress.fatal_imports, *fatal_imports))
    schedule = replace(
        schedule, current=progress, done_files=(*schedule.done_files, *fatal_imports)
    )
    if fatal_imports and set(progress.target.paths).difference(progress.fatal_imports):
        if policy.isolation == "job":
            return _relaunching(schedule, rest, is_counted=not policy.exit_first)
        # The next file has a launch of its own anyway.
        return _with_round(schedule, replace(rest, kind=progress.current_round.kind))
    # A launch that told nothing at all must not pass for one that had nothing to run.
    silent = () if report.judged else (progress.target.file or START_UP,)
    return _abandoning(schedule, Abandoned(rest.pending or silent, *_NO_START))


def _fatal_imports_among(failed: Iterable[str], policy: Policy, progress: Progress) -> list[str]:
    if progress.target.file:
        return []
    fatal_imports = []
    for name in failed:
        is_a_path = any(lies_in(file, name) for file in policy.files)
        if is_a_path and name not in progress.fatal_imports:
            fatal_imports.append(name)
    return fatal_imports


def _relaunching(schedule: Schedule, rest: Round, is_counted: bool) -> Schedule:
    limit = schedule.policy.max_relaunches
    if is_counted:
        schedule = replace(schedule, relaunches=schedule.relaunches + 1)
    if schedule.relaunches <= limit:
        return _with_round(schedule, rest)
    why = f"the job reached its limit of {count_of(limit, 'relaunch')}"
    return _abandoning(schedule, Abandoned(rest.pending or (START_UP,), why, _LIMIT_ADVICE))


def _abandoning(schedule: Schedule, abandoned: Abandoned) -> Schedule:
    return _with_round(replace(schedule, abandoned=(*schedule.abandoned, abandoned)), None)


def _with_round(schedule: Schedule, rest: Round | None) -> Schedule:
    """Put this in place of the round that is under way."""
    progress = _progress(schedule)
    if progress.again:
        return replace(schedule, current=replace(progress, again=rest))
    return replace(schedule, current=replace(progress, first=rest))


def _with_next_round(schedule: Schedule) -> Schedule:
    """Choose what comes next, unless a retry or a measurement is under way."""
    policy = schedule.policy
    progress = schedule.current
    if not progress:
        return _with_next_target(schedule)
    if progress.again or (progress.first and not policy.exit_first):
        return schedule
    if not progress.queued:
        schedule = _with_retries(schedule)
        progress = _progress(schedule)
    if not (progress.queued or progress.first):
        progress = with_measurements(progress)
    if progress.queued:
        progress = replace(progress, again=progress.queued[0], queued=progress.queued[1:])
        return replace(schedule, current=progress)
    if progress.first:
        return schedule
    done = schedule.done_files
    if progress.target.file:
        done += (progress.target.file,)
    is_listed = schedule.is_listed and progress.is_collected
    return _with_next_target(replace(schedule, current=None, done_files=done, is_listed=is_listed))


def _with_retries(schedule: Schedule) -> Schedule:
    """A test that no replay gets to keeps the result that it has."""
    progress = _progress(schedule)
    if hopeless := beyond_replay(progress):
        progress = replace(progress, unproved=progress.unproved.difference(hopeless))
        abandoned = (*schedule.abandoned, Abandoned(hopeless, *_NO_REPLAY))
        schedule = replace(schedule, abandoned=abandoned)
    failed = to_retry(progress, schedule.policy.retries)
    has_failed = schedule.has_failed or bool(progress.red.difference(failed, progress.unproved))
    return replace(schedule, current=with_retries(progress, failed), has_failed=has_failed)


def _with_next_target(schedule: Schedule) -> Schedule:
    policy = schedule.policy
    left_out = list(schedule.left_out)
    for index, target in enumerate(schedule.waiting):
        if target.file and not target.ranks:
            if target.file in schedule.done_files:
                continue
            if policy.shard and not policy.shard.has_share_of(target.file):
                left_out.append(target.file)
                continue
        tests = tuple(target.tests)
        first = Round("first", only=tests or policy.tests or None, pending=tests)
        progress = Progress(target, schedule.dealt, first, fatal_imports=target.fatal_imports)
        waiting = schedule.waiting[index + 1 :]
        return replace(schedule, current=progress, waiting=waiting, left_out=tuple(left_out))
    return replace(schedule, waiting=(), left_out=tuple(left_out))


def _in_order(policy: Policy, targets: Iterable[Target]) -> tuple[Target, ...]:
    """Put first what failed last time, and then the longest."""
    failed_files = [file_of(test) for test in policy.first]

    def place(target: Target) -> tuple[bool, float]:
        has_failed = any(lies_in(file, target.title) for file in failed_files)
        return not has_failed, -policy.file_seconds.get(target.file or "", 0)

    return tuple(sorted(targets, key=place))


def _shorter_files(policy: Policy, target: Target) -> list[str]:
    """Name the files that a folder's first launch is to defer, in favour of its longest."""
    if target.file or policy.first or policy.isolation == "job" or not target.paths:
        return []
    timed = (file for file in policy.file_seconds if file in policy.files)
    inside = (file for file in timed if encloses(target.paths[0], file))
    ours = [file for file in inside if not policy.shard or policy.shard.has_share_of(file)]
    return sorted(ours, key=policy.file_seconds.__getitem__)[:-1]


def _on_other_ranks(policy: Policy, found_in: Target, tests: Mapping[str, int]) -> list[Target]:
    """Group tests by the number of ranks that they ask for, and by file if files are isolated."""
    targets: dict[str, Target] = {}
    for test, ranks in tests.items():
        file = file_of(test)
        scope = found_in if policy.isolation == "job" else Target(file, [file], file)
        title = f"{scope.title} on {count_of(ranks, 'rank')}"
        target = replace(scope, title=title, tests=[], ranks=ranks)
        targets.setdefault(title, target).tests.append(test)
    return list(targets.values())
