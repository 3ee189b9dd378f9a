"""What `run --failed` and `sweep --resume` have to run, and what they keep."""

from dataclasses import replace

from harness.agent.spec import is_selected
from harness.plan.order import RunOrder, by_test, joined
from harness.plan.request import RunRequest
from harness.results.metrics import Measurement
from harness.results.model import JobResult, Part, Results
from harness.results.names import selector_of
from harness.results.obligations import obligations_of
from harness.results.outcomes import Test
from harness.results.parts import (
    encloses,
    is_whole,
    lacks_shards,
    parts_of,
    same_setup,
    skips_all_of,
    with_splits_as_one,
)
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.judging import turned_red
from harness.verdicts.job.metrics import clears

# Each job's failed tests. It has none when the whole job has to run again.
Failures = dict[str, tuple[str, ...]]

_LOST_METRIC = "it was red in the last run, and no rank gave it now"
_SKIP_ADVICE = "A skip does not show that it is fixed. If the skip is meant, run without --failed."


def failed_jobs(results: Results) -> list[JobResult]:
    """Return the jobs that are to run again, each with all that earlier runs have left of it."""
    jobs = {job.name: job for job in results.earlier_jobs if job.parts or job.planned}
    for job in results.jobs:
        if job.name in jobs:
            job = _with_earlier_parts(jobs[job.name], job)
        jobs[job.name] = job
    # An old failure and an experimental cell's may leave a run green, but they did fail.
    terms = replace(results.terms, excuses_old_failures=False, excuses_experimental=False)
    standing = replace(results, jobs=tuple(jobs.values()), terms=terms)
    obligations = obligations_of(standing)
    unsettled = {obligation.job for obligation in obligations if not obligation.is_settled}
    return [job for job in jobs.values() if job.name in unsettled]


def failures_in(results: Results) -> Failures:
    return {job.name: _selectors(job) for job in failed_jobs(results)}


def failures_among(failures: Failures, selected: tuple[str, ...]) -> Failures:
    """Keep what these --test select. A job that has to run whole is narrowed by them anyway."""
    kept = {}
    for job, failed in failures.items():
        both = [name for name in failed if is_selected(name, selected)]
        both += [name for name in selected if is_selected(name, failed)]
        if both or not failed:
            kept[job] = tuple(dict.fromkeys(both))
    return kept


def orders_in(results: Results) -> dict[str, tuple[RunOrder, ...]]:
    """Return for each failed job the orders in which its failed tests have to pass."""
    return {job.name: _orders(job) for job in failed_jobs(results)}


def _orders(job: JobResult) -> tuple[RunOrder, ...]:
    failed = {test.id for test in job.tests if test.is_red}
    failed.update(metric.test for metric in job.metrics if metric.is_red or metric.awaits_judging)
    orders: dict[str, RunOrder] = {}
    for part in job.parts:
        orders.update(by_test(part.orders))
    causes = {test: order.failures[test] for test, order in orders.items() if test in failed}
    return joined(orders, causes)


def _selectors(job: JobResult) -> tuple[str, ...]:
    """Return each --test that reruns a job's failures, or none if that takes the whole job."""
    selectors = [selector_of(test.id) for test in job.tests if test.is_red]
    # A figure that was left for a report would keep the rerun from being green.
    selectors += [selector_of(metric.test) for metric in job.metrics if metric.awaits_judging]
    if job.status != "failed" or job.obstacle or None in selectors:
        return ()
    return tuple(dict.fromkeys(selector for selector in selectors if selector))


def _with_earlier_parts(earlier: JobResult, now: JobResult) -> JobResult:
    """Conclude a rerun together with what it set out to clear."""
    if now.status == "not-applicable" and not any(part.is_done for part in earlier.parts):
        # It never got as far as the build that shows what its floating pins rule out.
        return now
    parts = parts_of(now)
    planned = earlier.planned
    has_run_every_file = any(part.is_done and not part.selected for part in parts)
    if planned and (_selectors(earlier) or has_run_every_file):
        # The fix has changed what the plan would say of the job.
        planned = replace(planned, setup=None)
    both = replace(now, planned=planned, owes_all_shards=earlier.owes_all_shards)
    return conclude(both, parts_of(earlier) + parts)


def request_of(results: Results, job: str) -> RunRequest:
    """Return the options with which a job has to run again."""
    usual = results.earlier_request or results.request or RunRequest()
    return results.job_requests.get(job, usual)


def after_a_narrowed_run(now: Results, last: Results, earlier: list[JobResult]) -> Results:
    """Keep the `earlier` failures of `last` for `--failed`, unless their whole job has run now."""
    replaced = {job.name for job in now.jobs if job.ran and _has_run_whole(job)}
    kept = tuple(
        job for job in earlier if job.name not in replaced or _is_elsewhere(job, last, now)
    )
    failed_now = {job.name for job in now.jobs if job.status == "failed"}
    requests = {job.name: request_of(last, job.name) for job in kept if job.name not in failed_now}
    return replace(now, earlier_jobs=kept, job_requests=requests)


