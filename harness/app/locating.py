"""Find the project that a command is about, and name the typed paths as pytest does."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from harness.agent.spec import file_of, lies_in
from harness.builders.virtualenv.package_tree import PACKAGING
from harness.config.settings import Settings
from harness.config.toml_file import read_table
from harness.plan.request import DEFAULT_CONFIG, DEFAULT_OUT, RunRequest
from harness.results.model import RESULTS_FILE
from harness.sources.tool_settings import configuration_in, default_test_paths, find_test_files
from harness.util.errors import ConfigError, suggest

_TEST_FOLDERS = ("tests", "test", "testing")

# Says whether a typed path is there. For `bisect --commits`, only a commit may have it.
Exists = Callable[[Path], bool]


def located(
    request: RunRequest, paths: Sequence[str] | None, is_rerun: bool, exists: Exists
) -> RunRequest:
    """Complete a request that has no --config. `paths` is None if the command takes no PATH."""
    typed = [*(paths or ()), *request.selection.tests]
    start = _common_folder(typed, exists)
    config = nearest_config(Path.cwd()) or nearest_config(start)
    if is_rerun:
        root = _absolute(config).parent if config else _root_above(start)
        return _for_a_rerun(request, paths or (), root, config)
    if config or paths is None:
        return with_test_ids(replace(request, config=config or DEFAULT_CONFIG), paths or (), exists)
    return _without_files(request, paths, _root_above(start), exists)


def nearest_config(folder: Path) -> Path | None:
    for candidate in _upwards(folder):
        if os.path.lexists(candidate / DEFAULT_CONFIG):
            return _config_in(candidate)
    return None


def with_test_ids(
    request: RunRequest, paths: Sequence[str], exists: Exists = os.path.exists
) -> RunRequest:
    """Add each PATH to --test, and write them all as the ids that the jobs will report."""
    if not (paths or request.selection.tests):
        return request
    tops = _Tops(request, exists)
    ids = [tops.id_of(path, is_an_id=False) for path in paths]
    ids += [tops.id_of(test, is_an_id=True) for test in request.selection.tests]
    if os.curdir in ids:
        ids = []
    after = [tops.id_of(test, is_an_id=True) for test in request.selection.after]
    return request.selecting(tests=tuple(dict.fromkeys(ids)), after=tuple(after))


class _Tops:
    """The folders from which a request's test ids start: the project's, and its sources'."""

    def __init__(self, request: RunRequest, exists: Exists) -> None:
        self._exists = exists
        self._root = _absolute(request.config).parent
        settings = read_table(request.config, Settings) if request.config.exists() else Settings()
        sources = {}
        for name, source in settings.sources.items():
            if source.path:
                sources[name] = _absolute(self._root / source.path)
        sources.update({name: _absolute(path) for name, path in request.sources})
        self._sources = list(sources.values())
        self._own_paths: list[str] = []
        for suite in settings.suites.values():
            if not suite.source:
                self._own_paths += suite.paths

    def id_of(self, typed: str, is_an_id: bool) -> str:
        """A path may start here or at a top. What names no file, such as a variant, is kept."""
        file, colons, rest = typed.partition("::")
        tops = [self._root, *self._sources]
        starts = [*tops, Path.cwd()] if is_an_id else [Path.cwd(), *tops]
        for start in starts:
            if file and self._exists(start / file):
                file = self._name_of(_absolute(start / file)) or file
                break
        else:
            file = file.removeprefix("./").removesuffix("/") or file
        return f"{file}{colons}{rest}"

    def _name_of(self, path: Path) -> str | None:
        own = _name_within(self._root, path)
        if own and any(lies_in(own, held) or lies_in(held, own) for held in self._own_paths):
            return own
        for top in self._sources:
            if name := _name_within(top, path):
                return name
        return own


def _for_a_rerun(
    request: RunRequest, paths: Sequence[str], root: Path, config: Path | None
) -> RunRequest:
    """The last results are here, or else at the top of the project."""
    is_elsewhere = request.out == DEFAULT_OUT and not (DEFAULT_OUT / RESULTS_FILE).exists()
    if is_elsewhere and (root / DEFAULT_OUT / RESULTS_FILE).exists():
        request = replace(request, out=Path(os.path.relpath(root / DEFAULT_OUT)))
    in_root = with_test_ids(replace(request, config=_config_in(root)), paths)
    if config or _absolute(request.out).parent != Path.cwd():
        return in_root
    # The last run started here too, and knows where its tests were.
    return replace(in_root, config=DEFAULT_CONFIG)


