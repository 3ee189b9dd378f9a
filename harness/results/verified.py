"""Which records of `verify` stand for a job, when several parts have run the same test."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from harness.results.model import Part
from harness.results.names import is_synthetic, script_of
from harness.results.outcomes import Verdict
from harness.results.parts import are_siblings, same_setup
from harness.results.training import Training
from harness.results.verification import Comparison, Evidence

_Record = TypeVar("_Record", Training, Evidence, Comparison)


def verdicts_in(part: Part) -> dict[str, Verdict]:
    """Map each test to its verdict. A script that runs tests of its own has the worst of theirs."""
    tests = [test for test in part.tests or () if not is_synthetic(test.id)]
    order = ("skipped", "passed", "flaky", "known", "failed", "error")
    verdicts = {}
    for test in sorted(tests, key=lambda test: order.index(test.verdict)):
        verdicts[script_of(test.id)] = test.verdict
        verdicts[test.id] = test.verdict
    return verdicts


def trainings_by_test(trainings: Sequence[Training]) -> dict[str, list[Training]]:
    """Keep what each test trained in its last attempt."""
    by_test: dict[str, list[Training]] = {}
    for training in trainings:
        earlier = by_test.get(training.test, [])
        alike = [other for other in earlier if other.attempt == training.attempt]
        by_test[training.test] = [*alike, training]
    return by_test


def standing_trainings(parts: Sequence[Part]) -> list[Training]:
    def last_of(part: Part) -> list[Training]:
        by_test = trainings_by_test(part.trainings)
        return [training for training in part.trainings if training in by_test[training.test]]

    return _standing(parts, last_of, _tests_run_in)


def standing_evidence(parts: Sequence[Part]) -> list[Evidence]:
    def last_of(part: Part) -> list[Evidence]:
        return list({(one.check, one.test): one for one in part.evidence}.values())

    return _standing(parts, last_of, _tests_run_in)


def standing_comparisons(parts: Sequence[Part]) -> list[Comparison]:
    """A test that has run again, but still awaits its comparison, keeps its earlier failure."""

    def failed_in(part: Part) -> list[Comparison]:
        return [one for one in part.comparisons if one.outcome != "agrees"]

    def agreed_in(part: Part) -> list[Comparison]:
        return [one for one in part.comparisons if one.outcome == "agrees"]

    def settled_in(part: Part) -> set[str]:
        return _tests_run_in(part) - awaited_in(part)

    return _standing(parts, failed_in, settled_in) + _standing(parts, agreed_in, _tests_run_in)


def awaited_in(part: Part, check: str | None = None) -> set[str]:
    """Name the tests that trained and passed, but lack a comparison that the part asks for."""
    verdicts = verdicts_in(part)
    trained = {training.test for training in part.trainings}
    passed = {test for test in trained if verdicts.get(test) in ("passed", "flaky")}
    awaited = set()
    for name in part.compared_by:
        if check in (None, name):
            awaited |= passed - {one.test for one in part.comparisons if one.check == name}
    return awaited


def _tests_run_in(part: Part) -> set[str]:
    return {test for test, verdict in verdicts_in(part).items() if verdict != "skipped"}


def _standing(
    parts: Sequence[Part],
    records_of: Callable[[Part], Sequence[_Record]],
    replaced_by: Callable[[Part], set[str]],
) -> list[_Record]:
    standing = []
    for part in parts:
        records = records_of(part)
        replaced: set[str] = set()
        for later in parts if records else ():
            is_later = later.started > part.started and not are_siblings(later, part)
            if is_later and same_setup(part, later):
                replaced |= replaced_by(later)
        standing += [record for record in records if record.test not in replaced]
    return standing
