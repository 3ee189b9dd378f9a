"""A run's failures as annotations: one for each cause at each line, whatever the cell."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from harness.ci.logs import Annotation
from harness.reports.figures import first_and_count
from harness.reports.rerun import rerun_command
from harness.reports.wording import STATUS_WORDS, Failure, group_failures
from harness.results.model import JobResult, Results
from harness.results.outcomes import Cause, Test
from harness.results.remarks import remarks_on
from harness.util.text import count_of, first_line

# Gives the repository's name for a file of a job's tree, or None if the repository lacks it.
Locate = Callable[[JobResult, str], str | None]

# GitHub keeps this many of each level from a step, and silently drops the rest.
_MAX_PER_LEVEL = 10
_MAX_MEMBERS = 5


@dataclass(frozen=True)
class _Place:
    is_excused: bool
    file: str | None = None
    line: int | None = None


def annotations_of(
    results: Results, locate: Locate, excused_cells: Collection[str] = ()
) -> list[Annotation]:
    """A failure in one of `excused_cells` does not fail the run, and so is a warning."""
    annotations = [*_of_jobs(results), *_of_tests(results, locate, excused_cells)]
    errors = [annotation for annotation in annotations if annotation.level == "error"]
    warnings = [annotation for annotation in annotations if annotation.level != "error"]
    shown = errors[:_MAX_PER_LEVEL] + warnings[:_MAX_PER_LEVEL]
    if rest := len(annotations) - len(shown):
        message = f"The summary and the reports have {count_of(rest, 'more failure')}."
        shown.append(Annotation("notice", "Not every failure is annotated", message))
    return shown


def _of_jobs(results: Results) -> Iterator[Annotation]:
    """Annotate the jobs that make a run red though no test of theirs failed."""
    red = ["infrastructure", "unfinished"]
    if results.strict:
        red.append("not-run")
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for job in results.jobs:
        if job.status in red:
            key = (STATUS_WORDS[job.status], job.reason or "")
            names_by_reason.setdefault(key, []).append(job.name)
    for (word, reason), names in names_by_reason.items():
        message = "\n".join([reason or word, *_first_few(names)])
        yield Annotation("error", f"{word} {first_and_count(names)}", message)


def _of_tests(results: Results, locate: Locate, excused: Collection[str]) -> Iterator[Annotation]:
    for group in group_failures(results):
        places: dict[_Place, list[Failure]] = {}
        for failure in group.members:
            file, line = _file_and_line(failure.job, failure.test, locate)
            place = _Place(failure.job.cell in excused, file, line)
            places.setdefault(place, []).append(failure)
        for place, members in places.items():
            yield _annotation(group.cause, place, members)


def _file_and_line(job: JobResult, test: Test, locate: Locate) -> tuple[str | None, int | None]:
    failures = [run for run in test.runs if run.is_failure]
    for run in failures:
        # A stopped rank was only waiting for the one at fault.
        is_at_fault = run.attempt == failures[-1].attempt and run.outcome != "stopped"
        if not (is_at_fault and run.file):
            continue
        if file := locate(job, run.file):
            return file, run.line
    test_file, _, _ = test.id.partition("::")
    return locate(job, test_file), None


def _annotation(cause: Cause, place: _Place, members: list[Failure]) -> Annotation:
    first = members[0]
    names = [f"{failure.job.name} {first_line(failure.test.id)}" for failure in members]
    groups, more_ranks = first.rank_groups()
    lines: list[str | None] = [first_line(first.message, 400)]
    lines += remarks_on(first.test)
    lines += [group.summary for group in groups[1:]]
    lines += [more_ranks, first.test.unmet_expectation, first.what_changed, cause.advice]
    lines += _first_few(names)
    if command := rerun_command(first.job, first.test):
        lines.append(f"rerun: {command}")
    return Annotation(
        level="warning" if place.is_excused else "error",
        title=f"[{cause.category}] {first_and_count(names)}",
        message="\n".join(line for line in lines if line),
        file=place.file,
        line=place.line,
    )


def _first_few(names: list[str]) -> list[str]:
    shown = names[:_MAX_MEMBERS]
    if rest := names[_MAX_MEMBERS:]:
        shown.append(f"and {len(rest)} more")
    return shown
