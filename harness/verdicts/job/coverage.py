"""Judge a job's coverage against its floor, and add up that of its shards."""

from collections.abc import Sequence

from harness.agent.protocol import CoverageTotal
from harness.results import names
from harness.results.coverage import coverage_percent, format_percent
from harness.results.model import ShardRecord
from harness.results.outcomes import Test
from harness.util.text import first_line, printable
from harness.verdicts.job.judging import error_test

_FLOOR_ADVICE = "All ranks and attempts count together. The table shows what no test reached."
_NARROWED_ADVICE = "Only some tests were selected. To leave the floor out, add `-- --no-cov`."
_NO_FIGURE_ADVICE = "Check that --cov names code which the tests import. The log has the rest."


def coverage_failure(
    covered: CoverageTotal | None, floor: float | None, output: str, is_narrowed: bool
) -> Test | None:
    """Return an error if the floor is missed, or could not be judged. `output` is coverage.py's."""
    if covered and covered.missed_floor:
        # These are pytest-cov's words, which people search for.
        message = (
            f"Coverage failure: total of {covered.shown} is less than "
            f"fail-under={covered.missed_floor:g}"
        )
        advice = _NARROWED_ADVICE if is_narrowed else _FLOOR_ADVICE
        return error_test(names.COVERAGE, message, advice, "user-code")
    if covered or not floor:
        return None
    message = f"There is no coverage to hold against fail-under={floor:g}: {_last_line(output)}"
    return error_test(names.COVERAGE, message, _NO_FIGURE_ADVICE, "user-code")


def unknown_floor(output: str) -> Test:
    """A script's floor is known only to coverage.py. If that fails, there may have been one."""
    message = f"coverage.py could not read its settings: {_last_line(output)}"
    advice = "Install coverage.py in the cell's own Python, and check its settings."
    return error_test(names.COVERAGE, message, advice, "user-code")


def floor_of_shards(records: Sequence[ShardRecord]) -> float:
    return max(record.floor or 0 for record in records)


def coverage_of_shards(records: Sequence[ShardRecord]) -> CoverageTotal | None:
    """Add up shards. A line or a branch is missed if every shard that measured it missed it."""
    totals: dict[str, int] = {}
    missed: dict[str, set[str]] = {}
    for record in records:
        for file, (total, missed_here) in record.coverage.items():
            totals[file] = total
            missed.setdefault(file, set(missed_here)).intersection_update(missed_here)
    if not totals:
        return None
    total = sum(totals.values())
    covered = total - sum(map(len, missed.values()))
    percent = coverage_percent(covered, total)
    floor = floor_of_shards(records)
    precision = max(record.precision for record in records)
    # As in coverage.py, the rounded figure counts, but only full coverage meets a floor of 100.
    is_under = round(percent, precision) < floor or (floor == 100 and percent < 100)
    missed_floor = floor if is_under else None
    return CoverageTotal(percent, format_percent(percent, precision), missed_floor, "")


def _last_line(output: str) -> str:
    last = output.strip().rpartition("\n")[2]
    return first_line(printable(last)) or "nothing was measured"
