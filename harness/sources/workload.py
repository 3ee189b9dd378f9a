"""What a job copies into its cell, and the targets that each get their own processes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from harness.agent.spec import is_selected, lies_in
from harness.config.project import Project
from harness.pins.conditions import holds
from harness.plan.jobs import Job
from harness.plan.order import files_of
from harness.sources.ignored import ignored_in
from harness.sources.scripts import is_wanted_script
from harness.sources.tool_settings import (
    expand_all,
    named_configuration,
    pytest_file_above,
    read_by_coverage,
    read_by_pytest,
)
from harness.sources.volumes import bound_in_place, is_hidden_by_a_volume, mounted_paths
from harness.util.errors import ConfigError
from harness.util.files import expand, files_under

_MAX_COPIED_BYTES = 1 << 30

# Why a job cannot start with its files, and how to fix that.
Problem = tuple[str, str]


@dataclass(frozen=True)
class Target:
    """One script, or pytest on some paths: all of the suite's, or one if files are isolated."""

    title: str
    paths: list[str] = field(default_factory=list)
    # Set if that one path is a file. In a folder, pytest finds the files.
    file: str | None = None
    script: list[str] | None = None
    # Set for those tests of a file whose `parallel` marker asks for another number of ranks.
    tests: list[str] = field(default_factory=list)
    ranks: int | None = None
    # The files among `paths` that an earlier launch has died of.
    fatal_imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """What one job copies into its cell, and what it runs there."""

    files: dict[str, Path]
    targets: list[Target]
    unmatched_paths: list[str]
    # The scripts and paths that the selection leaves out.
    left_out: list[str]
    problem: Problem | None = None


def workload_of(
    job: Job, root: Path, project: Project, own_files: Collection[Path] = ()
) -> Workload:
    """Work out what a job runs, and which files it needs, from its source and from the project.

    `own_files` are the harness's, such as its history, and are not copied.
    """
    suite = job.suite
    matches = {pattern: expand(root, pattern) for pattern in suite.paths}
    unmatched = [pattern for pattern, found in matches.items() if not found]
    paths = list(dict.fromkeys(chain.from_iterable(matches.values())))
    from_source = _source_files(job, root, paths)
    from_project = files_under(project.root, expand_all(project.root, suite.project_files))
    files = {}
    for name, path in (from_source | from_project).items():
        if path not in own_files and not is_hidden_by_a_volume(name, job.cell):
            files[name] = path
    if sum(path.stat().st_size for path in files.values()) > _MAX_COPIED_BYTES:
        raise ConfigError(
            f"{root}: over {_MAX_COPIED_BYTES >> 30} GiB to copy into each attempt of "
            f"{job.suite_name}. List what its tests need in the suite's `files`, or mount data "
            "with `volumes`."
        )
    if suite.command:
        targets, left_out = _select_scripts(job, files)
    else:
        targets, left_out = _select_paths(job, root, paths, files)
    if suite.setup and suite.paths and left_out and not targets:
        # The tests that were asked for may be ones that `setup` makes.
        targets = [Target(job.suite_name)]
    problem = (
        _bad_project_files(job, project.root, from_source, from_project)
        or _hidden_test(job, root, paths)
        or _empty_cwd(job, files)
        or _missing_configuration(job, root, project, files)
    )
    return Workload(files, targets, unmatched, left_out, problem)


def _select_scripts(job: Job, files: Mapping[str, Path]) -> tuple[list[Target], list[str]]:
    """Return the variants of the suite's command to run, and the names of the others."""
    variants = job.suite.variants or {job.table_name: []}
    commands = {name: [*job.suite.command, *flags] for name, flags in variants.items()}
    selected = [name for name in variants if is_wanted_script(job, name, commands[name], files)]
    if job.shard:
        of_this_shard = job.shard.take(selected)
        selected = [name for name in selected if name in of_this_shard]
    targets = [Target(name, script=commands[name]) for name in selected]
    return targets, [name for name in variants if name not in selected]


def _select_paths(
    job: Job, root: Path, paths: Sequence[Path], files: Mapping[str, Path]
) -> tuple[list[Target], list[str]]:
    """Return the targets for the paths that --test asks for, and the names of the other paths."""
    asked = files_asked_for(job)
    selected = []
    left_out = []
    for path in paths:
        copied = files.keys() & files_under(root, [path], bound_in_place(job.cell, root))
        if not copied:
            continue
        name = path.relative_to(root).as_posix()
        if asked is None or any(is_selected(file, asked) for file in copied):
            selected.append(name)
        else:
            left_out.append(name)
    return _pytest_targets(job, selected, files), left_out


def _bad_project_files(
    job: Job, project: Path, from_source: Mapping[str, Path], from_project: Mapping[str, Path]
) -> Problem | None:
    for pattern in job.suite.project_files:
        if not expand(project, pattern):
            return f"No file in {project} matches {pattern}", "Correct the suite's `project_files`."
    for name, path in from_project.items():
        if name in from_source and from_source[name] != path:
            return (
                f"Both the source and the project have {name}",
                "Add it to the suite's `exclude` to take the project's, or rename it.",
            )
    return None


