"""Run git in one repository, and read the range of commits that the user typed."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.util.errors import ConfigError, InfrastructureError, suggest
from harness.util.text import first_line, hide_credentials

# A hook or a CI step may have pointed git at the user's repository.
_LOCATING = (
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_SHALLOW_FILE",
    "GIT_CONFIG",
)
# With these, git runs none of the user's hooks, leaves no process behind, and refreshes no index.
_OPTIONS = (
    "--no-optional-locks",
    "--literal-pathspecs",
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "gc.auto=0"),
    *("-c", "submodule.recurse=false"),
    *("-c", "log.showSignature=false"),
)
_DEEPEN = "It is a shallow clone, so run `git fetch --unshallow` in it."


class GitFailed(InfrastructureError):
    """Git has exited with an error."""


@dataclass(frozen=True)
class Commit:
    hash: str
    short: str
    author: str
    date: str
    subject: str

    def __str__(self) -> str:
        return f"{self.short} {self.subject}"


@dataclass(frozen=True)
class Git:
    folder: Path

    def run(self, *arguments: str) -> str:
        return os.fsdecode(self.output(*arguments)).removesuffix("\n")

    def output(self, *arguments: str, given: bytes = b"") -> bytes:
        environ = {name: value for name, value in os.environ.items() if name not in _LOCATING}
        environ.update(GIT_TERMINAL_PROMPT="0", LC_ALL="C")
        argv = ["git", *_OPTIONS, "-C", str(self.folder), *arguments]
        try:
            done = subprocess.run(argv, env=environ, capture_output=True, input=given)
        except FileNotFoundError:
            raise InfrastructureError("--commits needs git. Install it.") from None
        if done.returncode:
            cause = hide_credentials(first_line(done.stderr.decode(errors="replace")))
            raise GitFailed(f"git {arguments[0]} failed in {self.folder}: {cause}")
        return done.stdout

    def ask(self, *arguments: str) -> str | None:
        """Return None where git answers no with its exit status."""
        try:
            return self.run(*arguments)
        except GitFailed:
            return None

    def records(self, command: str, *arguments: str) -> list[str]:
        """Run a command that lists paths, which may hold any character."""
        return self.run(command, "-z", *arguments).split("\0")[:-1]

    def hash_of(self, name: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def commit(self, name: str) -> Commit:
        shown = self.run(
            "log", "-1", "--encoding=UTF-8", "--format=%H%n%h%n%an%n%as%n%s", name, "--"
        )
        return Commit(*shown.split("\n", 4))

    def parents(self, commit: str) -> list[str]:
        return self.run("rev-parse", f"{commit}^@").split()

    def has_file(self, commit: str, name: str) -> bool:
        return bool(self.records("ls-tree", commit, "--", name))

    def own_file(self, name: str) -> Path:
        """Locate a file of .git, which a linked worktree or a submodule keeps elsewhere."""
        return self.folder / self.run("rev-parse", "--git-path", name)

    def shallow_commits(self) -> set[str]:
        file = self.own_file("shallow")
        return set(file.read_text().split()) if file.exists() else set()


def repository_of(folder: Path) -> Git | None:
    top = Git(folder).ask("rev-parse", "--show-toplevel")
    return Git(Path(top)) if top else None


def split_range(text: str) -> tuple[str, str]:
    """Return the names of GOOD and BAD. As for git, BAD may be left out."""
    good, dots, bad = text.partition("..")
    if not (good and dots) or bad.startswith(".") or ".." in bad:
        raise ConfigError(f"--commits: '{text}' is not GOOD..BAD, as in v1.2..HEAD.")
    return good, bad or "HEAD"


def exists_here_or_at_bad_end(commits: str, path: Path) -> bool:
    """The checkout may be older than BAD, or on another branch."""
    if os.path.exists(path):
        return True
    path = Path(os.path.realpath(path))
    git = repository_of(next(filter(os.path.isdir, path.parents)))
    bad = git and git.hash_of(split_range(commits)[1])
    return bool(git and bad and git.has_file(bad, os.path.relpath(path, git.folder)))


def ends_of(git: Git, good_name: str, bad_name: str) -> tuple[str, str]:
    """Return the hashes of the ends. For branches that have parted, the good end is their base."""
    good = _existing(git, good_name)
    bad = _existing(git, bad_name)
    if good == bad:
        raise ConfigError(
            f"--commits: {good_name} and {bad_name} are the same commit. Give an older one as GOOD."
        )
    base = git.ask("merge-base", good, bad)
    if base == bad:
        raise ConfigError(
            f"--commits: {bad_name} is older than {good_name}. Swap them: GOOD is the older one."
        )
    if git.shallow_commits().intersection(git.run("rev-list", f"{good}..{bad}", "--").split()):
        raise ConfigError(f"--commits: {git.folder} lacks commits between the ends. {_DEEPEN}")
    if base is None:
        raise ConfigError(
            f"--commits: {good_name} and {bad_name} share no history. Give an ancestor as GOOD."
        )
    return base, bad


def _existing(git: Git, name: str) -> str:
    if found := git.hash_of(name):
        return found
    refs = git.run("for-each-ref", "--format=%(refname:short)").split()
    advice = _DEEPEN if git.shallow_commits() else suggest(name, ["HEAD", *refs])
    raise ConfigError(f"--commits: {git.folder} has no commit '{name}'. {advice}")
