"""`harness bisect --commits`: find the commit by which a test or a metric got worse."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from harness.app.commit_runner import CommitRunner, checkouts_of, harness_files
from harness.app.context import cancelling_on_signals
from harness.app.run import project_with_suites
from harness.app.trials import open_trials
from harness.config.project import Project
from harness.plan.request import RunRequest
from harness.plan.sweeps import refresh_token
from harness.reports.console import Console
from harness.sources.checkouts import check_checkouts
from harness.sweep.commits.git import Git, GitFailed, ends_of, repository_of, split_range
from harness.sweep.commits.judges import (
    NO_FAILURE,
    CommitBisection,
    FailureJudge,
    Judge,
    MetricJudge,
)
from harness.sweep.commits.lasting import Breaks
from harness.sweep.commits.search import Outcome
from harness.sweep.commits.worktree import MissingCommit, Worktree, open_worktree
from harness.util.concurrency import Cancel, Cancelled
from harness.util.errors import ConfigError, InfrastructureError, Interruption
from harness.util.text import count_of

_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")


def bisect_commits(
    request: RunRequest, commits: str, checkout: Path | None, console: Console, metric: str | None
) -> CommitBisection:
    names = split_range(commits)
    project = project_with_suites(request)
    check_checkouts(project, dict(request.sources))
    origin = _repository_meant(request, project, names, checkout)
    good, bad = ends_of(origin, *names)
    count = int(origin.run("rev-list", "--count", f"{good}..{bad}", "--"))
    console.line((f"Bisecting {count_of(count, 'commit')} of {origin.folder}.", "bold"))
    if good != origin.hash_of(names[0]):
        console.line(f"The ends have parted, so their base is the good end: {origin.commit(good)}")
    # Each floating pin is looked up once, or a new release could pass for a commit's fault.
    request = request.selecting(refresh=refresh_token())
    with (
        _interruptible() as cancel,
        open_trials(request.out.absolute(), console) as run_trial,
        open_worktree(origin) as worktree,
    ):
        runner = CommitRunner(request, project, worktree, bad, metric, run_trial, cancel, console)
        blank = partial(
            CommitBisection, metric=metric, repository=str(origin.folder), good=good, bad=bad
        )

        def search() -> CommitBisection:
            unanswered = []
            for edits in _edits_to_try(request, project, worktree, runner, bad):
                runner.edits = edits
                found = blank([], edits=edits, needs_earlier_tests=runner.has_earlier_tests)
                judge = _judge_for(found, runner)
                found.problem = judge.compare_ends(_jobs(runner, metric))
                if found.problem is None:
                    _search(found, worktree.git, judge, console)
                    return found
                unanswered.append(found)
            return unanswered[0]

        found = search()
        if found.problem == NO_FAILURE and runner.add_earlier_tests():
            console.line(("The selection passes by itself. Adding the tests before it.", "bold"))
            behind = search()
            if behind.test:
                found = behind
        return _with_cell(found)


@contextmanager
def _interruptible() -> Iterator[Cancel]:
    """Ctrl-C also ends the git that is running, whose failure is then no news."""
    cancel = Cancel()
    try:
        with cancelling_on_signals(cancel):
            yield cancel
            cancel.check()
    except (Cancelled, GitFailed, MissingCommit) as error:
        if cancel.requested:
            raise Interruption(cancel.signal_name) from None
        raise InfrastructureError(f"{error}.") from error


def _repository_meant(
    request: RunRequest, project: Project, ends: tuple[str, str], checkout: Path | None
) -> Git:
    """A checkout on the command line comes before the project, if both have these commits."""
    typed = [path for _, path in (*request.sources, *request.packages) if path.is_dir()]
    groups = [typed, [project.root], list(checkouts_of(request, project).values())]
    repositories = [
        list(dict.fromkeys(filter(None, map(repository_of, group)))) for group in groups
    ]
    known = [git for group in repositories for git in group]
    if checkout:
        git = repository_of(checkout)
        if git not in known or git is None:
            raise ConfigError(
                f"--checkout: {checkout} is not the git checkout of the project, a source or a "
                "--package. Give one of those."
            )
        return git
    if not known:
        raise ConfigError(
            f"--commits: {project.root} is in no git repository. Go to a checkout, or name one "
            "with --source or --package."
        )
    for group in repositories:
        having = [git for git in group if all(map(git.hash_of, ends))]
        if len(having) > 1:
            places = " and ".join(str(git.folder) for git in having)
            raise ConfigError(f"--commits: {places} have these commits. Choose with --checkout.")
        if having:
            return having[0]
    return known[0]


def _edits_to_try(
    request: RunRequest, project: Project, worktree: Worktree, runner: CommitRunner, bad: str
) -> list[list[str]]:
    """First take the user's edits of tests and settings, then none: they may hide the culprit."""
    settings = set(map(worktree.name_of, harness_files(project)))
    named = set(filter(None, map(runner.file_of, request.selection.tests + request.test_paths)))
    edits = {name for name in named if not worktree.git.has_file(bad, name)}
    for name in worktree.edited():
        if name in settings or name in named or _TEST_FILE.search(name):
            edits.add(name)
    edits -= set(worktree.untracked)
    return [sorted(edits), []] if edits else [[]]


