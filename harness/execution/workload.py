"""What a job copies into its cell, and the separate launches that it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.agent.spec import is_selected
from harness.config.conditions import holds
from harness.errors import ConfigError
from harness.execution.collection import collected_in
from harness.execution.sources import ask_git
from harness.keywords import keyword_matches
from harness.plan import Job
from harness.trees import expand, files_under

_MAX_COPIED_BYTES = 1 << 30


@dataclass(frozen=True)
class Launch:
    """One script, one test file under ranks, or all of a suite's paths without ranks."""

    title: str
    paths: list[str] = field(default_factory=list)
    file: str | None = None
    script: list[str] | None = None


@dataclass(frozen=True)
class Workload:
    files: dict[str, Path]
    launches: list[Launch]
    unmatched_paths: list[str]
    # The selection left out a script or a whole file.
    is_narrowed: bool


def workload_of(job: Job, root: Path) -> Workload:
    suite = job.suite
    named = {pattern: expand(root, pattern) for pattern in suite.paths}
    paths = list(dict.fromkeys(path for found in named.values() for path in found))
    files = _files(job, root, paths)
    if suite.command:
        launches = list(_scripts(job))
        wanted = [launch for launch in launches if _is_wanted_script(job, launch.title)]
    else:
        launches = list(_pytest_launches(job, root, paths, files))
        wanted = [narrowed for launch in launches if (narrowed := _narrowed(job, launch, files))]
    unmatched = [pattern for pattern, found in named.items() if not found]
    return Workload(files, wanted, unmatched, len(wanted) < len(launches))


def _files(job: Job, root: Path, paths: Sequence[Path]) -> dict[str, Path]:
    if job.suite.files is None:
        files = _whole_tree(root)
    else:
        files = files_under(root, (path for one in job.suite.files for path in expand(root, one)))
    files.update(files_under(root, paths))
    excluded = [
        path
        for exclusion in job.suite.exclude
        if holds(exclusion.when, job.cell)
        for path in expand(root, exclusion.path)
    ]
    for name in files_under(root, excluded):
        files.pop(name, None)
    if sum(path.stat().st_size for path in files.values()) > _MAX_COPIED_BYTES:
        raise ConfigError(
            f"{root}: over {_MAX_COPIED_BYTES >> 30} GiB to copy into each launch of "
            f"{job.suite_name}. List what its tests need in the suite's `files`."
        )
    return files


def _whole_tree(root: Path) -> dict[str, Path]:
    """Leave out what git ignores, which is where data sets and build output are."""
    listing = ask_git(
        root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    ignored = {root / name for name in (listing or "").split("\0") if name} - {root}
    return files_under(root, [root], skipping=ignored)


def _scripts(job: Job) -> Iterator[Launch]:
    for name, flags in (job.suite.variants or {job.suite_name: []}).items():
        yield Launch(name, script=[*job.suite.command, *flags])


def _is_wanted_script(job: Job, name: str) -> bool:
    is_named = is_selected(name, job.tests or None)
    return is_named and keyword_matches(job.keyword or "", f"{job.suite_name} {name}")


def _pytest_launches(
    job: Job, root: Path, paths: Sequence[Path], files: dict[str, Path]
) -> Iterator[Launch]:
    kept = {path: [name for name in files_under(root, [path]) if name in files] for path in paths}
    if not job.suite.ranks:
        if targets := [path.relative_to(root).as_posix() for path in paths if kept[path]]:
            yield Launch(job.suite_name, targets)
        return
    # Files may initialise MPI as they are imported, each in its own way.
    # pytest gets the folder, since it applies no rule of ignoring to a file given by name.
    targets_by_file: dict[str, str] = {}
    for path, names in kept.items():
        target = path.relative_to(root).as_posix()
        if path.is_file():
            targets_by_file.update(dict.fromkeys(names, target))
        else:
            for name in collected_in(target, names, files, job.suite.pytest_args):
                targets_by_file.setdefault(name, target)
    for name, target in targets_by_file.items():
        yield Launch(name, [target], name)


def _narrowed(job: Job, launch: Launch, files: dict[str, Path]) -> Launch | None:
    """Import only the files that hold the tests asked for."""
    if not job.tests:
        return launch
    asked = dict.fromkeys(test.partition("::")[0] for test in job.tests)
    if launch.file:
        return launch if launch.file in asked else None
    paths = [
        file
        for file in asked
        if file in files and any(Path(file).is_relative_to(path) for path in launch.paths)
    ]
    return Launch(launch.title, paths) if paths else None
