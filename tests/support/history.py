"""Commits of a project, for `bisect --commits`."""

import subprocess

from support.repositories import git, head_of


def commit(folder, subject, *parents):
    """Commit the files as they are, on these parents or else on HEAD. Return the hash."""
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    if parents:
        git(folder, "reset", "--soft", parents[0])
    if parents[1:]:
        (folder / ".git/MERGE_HEAD").write_text("\n".join(parents[1:]))
        (folder / ".git/MERGE_MODE").write_text("no-ff")
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--no-verify", "-m", subject)
    return head_of(folder, "HEAD")


def snapshot(folder):
    """List every file, those of .git too, with its size and its time of change."""
    find = ["find", folder, "-name", "harness-results", "-prune", "-o", "!", "-type", "d"]
    return sorted(subprocess.check_output([*find, "-printf", r"%p %s %C@\n"]).splitlines())
