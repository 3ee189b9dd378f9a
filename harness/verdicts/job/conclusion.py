"""A job's verdict from its parts. Live runs, merges, --failed and --resume all come here."""

from collections.abc import Sequence
from dataclasses import replace

from harness.plan.request import hide_tests
from harness.results import names
from harness.results.model import Check, JobResult, Part, Status
from harness.results.outcomes import Test
from harness.results.parts import (
    are_siblings,
    by_setup,
    cover,
    is_whole,
    lacks_earlier_tests,
    make_a_whole,
    repeats,
    same_setup,
    skips_all_of,
    standing_splits,
    with_splits_as_one,
)
from harness.results.setup import CHANGED_BY_A_MOVE, differences
from harness.util.masking import is_masked
from harness.verdicts.job.completeness import missing_from
from harness.verdicts.job.metrics import metric_failures, missing_metrics, standing_measurements
from harness.verdicts.job.rules import (
    apply_to_test,
    excess_skips,
    require_a_test,
    unmet_job_expectations,
)
from harness.verdicts.job.shards import failures_of_all_shards
from harness.verdicts.job.verification import Verification

# These are about all of a part's tests together, so several smaller parts do not repeat them.
_OF_ALL_TESTS_TOGETHER = (
    names.EXIT,
    names.SKIPS,
    names.EXPECTED_FAILURE,
    names.COVERAGE,
    names.OUTPUT,
)


def conclude(job: JobResult, parts: Sequence[Part]) -> JobResult:
    """Return the job with its status and tests, whatever the order of the parts.

    A failure stands until a later part has run the same thing, and so does a part that did not
    finish. Rules about the whole job are then applied to the tests that stand.
    """
    parts = _in_order(parts)
    if not (parts or job.planned):
        return job
    job = replace(job, metrics=standing_measurements(parts, job.rules))
    tests = _standing_tests(parts)
    tests = _with_metric_failures(job, parts, tests)
    verification = _verification(job, parts)
    tests = verification.applied_to(tests)
    undone = _standing_undone_part(parts)
    if not undone or (undone.ending == "not-run" and job.owes_all_shards):
        tests += missing_from(job, parts)
    status = _status_without_tests(parts, tests, undone)
    reason = None
    if status is None:
        tests += _whole_job_failures(job, parts, tests, verification.awaits_reference)
        status = _status_of_tests(tests)
    elif undone:
        reason = undone.reason
    concluded = replace(
        job,
        status=status,
        reason=reason,
        obstacle=undone.obstacle if undone else None,
        inputs=parts[-1].inputs if parts else None,
        checks=(*_last_checks(parts), *verification.checks),
        tests=tuple(tests),
    )
    # Its tests are the job's, and need not be stored twice, unless a comparison may change them.
    if len(parts) == 1 and not (parts[0].comparisons and status != "passed"):
        parts = [replace(parts[0], tests=None)]
    return replace(concluded, parts=tuple(parts))


def _status_without_tests(
    parts: Sequence[Part], tests: Sequence[Test], undone: Part | None
) -> Status | None:
    """Return the status of a job that did not finish, did not run, or had no test to run."""
    has_red = any(test.is_red for test in tests)
    if undone and undone.ending in ("infrastructure", "unfinished"):
        return undone.ending
    if has_red:
        return None
    if undone:
        return "not-run"
    is_empty = all(part.ending == "deselected" for part in parts if part.is_done)
    if is_empty and not _has_every_shard(parts):
        return "deselected"
    return None


def _last_checks(parts: Sequence[Part]) -> tuple[Check, ...]:
    finished = [part for part in parts if part.ending == "finished"]
    if not finished:
        return ()
    last = finished[-1]
    for split in standing_splits(parts):
        if last in split.parts:
            return split.checks
    return last.checks


def _status_of_tests(tests: Sequence[Test]) -> Status:
    if any(test.is_red for test in tests):
        return "failed"
    if any(test.verdict == "known" for test in tests):
        return "known"
    return "passed"