def _judge_for(found: CommitBisection, runner: CommitRunner) -> Judge:
    return FailureJudge(found, runner) if found.metric is None else MetricJudge(found, runner)


def _jobs(runner: CommitRunner, metric: str | None) -> list[str]:
    jobs = runner.jobs_of_bad_end()
    if not jobs:
        lack = f"gives {metric}" if metric else "applies to a selected cell"
        raise ConfigError(f"At the bad end, no selected suite {lack}. Check --suite and --cell.")
    return jobs


def _search(found: CommitBisection, git: Git, judge: Judge, console: Console) -> None:
    in_range = set(git.run("rev-list", f"{found.good}..{found.bad}", "--").split())

    @cache
    def outcome(commit: str) -> str:
        if commit == found.bad:
            return "fails"
        trial = judge.try_at(commit)
        if commit in in_range:
            found.trials.append(trial)
        word = "skipped" if trial.outcome == "inconclusive" else trial.outcome
        detail = f" ({trial.detail})" if trial.detail else ""
        console.line((f"{word}: ", "bold"), str(git.commit(commit)), detail)
        return trial.outcome

    lasting = Breaks(git, found.bad, outcome).lasting(found.good)
    suspects = lasting.suspects
    if len(suspects) > 1:
        found.inconclusive = True
        found.problem = f"Skipped commits leave {len(suspects)} that may be the first bad one"
    elif lasting.undone:
        found.problem = judge.confirm(found.bad, lasting.undone)
    else:
        found.problem = _doubt_about(suspects[0], git, judge, outcome, console)
    if found.problem and not found.inconclusive:
        return
    if lasting.doubt:
        found.inconclusive = True
        found.problem = (
            f"This commit broke it, but may no longer be the cause, since {lasting.doubt}"
        )
    found.still_the_cause = lasting.proof
    found.culprits = suspects
    found.commits = [git.commit(commit) for commit in suspects]


def _doubt_about(
    culprit: str, git: Git, judge: Judge, outcome: Outcome, console: Console
) -> str | None:
    parents = git.parents(culprit)
    for parent in parents:
        if outcome(parent) == "passes":
            console.line(("Checking ", "bold"), f"{git.commit(culprit)}, against its parent")
            return judge.confirm(culprit, parent)
    if any(outcome(parent) == "absent" for parent in parents):
        return f"The test never passed. It has failed since it came, with {git.commit(culprit)}"
    return f"The good end passed at first, but no parent of {git.commit(culprit)} does now"


def _with_cell(found: CommitBisection) -> CommitBisection:
    """The judges know a job only by its name."""
    if found.suite is None:
        return found
    cell, _, suite = found.suite.partition("/")
    return replace(found, cell=cell, suite=suite)
