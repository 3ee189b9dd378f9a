"""Put what a script's attempts have shown into its job's record.

A script that runs unittest or writes JUnit files has tests of its own. It always runs whole, and a
selection chooses which of those tests count.
"""

from collections.abc import Sequence

from harness.agent.spec import is_selected
from harness.plan.jobs import Job
from harness.results import names
from harness.results.model import Attempt
from harness.results.outcomes import Run
from harness.util.patterns import keyword_matches, matches
from harness.util.text import first_line
from harness.verdicts.attempt.scripts import ScriptRuns
from harness.verdicts.job.recorder import JobRecorder

_UNREACHED_ADVICE = "Fix what ended the command, or take out its option to stop at a failure."


class ScriptResults:
    """Lasts as long as a job has attempts. Call `record` after each of a script, then `close`."""

    def __init__(self, job: Job, job_recorder: JobRecorder) -> None:
        self._job = job
        self._job_recorder = job_recorder
        # Why each test was not reached. A retry may yet give it a result.
        self._unreached: dict[str, str] = {}
        # The failures that have no counterpart in a good attempt, such as that of an import.
        self._faults_outside_tests: set[str] = set()

    def record(self, attempt: Attempt, shown: ScriptRuns, has_ended: bool) -> tuple[str, ...]:
        """Return the names that now have a result, with the script's if it need not run again."""
        script = attempt.target
        tests = [test for test in (*shown.runs, *shown.unreached) if test != script]
        counted = dict.fromkeys(test for test in tests if self._counts(test, shown))
        self._leave_out([test for test in tests if test not in counted])
        runs = {test: shown.runs[test] for test in counted if test in shown.runs}
        runs |= self._outside_tests(script, shown, runs)
        collected = [test for test in counted | runs if not names.is_synthetic(test)]
        if not (shown.has_runner or shown.runs):
            collected = [script]
        self._job_recorder.record(attempt, collected, runs)
        for test, its_runs in runs.items():
            if _has_failed(its_runs) and (test == script or names.is_synthetic(test)):
                self._faults_outside_tests.add(test)
        if has_ended:
            unreached = (test for test in shown.unreached if test in collected)
            self._unreached.update(dict.fromkeys(unreached, _why_unreached(script, shown)))
        is_judged = bool(shown.runs or shown.unreached)
        return tuple(dict.fromkeys([script, *runs])) if is_judged else ()

    def close(self) -> None:
        for test, why in self._unreached.items():
            self._job_recorder.give_up_on([test], why, _UNREACHED_ADVICE)

    def _counts(self, test: str, shown: ScriptRuns) -> bool:
        """A selection cannot leave out what may have kept a selected test from running."""
        has_failed = _has_failed(shown.runs.get(test, ()))
        if has_failed and (names.is_synthetic(test) or test in shown.fatal):
            return True
        # `--failed` must not be green when it has seen that a fix broke another test.
        is_broken_anew = has_failed and self._job.is_rerun
        return self._fits_keyword(test) and (is_broken_anew or self._is_named(test))

    def _is_named(self, test: str) -> bool:
        return is_selected(test, self._job.tests or None)

    def _fits_keyword(self, test: str) -> bool:
        return keyword_matches(self._job.keyword or "", f"{self._job.suite_name} {test}")

    def _leave_out(self, tests: Sequence[str]) -> None:
        job_recorder = self._job_recorder
        job_recorder.deselected += sum(test not in job_recorder.left_out for test in tests)
        job_recorder.left_out.update(dict.fromkeys(tests))

    def _outside_tests(
        self, script: str, shown: ScriptRuns, counted: dict[str, list[Run]]
    ) -> dict[str, list[Run]]:
        """Beside its tests, a script has a result only if it failed, or something rests on it."""
        own = shown.runs.get(script)
        if not own:
            return {}
        if _has_failed(own):
            return {script: own}
        if not shown.has_runner:
            if self._is_named(script) and self._fits_keyword(script):
                return {script: own}
            self._leave_out([script])
            return {}
        has_run_a_test = any(run.outcome != "skipped" for runs in counted.values() for run in runs)
        if len(own) < (self._job.suite.ranks or 1) or not has_run_a_test:
            return {}
        passes = {}
        for test in sorted(self._faults_outside_tests):
            if names.script_of(test) == script and test not in counted:
                passes[test] = own
        if self._is_judged_as_a_whole(script) and not any(map(_has_failed, shown.runs.values())):
            passes[script] = own
        return passes

    def _is_judged_as_a_whole(self, script: str) -> bool:
        """Say whether it has metrics, or an [[expect]] that requires it to fail."""
        for entry in self._job.expectations:
            if entry.strict and any(matches(script, glob) for glob in entry.test):
                return True
        return bool(self._job.metrics)


def _has_failed(runs: Sequence[Run]) -> bool:
    return any(run.is_failure for run in runs)


def _why_unreached(script: str, shown: ScriptRuns) -> str:
    """Quote the fault, so that an [[expect]] which declares it for the script covers the rest."""
    for test in shown.fatal:
        where = "outside its tests" if test == script else f"in {test}"
        if runs := shown.runs.get(test):
            return f"the command ended {where}: {first_line(runs[0].message)}"
    return "the command ended before it"
