"""The rules that one shard cannot apply by itself, and the join of the shards' other results."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.results import names
from harness.results.model import Artifact, Attempt, Coverage, JobResult, Part, Summary
from harness.results.outcomes import Test
from harness.results.parts import Split, is_narrowed, standing_splits
from harness.verdicts.job.coverage import coverage_failure, coverage_of_shards, floor_of_shards
from harness.verdicts.job.judging import error_test, first_and_count
from harness.verdicts.job.rules import output_failures

_ABSENT_ADVICE = (
    "Look at that shard's step, and give `report` the folders of all shards. They fit together "
    "only if they had the same options, and the same history or --split."
)
_CODE_ADVICE = "Run all the shards from one commit."
_DROPPED_ADVICE = (
    "The shards collected different tests. Give each test an id that is the same in every run, "
    "and every shard the same cell."
)


def missing_shards(parts: Sequence[Part]) -> Test | None:
    """Return the error of the first split whose shards do not add up to the job."""
    for split in standing_splits(parts):
        if all(part.ending == "not-run" for part in split.parts):
            continue
        if split.absent:
            return error_test(names.MISSING, split.describe_absent(), _ABSENT_ADVICE)
        if split.differences:
            message = f"The shards ran different code, pins or settings: {split.differences[0]}"
            return error_test(names.MISSING, message, _CODE_ADVICE)
    return None


def failures_of_all_shards(split: Split) -> Iterator[Test]:
    """Apply the rules about the whole job to a complete split."""
    if dropped := split.dropped_tests():
        yield error_test(names.SHARDS, f"No shard ran {first_and_count(dropped)}", _DROPPED_ADVICE)
    if not any(part.finished for part in split.parts):
        return
    has_selection = is_narrowed(split.parts[-1])
    yield from output_failures(split.checks, has_selection)
    covered = coverage_of_shards(split.records)
    floor = floor_of_shards(split.records)
    if failure := coverage_failure(covered, floor, "", has_selection):
        yield failure


def with_all_shards(merged: JobResult, jobs: Sequence[JobResult]) -> JobResult:
    """Give a merged job the times, attempts and files of each shard that stands."""
    splits = list(standing_splits(merged.parts))
    if not splits:
        return merged
    shards = _jobs_with_shards(splits[-1], jobs)
    attempts: list[Attempt] = []
    summaries: list[Summary] = []
    node_notices: list[str] = []
    for job in shards:
        attempts += job.attempts
        summaries += job.summaries
        node_notices += job.node_notices
    merged = _with_artifacts(merged, shards)
    merged = _with_left_behind(merged, shards)
    return replace(
        merged,
        started=min((job.started for job in shards if job.started), default=None),
        seconds=max(job.seconds for job in shards),
        attempts=tuple(attempts),
        summaries=tuple(dict.fromkeys(summaries)),
        node_notices=tuple(dict.fromkeys(node_notices)),
        coverage=_coverage(splits[-1], shards),
    )


def _jobs_with_shards(split: Split, jobs: Sequence[JobResult]) -> list[JobResult]:
    """Choose results that hold the split's shards, so that no shard is counted twice."""
    wanted = _shards_in(split.parts)
    chosen = []
    # A report that was merged earlier holds several shards, and may lie beside their own folders.
    for job in sorted(jobs, key=lambda job: -len(job.parts)):
        if held := wanted & _shards_in(job.parts):
            wanted -= held
            chosen.append(job)
    return chosen


def _shards_in(parts: Sequence[Part]) -> set[tuple[float, int]]:
    return {(part.started, part.shard.index) for part in parts if part.shard}


def _coverage(split: Split, shards: Sequence[JobResult]) -> Coverage | None:
    covered = coverage_of_shards(split.records)
    if not covered:
        return None
    reports: list[str] = []
    for job in shards:
        if job.coverage:
            reports += job.coverage.files
    return Coverage(covered.percent, covered.shown, of_shards=tuple(reports))


def _with_artifacts(merged: JobResult, shards: Sequence[JobResult]) -> JobResult:
    """Name the artifacts from the folder that holds those of every shard."""
    folders = [(job.artifacts_folder, job.artifacts) for job in shards if job.artifacts_folder]
    if not folders:
        return replace(merged, artifacts_folder=None, artifacts=())
    shared = os.path.commonpath([folder for folder, _ in folders])
    renamed: list[Artifact] = []
    for folder, artifacts in folders:
        below = folder.removeprefix(shared).lstrip("/")
        for artifact in artifacts:
            renamed.append(replace(artifact, name=os.path.join(below, artifact.name)))
    return replace(merged, artifacts_folder=shared or ".", artifacts=tuple(renamed))


def _with_left_behind(merged: JobResult, shards: Sequence[JobResult]) -> JobResult:
    """Gather what gave no artifact. A glob is unmatched only if no shard matched it."""
    launched = [job for job in shards if job.attempts]
    left_behind = {}
    is_unmatched = {}
    for job in launched:
        for name, why in job.left_behind.items():
            is_unmatched_here = name in job.unmatched_globs
            if is_unmatched_here and not all(name in other.left_behind for other in launched):
                continue
            left_behind[name] = why
            is_unmatched[name] = is_unmatched_here
    unmatched_globs = tuple(name for name in left_behind if is_unmatched[name])
    return replace(merged, left_behind=left_behind, unmatched_globs=unmatched_globs)
