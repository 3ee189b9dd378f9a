"""What a run has to show before it may be green. Every exit status comes from this list."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from harness.agent.spec import enclosing_ids, file_of
from harness.plan.request import Selection
from harness.results import names
from harness.results.metrics import Measurement
from harness.results.model import Check, CheckKind, JobResult, Results, State, Terms
from harness.results.outcomes import Test
from harness.results.parts import collected_by, encloses, lacks_shards
from harness.util.errors import ExitStatus, Obstacle

# After one of these failures, nobody knows which tests the job has.
_BEFORE_COLLECTION = (names.BUILD, names.PINS, names.SETUP, names.START_UP, names.MISSING)

Kind = Literal["run", "selection", "job", "test", "metric"] | CheckKind


def named_tests(results: Results) -> dict[str, State]:
    """Return the state of each test that was named with --test."""
    jobs_by_name: dict[str, list[JobResult]] = {name: [] for name in results.unmatched}
    for job in results.jobs:
        for name in _named_in(job):
            jobs_by_name.setdefault(name, []).append(job)
    if not jobs_by_name:
        return {}
    with_a_result = _scopes_with_a_result(results)
    states: dict[str, State] = {}
    for name, jobs in jobs_by_name.items():
        states[name] = "met" if name in with_a_result else _state_without_a_result(name, jobs)
    return states


def unmatched_tests(results: Results) -> tuple[str, ...]:
    return tuple(name for name, state in named_tests(results).items() if state == "broken")


def _named_in(job: JobResult) -> list[str]:
    named: list[str] = []
    for part in job.parts:
        named += part.selected or ()
    if job.planned:
        named += job.planned.selected
    return list(dict.fromkeys(named))


def _scopes_with_a_result(results: Results) -> set[str]:
    scopes: set[str] = set()
    for job in results.jobs:
        for test in job.tests:
            scopes.update(enclosing_ids(test.id))
    return scopes


def _state_without_a_result(name: str, jobs: Sequence[JobResult]) -> State:
    """Waive a named test if another obligation accounts for it, or if the selection does."""
    tried = [job for job in jobs if job.status != "not-run" or job.obstacle == "stop"]
    if jobs and not tried:
        return "waived"
    is_explained = any(_is_deselected(name, job) or _may_have_missed(name, job) for job in tried)
    return "waived" if is_explained else "broken"


def _is_deselected(name: str, job: JobResult) -> bool:
    """Say whether the test is there, and -k, -m or the split of shards left it out."""
    for part in job.parts:
        for entry in part.left_out:
            # The other entries are files and folders, which may hold no test at all.
            is_a_test = "::" in entry or job.rules.is_script
            if is_a_test and name in enclosing_ids(entry):
                return True
    return False


def _may_have_missed(name: str, job: JobResult) -> bool:
    """Say whether the job never collected the file of a named test."""
    if not all(part.is_done for part in job.parts):
        return True
    file = file_of(name)
    if lacks_shards(job) and any(file in part.left_out for part in job.parts):
        return True
    # A script that failed outside its tests may never have got to them.
    failed = (names.selector_of(test.id) for test in job.tests if test.is_red)
    if job.rules.is_script and file in failed:
        return True
    collected = collected_by(job.parts)
    # These stand for a file that was skipped or failed as a whole, or for the job.
    others = (test.id for test in job.tests if test.id not in collected)
    return any(other in _BEFORE_COLLECTION or encloses(other, name) for other in others)


class Shortfall(IntEnum):
    """What an obligation means while it is open or broken. The gravest decides the exit status."""

    NOT_RUN = 1
    MISCONFIGURED = 2
    RED = 3
    UNFINISHED = 4
    TERMINATED = 5
    INTERRUPTED = 6
    REFUSED = 7


_EXIT_STATUS = {
    Shortfall.NOT_RUN: ExitStatus.INFRASTRUCTURE,
    Shortfall.MISCONFIGURED: ExitStatus.USAGE,
    Shortfall.RED: ExitStatus.RED,
    Shortfall.UNFINISHED: ExitStatus.INFRASTRUCTURE,
    Shortfall.TERMINATED: ExitStatus.TERMINATED,
    Shortfall.INTERRUPTED: ExitStatus.INTERRUPTED,
    Shortfall.REFUSED: ExitStatus.USAGE,
}
_STATE_OF_VERDICT: dict[str, State] = {
    "passed": "met",
    "flaky": "met",
    "known": "waived",
    "skipped": "waived",
}
# These say that tests did not run, so they are never excused as old failures.
_ABSENCES = (names.MISSING, names.SHARDS, names.NO_TESTS, names.SKIPS, names.JUNIT, names.REST)


@dataclass(frozen=True)
class Obligation:
    """One thing that a run has to show, and whether it has."""

    kind: Kind
    name: str
    shortfall: Shortfall
    state: State = "open"
    job: str | None = None
    # What is wrong and what to do, where no test's result and no job's reason says so.
    complaint: str = ""

    @property
    def is_settled(self) -> bool:
        return self.state in ("met", "waived")


def exit_status_of(obligations: Iterable[Obligation]) -> ExitStatus:
    shortfalls = [obligation.shortfall for obligation in obligations if not obligation.is_settled]
    if not shortfalls:
        return ExitStatus.OK
    return _EXIT_STATUS[max(shortfalls)]


def obligations_of(results: Results) -> Iterator[Obligation]:
    yield _of_the_run(results)
    yield from _of_the_selection(results)
    experimental = {cell.name for cell in results.cells if cell.experimental}
    old = _old_failures(results)
    has_failure = any(job.status == "failed" for job in results.jobs)
    for job in results.jobs:
        yield _of_its_ending(job, results.strict, has_failure)
        is_excused = results.terms.excuses_experimental and job.cell in experimental
        for obligation in _of_its_results(job, old, results.terms):
            if is_excused and not obligation.is_settled:
                yield replace(obligation, state="waived")
            else:
                yield obligation


def of_job_not_run(job: str, obstacle: Obstacle | None, is_strict: bool) -> Obligation:
    if obstacle == "configuration":
        return Obligation("job", job, Shortfall.MISCONFIGURED, job=job)
    is_waived = obstacle in ("hardware", "optional-source") and not is_strict
    state: State = "waived" if is_waived else "open"
    return Obligation("job", job, Shortfall.NOT_RUN, state, job)


def _of_the_run(results: Results) -> Obligation:
    if results.refused:
        return Obligation("run", "(refused)", Shortfall.REFUSED, "broken")
    if results.interrupted:
        is_ctrl_c = results.interrupted == "SIGINT"
        shortfall = Shortfall.INTERRUPTED if is_ctrl_c else Shortfall.TERMINATED
        return Obligation("run", "(interrupted)", shortfall)
    statuses = {job.status for job in results.jobs}
    if any(job.ran for job in results.jobs):
        return Obligation("run", names.NO_TESTS, Shortfall.NOT_RUN, "met")
    if statuses == {"not-applicable"} and results.terms.defers_selection:
        # Only the step's own build could tell that, by what a floating pin resolved to.
        return Obligation("run", names.NO_TESTS, Shortfall.NOT_RUN, "waived")
    if "deselected" not in statuses or "not-run" in statuses:
        return Obligation("run", names.NO_TESTS, Shortfall.NOT_RUN)
    is_deferred = results.terms.defers_selection or results.terms.is_a_shard
    state: State = "waived" if is_deferred else "broken"
    return Obligation("run", names.NO_TESTS, Shortfall.MISCONFIGURED, state)


def _of_the_selection(results: Results) -> Iterator[Obligation]:
    terms = results.terms
    for selector in () if terms.defers_selection else results.unserved:
        complaint = f"{selector} ran nothing."
        yield Obligation("selection", selector, Shortfall.NOT_RUN, "broken", complaint=complaint)
    named = named_tests(results)
    for name, state in named.items():
        if state == "broken" and terms.defers_selection:
            state = "waived"
        complaint = f"{name} matches no test. Was it renamed?"
        yield Obligation("selection", name, Shortfall.MISCONFIGURED, state, complaint=complaint)
    for job in results.not_repeated:
        if any(named.get(test) == "broken" for test in results.earlier_failures.get(job, ())):
            # Its test is gone, which the obligation above says.
            continue
        state = "waived" if terms.is_partial_rerun else "open"
        complaint = (
            f"{job} has earlier failures that this run did not repeat with the same setup. "
            "Run --failed again, or if the setup has changed for good, run without it."
        )
        yield Obligation("selection", job, Shortfall.RED, state, complaint=complaint)


def _of_its_ending(job: JobResult, is_strict: bool, has_failure: bool) -> Obligation:
    if job.status in ("not-applicable", "deselected"):
        return Obligation("job", job.name, Shortfall.NOT_RUN, "waived", job.name)
    if job.obstacle in ("stop", "hold") and has_failure:
        # Even a failure that is excused has kept these tests from running.
        return Obligation("job", job.name, Shortfall.RED, job=job.name)
    if job.status == "not-run" or job.obstacle:
        return of_job_not_run(job.name, job.obstacle, is_strict)
    state: State = "met" if job.ran else "open"
    return Obligation("job", job.name, Shortfall.UNFINISHED, state, job.name)


def _of_its_results(
    job: JobResult, old: set[tuple[str, str]], terms: Terms
) -> Iterator[Obligation]:
    tests = list(_of_its_tests(job, old))
    yield from tests
    is_excused = job.status == "failed" and all(test.is_settled for test in tests)
    yield from _of_its_checks(job, is_excused)
    for measurement in job.metrics:
        # A red one is among the job's tests.
        if not measurement.is_red:
            yield _of_measurement(measurement, job.name, terms)


def _of_its_tests(job: JobResult, old: set[tuple[str, str]]) -> Iterator[Obligation]:
    collected = collected_by(part for part in job.parts if part.is_done)
    for test in job.tests:
        state = _STATE_OF_VERDICT.get(test.verdict, "broken")
        if (job.name, test.id) in old and _has_really_failed(test, collected):
            state = "waived"
        yield Obligation("test", test.id, Shortfall.RED, state, job.name)
    if not (job.ran and job.parts and job.parts[-1].is_done):
        return
    without_result = set(job.parts[-1].collected) - {test.id for test in job.tests}
    for name in sorted(without_result):
        complaint = f"{job.name} collected {name}, which has no result."
        yield Obligation("test", name, Shortfall.RED, job=job.name, complaint=complaint)


def _has_really_failed(test: Test, collected: set[str]) -> bool:
    """Say whether a red result is a failure that happened, and not a test that did not run."""
    if test.id.endswith(_ABSENCES) or names.is_check(test.id):
        return False
    if test.runs or test.id in collected or not names.is_synthetic(test.id):
        return any(run.outcome != "skipped" for run in test.runs)
    return test.id != names.START_UP


def _old_failures(results: Results) -> set[tuple[str, str]]:
    """Return the job and the test of each failure that --fail-on new excuses."""
    if not (results.terms.excuses_old_failures and results.news):
        return set()
    if not any(map(_has_run_a_test, results.jobs)):
        return set()
    old = [change for change in results.news.changes if change.kind == "still"]
    return {(f"{change.cell}/{change.suite}", change.test) for change in old}


def _has_run_a_test(job: JobResult) -> bool:
    """Say whether a test's own code ran. A failed build, import or set-up does not count."""
    finished: set[str] = set()
    for part in job.parts:
        finished.update(part.finished)
    for test in job.tests:
        if test.id in finished and any(run.outcome in ("passed", "failed") for run in test.runs):
            return True
    return False


