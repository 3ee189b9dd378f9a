"""Run a request's jobs at one commit after another, in a scratch worktree."""

import contextlib
import io
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.agent.spec import is_selected
from harness.app.bisect_earlier import with_all_before
from harness.app.context import open_context
from harness.app.planning import open_project
from harness.app.trials import RunTrial
from harness.builders.host import HostBuilder
from harness.builders.virtualenv.recipe import recipe_files
from harness.config.project import Project
from harness.plan.jobs import Plan
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest, Selection
from harness.reports.console import Console
from harness.results.model import JobResult
from harness.results.names import selector_of
from harness.sweep.commits.worktree import MissingCommit, Worktree
from harness.sweep.ends import End, for_metric
from harness.util.concurrency import Cancel
from harness.util.errors import ConfigError
from harness.util.patterns import keyword_matches


class CommitRunner:
    """Made for one bisection. Each call checks out a commit, and reads the project anew there.

    Set `edits` to the tracked files for which the user's versions stand in, and then call
    `jobs_of_bad_end` before the others. After `add_earlier_tests`, the selected tests run behind
    all those that come before them.
    """

    def __init__(
        self,
        request: RunRequest,
        project: Project,
        worktree: Worktree,
        bad: str,
        metric: str | None,
        run_trial: RunTrial,
        cancel: Cancel,
        console: Console,
    ) -> None:
        self.edits: Collection[str] = ()
        self._request = _moved(request, project, worktree)
        self._project = project
        self._worktree = worktree
        self._bad = bad
        self._metric = metric
        self._run_trial = run_trial
        self._cancel = cancel
        self._console = console
        self._last_commit = ""
        self._references: dict[str, str] = {}
        self._shares_a_process = False
        self.has_earlier_tests = False
        self._tops = [project.root, *checkouts_of(request, project).values()]
        self._config = worktree.name_of(request.config) if request.config.exists() else None
        # The host's Python may have the user's checkout installed, and has to get the commit's.
        self._import_folders = HostBuilder(os.environ).import_folders() if project.on_host else []

    def jobs_of_bad_end(self) -> list[str]:
        with self._at(self._bad):
            plan = self._plan(self._request)
        self._references = {job.name: job.reference_cell for job in plan.jobs if job.reference_cell}
        self._shares_a_process = any(job.suite.shares_a_process for job in plan.jobs)
        return [job.name for job in plan.jobs if self._metric in (None, *job.metrics)]

    def add_earlier_tests(self) -> bool:
        """Return False if the selection leaves out no test that could run in the same process."""
        selection = self._request.selection
        named = selection.tests or self._request.test_paths
        is_narrowed = bool(selection.keyword) or not set(named) <= {os.curdir}
        if is_narrowed and self._shares_a_process:
            self._request = self._request.selecting(tests=named)
            self.has_earlier_tests = True
        return self.has_earlier_tests

    def file_of(self, test: str) -> str | None:
        """Name the file of a test within the repository, if the bad end or the user has it."""
        for top in self._tops:
            path = top / test.partition("::")[0]
            name = self._worktree.name_of(path)
            if name and (path.is_file() or self._worktree.git.has_file(self._bad, name)):
                return name
        return None

    def run(self, commit: str, job: str, tests: Sequence[str]) -> JobResult:
        return self._run(commit, job, tests, ())

    def run_borrowing(
        self, commit: str, job: str, tests: Sequence[str], test: str
    ) -> JobResult | None:
        name = self.file_of(test)
        if not name or name in self.edits or not self._worktree.git.has_file(self._bad, name):
            return None
        return self._run(commit, job, tests, (self._bad, name))

    def _run(
        self, commit: str, job: str, tests: Sequence[str], borrowed: tuple[str, ...]
    ) -> JobResult:
        if commit != self._last_commit:
            self._last_commit = commit
            self._console.line((f"at {self._worktree.git.commit(commit)}", "dim"))
        cell, _, suite = job.partition("/")
        selected = tuple(tests) or self._request.selection.tests
        cells = (cell, self._references[job]) if job in self._references else (cell,)
        request = self._request.selecting(cells=cells, suites=(suite,), tests=selected)
        try:
            with self._at(commit, borrowed):
                plan = self._plan(request)
                # It would name the runtime for each trial.
                with open_context(plan, request, Console(io.StringIO())) as context:
                    results = self._run_trial(plan, context, commit[:12])
                    context.cancel.check()
        except (ConfigError, MissingCommit) as error:
            self._cancel.check()
            return JobResult(cell, suite, "not-run", str(error).removesuffix("."))
        not_planned = JobResult(cell, suite, "not-run", f"it has no job {job}")
        ran = next((result for result in results.jobs if result.name == job), not_planned)
        return _without_earlier_tests(ran, request.selection) if self.has_earlier_tests else ran

    def _plan(self, request: RunRequest) -> Plan:
        """A known failure is still a failure here, or the commit that declared it would count."""
        after = (os.curdir,) if self.has_earlier_tests else ()
        project = open_project(request.selecting(after=after))
        project = replace(project, settings=project.settings.model_copy(update={"expect": []}))
        selection = request.selection
        if self._metric is not None:
            end, selection = for_metric(End(project.cells[0], project), self._metric, selection)
            project = end.project
        plan = make_plan(project, selection)
        if not self.has_earlier_tests:
            return plan
        grid = [with_all_before(job) if job.suite.shares_a_process else job for job in plan.grid]
        return replace(plan, grid=tuple(grid))

    @contextlib.contextmanager
    def _at(self, commit: str, borrowed: tuple[str, ...] = ()) -> Iterator[None]:
        """Within the block, all is as if the user had started the harness in the worktree."""
        worktree = self._worktree
        own = set(self.edits)
        if self._config and not worktree.git.has_file(commit, self._config):
            names = filter(None, map(worktree.name_of, harness_files(self._project)))
            own.update(name for name in names if not worktree.git.has_file(commit, name))
        worktree.check_out(commit, own, borrowed)
        self._cancel.check()
        folder = worktree.place_of(Path.cwd())
        if not folder.is_dir():
            folder = worktree.git.folder
        with _working_in(folder, {"PWD": str(folder), "PYTHONPATH": self._python_path()}):
            yield

    def _python_path(self) -> str:
        folders = []
        for name in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
            folders.append(
                self._worktree.place_of(Path(name)) if os.path.isabs(name) else Path(name)
            )
        installed = filter(self._worktree.name_of, self._import_folders)
        folders += map(self._worktree.place_of, installed)
        return os.pathsep.join(dict.fromkeys(map(str, folders)))