def _has_every_shard(parts: Sequence[Part]) -> bool:
    """Say whether shards, with no selection, make up the whole job."""
    splits = standing_splits(parts)
    return any(split.is_complete and is_whole(split.as_one_part()) for split in splits)


def _in_order(parts: Sequence[Part]) -> list[Part]:
    """Sort parts by time, each once. One may be in its own folder and in a merged report too."""
    ordered: list[Part] = []
    for part in sorted(parts, key=lambda part: (part.started, part.ending, part.finished)):
        if part not in ordered:
            ordered.append(part)
    return ordered


def _standing_tests(parts: Sequence[Part]) -> list[Test]:
    """Return each test's result that no later part has replaced. A red one goes before others."""
    indexed = [(part, _tests_by_id(part)) for part in parts]
    # In the order in which the tests first appear.
    standing: dict[str, Test | None] = {}
    for part in parts:
        later = [
            (other, tests)
            for other, tests in indexed
            if other.started > part.started and not are_siblings(other, part)
        ]
        later_parts = [other for other, _ in later]
        collected = set(part.collected)
        for test in part.tests or ():
            if part.verify and names.is_check(test.id):
                # It is worked out afresh, since another job may have changed it.
                continue
            # Tests whose ids differ only in a secret have one id here, so that id proves nothing.
            if test.id in collected and not (test.is_red and is_masked(test.id)):
                is_replaced = any(_reran(test, part, other, tests) for other, tests in later)
            else:
                is_replaced = _is_cleared(test, part, later_parts)
            held = standing.setdefault(test.id, None)
            if not is_replaced and (held is None or test.is_red or not held.is_red):
                standing[test.id] = test
    return [test for test in standing.values() if test]


def _tests_by_id(part: Part) -> dict[str, Test]:
    return {test.id: test for test in part.tests or ()}


def _reran(test: Test, part: Part, later: Part, later_tests: dict[str, Test]) -> bool:
    """Say whether a later part has replaced the result of a collected test."""
    again = later_tests.get(test.id)
    if again is None:
        # A script that has run tests has no result of its own unless it failed outside them.
        return names.has_tests(test.id, later_tests) and _is_cleared(test, part, [later])
    if not test.is_red:
        return True
    # A skip is no run, and neither is a result that the harness gave to a test it never reached.
    has_run = again.verdict != "skipped" and (bool(again.runs) or not again.is_red)
    return has_run and same_setup(part, later) and (again.is_red or _is_proof(later, test, part))


def _is_proof(later: Part, test: Test, part: Part) -> bool:
    """Say whether a later pass shows a fix, though the test may have needed its earlier tests.

    A pass without them does so only after a change, and if it is not known to pass alone.
    """
    if test.id in later.replayed or not lacks_earlier_tests(later, part, test):
        return True
    return not test.passes_alone and bool(differences(part.setup, later.setup, ["selection"]))


def _is_cleared(test: Test, part: Part, later: Sequence[Part]) -> bool:
    """Say whether later parts replace a result that stands for a file, a build or the like."""
    scope = names.selector_of(test.id)
    reruns = [other for other in later if other.ending == "finished" and same_setup(part, other)]
    if test.is_red and scope:
        reruns = [rerun for rerun in reruns if not skips_all_of(rerun, scope)]
    for rerun in reruns:
        has_that_id = any(other.id == test.id for other in rerun.tests or ())
        if has_that_id and repeats(rerun, part, scope):
            return True
    reruns = [rerun for rerun in reruns if _got_to_its_tests(rerun)]
    if not test.id.endswith(_OF_ALL_TESTS_TOGETHER):
        return cover(reruns, part, scope)
    return any(_reached_its_exit(rerun) and _covers_alone(rerun, part, scope) for rerun in reruns)


def _covers_alone(later: Part, part: Part, scope: str | None) -> bool:
    if later.selected is None:
        # Its selection is unknown, so go by the tests that it ran.
        return bool(part.collected) and set(part.collected) <= set(later.finished)
    return cover([later], part, scope)


def _got_to_its_tests(part: Part) -> bool:
    return part.is_listed or bool(part.finished)


