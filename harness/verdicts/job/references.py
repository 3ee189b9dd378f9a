"""Compare each job's first steps with those of its suite's `reference_cell`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.results.model import JobResult, Part
from harness.results.outcomes import Verdict
from harness.results.parts import is_whole, parts_of, with_splits_as_one
from harness.results.setup import differences
from harness.results.training import Training
from harness.results.verification import REFERENCE_CELL, Comparison
from harness.results.verified import trainings_by_test, verdicts_in
from harness.verdicts.job.agreement import Pair, compare
from harness.verdicts.job.conclusion import conclude

# Two cells, and the machines that run them, differ in these by design.
_DIFFERS_BETWEEN_CELLS = (
    *("cell", "build", "installed", "rules", "machine", "files", "selection", "paths"),
    *("args from the shell", "variables from the shell"),
    *("suite exclude", "suite skips", "suite preload", "suite launcher", "suite verify"),
    *("options ranks", "options nodes", "options runtime", "options backend", "options cold"),
    *("options verify", "options no_check", "options packages", "options without_gpus"),
)
_SETUP_ADVICE = "Run both cells from one commit, with the same options."
_ABSENT_ADVICE = "Make the test pass in that cell, or name another `reference_cell`."
_PASSED = ("passed", "flaky")


def with_references(jobs: Iterable[JobResult]) -> tuple[JobResult, ...]:
    """Compare afresh each job whose reference is among these. Its result may be newer."""
    by_name = {job.name: job for job in jobs}
    compared = []
    for job in by_name.values():
        cells = [part.reference_cell for part in job.parts if part.reference_cell]
        for cell in dict.fromkeys(cells):
            if reference := by_name.get(f"{cell}/{job.suite}"):
                job = with_reference(job, reference)
        compared.append(job)
    return tuple(compared)


def with_reference(job: JobResult, reference: JobResult) -> JobResult:
    parts = parts_of(job)
    compared = [_compared(part, job, reference) for part in parts]
    return job if compared == parts else conclude(job, compared)


def _compared(part: Part, job: JobResult, reference: JobResult) -> Part:
    if part.reference_cell != reference.cell:
        return part
    # Each cell may have its own release of a source.
    records = [
        _Record(other, part, job.source == reference.source) for other in parts_of(reference)
    ]
    records.sort(key=lambda record: (not record.differences, record.started), reverse=True)
    is_final = _has_run_whole(reference)
    trainings = trainings_by_test(part.trainings)
    comparisons = {(one.check, one.test): one for one in part.comparisons}
    for test, verdict in verdicts_in(part).items():
        if verdict not in _PASSED:
            continue
        pair = Pair(REFERENCE_CELL, test, reference.cell, is_other_cell=True)
        if found := _comparison(pair, trainings.get(test, []), records, is_final):
            comparisons[REFERENCE_CELL, test] = found
    return replace(part, comparisons=tuple(comparisons.values()))


class _Record:
    """One part of the reference, as the part that is compared with it sees it."""

    def __init__(self, part: Part, compared: Part, has_same_source: bool) -> None:
        self.started = part.started
        self.verdicts: dict[str, Verdict] = verdicts_in(part)
        self.trainings = trainings_by_test(part.trainings)
        ignored = list(_DIFFERS_BETWEEN_CELLS)
        # A commit says more than the files, of which a cell's `exclude` may leave some out.
        if not has_same_source or ("commit" in part.setup and "commit" in compared.setup):
            ignored += ["code", "tracked code"]
        self.differences = differences(part.setup, compared.setup, ignored)


def _comparison(
    pair: Pair, own: Sequence[Training], records: Sequence[_Record], is_final: bool
) -> Comparison | None:
    """Return None if neither run has trained, or the reference may yet run the test."""
    record = next((record for record in records if pair.test in record.verdicts), None)
    if record is None:
        if own and is_final:
            return pair.not_compared("the test did not run there", _ABSENT_ADVICE)
        return None
    theirs = record.trainings.get(pair.test, [])
    if record.verdicts[pair.test] not in _PASSED:
        return pair.not_compared("the test did not pass there", _ABSENT_ADVICE) if own else None
    if not (own or theirs):
        return None
    found = compare(pair, own, theirs)
    if found.outcome == "differs" and record.differences:
        why = f"it ran with other code or settings: {record.differences[0]}"
        return pair.not_compared(why, _SETUP_ADVICE)
    return found


def _has_run_whole(job: JobResult) -> bool:
    """Say whether a test that the job lacks will never come from it."""
    finished = [part for part in with_splits_as_one(job.parts) if part.ending == "finished"]
    return job.status == "not-applicable" or any(map(is_whole, finished))
