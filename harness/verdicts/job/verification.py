"""Each check of `verify` as an obligation: what all of a job's parts have shown for it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.results import names
from harness.results.model import Check, JobResult, Part, State
from harness.results.outcomes import Cause, Test
from harness.results.training import MAX_STORED
from harness.results.verification import ONE_RANK, REFERENCE_CELL, Comparison, Evidence
from harness.results.verified import (
    awaited_in,
    standing_comparisons,
    standing_evidence,
    standing_trainings,
)
from harness.util.text import count_of, name_ranks
from harness.verdicts.job.judging import error_test, first_and_count
from harness.verdicts.job.rules import apply_to_test

_NO_STEP = (
    "no optimizer step",
    "Only the optimizers of Keras, TensorFlow and PyTorch are seen, and not weights that are "
    "updated by hand. If the suite trains with none, turn the check off for it.",
)
_NO_CALL = (
    "no collective call",
    "Only calls from Python to mpi4py and torch.distributed are seen. If the suite makes none, "
    "turn the check off for it.",
)
_ABSENT_ADVICE = "Look at what that rank does instead. The check needs a record from every rank."
_ALONE_ADVICE = "Give the suite `ranks`, or turn the check off for it."
_GAP_ADVICE = (
    "The check cannot vouch for this test. To accept that, declare this result with an [[expect]]."
)

# A check, and the results that say why it is broken, unless a test does.
_Settled = tuple[Check, list[Test]]


class Verification:
    """A job's checks, and the results that say why any is broken.

    `conclude` makes one, and adds the parts of each setup, oldest first.
    """

    def __init__(self) -> None:
        self._checks: dict[str, Check] = {}
        self._failures: dict[str, Test] = {}

    @property
    def checks(self) -> list[Check]:
        return list(self._checks.values())

    @property
    def awaits_reference(self) -> bool:
        check = self._checks.get(REFERENCE_CELL)
        return check is not None and check.state == "waived"

    def add(
        self, job: JobResult, parts: Sequence[Part], tests: Sequence[Test], ran_every_test: bool
    ) -> None:
        """`tests` are those results of the parts that stand."""
        judge = _Judge(parts, tests, ran_every_test)
        results = list(_compared_tests(standing_comparisons(parts), tests))
        finished = [part for part in parts if part.ending == "finished"]
        for name in finished[-1].verify if finished else ():
            check, failures = judge.settle(name, finished[-1])
            results += failures
            held = self._checks.get(name)
            if not held or held.state in ("met", "waived"):
                self._checks[name] = check
        for result in results:
            # A test that agrees is red only if it is expected to fail.
            test = apply_to_test(job.rules, result)
            if test.is_red or (test.verdict == "known" and test.id not in self._failures):
                self._failures[test.id] = test

    def applied_to(self, tests: Sequence[Test]) -> list[Test]:
        by_id = {test.id: test for test in tests}
        for name, failure in self._failures.items():
            if not (name in by_id and by_id[name].is_red):
                by_id[name] = failure
        return list(by_id.values())


class _Judge:
    """Made for the parts of one setup, and dropped once it has settled their checks."""

    def __init__(self, parts: Sequence[Part], tests: Sequence[Test], ran_every_test: bool) -> None:
        self._parts = parts
        self._tests = tests
        self._ran_every_test = ran_every_test

    def settle(self, name: str, last: Part) -> _Settled:
        if name != REFERENCE_CELL and last.setup.get("options", {}).get("ranks") == "1":
            return _check(name, "waived", f"{name} has nothing to compare on one rank."), []
        # The evidence of `replicas` tells every check of steps whether their record is whole.
        kind = "collectives" if name == "collectives" else "replicas"
        evidence = [one for one in standing_evidence(self._parts) if one.check == kind]
        failed = {test.id for test in self._tests if test.is_red or test.verdict == "known"}
        # A rank that died has taken its record with it.
        gaps = [_gap(name, one) for one in evidence if one.gap and one.test not in failed]
        if gaps and not any(one.count for one in evidence):
            return _check(name, "broken", gaps[0].message), gaps
        # A gap may be declared, so the rest is judged all the same.
        check, failures = self._judge(name, evidence, last)
        if gaps and check.state == "met":
            check = replace(check, state="broken", remark=gaps[0].message)
        return check, gaps + failures

    def _judge(self, name: str, evidence: Sequence[Evidence], last: Part) -> _Settled:
        if not any(one.count for one in evidence):
            what, advice = _NO_CALL if name == "collectives" else _NO_STEP
            return self._unproven(name, f"saw {what}", advice)
        if absent := _absent_from_all(evidence):
            return self._unproven(name, f"has no record from {name_ranks(absent)}", _ABSENT_ADVICE)
        if name in (ONE_RANK, REFERENCE_CELL):
            return self._between_runs(name, last), []
        return self._among_ranks(name, [one for one in evidence if one.count])

    def _among_ranks(self, name: str, evidence: Sequence[Evidence]) -> _Settled:
        shared = [one for one in evidence if len(one.ranks) > 1]
        if not shared:
            return self._unproven(name, "saw no two ranks to compare", _ALONE_ADVICE)
        count = count_of(
            sum(one.count for one in shared), "call" if name == "collectives" else "step"
        )
        remark = f"{name} saw {count} in {count_of(len(shared), 'test')}."
        causes = [test.cause.category for test in self._tests if test.cause]
        has_fault = ("mismatch" if name == "collectives" else "divergence") in causes
        state: State = "broken" if has_fault else "met"
        return Check("verify", name, state, remark, _notices(evidence)), []

    def _between_runs(self, name: str, last: Part) -> Check:
        comparisons = [one for one in standing_comparisons(self._parts) if one.check == name]
        for one in comparisons:
            if one.outcome != "agrees":
                return _check(name, "broken", one.remark)
        if name not in last.compared_by:
            return _check(name, "met", "Other cells are compared with this one.")
        awaited: set[str] = set()
        for part in self._parts:
            awaited |= awaited_in(part, name)
        models = Counter(training.test for training in standing_trainings(self._parts))
        awaited &= models.keys()
        if awaited := awaited - {one.test for one in comparisons}:
            return _awaiting(name, sorted(awaited), last)
        if not comparisons:
            return _check(
                name, "waived", f"{name} compared nothing, as no test that trained passed."
            )
        tests = count_of(len(comparisons), "test")
        remark = f"The first steps of {tests} agree with {comparisons[0].other}."
        notices = []
        if crowded := [one.test for one in comparisons if models[one.test] >= MAX_STORED]:
            notices.append(f"{first_and_count(crowded)}: only {MAX_STORED} models were compared")
        return Check("verify", name, "met", remark, tuple(notices))

    def _unproven(self, name: str, lack: str, advice: str) -> _Settled:
        """A check that has shown nothing is red, unless the selection or a failure explains it."""
        has_passed = any(test.verdict in ("passed", "flaky") for test in self._tests)
        if not has_passed:
            return _check(name, "waived", f"{name} {lack}, as tests did not pass."), []
        if not self._ran_every_test:
            return _check(name, "waived", f"{name} {lack} in the tests that were selected."), []
        if any(test.is_red for test in self._tests):
            # The failure may not be why, so to excuse it does not settle the check.
            return _check(name, "open", f"{name} {lack}, perhaps because tests failed."), []
        message = f"{name} {lack} in the whole job"
        return _check(name, "broken", message), [error_test(names.check_of(name), message, advice)]


def _check(name: str, state: State, remark: str) -> Check:
    return Check("verify", name, state, remark)


def _gap(name: str, evidence: Evidence) -> Test:
    """Each test has its own result, so that one which is declared hides no other."""
    message = f"{name} lacks a record of {evidence.test}: {evidence.gap}"
    test = None if names.is_synthetic(evidence.test) else evidence.test
    return error_test(names.check_of(name, test), message, _GAP_ADVICE)


def _awaiting(name: str, tests: Sequence[str], part: Part) -> Check:
    if name == ONE_RANK:
        return _check(name, "open", f"{first_and_count(tests)} did not run on one rank.")
    remark = (
        f"not compared with {part.reference_cell}, which has not run {first_and_count(tests)}. "
        "Select both cells, or give `report` the results of both."
    )
    return _check(name, "waived", remark)


def _absent_from_all(evidence: Sequence[Evidence]) -> set[int]:
    absent: set[int] = set()
    for one in evidence:
        absent.update(one.absent)
    return absent.difference(*(one.ranks for one in evidence))


def _notices(evidence: Sequence[Evidence]) -> tuple[str, ...]:
    """Say each notice once, however many tests have it."""
    tests: dict[str, list[str]] = {}
    for one in evidence:
        if one.notice:
            tests.setdefault(one.notice, []).append(one.test)
    return tuple(f"{first_and_count(ids)}: {notice}" for notice, ids in tests.items())


def _compared_tests(comparisons: Sequence[Comparison], tests: Sequence[Test]) -> Iterator[Test]:
    """A test that differs has failed. One that cannot be compared is not at fault."""
    by_id = {test.id: test for test in tests}
    by_test: dict[str, list[Comparison]] = {}
    for one in comparisons:
        by_test.setdefault(one.test, []).append(one)
    for name, its_comparisons in by_test.items():
        # A script that has tests of its own may train outside them.
        test = by_id.get(name) or Test(name, "passed")
        differing = [one for one in its_comparisons if one.outcome == "differs"]
        doubts = [one for one in its_comparisons if one.outcome == "not-compared"]
        if differing:
            message = differing[0].remark
            cause = Cause("divergence", None, message, differing[0].advice)
            yield replace(test, verdict="failed", message=message, cause=cause, named_ranks=())
        elif doubts:
            for one in doubts:
                yield error_test(names.check_of(one.check, name), one.remark, one.advice)
        elif test.verdict in ("passed", "flaky"):
            yield test