def _is_elsewhere(job: JobResult, last: Results, now: Results) -> bool:
    """With no harness.toml, a job's paths are those typed. Say whether they miss a failure."""
    paths = now.request.test_paths if now.request else ()
    failed = _selectors(job) or request_of(last, job.name).test_paths
    return bool(paths) and not all(is_selected(name, paths) for name in failed)


def _has_run_whole(job: JobResult) -> bool:
    return any(map(is_whole, with_splits_as_one(job.parts)))


def as_rerun(now: Results, earlier: list[JobResult], original: RunRequest) -> Results:
    """Mark a run as one of `--failed`, which set out to clear these jobs of `original`."""
    by_name = {job.name: job for job in earlier}
    # A job's reference cell runs again with it, though it did not fail.
    jobs = (
        _with_unproven_kept_red(job, by_name[job.name]) if job.name in by_name else job
        for job in now.jobs
    )
    now = replace(now, jobs=tuple(jobs))
    rerun = replace(
        now,
        earlier_failures={job.name: _selectors(job) for job in earlier},
        earlier_jobs=tuple(earlier),
        earlier_request=original,
    )
    failed_now = failures_in(now)
    not_repeated = []
    for job, selectors in failures_in(rerun).items():
        if job not in failed_now or set(selectors) != set(failed_now[job]):
            not_repeated.append(job)
    return replace(rerun, not_repeated=tuple(not_repeated))


def kept_result(earlier: JobResult, inputs: str) -> JobResult | None:
    """Return a job's earlier result, if its last part finished and had these same inputs."""
    parts = _with_content(earlier)
    if lacks_shards(earlier):
        return None
    if parts and parts[-1].is_done and parts[-1].inputs == inputs:
        return conclude(earlier, parts)
    return None


def resumed(earlier: JobResult, now: JobResult) -> JobResult:
    """Add a job's new part to its earlier ones, so that a narrower run clears no other failure."""
    parts = parts_of(now)
    if _replace_all(with_splits_as_one(parts) or parts, parts_of(earlier)):
        return now
    if earlier.status in ("passed", "known") and now.status != "unfinished":
        return now
    # Until the new part has anything to show, the earlier result may yet be kept.
    job = now if now.log or now.tests else earlier
    return conclude(job, _with_content(earlier) + parts)


def _replace_all(parts: list[Part], earlier: list[Part]) -> bool:
    """Say whether each part ran the whole job to its end, with the setup of all earlier parts."""
    for part in parts:
        if part.ending != "finished" or not is_whole(part):
            return False
        if not all(same_setup(part, old) for old in earlier):
            return False
    return True


def _with_content(job: JobResult) -> list[Part]:
    """Leave out the parts that show nothing. An empty shard shows that it has no tests."""
    return [
        part
        for part in parts_of(job)
        if part.tests or part.ending == "finished" or (part.shard and part.is_done)
    ]


def _with_unproven_kept_red(job: JobResult, earlier: JobResult) -> JobResult:
    """Keep red what ran again, but was skipped, or gave no figure that shows a fix."""
    if not job.ran:
        return job
    *other_parts, part = parts_of(job)
    metrics = {(metric.name, metric.test): metric for metric in part.metrics}
    for red in earlier.metrics:
        if not red.is_red:
            continue
        key = (red.name, red.test)
        if kept := _uncleared(red, job, metrics.get(key)):
            metrics[key] = kept
    tests = _with_skips_refused(part, earlier)
    changed = replace(part, tests=tests, metrics=tuple(metrics.values()))
    if changed == part:
        return job
    return conclude(job, [*other_parts, changed])


def _with_skips_refused(part: Part, earlier: JobResult) -> tuple[Test, ...]:
    """Fail each skip of a test that was red, or within a red file that now has only skips."""
    was_red = {test.id for test in earlier.tests if test.is_red}
    selectors = [selector_of(name) for name in was_red]
    skipped = [scope for scope in selectors if scope and skips_all_of(part, scope)]
    tests = []
    for test in part.tests or ():
        if test.verdict == "skipped" and (test.id in was_red or _is_within(skipped, test)):
            message = f"Failed in the last run, and was skipped now: {test.message}"
            test = turned_red(test, message, _SKIP_ADVICE)
        tests.append(test)
    return tuple(tests)


def _is_within(scopes: list[str], test: Test) -> bool:
    return any(encloses(scope, test.id) for scope in scopes)


def _uncleared(red: Measurement, job: JobResult, now: Measurement | None) -> Measurement | None:
    """Return what stands for a red measurement, if its rerun neither cleared nor replaced it."""
    if now:
        if now.is_red or clears(now, red):
            return None
        return replace(red, remark=f"{red.remark}. Its rerun could not be judged: {now.remark}")
    part = job.parts[-1]
    has_passed = any(
        test.id == red.test and test.verdict in ("passed", "flaky") for test in job.tests
    )
    has_rule = any(rule.name == red.name for rule in job.rules.metrics)
    # For a whole job or a script, `missing_metrics` reports it.
    if not (has_passed and has_rule) or is_whole(part) or job.rules.is_script:
        return None
    return Measurement(
        red.name,
        red.test,
        part.started,
        (),
        None,
        verdict="invalid",
        remark=_LOST_METRIC,
        is_lost=True,
    )