def _of_its_checks(job: JobResult, is_excused: bool) -> Iterator[Obligation]:
    """`is_excused` says that --fail-on new excuses all of the job's failures."""
    for check in job.checks:
        complaint = f"{job.name}: nothing shows that its {check.kind} '{check.name}' was met."
        state = _state_of_check(check, job)
        if is_excused and (check.kind, check.state) == ("verify", "open"):
            state = "open"
            complaint = f"{job.name}: --fail-on new does not excuse the check '{check.name}'."
        yield Obligation(check.kind, check.name, Shortfall.RED, state, job.name, complaint)


def _state_of_check(check: Check, job: JobResult) -> State:
    if check.state == "met":
        return "met"
    # In a job that did not pass, the result that says why is the obligation.
    is_accounted_for = job.status != "passed" or lacks_shards(job)
    return "waived" if is_accounted_for else check.state


def _of_measurement(measurement: Measurement, job: str, terms: Terms) -> Obligation:
    name = measurement.name
    if measurement.doubt == "no-history":
        state: State = "waived" if terms.defers_metrics else "open"
        complaint = f"{job}: {name} was left for a report to judge. Give --history FILE."
        return Obligation("metric", name, Shortfall.MISCONFIGURED, state, job, complaint)
    if measurement.doubt == "unconfirmed":
        complaint = (
            f"{job}: {name} is {measurement.remark}, on too few values to be sure. "
            "Run the job again with --history, or with --measurements 3."
        )
        return Obligation("metric", name, Shortfall.NOT_RUN, "open", job, complaint)
    state = "waived" if measurement.doubt else "met"
    return Obligation("metric", name, Shortfall.RED, state, job)


