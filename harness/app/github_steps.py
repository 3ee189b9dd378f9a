"""Carry out the steps that the plan job of the GitHub workflow hands to the other jobs."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from harness.app.publishing import REPORT_SWITCH, annotate, summarise
from harness.ci.github import FORK_NOTICE
from harness.ci.github_files import WORKFLOW, attempt_folder, drop_earlier_attempts
from harness.ci.logs import Annotation
from harness.ci.steps import REPORT_FOLDER, lost_history
from harness.plan.request import DEFAULT_CONFIG
from harness.reports.console import Console
from harness.results.store import load_results
from harness.util.errors import ConfigError, ExitStatus

# Runs one command of the harness, and gives its exit status.
Invoke = Callable[[Sequence[str]], int]
_WRITE_AGAIN = f"Delete {WORKFLOW}, run `harness init --github`, and put your edits back."


class _Step(BaseModel):
    """What `ci/github.py` writes for a step."""

    kind: Literal["check", "build", "test", "release", "report"]
    argv: list[str]
    # For a test step, what it writes. For the report, what it reads.
    folder: Path = Path()
    config: Path = DEFAULT_CONFIG
    may_fail: bool = False
    carries_history: bool = False
    own_history: Path | None = None
    has_holds: bool = False
    has_builds: bool = False
    keeps_fork_off: bool = False


def carry_out(console: Console, invoke: Invoke) -> int:
    text = os.environ.get("HARNESS_STEP", "")
    plan_result = os.environ.get("PLAN_RESULT", "success")
    if not text and plan_result != "success":
        return _fail(console, f"The plan job ended as {plan_result}, so nothing ran. See its log.")
    try:
        step = _Step.model_validate_json(text)
        attempt = int(os.environ.get("GITHUB_RUN_ATTEMPT", "1"))
    except (ValidationError, ValueError):
        raise ConfigError(
            "HARNESS_STEP holds no step. This command is for the workflow that `harness init "
            "--github` writes. There, see whether GitHub withheld an output of the plan job."
        ) from None
    # Only the report shows results outside the log, and only once it knows how the jobs ended.
    os.environ[REPORT_SWITCH] = "off"
    if step.kind in ("build", "test"):
        step.argv = _with_attempt_folder(step, attempt)
    console.line((shlex.join(["harness", *step.argv]), "dim"))
    if step.kind == "report":
        return _report(console, step, invoke)
    status = invoke(step.argv)
    if step.may_fail and status == ExitStatus.RED:
        console.line("The cell is experimental or in a sweep, so the report judges its failures.")
        return ExitStatus.OK
    return status


def _with_attempt_folder(step: _Step, attempt: int) -> list[str]:
    """Return the step's arguments, with this attempt's folder as --out."""
    argv = []
    for word in step.argv:
        if word == str(step.folder):
            word = str(attempt_folder(step.folder, attempt))
        argv.append(word)
    return argv


def _report(console: Console, step: _Step, invoke: Invoke) -> int:
    # With no artifact at all, nothing has made the folder.
    step.folder.mkdir(parents=True, exist_ok=True)
    drop_earlier_attempts(step.folder)
    # This comes before the report, which starts a history where it finds none.
    history_problem = _why_no_history(step)
    status = invoke(step.argv)
    if history_problem:
        _fail(console, history_problem)
        if status == ExitStatus.OK:
            status = ExitStatus.USAGE
    # Results can be green though their job is not: a rerun was lost, or died after its last test.
    plan_result = os.environ.get("PLAN_RESULT") or "unknown"
    test_result = os.environ.get("TEST_RESULT") or "unknown"
    advice = "whatever the results below say. See its log."
    if plan_result != "success":
        status = _fail(console, f"The plan job ended as {plan_result}, {advice}")
    elif os.environ.get("DOWNLOAD_RESULT") == "failure":
        why = "The download of the results failed, so the jobs that are missing below may have run."
        status = _fail(console, f"{why} Re-run this job, or else all jobs.")
    elif problem := _problem_of_builds(step):
        status = _fail(console, problem)
    elif test_result != "success" and status == ExitStatus.OK:
        status = _fail(console, f"A test job ended as {test_result}, {advice}")
    elif problem := _problem_of_held_jobs(step, status):
        status = _fail(console, problem)
    if step.keeps_fork_off:
        console.line(FORK_NOTICE)
        summarise(f"{FORK_NOTICE}\n")
    annotate(console, load_results(REPORT_FOLDER), step.config, excusing_experimental=True)
    summarise((REPORT_FOLDER / "summary.md").read_text(encoding="utf-8"))
    return status


def _problem_of_builds(step: _Step) -> str | None:
    ending = os.environ.get("BUILD_RESULT")
    if not step.has_builds or ending == "success":
        return None
    if not ending:
        return (
            f"The plan has a --registry, and this workflow has no job that pushes. {_WRITE_AGAIN}"
        )
    return f"A build job ended as {ending}, so an image may not be in the registry. See its log."


def _problem_of_held_jobs(step: _Step, status: int) -> str | None:
    endings = os.environ.get("HELD_RESULTS", "").split()
    if step.has_holds and not endings:
        why = "harness.toml has a [[hold]], and this workflow has no jobs for held ones."
        return f"{why} {_WRITE_AGAIN}"
    bad = [ending for ending in endings if ending not in ("success", "skipped")]
    has_failed_release = "failure" in endings[::2]
    if bad and (status == ExitStatus.OK or has_failed_release):
        return f"A held job or its release ended as {bad[0]}, whatever the results below say."
    return None


def _why_no_history(step: _Step) -> str | None:
    if step.own_history and not step.own_history.is_file():
        return lost_history(step.own_history)
    if step.carries_history and os.environ.get("HISTORY_RESULT") != "success":
        return (
            "A sweep or a metric's tolerance needs a history, and this workflow restored none. If "
            f"it has no step for that, delete {WORKFLOW}, run `harness init --github`, and put "
            "your edits back."
        )
    return None


def _fail(console: Console, why: str) -> ExitStatus:
    console.annotate(Annotation("error", "FAILED", why))
    summarise(f"## FAILED: {why}\n")
    return ExitStatus.RED
