"""Find the folder that holds a job's tests."""

import re
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from harness.config.project import Project
from harness.config.suite import Suite
from harness.pins.pinned import find_pin
from harness.plan.jobs import Job
from harness.sources.git import GitCache
from harness.util.concurrency import Once
from harness.util.errors import ConfigError, Unavailable, suggest
from harness.util.text import hide_credentials

ONLY_FOR_PYTEST = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
ALSO_FOR_PYTEST = ("pyproject.toml", "tox.ini", "setup.cfg")
_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")


@dataclass(frozen=True)
class Tree:
    root: Path
    # Where it came from, for the results.
    origin: str | None


def check_source_names(project: Project, names: Iterable[str]) -> None:
    for name in names:
        if name not in project.settings.sources:
            raise ConfigError(
                f"--source {name}: no such source. {suggest(name, project.settings.sources)}"
            )


def check_checkouts(project: Project, checkouts: Mapping[str, Path]) -> None:
    check_source_names(project, checkouts)
    for name, path in checkouts.items():
        if not path.is_dir():
            raise ConfigError(f"--source {name}: {path} is not a folder. Give a checkout.")


class Sources:
    def __init__(self, project: Project, checkouts: Mapping[str, Path], git: GitCache) -> None:
        self._project, self._checkouts, self._git = project, checkouts, git
        self._trees: Once[Tree] = Once()

    def tree_of(self, job: Job, installed: Callable[[], Mapping[str, str]]) -> Tree:
        """Return the tree that a job's tests come from.

        `installed` builds the cell, and is called only when the pins do not give the ref.
        """
        name = job.suite.source
        if name is None:
            return self._local(self._project.root)
        source = self._project.settings.sources[name]
        if name in self._checkouts:
            return self._local(self._checkouts[name].absolute())
        if source.path:
            return self._local(self._project.root / source.path)
        assert source.git
        local = self._project.root / source.git
        url = str(local) if ":" not in source.git else source.git
        ref = _PLACEHOLDER.sub(lambda m: _version(job, m[1], installed), source.ref or "HEAD")
        globs = _needed_by(job.suite)
        try:
            return self._trees.get((url, ref, globs), lambda: self._fetched(url, ref, globs))
        except Unavailable as reason:
            raise Unavailable(f"{reason}; --source {name}=PATH takes a checkout") from reason

    def _fetched(self, url: str, ref: str, globs: tuple[str, ...] | None) -> Tree:
        root, commit = self._git.checkout(url, ref, globs)
        return Tree(root, f"{hide_credentials(url)} {ref} {commit}")

    def _local(self, root: Path) -> Tree:
        if not root.is_dir():
            raise Unavailable(f"{root} is not a folder")
        return self._trees.get(root, lambda: Tree(root, ask_git(root, "rev-parse", "HEAD")))


def _needed_by(suite: Suite) -> tuple[str, ...] | None:
    """Return the globs that a suite takes from its source, or None if it takes everything."""
    if suite.files is None or "." in (*suite.paths, *suite.files):
        return None
    # These are fetched even if they are not copied, so that the reports can say so.
    above = {folder for path in suite.paths for folder in PurePosixPath(path).parents}
    for_pytest = (str(f / name) for f in above for name in (*ONLY_FOR_PYTEST, *ALSO_FOR_PYTEST))
    return tuple(sorted({*suite.paths, *suite.files, *for_pytest, ".coveragerc"}))


def ask_git(root: Path, *arguments: str) -> str | None:
    """Return None outside a repository, or without git."""
    try:
        answer = subprocess.run(
            ["git", "-C", root, *arguments], capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return None
    return None if answer.returncode else answer.stdout.decode(errors="surrogateescape").strip("\n")


def _version(job: Job, name: str, installed: Callable[[], Mapping[str, str]]) -> str:
    pin = find_pin(job.cell, name)
    if pin and pin.version:
        return pin.version.public
    distribution = pin.distribution if pin and pin.distribution else canonicalize_name(name)
    if not (version := installed().get(distribution)):
        raise Unavailable(f"the tests follow the version of {name}, which the cell does not have")
    return version.partition("+")[0]
