"""Fetch a repository's files at one ref into the cache."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.util.cache import cache_root, digest, locked
from harness.util.concurrency import Cancel
from harness.util.errors import Unavailable
from harness.util.processes import Silent, stream_process
from harness.util.text import first_line, hide_credentials, printable

_ANSWER_SECONDS = 10
_STALL_SECONDS = 120
_COMMIT = re.compile(r"[0-9a-f]{40}")


class GitCache:
    def __init__(self, environ: Mapping[str, str], cancel: Cancel) -> None:
        self._home, self._cancel = cache_root(environ) / "sources", cancel
        # A hook or a CI step may have pointed git at the project's own repository.
        own = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        self._environ = {name: value for name, value in environ.items() if name not in own}
        self._environ.update(GIT_TERMINAL_PROMPT="0", LC_ALL="C")

    def checkout(self, url: str, ref: str) -> tuple[Path, str]:
        """Return the tree and its commit. A tag is looked up once, and a branch every time."""
        tag_record = self._home / f"tag-{digest(url, ref)}"
        with locked(tag_record, self._cancel):
            commit = tag_record.read_text() if tag_record.exists() else ref
            is_tag = False
            if not _COMMIT.fullmatch(commit):
                commit, is_tag = self._look_up(url, ref)
            tree = self._home / commit
            with locked(tree, self._cancel):
                if not tree.exists():
                    self._fetch(url, ref, tree)
            if is_tag:
                tag_record.write_text(commit)
        return tree, commit

    def _look_up(self, url: str, ref: str) -> tuple[str, bool]:
        listing = self._git(url, _ANSWER_SECONDS, "ls-remote", "--", url, ref, f"{ref}^{{}}")
        commits = {name: commit for commit, name in re.findall(r"(?m)^(\w{40})\t(.+)", listing)}
        for name in (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref):
            if name in commits:
                return commits[name], name.startswith("refs/tags/")
        raise Unavailable(f"{hide_credentials(url)} has no tag or branch '{ref}'")

    def _fetch(self, url: str, ref: str, tree: Path) -> None:
        partial = tree.with_name(f"{tree.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        self._git(url, _STALL_SECONDS, "init", "--quiet", str(partial))
        for arguments in (
            ["fetch", "--progress", "--depth=1", "--", url, ref],
            ["checkout", "--quiet", "FETCH_HEAD"],
        ):
            self._git(url, _STALL_SECONDS, "-C", str(partial), *arguments)
        shutil.rmtree(partial / ".git")
        partial.rename(tree)

    def _git(self, url: str, patience: float, *arguments: str) -> str:
        said = bytearray()
        argv, place = ["git", *arguments], hide_credentials(url)
        try:
            status = stream_process(
                argv, self._environ, said.extend, self._cancel, max_silence=patience
            )
        except FileNotFoundError as error:
            raise Unavailable("git is not installed") from error
        except Silent as error:
            raise Unavailable(f"{place} did not answer within {patience} s") from error
        text = said.decode(errors="replace")
        if status:
            fatal = re.search(r"fatal: (?:unable to access '.*?': )?(.*)", text)
            why = hide_credentials(printable(first_line(fatal[1] if fatal else text)))
            raise Unavailable(f"cannot fetch {place} ({why})")
        return text
