"""Make a commit that is one commit with an earlier one undone.

`git revert` would write objects, and git touches the user's copy of each that exists already.
`git fast-import` does not, as long as it keeps its pack.
"""

import os
import re
from typing import NamedTuple

from harness.sweep.commits.git import Git, GitFailed
from harness.util.leftovers import scratch_folder

_REF = "refs/undone"
_REGULAR_FILE = "100"


class _Entry(NamedTuple):
    mode: str
    hash: str


def with_undone(git: Git, commit: str, change: str) -> str | None:
    """Lines that have changed again since are undone too. Return None if git cannot do it."""
    subject = f"({git.commit(commit).short} with {git.commit(change).short} undone)"
    header = f"commit {_REF}\ncommitter harness <> 0 +0000\ndata {len(subject)}\n{subject}\n"
    stream = [f"{header}from {commit}\n".encode()]
    try:
        before = _entries(git, f"{change}^")
        after = _entries(git, change)
        now = _entries(git, commit)
        for path in sorted(before | after):
            if before.get(path) != after.get(path):
                stream.append(_undoing(git, path, before.get(path), after.get(path), now.get(path)))
        options = ("-c", "fastimport.unpackLimit=0")
        git.output(*options, "fast-import", "--quiet", "--force", given=b"".join(stream))
    except GitFailed:
        return None
    return git.hash_of(_REF)


def _entries(git: Git, commit: str) -> dict[str, _Entry]:
    entries = {}
    for record in git.records("ls-tree", "-r", commit):
        head, _, path = record.partition("\t")
        mode, _, name = head.split()
        entries[path] = _Entry(mode, name)
    return entries


def _undoing(
    git: Git, path: str, before: _Entry | None, after: _Entry | None, now: _Entry | None
) -> bytes:
    """Return the command of `git fast-import` for one file."""
    escaped = re.sub(r'["\\\n]', lambda found: f"\\{ord(found[0]):03o}", path)
    if before is None:
        return os.fsencode(f'D "{escaped}"\n')
    if after and not now:
        # A later commit has moved or deleted it.
        return b""
    if after and now and now != after and (merged := _merged(git, now, after, before)) is not None:
        return os.fsencode(f'M {now.mode} inline "{escaped}"\ndata {len(merged)}\n') + merged
    return os.fsencode(f'M {before.mode} {before.hash} "{escaped}"\n')


def _merged(git: Git, now: _Entry, after: _Entry, before: _Entry) -> bytes | None:
    """Return None for a link, a submodule or a binary file."""
    versions = {"now": now, "after": after, "before": before}
    if not all(entry.mode.startswith(_REGULAR_FILE) for entry in versions.values()):
        return None
    with scratch_folder() as folder:
        for name, entry in versions.items():
            (folder / name).write_bytes(git.output("cat-file", "blob", entry.hash))
        if Git(folder).ask("merge-file", "--theirs", *versions) is None:
            return None
        return (folder / "now").read_bytes()
