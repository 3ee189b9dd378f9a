"""A scratch worktree for any commit of the user's repository, which is only ever read.

`git worktree add` would write into that repository, and a killed harness would leave the entry
there. So the worktree has a repository of its own, which borrows the user's objects.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.sources.copying import is_build_output, is_large, link_surroundings
from harness.sources.ignored import is_bookkeeping
from harness.sweep.commits.git import Git, GitFailed
from harness.util.files import remove_tree
from harness.util.leftovers import scratch_folder

# What a partial clone and LFS need to get a file's content.
_SETTINGS = r"^(remote\..*\.(url|promisor|partialclonefilter)|filter\..*|lfs\..*url)$"
# So many folders above the worktree link to all else, so that ../../data leads to the user's.
_LEVELS_ABOVE = 2
_SUBMODULE = "160000"


class MissingCommit(Exception):
    """A commit's files cannot be had. The message says why."""


class Worktree:
    """`open_worktree` makes it and removes it. `check_out` replaces all its files.

    Each commit also gets the user's files that git does not track, such as .env or a new test.
    """

    def __init__(self, origin: Git, home: Path) -> None:
        self.origin = origin
        self._home = home
        folder = link_surroundings(origin.folder, home / "worktree", _LEVELS_ABOVE)
        self.git = _borrowing(origin, folder)
        self.untracked = list(_untracked(origin))
        self._submodules: list[Path] = []
        self._state: object = None

    def name_of(self, path: Path) -> str | None:
        """Name a path within the user's repository, or return None if it is outside."""
        real = path.resolve()
        if not real.is_relative_to(self.origin.folder):
            return None
        return str(real.relative_to(self.origin.folder))

    def place_of(self, path: Path) -> Path:
        """Return where the worktree has one of the user's paths. Any other stays where it is."""
        name = self.name_of(path)
        return self.git.folder / name if name else path.absolute()

    def edited(self) -> list[str]:
        """Name the user's tracked files that have changes which are not committed."""
        return [name for state, name in _changes(self.origin) if "M" in state and "A" not in state]

    def check_out(self, commit: str, own: Collection[str], borrowed: tuple[str, ...] = ()) -> None:
        """`own` names files to take from the user's checkout. `borrowed` is a commit and a file."""
        state = commit, sorted(own), borrowed
        if state == self._state:
            return
        self._state = None
        while self._submodules:
            remove_tree(self._submodules.pop())
        # This comes first, so that git writes through none of the links to the user's files.
        self.git.run("clean", "-ffdxq")
        self._fill(self.git, self.origin, commit)
        if borrowed:
            lender, name = borrowed
            self.git.run("checkout", "--quiet", lender, "--", name)
        for name in own:
            self._bring(name, replaces=True)
        for name in self.untracked:
            self._bring(name)
        self._state = state

    def _fill(self, git: Git, origin: Git, commit: str) -> None:
        try:
            git.run("checkout", "--quiet", "--force", "--detach", commit, "--")
        except GitFailed as error:
            raise MissingCommit(str(error)) from error
        for entry in git.records("ls-tree", "-r", commit):
            head, _, path = entry.partition("\t")
            mode, _, wanted = head.split()
            store = mode == _SUBMODULE and _store_of_submodule(git, origin, path)
            if not store:
                continue
            self._submodules.append(git.folder / path)
            inner = _borrowing(store, git.folder / path)
            if not inner.hash_of(wanted):
                raise MissingCommit(f"the submodule {path} lacks {wanted}. Run `git fetch` in it")
            self._fill(inner, store, wanted)

    def _bring(self, name: str, replaces: bool = False) -> None:
        """Copy one of the user's files or folders, or link to it if it is large."""
        path = self.origin.folder / name
        target = self.git.folder / name
        if not os.path.lexists(path) or path == self._home:
            return
        # A link on the way could lead back into the user's checkout.
        if (
            is_bookkeeping(path)
            or is_build_output(path)
            or target.parent.resolve() != target.parent
        ):
            return
        # The commit may have a file where the user has a folder.
        with contextlib.suppress(FileExistsError, NotADirectoryError, FileNotFoundError):
            target.parent.mkdir(parents=True, exist_ok=True)
            if replaces and not target.is_dir():
                target.unlink(missing_ok=True)
            if path.is_symlink():
                target.symlink_to(os.readlink(path))
            elif not (os.path.lexists(target) or _is_copied(path)):
                target.symlink_to(path)
                self._ignore(name)
            elif path.is_dir():
                for child in os.listdir(path):
                    self._bring(f"{name}/{child}")
            elif not os.path.lexists(target):
                shutil.copy2(path, target)

    def _ignore(self, name: str) -> None:
        """A pattern such as data/ does not match a link."""
        if self.origin.ask("--no-literal-pathspecs", "check-ignore", "--", name) is not None:
            with (self.git.folder / ".git/info/exclude").open("ab") as file:
                file.write(b"\n/" + os.fsencode(re.sub(r"[][*?\\ ]", r"\\\g<0>", name)))