def _without_files(
    request: RunRequest, typed: Sequence[str], root: Path, exists: Exists
) -> RunRequest:
    request = replace(request, config=_config_in(root))
    tops = _Tops(request, exists)

    def ids_of(names: Sequence[str], are_ids: bool) -> list[str]:
        return [_existing(root, tops.id_of(name, are_ids), exists) for name in names]

    paths = ids_of(typed, are_ids=False)
    tests = ids_of(request.selection.tests, are_ids=True)
    files = [file_of(path) for path in paths or tests] or _collected_by_default(root)
    for test in tests:
        if not any(lies_in(file_of(test), file) for file in files):
            raise ConfigError(f"--test {test} is in no PATH. Give it as a PATH too.")
    if paths != files[: len(paths)]:
        # Some PATH names a test, and not a whole file.
        tests += paths
    after = ids_of(request.selection.after, are_ids=True)
    request = request.selecting(tests=tuple(dict.fromkeys(tests)), after=tuple(after))
    return replace(request, test_paths=tuple(dict.fromkeys(files)))


def _existing(root: Path, test: str, exists: Exists = os.path.exists) -> str:
    file = file_of(test)
    path = _absolute(root / file)
    if not (file and exists(path)):
        folder = Path(file).parent
        others = [str(folder / other.name) for other in folder.glob("*")]
        advice = suggest(file, others) if others else "Check the path."
        raise ConfigError(f"{file}: no such file or folder, and there is no harness.toml. {advice}")
    if not path.is_relative_to(root):
        raise ConfigError(f"{file} is outside the project in {root}. Run it by itself.")
    return test


def _collected_by_default(root: Path) -> list[str]:
    """Return what plain pytest would collect here, unless the user seems to be in a wrong place."""
    here = Path.cwd()
    for below in sorted(here.glob(f"*/{DEFAULT_CONFIG}")):
        raise ConfigError(
            f"{DEFAULT_CONFIG}: no such file. Pass --config {below.relative_to(here)}, or name "
            "the tests to run without one."
        )
    paths = default_test_paths(root) if here == root else [str(here.relative_to(root))]
    if is_shared(here) or not any(find_test_files(root, paths)):
        raise ConfigError(
            f"{DEFAULT_CONFIG}: no such file, and this is no folder of tests. Go to your project, "
            "name the tests to run, or pass --config FILE."
        )
    return [_existing(root, path) for path in paths]


def _root_above(start: Path) -> Path:
    """Find the top of a project with no harness.toml. It holds all that pytest would read."""
    folders = list(_upwards(start))
    tops = [start]
    here = Path.cwd()
    # Under `python -m pytest`, tests can import and read what is here.
    if here in folders and not is_shared(here):
        tops.append(here)
    for folder in folders:
        if configuration_in(folder):
            return max([*tops, folder], key=folders.index)
    packages = [folder for folder in folders if _has_any(folder, PACKAGING)]
    repositories = [folder for folder in folders if _has_any(folder, [".git"])]
    tops += packages[:1] or repositories or _parents_of_code(folders)
    tops += [folder for folder in folders if _has_any(folder, ["conftest.py"])]
    return max(tops, key=folders.index)


def _parents_of_code(upwards: Sequence[Path]) -> list[Path]:
    """Return the folder above the nearest tests/, and those above the packages on the way there."""
    parents = []
    for folder, parent in pairwise(upwards):
        if folder.name in _TEST_FOLDERS or _has_any(folder, ["__init__.py"]):
            parents.append(parent)
        elif parents:
            break
    return parents


def _common_folder(typed: Sequence[str], exists: Exists) -> Path:
    """Return the folder that holds the typed paths. It starts as this one does, links or not."""
    here = Path.cwd()
    folders = []
    for name in map(file_of, typed):
        if name and exists(Path(name)):
            path = _absolute(Path(name))
            inside = _name_within(here, path)
            path = here / inside if inside else path
            folders.append(next(filter(os.path.isdir, (path, *path.parents))))
    return Path(os.path.commonpath(folders)) if folders else here


def _upwards(folder: Path) -> Iterator[Path]:
    """Yield a folder and those above it, as far as they can belong to one project."""
    yield folder
    for above in folder.parents:
        if _has_any(folder, [".git"]) or is_shared(above):
            return
        folder = above
        yield folder


def is_shared(folder: Path) -> bool:
    """Say whether it is a folder such as /tmp or the home folder, which holds many projects."""
    is_sticky = bool(folder.stat().st_mode & stat.S_ISVTX)
    return is_sticky or folder in (folder.parent, Path(os.path.expanduser("~")))


def _has_any(folder: Path, names: Sequence[str]) -> bool:
    return any(os.path.exists(folder / name) for name in names)


def _name_within(top: Path, path: Path) -> str | None:
    """Either may have been reached through a link, as $PWD often is."""
    if path.is_relative_to(top):
        return str(path.relative_to(top))
    real_top = top.resolve()
    for folder in (path, *path.parents):
        if folder.resolve() == real_top:
            return str(path.relative_to(folder))
    return None


def _config_in(folder: Path) -> Path:
    return Path(os.path.relpath(folder / DEFAULT_CONFIG))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
