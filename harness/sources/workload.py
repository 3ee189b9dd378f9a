"""What a job copies into its cell, and the targets that each get their own processes."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.agent.spec import is_selected
from harness.pins.pinned import holds
from harness.plan.jobs import Job
from harness.sources.checkouts import ask_git
from harness.util.errors import ConfigError
from harness.util.files import expand, files_under
from harness.util.patterns import keyword_matches

_MAX_COPIED_BYTES = 1 << 30
_ONLY_FOR_PYTEST = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_ALSO_FOR_PYTEST = ("pyproject.toml", "tox.ini", "setup.cfg")
_PYTEST_SECTION = re.compile(rb"\[(tool[.:])?pytest[\].]")


@dataclass(frozen=True)
class Target:
    """One script, or pytest on some paths: all of the suite's, or under ranks one of them."""

    title: str
    paths: list[str] = field(default_factory=list)
    # Under ranks, its one file. pytest finds those of a folder.
    file: str | None = None
    script: list[str] | None = None


@dataclass(frozen=True)
class Workload:
    files: dict[str, Path]
    targets: list[Target]
    unmatched_paths: list[str]
    # The scripts and paths that the selection leaves out.
    left_out: list[str]
    # The conftest.py and configuration files that plain pytest would read, but are not copied.
    uncopied: list[str]


def workload_of(job: Job, root: Path, own_files: Collection[Path] = ()) -> Workload:
    """Work out what a job runs, and which files it needs.

    `own_files` are the harness's, such as its history, and are not copied.
    """
    suite = job.suite
    named = {pattern: expand(root, pattern) for pattern in suite.paths}
    paths = list(dict.fromkeys(path for found in named.values() for path in found))
    excluded = _excluded(job, root)
    copied = _files(job, root, paths, excluded)
    files = {name: path for name, path in copied.items() if path not in own_files}
    if suite.command:
        names = [target.title for target in _scripts(job)]
        targets = [target for target in _scripts(job) if _is_wanted_script(job, target.title)]
        wanted = [target.title for target in targets]
    else:
        held = {
            p.relative_to(root).as_posix(): files.keys() & files_under(root, [p]) for p in paths
        }
        names = [path for path in held if held[path]]
        asked = files_asked_for(job)
        wanted = [path for path in names if asked is None or not held[path].isdisjoint(asked)]
        targets = list(_pytest_targets(job, wanted, files))
    unmatched = [pattern for pattern, found in named.items() if not found]
    left_out = [name for name in names if name not in wanted]
    accounted_for = {*files, *excluded}
    uncopied = [name for name in _read_by_pytest(root, paths) if name not in accounted_for]
    return Workload(files, targets, unmatched, left_out, uncopied)


def files_asked_for(job: Job) -> list[str] | None:
    """Return the files that hold the tests of --test, or None without that option."""
    return list(dict.fromkeys(test.partition("::")[0] for test in job.tests)) or None


def _files(
    job: Job, root: Path, paths: Sequence[Path], excluded: Collection[str]
) -> dict[str, Path]:
    if job.suite.files is None:
        files = _whole_tree(root)
    else:
        files = files_under(root, (path for one in job.suite.files for path in expand(root, one)))
    files.update(files_under(root, paths))
    for name in excluded:
        files.pop(name, None)
    if sum(path.stat().st_size for path in files.values()) > _MAX_COPIED_BYTES:
        raise ConfigError(
            f"{root}: over {_MAX_COPIED_BYTES >> 30} GiB to copy into each attempt of "
            f"{job.suite_name}. List what its tests need in the suite's `files`."
        )
    return files


def _excluded(job: Job, root: Path) -> dict[str, Path]:
    patterns = (one.path for one in job.suite.exclude if holds(one.when, job.cell))
    return files_under(root, [path for pattern in patterns for path in expand(root, pattern)])


def _read_by_pytest(root: Path, paths: Sequence[Path]) -> Iterator[str]:
    """Name the files above the tests that can change which tests exist, and whether they pass."""
    for folder in sorted({above for path in paths for above in path.relative_to(root).parents}):
        for name in (*_ONLY_FOR_PYTEST, *_ALSO_FOR_PYTEST):
            file = root / folder / name
            if file.is_file() and (
                name in _ONLY_FOR_PYTEST or _PYTEST_SECTION.search(file.read_bytes())
            ):
                yield (folder / name).as_posix()


def _whole_tree(root: Path) -> dict[str, Path]:
    """Leave out what git ignores, which is where data sets and build output are."""
    listing = ask_git(
        root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    ignored = {root / name for name in (listing or "").split("\0") if name} - {root}
    return files_under(root, [root], skipping=ignored)


def _scripts(job: Job) -> Iterator[Target]:
    for name, flags in (job.suite.variants or {job.suite_name: []}).items():
        yield Target(name, script=[*job.suite.command, *flags])


def _is_wanted_script(job: Job, name: str) -> bool:
    is_named = is_selected(name, job.tests or None)
    return is_named and keyword_matches(job.keyword or "", f"{job.suite_name} {name}")


def _pytest_targets(job: Job, paths: list[str], files: Collection[str]) -> Iterator[Target]:
    if job.suite.ranks:
        # Files may initialise MPI as they are imported, each in its own way.
        yield from (Target(one, [one], one if one in files else None) for one in paths)
    elif paths:
        yield Target(job.suite_name, paths)
