"""All that a job's attempts have shown so far, and the verdicts that follow."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from harness.agent.process_events import Neighbour
from harness.diagnosis import with_fitting_advice
from harness.pins.conditions import holds
from harness.plan.jobs import Job
from harness.plan.order import RunOrder
from harness.results.model import (
    Attempt,
    Check,
    Expected,
    Part,
    Rules,
    ShardRecord,
    SkipRule,
    State,
)
from harness.results.names import script_of
from harness.results.outcomes import Run, Test
from harness.results.parts import is_narrowed
from harness.results.training import Training
from harness.results.verification import Comparison, Evidence
from harness.verdicts.job.environment import Environment
from harness.verdicts.job.judging import error_test, has_silent_fault, judge
from harness.verdicts.job.metrics import metric_rules, with_numbers
from harness.verdicts.job.neighbours import needs_a_leftover, with_neighbours
from harness.verdicts.job.order import Orders
from harness.verdicts.job.repeats import Repeats
from harness.verdicts.job.rules import apply_to_test, is_red_by, output_failures, refuse_other_skips

_STATES: dict[bool | None, State] = {True: "met", False: "broken", None: "open"}
_NO_RESULT_ADVICE = "Read the end of the job's log."


def rules_of(job: Job) -> Rules:
    """Return the job's skip rules and expectations, stored so a merge needs no harness.toml."""
    skips = None
    if job.suite.skips is not None:
        allowed = [skip for skip in job.suite.skips if holds(skip.when, job.cell)]
        skips = tuple(SkipRule(skip.reason, skip.max) for skip in allowed)
    expected = tuple(
        Expected(entry.reason, tuple(entry.message), tuple(entry.test), entry.build, entry.strict)
        for entry in job.expectations
        if not entry.rule
    )
    is_compared = bool(job.reference_cell) or "one-rank" in job.checks
    return Rules(skips, expected, metric_rules(job), bool(job.suite.command), is_compared)


