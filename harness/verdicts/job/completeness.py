"""What a job's parts, all together, lack of its shards or of its plan."""

from collections.abc import Sequence

from harness.results import names
from harness.results.model import JobResult, Part, Planned
from harness.results.outcomes import Test
from harness.results.parts import cover, left_out_of_all, same_setup, with_splits_as_one
from harness.results.setup import UNKNOWN_TO_A_PLAN, differences
from harness.verdicts.job.judging import error_test, first_and_count
from harness.verdicts.job.shards import missing_shards

_NO_RESULTS_ADVICE = "Its step was lost, timed out or never started. Look at that step."
_PART_ADVICE = "Add the run that has the rest, or give `report` the same -k or --test as the runs."
_SETUP_ADVICE = (
    "Run the job again. Or call `report` in a checkout of the commit that ran, with the same "
    "--ranks, --nodes and --env."
)
_DIVIDED_ADVICE = "Run all of them with the same options."


def missing_from(job: JobResult, parts: Sequence[Part]) -> list[Test]:
    """Return the one result that says what is missing, if anything is."""
    missing = missing_shards(parts) if job.owes_all_shards else None
    if job.planned and not missing:
        missing = _missing_of_plan(job.planned, parts)
    return [missing] if missing else []


def _missing_of_plan(planned: Planned, parts: Sequence[Part]) -> Test | None:
    if not parts:
        message = "The job is in the plan, but left no results"
        return planned.conflict or error_test(names.MISSING, message, _NO_RESULTS_ADVICE)
    done = with_splits_as_one([part for part in parts if part.is_done])
    # A part whose selection is unknown, such as a JUnit file, may have had every test.
    if not done or any(part.selected is None for part in done):
        return None
    asked = Part(0, "finished", keyword=planned.keyword, selected=planned.selected)
    like_the_plan = [part for part in done if not _differences_from_plan(planned, part)]
    others = [part for part in done if part not in like_the_plan]
    # A pass on another commit may have cleared a failure that the plan's commit still has.
    like_the_plan = [part for part in like_the_plan if not _is_overruled(part, others)]
    if _cover_with_one_setup(like_the_plan, asked):
        return None
    return _explain_gap(planned, done, asked)


def _explain_gap(planned: Planned, done: Sequence[Part], asked: Part) -> Test:
    """Say why the finished parts do not cover what the plan asked for."""
    differing = []
    for part in done:
        differing += _differences_from_plan(planned, part)
    if differing:
        listed = ", ".join(dict.fromkeys(differing))
        message = f"The job ran, but it differs from the plan in: {listed}"
        return error_test(names.MISSING, message, _SETUP_ADVICE)
    if cover(done, asked):
        message = "The job is in the plan, but its tests were divided between different setups"
        return error_test(names.MISSING, message, _DIVIDED_ADVICE)
    left_out = left_out_of_all(done) or ["some of its tests"]
    message = f"The job is in the plan, but no run had {first_and_count(left_out)}"
    return error_test(names.MISSING, message, _PART_ADVICE)


def _differences_from_plan(planned: Planned, part: Part) -> list[str]:
    if planned.setup is None:
        return []
    ignoring = list(UNKNOWN_TO_A_PLAN)
    if "sources" in part.setup.get("options", {}):
        # Tests from a --source are not those that the plan's machine has.
        ignoring += ["code", "tracked code"]
    elif "tracked code" in planned.setup and "tracked code" in part.setup:
        # A step may have made Python files of its own.
        ignoring += ["code"]
    return differences(planned.setup, part.setup, ignoring)


def _is_overruled(part: Part, others: Sequence[Part]) -> bool:
    """Say whether a later part, unlike the plan, may have cleared a failure of this one."""
    has_red_test = any(test.is_red for test in part.tests or ())
    has_bad_metric = any(metric.is_red or metric.awaits_judging for metric in part.metrics)
    if not (has_red_test or has_bad_metric):
        return False
    return any(other.started > part.started and same_setup(part, other) for other in others)


def _cover_with_one_setup(parts: Sequence[Part], asked: Part) -> bool:
    for part in parts:
        alike = [other for other in parts if same_setup(part, other)]
        if cover(alike, asked):
            return True
    return False