def _reached_its_exit(part: Part) -> bool:
    """Say whether its processes got to exit. Those that a failure cut short did not."""
    return not (part.halted and any(test.is_red for test in part.tests or ()))


def _standing_undone_part(parts: Sequence[Part]) -> Part | None:
    """Find the part that did not finish or did not run, and that no others make up for."""
    finished = [part for part in parts if part.ending == "finished" or _is_an_empty_shard(part)]
    undone = [part for part in parts if not part.is_done]
    for part in sorted(undone, key=_gravest_first):
        others = [other for other in finished if _may_make_up_for(other, part)]
        if others and part.ending == "not-run" and part.selected is None:
            # What it was asked for is unknown, so any run makes up for it.
            continue
        if not cover(others, part):
            return part
    return None


def _gravest_first(part: Part) -> tuple[bool, bool, float]:
    is_waivable = part.obstacle in ("hardware", "optional-source")
    return part.ending == "not-run", is_waivable, -part.started


def _may_make_up_for(other: Part, part: Part) -> bool:
    if are_siblings(other, part) or differences(other.setup, part.setup, CHANGED_BY_A_MOVE):
        return False
    # If a machine could not run the job, a run elsewhere counts, even an earlier one.
    could_not = part.obstacle in ("hardware", "optional-source", "machine")
    return could_not or other.started > part.started


def _is_an_empty_shard(part: Part) -> bool:
    return part.ending == "deselected" and bool(part.shard)


def _with_metric_failures(job: JobResult, parts: Sequence[Part], tests: list[Test]) -> list[Test]:
    """Work these out afresh, since a later part or the history may have changed them."""
    if not (job.metrics or job.rules.metrics):
        return tests
    found = {test.id: test for test in metric_failures(job)}
    for group in by_setup(parts):
        group_tests = _without_metrics(_standing_tests(group))
        for test in missing_metrics(job.rules, group, group_tests, _ran_every_test(group)):
            if not (test.id in found and found[test.id].is_red):
                found[test.id] = test
    return _without_metrics(tests) + [apply_to_test(job.rules, test) for test in found.values()]


def _verification(job: JobResult, parts: Sequence[Part]) -> Verification:
    """Each setup owes its own checks, so a run without --verify clears none."""
    verification = Verification()
    if any(part.verify for part in parts):
        for group in by_setup(parts):
            verification.add(job, group, _standing_tests(group), _ran_every_test(group))
    return verification


def _without_metrics(tests: Sequence[Test]) -> list[Test]:
    return [test for test in tests if not names.is_metric(test.id)]


def _ran_every_test(parts: Sequence[Part]) -> bool:
    finished = [part for part in parts if part.ending == "finished"]
    has_all_shards = all(split.is_complete for split in standing_splits(parts))
    if not has_all_shards:
        return False
    has_left_out_nothing = any(map(_has_left_out_nothing, with_splits_as_one(parts)))
    return has_left_out_nothing or _has_every_shard(parts) or make_a_whole(finished)


def _has_left_out_nothing(part: Part) -> bool:
    """An option for pytest excuses a missing result only if it did leave out a test."""
    return part.is_listed and not (part.left_out or hide_tests(part.pytest_options))


def _whole_job_failures(
    job: JobResult, parts: Sequence[Part], tests: Sequence[Test], awaits_reference: bool
) -> list[Test]:
    """Apply the rules about all of a job's tests together. Return only results that it lacks."""
    present = {test.id for test in tests}
    found = excess_skips(job.rules, tests)
    splits = list(standing_splits(parts))
    if all(split.is_complete for split in splits):
        for split in splits:
            found += failures_of_all_shards(split)
        found += require_a_test([*tests, *found])
    found = [apply_to_test(job.rules, test) for test in found if test.id not in present]
    is_whole_job = _ran_every_test(parts) and not awaits_reference
    unmet = unmet_job_expectations(job.rules, [*tests, *found], is_whole_job)
    return found + [test for test in unmet if test.id not in present]