@contextlib.contextmanager
def open_worktree(origin: Git) -> Iterator[Worktree]:
    with scratch_folder() as home:
        yield Worktree(origin, home)


def _borrowing(origin: Git, folder: Path) -> Git:
    """Make a repository that has the objects and tags of another. A build may ask for a tag."""
    folder.mkdir(exist_ok=True)
    git = Git(folder)
    object_format = origin.run("rev-parse", "--show-object-format")
    git.run("init", "--quiet", "--template=", f"--object-format={object_format}")
    own = folder / ".git"
    (own / "info").mkdir()
    (own / "objects/info/alternates").write_bytes(bytes(origin.own_file("objects")))
    for name in ("shallow", "info/exclude", "info/attributes"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(origin.own_file(name), own / name)
    tags = origin.run(
        "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags", "refs/replace"
    )
    (own / "packed-refs").write_bytes(os.fsencode(f"{tags}\n".lstrip()))
    for key, value in _settings(origin, _SETTINGS, "--local"):
        git.run("config", "--", key, value)
    return git


def _settings(git: Git, pattern: str, file: str) -> Iterator[tuple[str, str]]:
    listing = git.ask("config", file, "-z", "--get-regexp", pattern) or ""
    for record in listing.split("\0")[:-1]:
        key, _, value = record.partition("\n")
        yield key, value


def _store_of_submodule(git: Git, origin: Git, path: str) -> Git | None:
    """Find a submodule's repository. One that the user has never cloned stays empty."""
    for key, value in _settings(git, r"^submodule\..*\.path$", "--file=.gitmodules"):
        name = key.removeprefix("submodule.").removesuffix(".path")
        store = origin.own_file(f"modules/{name}")
        if value == path and store.is_dir():
            return Git(store)
    return Git(origin.folder / path) if (origin.folder / path / ".git").exists() else None


def _changes(git: Git) -> list[tuple[str, str]]:
    """List the two letters and the name of each tracked file that differs from HEAD."""
    entries = git.records("status", "--porcelain", "--no-renames", "-uno", "--ignore-submodules")
    return [(entry[:2], entry[3:]) for entry in entries]


def _untracked(git: Git) -> Iterator[str]:
    """Name what HEAD does not have, whether it is ignored, new or staged."""
    for name in git.records("ls-files", "--others", "--directory"):
        yield name.removesuffix("/")
    yield from (name for state, name in _changes(git) if "A" in state)
    for entry in git.records("ls-files", "--stage"):
        path = entry.partition("\t")[2]
        if entry.startswith(_SUBMODULE) and (git.folder / path / ".git").exists():
            yield from (f"{path}/{name}" for name in _untracked(Git(git.folder / path)))


def _is_copied(path: Path) -> bool:
    return (path.is_file() or path.is_dir()) and os.access(path, os.R_OK) and not is_large(path)