def _hidden_test(job: Job, root: Path, paths: Sequence[Path]) -> Problem | None:
    if not job.cell.container.volumes:
        return None
    for name in files_under(root, paths, bound_in_place(job.cell, root)):
        if is_hidden_by_a_volume(name, job.cell):
            return (
                f"A volume is mounted over the test file {name}",
                "Give the volume another target.",
            )
    return None


def _empty_cwd(job: Job, files: Collection[str]) -> Problem | None:
    cwd = job.suite.cwd
    if cwd == "." or any(name.startswith(f"{cwd}/") for name in files):
        return None
    return (
        f"None of the copied files is in the folder {cwd}",
        "Correct the suite's `cwd`, or add that folder to its `files`.",
    )


def _missing_configuration(
    job: Job, root: Path, project: Project, files: Collection[str]
) -> Problem | None:
    if named := named_configuration(job):
        if named.startswith("../"):
            return f"pytest's -c names {named}, which is not copied", "Move it beside the tests."
        return None
    # A checkout stands for a fetched tree, which has nothing above it.
    is_fetched = job.suite.source and not project.settings.sources[job.suite.source].path
    if is_fetched:
        return None
    above = pytest_file_above(job, root, files)
    if not above:
        return None
    top = "the source's `path`" if job.suite.source else "harness.toml"
    return (
        f"pytest may read {above}, which is above {top} and is not copied",
        f"Move {top} up beside it. If the tests do without it, put an empty pytest.ini in {root}.",
    )


def with_generated(workload: Workload, job: Job, listed: Mapping[str, bool]) -> Workload:
    """Add the paths that the suite's `setup` has made. `listed` says of each if it is a file."""
    if job.suite.command:
        return workload
    paths = []
    for target in workload.targets:
        paths += target.paths
    left_out = list(workload.left_out)
    files = set(workload.files)
    asked = files_asked_for(job)
    for path, is_file in listed.items():
        if path in paths or path in left_out:
            continue
        if asked is None or any(lies_in(name, path) or lies_in(path, name) for name in asked):
            paths.append(path)
            if is_file:
                files.add(path)
        else:
            left_out.append(path)
    return replace(workload, targets=_pytest_targets(job, paths, files), left_out=left_out)


def files_asked_for(job: Job) -> list[str] | None:
    """Return the files and folders that hold the tests of --test, or None without that option."""
    if not job.tests or _needs_every_import(job):
        return None
    return files_of([*job.tests, *job.after, *job.imports])


def _needs_every_import(job: Job) -> bool:
    """Under `--failed`, a file may have failed to import only because of another file's import."""
    has_failed_file = job.is_rerun and any("::" not in test for test in job.tests)
    return has_failed_file and job.suite.launches_for_each == "job"


def _source_files(job: Job, root: Path, paths: Sequence[Path]) -> dict[str, Path]:
    bound = bound_in_place(job.cell, root)
    if job.suite.files is None:
        files = whole_tree(root, _mounted_data(job, root, paths))
    else:
        files = files_under(root, expand_all(root, job.suite.files), bound)
    files.update(files_under(root, paths, bound))
    for name in (*read_by_pytest(root, paths), *read_by_coverage(job, root)):
        files[name] = root / name
    named = named_configuration(job)
    if named and not named.startswith(("/", "../")):
        files.update(files_under(root, [root / named]))
    for name in _excluded(job, root):
        files.pop(name, None)
    return files


def _mounted_data(job: Job, root: Path, paths: Sequence[Path]) -> set[Path]:
    """Return what the cell mounts, less any folder that also holds what the suite runs."""
    suite = job.suite
    code = [*paths, root / suite.cwd]
    for word in chain(suite.command, suite.setup, suite.wrapper):
        path = root / suite.cwd / word
        if path.suffix in (".py", ".sh"):
            code.append(path)
    data = set()
    for mounted in mounted_paths(job.cell):
        if not any(path.is_relative_to(mounted) for path in code):
            data.add(mounted)
    return data


def _excluded(job: Job, root: Path) -> dict[str, Path]:
    patterns = [entry.path for entry in job.suite.exclude if holds(entry.when, job.cell)]
    return files_under(root, expand_all(root, patterns))


def whole_tree(root: Path, mounted: set[Path]) -> dict[str, Path]:
    """Leave out what git ignores, which is where data sets and build output are."""
    return files_under(root, [root], ignored_in(root), mounted)


def _pytest_targets(job: Job, paths: list[str], files: Collection[str]) -> list[Target]:
    if not paths:
        return []
    if job.suite.launches_for_each == "job":
        return [Target(job.suite_name, paths)]
    # Files may initialise MPI as they are imported, each in its own way.
    targets = []
    for path in paths:
        file = path if path in files else None
        targets.append(Target(path, [path], file))
    return targets