def _without_earlier_tests(job: JobResult, selection: Selection) -> JobResult:
    """A failure of an earlier test is not the one that was asked about."""

    def is_wanted(test: str) -> bool:
        if selector_of(test) is None:
            return True
        is_named = is_selected(test, selection.tests or None)
        return is_named and keyword_matches(selection.keyword or "", test)

    return replace(job, tests=tuple(test for test in job.tests if is_wanted(test.id)))


def checkouts_of(request: RunRequest, project: Project) -> dict[str, Path]:
    """Map each source that is a folder on this machine to that folder."""
    declared = project.settings.sources.items()
    folders = {name: project.root / source.path for name, source in declared if source.path}
    return folders | dict(request.sources)


def harness_files(project: Project) -> set[Path]:
    """List what a project has only for the harness, and so lacks in its older commits."""
    files = set(project.config_files)
    for cell in project.cells:
        if cell.build:
            files.add(cell.build.dockerfile)
        if project.settings.venv:
            files.update(recipe_files(project, cell.args).values())
    return files


def _moved(request: RunRequest, project: Project, worktree: Worktree) -> RunRequest:
    sources = dict(request.sources)
    # Otherwise each commit's harness.toml says where they are.
    if not worktree.name_of(project.root):
        sources = checkouts_of(request, project)
    return replace(
        request,
        config=worktree.place_of(project.root) / request.config.name,
        sources=tuple((name, worktree.place_of(path)) for name, path in sources.items()),
        packages=tuple((name, worktree.place_of(path)) for name, path in request.packages),
    )


@contextlib.contextmanager
def _working_in(folder: Path, variables: Mapping[str, str]) -> Iterator[None]:
    here = Path.cwd()
    environ = dict(os.environ)
    try:
        os.chdir(folder)
        os.environ.update({name: value for name, value in variables.items() if value})
        yield
    finally:
        os.chdir(here)
        os.environ.clear()
        os.environ.update(environ)