_WORDS = {
    Shortfall.REFUSED: "REFUSED",
    Shortfall.INTERRUPTED: "INTERRUPTED",
    Shortfall.TERMINATED: "INTERRUPTED",
    Shortfall.UNFINISHED: "ERROR",
    Shortfall.RED: "FAILED",
}


@dataclass(frozen=True)
class Headline:
    """The word that sums up a run, such as PASSED, and the run's exit status."""

    word: str
    exit_status: ExitStatus


def exit_status(results: Results) -> ExitStatus:
    return exit_status_of(obligations_of(results))


def headline_of(results: Results) -> Headline:
    unsettled = _unsettled(results)
    return Headline(_word(results, unsettled), exit_status_of(unsettled))


def complaints(results: Results) -> list[Obligation]:
    """Return the unsettled obligations that no test and no job shows."""
    return [obligation for obligation in _unsettled(results) if obligation.complaint]


def selection_problem(results: Results) -> str | None:
    """Say what is wrong with the selection, if it left the whole run without a test."""
    statuses = {job.status for job in results.jobs} - {"not-applicable"}
    if statuses != {"deselected"} or results.refused or exit_status(results) != ExitStatus.USAGE:
        return None
    if unmatched := unmatched_tests(results):
        return "\n".join(f"{test} matches no test. Was it renamed?" for test in unmatched)
    selection = results.request.selection if results.request else Selection()
    if selection.markers:
        return "-m matches no test."
    if selection.pytest_args:
        return "The selection matches no test."
    return "-k matches no test."


def _unsettled(results: Results) -> list[Obligation]:
    return [obligation for obligation in obligations_of(results) if not obligation.is_settled]


def _word(results: Results, unsettled: list[Obligation]) -> str:
    statuses = {job.status for job in results.jobs}
    gravest = max((obligation.shortfall for obligation in unsettled), default=None)
    if gravest in _WORDS:
        return _WORDS[gravest]
    if "failed" in statuses:
        # Its failures are excused, but they are failures.
        return "FAILED"
    has_run = any(job.ran for job in results.jobs)
    if unsettled and not has_run:
        return "NOTHING RAN"
    is_whole = has_run and not unsettled and "not-run" not in statuses
    is_verified = not any(map(_has_waived_a_check, results.jobs))
    return "PASSED" if is_whole and is_verified else "PARTIAL"


def _has_waived_a_check(job: JobResult) -> bool:
    """A known failure says by itself that the job did not show everything."""
    waived = [check for check in job.checks if check.kind == "verify" and check.state == "waived"]
    return bool(waived) and job.status == "passed"
