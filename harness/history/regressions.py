"""Compare a run with the history: its regressions, fixes, flaky tests and metrics."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from harness.history.comparison import RED, kind_of_change
from harness.history.database import Entry, History, causes_of, opened
from harness.history.environment import differences_between, environment_of, had_the_options_of
from harness.results.metrics import RED_VERDICTS, JobTrends, Measurement, Trend
from harness.results.model import CellResult, Change, JobResult, News, Results
from harness.results.names import has_tests, is_metric, is_synthetic, metric_of, script_of
from harness.results.outcomes import Test
from harness.results.parts import is_whole, parts_of, with_splits_as_one
from harness.verdicts.job.baselines import Point, judged
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.judging import faults_in
from harness.verdicts.job.metrics import clears, measurements_of_each_setup

_FATAL_CATEGORIES = ("crash", "stall", "out-of-memory")
_FLAKY_WINDOW = 30

_PLOTTED_RUNS = 120
_KINDS_ON_PLOTS = ("pin ", "variable ", "suite variable ", "package ", "--package ", "loaded ")
_MAX_LABEL_LENGTH = 400


def with_regressions(results: Results, path: Path) -> Results:
    """Record the run, and add what it changes."""
    with opened(path) as history:
        judged = [_judge_metrics(history, job) for job in results.jobs]
        results = replace(results, jobs=tuple(job for job, _ in judged))
        history.record(results)
        trends = {}
        for job, job_trends in judged:
            if job_trends:
                trends[job.name] = _with_pin_changes(history, job, job_trends)
        cells = {cell.name: cell for cell in results.cells}
        changes: list[Change] = []
        differences = {}
        for job in results.jobs:
            if not job.ran:
                continue
            past = history.entries(job.cell, job.suite, before=_first_start(job, results))
            found = [*_failures_and_fixes(history, job, past), *_flaky(history, job, past)]
            changes += found
            new_failures = [change.test for change in found if change.kind == "new"]
            if green := _run_to_compare_with(history, job, past, new_failures):
                now = environment_of(job, cells.get(job.cell) or CellResult(job.cell))
                differences[job.name] = differences_between(history.environment(green), now)
    return replace(results, news=News(tuple(changes), differences, trends))


def _first_start(job: JobResult, results: Results) -> float:
    """A job's own parts may have been recorded by themselves. They are not its past."""
    if job.reused_from and job.reused_at:
        return job.reused_at
    starts = [part.started for part in job.parts if part.started]
    starts.append(job.started or results.started)
    return min(starts)


def _run_to_compare_with(
    history: History, job: JobResult, past: Sequence[Entry], new_failures: Sequence[str]
) -> Entry | None:
    """Find the run from before the job's new failures and red metrics, if it has any."""
    if not new_failures:
        return _last_good_run(job, past)
    if all(map(is_metric, new_failures)):
        return _last_good_run(job, past) or _last_green(history, past, new_failures)
    return _last_green(history, past, new_failures) or _last_good_run(job, past)


def _failures_and_fixes(
    history: History, job: JobResult, past: Sequence[Entry]
) -> Iterator[Change]:
    now = {test.id: test.verdict for test in job.tests}
    if past:
        for test in _cleared_faults(job, history.verdicts(past[0])):
            now.setdefault(test, "passed")
    streaks = _red_streaks(history, job, past, {test for test in now if now[test] != "skipped"})
    failures = {test.id: test for test in job.tests if test.is_red}
    for test, verdict in now.items():
        streak = streaks.get(test, [])
        before = "failed" if streak else None
        kind = kind_of_change(before, verdict)
        earlier_cause = None
        if kind == "still":
            earlier_cause = _other_cause(history, streak[0], failures[test])
        if kind == "new" or earlier_cause:
            yield Change("new", job.cell, job.suite, test, earlier_cause=earlier_cause)
        elif kind in ("still", "fixed"):
            yield Change(kind, job.cell, job.suite, test, since=streak[-1].started)


def _cleared_faults(job: JobResult, earlier_tests: Iterable[str]) -> list[str]:
    """List the earlier results, such as (exit), that count as passed if this job lacks them."""
    parts = with_splits_as_one(parts_of(job))
    if not parts or not all(part.selected is None or is_whole(part) for part in parts):
        return []
    # A value that could not be judged fixes nothing.
    unjudged = {
        metric_of(measurement.name, measurement.test)
        for measurement in job.metrics
        if measurement.verdict in ("unjudged", "suspect")
    }
    scripts = {script_of(test.id) for test in job.tests if job.rules.is_script}
    faults = [test for test in earlier_tests if is_synthetic(test) or test in scripts]
    return [test for test in faults if test not in unjudged]


def _red_streaks(
    history: History, job: JobResult, past: Sequence[Entry], tests: set[str]
) -> dict[str, list[Entry]]:
    """Follow each test back while it was red. A night without it does not end its streak."""
    streaks: dict[str, list[Entry]] = {}
    collected: set[str] = set()
    for part in job.parts:
        collected.update(part.collected)
    for entry in past:
        if not tests:
            break
        verdicts = history.verdicts(entry)
        for test in list(tests):
            # A result that is no collected test, such as a file's, is there only while it fails.
            has_passed = job.rules.is_script and has_tests(test, verdicts)
            if_absent = "skipped" if test in collected and not has_passed else "passed"
            verdict = verdicts.get(test, if_absent)
            if verdict not in (*RED, "skipped"):
                tests.remove(test)
            # A failure on four ranks does not make one on two an old one.
            elif verdict in RED and had_the_options_of(history.environment(entry), job):
                streaks.setdefault(test, []).append(entry)
    return streaks