class JobRecorder:
    """The record of a job's attempts.

    One is made when a job starts, and `record` is called after each attempt. Between attempts, the
    other methods say what has failed and what to retry. `fill_in` makes the job's part from what is
    known so far, and changes nothing here. Under --repeat, `end_repetition` starts the runs afresh.
    """

    def __init__(self, rules: Rules, ranks: int | None, environment: Environment) -> None:
        self.environment = environment
        self.attempts: list[Attempt] = []
        self.deselected = 0
        self.left_out: dict[str, None] = {}
        # False once a launch has ended without telling which tests it had.
        self.is_listed = True
        self.shard: ShardRecord | None = None
        # `--failed` has chosen its tests.
        self.is_rerun = False
        # The patterns that a line has matched, and how the coverage floor came out.
        self.printed: set[str] = set()
        self.floor: Check | None = None
        self.evidence: list[Evidence] = []
        self.trainings: list[Training] = []
        self.comparisons: list[Comparison] = []
        self.orders = Orders(rules)
        self.neighbours: dict[str, list[Neighbour]] = {}
        self._repeats = Repeats(rules)
        self._rules = rules
        self._ranks = ranks
        self._collected: dict[str, None] = {}
        # In the order of collection. A test that has not run yet has no runs.
        self._runs: dict[str, list[Run]] = {}
        # The tests that ran with another number of ranks than the suite's.
        self._ranks_of_test: dict[str, int] = {}
        self._relaunched: set[str] = set()
        # Errors that the harness itself found, with no run behind them.
        self._errors: dict[str, Test] = {}

    def record(
        self,
        attempt: Attempt,
        collected: Iterable[str],
        runs: Mapping[str, Sequence[Run]],
        ranks: int | None = None,
    ) -> None:
        """Give `ranks` if the attempt did not have the suite's."""
        self.attempts.append(attempt)
        if ranks:
            self._ranks_of_test.update(dict.fromkeys(runs, ranks))
        for test in collected:
            self._collected[test] = None
            self._runs.setdefault(test, [])
        for test, its_runs in runs.items():
            if attempt.kind == "relaunch" and not self._runs.get(test):
                self._relaunched.add(test)
            numbered = (with_numbers(run, self._rules.metrics) for run in its_runs)
            self._runs.setdefault(test, []).extend(numbered)

    def add_error(self, test: Test) -> None:
        self._runs.setdefault(test.id, [])
        self._errors[test.id] = test

    def give_up_on(self, tests: Iterable[str], why: str, advice: str) -> None:
        for test in tests:
            if not self._runs.get(test):
                self.add_error(error_test(test, f"Never ran: {why}", advice))

    def end_repetition(self, is_finished: bool, with_red_metric: Collection[str]) -> None:
        tests = self._results(is_finished)
        self._repeats.add(tests, self._orders_of(tests), with_red_metric, self.printed)
        kept = self._repeats.attempts
        self.trainings = [training for training in self.trainings if training.attempt in kept]
        self.orders = self.orders.afresh()
        self.neighbours = {}
        self.printed = set()
        self._runs = {}
        self._errors = {}
        self._relaunched = set()

    def worth_retrying(self, tests: Iterable[str]) -> list[str]:
        """Keep the unexpected failures that another attempt might not have."""
        if self.environment.differences:
            return []
        retried = []
        for name in tests:
            if not self._runs.get(name):
                continue
            test = self._judge(name)
            is_deterministic = test.cause is not None and test.cause.deterministic
            if is_deterministic or has_silent_fault(test.runs):
                continue
            if test.is_red and apply_to_test(self._rules, test).is_red:
                retried.append(name)
        return retried

    def with_properties(self, tests: Iterable[str]) -> list[Test]:
        """Judge those of the tests that have recorded a property."""
        judged = []
        for name in tests:
            if any(run.properties for run in self._runs.get(name, ())):
                judged.append(self._judge(name))
        return judged

    @property
    def has_run_a_test(self) -> bool:
        repeated = (test for test in self._repeats.tests if test.id in self._collected)
        return any(map(self._runs.get, self._collected)) or any(test.runs for test in repeated)

    @property
    def reruns_only_some(self) -> bool:
        """Say whether `--failed` left out tests, without which the rules about all cannot hold."""
        return self.is_rerun and any(name not in self._collected for name in self.left_out)

    def red_among(self, tests: Iterable[str]) -> list[str]:
        red = []
        for name in tests:
            if not self._is_decided(name):
                continue
            test = refuse_other_skips(self._rules, self._result(name))
            if self._with_expectations(test).is_red:
                red.append(name)
        return red

    def fill_in(self, part: Part) -> Part:
        """Add what was collected and judged. A part that was cut short keeps its decided tests."""
        is_finished = part.ending == "finished"
        tests = self._results(is_finished)
        orders = self._repeats.orders + self._orders_of(tests)
        tests = self._repeats.tests + tests
        checks = self._checks(part)
        # A shard leaves this to the merge.
        if is_finished and self.has_run_a_test and not self.shard:
            tests += output_failures(checks, is_narrowed(part))
        may_select_nothing = is_narrowed(part) or self.shard is not None
        if is_finished and not tests and may_select_nothing and self.deselected:
            part = replace(part, ending="deselected")
        else:
            tests = [refuse_other_skips(self._rules, test) for test in tests]
            tests = self.environment.judge(tests)
        # A test that failed in the end, or ran in the wrong place, has measured nothing.
        red = {test.id for test in tests if test.is_red}
        return replace(
            part,
            metrics=tuple(metric for metric in part.metrics if metric.test not in red),
            collected=tuple(self._collected),
            finished=tuple(test.id for test in tests if test.id in self._collected and test.runs),
            left_out=tuple(name for name in self.left_out if name not in self._collected),
            is_listed=is_finished and self.is_listed,
            shard=self.shard,
            checks=checks,
            orders=orders,
            replayed=self.orders.replayed,
            comparisons=tuple(self.comparisons),
            trainings=tuple(self.trainings),
            evidence=tuple(dict.fromkeys(self.evidence)),
            halted=any(attempt.halted_by for attempt in self.attempts),
            tests=tuple(map(self._with_expectations, tests)),
        )

    def _with_expectations(self, test: Test) -> Test:
        """A pass that awaits its comparison may still fail as expected. `conclude` knows."""
        is_open = self._rules.is_compared and not test.is_red
        if is_open and any(training.test == test.id for training in self.trainings):
            return test
        return apply_to_test(self._rules, test)

    def _results(self, is_finished: bool) -> list[Test]:
        names = [test for test in self._runs if is_finished or self._is_decided(test)]
        return [self._explained(self._result(name)) for name in names]

    def _explained(self, test: Test) -> Test:
        # The tests of a script's JUnit files are known only when it has ended.
        neighbours = self.neighbours.get(test.id) or self.neighbours.get(script_of(test.id), [])
        test = self.orders.explained(test, needs_a_leftover(test, neighbours))
        return with_neighbours(test, neighbours) if neighbours else test

    def _orders_of(self, tests: Iterable[Test]) -> tuple[RunOrder, ...]:
        """A later report may yet find a test's metric red."""
        needed = []
        for test in tests:
            has_measured = self._rules.metrics and any(run.metrics for run in test.runs)
            if has_measured or is_red_by(self._rules, test):
                needed.append(test.id)
        return self.orders.to_store(needed)

    def _checks(self, part: Part) -> tuple[Check, ...]:
        """Settle the checks that the part began with, and add those that came up since."""
        unprinted: State = "waived" if self.reruns_only_some else "open"
        printed = self.printed if self._repeats.printed is None else self._repeats.printed
        checks = []
        for check in part.checks:
            state: State = "met" if check.name in printed else unprinted
            checks.append(replace(check, state=state))
        for kind, name, is_met in self.environment.checks():
            checks.append(Check(kind, name, _STATES[is_met]))
        if self.floor:
            checks.append(self.floor)
        return tuple(checks)

    def _result(self, test: str) -> Test:
        if test in self._errors:
            return self._errors[test]
        if not self._runs[test]:
            return error_test(test, "Never ran: no attempt gave it a result", _NO_RESULT_ADVICE)
        return self._judge(test)

    def _is_decided(self, test: str) -> bool:
        runs = self._runs.get(test, [])
        has_every_rank = len(runs) >= (self._ranks_of(test) or 1)
        return has_every_rank or test in self._errors or any(run.is_failure for run in runs)

    def _ranks_of(self, test: str) -> int | None:
        """Count the ranks that owe a test a result. A script's ranks may have different tests."""
        if self._rules.is_script and script_of(test) != test:
            return None
        return self._ranks_of_test.get(test, self._ranks)

    def _judge(self, test: str) -> Test:
        ranks = self._ranks_of(test)
        is_relaunched = test in self._relaunched
        names_nodes = self.environment.is_across_nodes
        judged = judge(test, self._runs[test], ranks, is_relaunched, names_nodes)
        return with_fitting_advice(judged, self.environment.loaded.packages)