def _other_cause(history: History, last: Entry, test: Test) -> str | None:
    """Return what a test failed of last time, if it now has a cause that it did not have then."""
    earlier = history.causes(last, test.id)
    if earlier is not None:
        return None if set(causes_of(test)) <= set(earlier) else earlier[0]
    # With only the verdict to go by, give an ordinary failure the benefit of the doubt.
    is_ordinary = not any(
        cause and cause.category in _FATAL_CATEGORIES for _, cause in faults_in(test)
    )
    is_alike = is_ordinary and history.verdicts(last)[test.id] == test.verdict
    return None if is_alike else "a cause that was not recorded"


def _flaky(history: History, job: JobResult, past: Sequence[Entry]) -> Iterator[Change]:
    tonight = {test.id: str(test.verdict) for test in job.tests}
    nights = [tonight] + [history.verdicts(entry) for entry in past[: _FLAKY_WINDOW - 1]]
    flaky: set[str] = set()
    for night in nights:
        flaky.update(test for test, verdict in night.items() if verdict == "flaky")
    for test in sorted(flaky & tonight.keys()):
        seen = [night[test] for night in nights if night.get(test, "skipped") != "skipped"]
        flaky_runs = seen.count("flaky")
        yield Change("flaky", job.cell, job.suite, test, flaky_runs=flaky_runs, runs=len(seen))


def _last_green(history: History, past: Sequence[Entry], tests: Sequence[str]) -> Entry | None:
    """Find the last run in which one of these tests passed, or else the last with no failure."""
    for entry in past:
        verdicts = history.verdicts(entry)
        if any(verdicts.get(test) in ("passed", "flaky") for test in tests):
            return entry
    for entry in past:
        if set(history.verdicts(entry).values()).isdisjoint(RED):
            return entry
    return None


def _judge_metrics(history: History, job: JobResult) -> tuple[JobResult, list[Trend]]:
    """Judge a job's measurements by the runs before them, which its own run may have lacked."""
    if not job.metrics:
        return job, []
    rules = {rule.name: rule for rule in job.rules.metrics}
    trends = {}
    standing = measurements_of_each_setup(parts_of(job), job.rules)

    def judge(before: Measurement) -> Measurement:
        if before.name not in rules or before not in standing or before.value is None:
            return before
        past = history.points(job.cell, job.suite, before)
        now = judged(before, rules[before.name], past, is_final=True)
        # This history may know less than the one that the job ran with.
        if before.is_red and not (now.is_red or clears(now, before)):
            now = before
        latest = Point(before.measured, before.value, now.verdict)
        trends[now] = _trend(before, [*past, latest][-_PLOTTED_RUNS:])
        return now

    parts = [replace(part, metrics=tuple(map(judge, part.metrics))) for part in parts_of(job)]
    concluded = conclude(job, parts)
    plotted = [trends[measurement] for measurement in concluded.metrics if measurement in trends]
    return concluded, plotted


def _trend(measurement: Measurement, points: Sequence[Point]) -> Trend:
    times, values, verdicts = zip(*points, strict=True)
    red = tuple(index for index, verdict in enumerate(verdicts) if verdict in RED_VERDICTS)
    return Trend(measurement.name, measurement.test, tuple(map(int, times)), values, red)


def _with_pin_changes(history: History, job: JobResult, trends: Sequence[Trend]) -> JobTrends:
    start = min(trend.times[0] for trend in trends)
    last_measured = max(measurement.measured for measurement in job.metrics)
    end = max(job.started or 0, last_measured) + 1
    changes = {}
    for after, before in pairwise(history.entries(job.cell, job.suite, end)):
        if before.started < start:
            break
        if after.environment_id == before.environment_id:
            continue
        if text := _describe_changes(history, before, after):
            changes[int(after.started)] = text
    return JobTrends(tuple(trends), changes)


def _describe_changes(history: History, before: Entry, after: Entry) -> str:
    differences = differences_between(history.environment(before), history.environment(after))
    changes = []
    for kind in _KINDS_ON_PLOTS:
        for name, (old, new) in differences.items():
            if name.startswith(kind):
                changes.append(f"{name}: {old or 'none'} -> {new or 'none'}")
    text = "; ".join(changes)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH]}..."


def _last_good_run(job: JobResult, past: Sequence[Entry]) -> Entry | None:
    """Find the latest run in which every metric that is now red was still good."""
    red = [measurement for measurement in job.metrics if measurement.is_red]
    times = [measurement.last_good for measurement in red if measurement.last_good is not None]
    if not times:
        return None
    # A job of several parts is recorded at the start of its last, which may be after that time.
    for entry in reversed(past):
        if entry.started >= min(times):
            return entry
    return None
