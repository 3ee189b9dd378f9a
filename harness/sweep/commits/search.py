"""Narrow a range of commits down with `git bisect`."""

from collections.abc import Callable, Sequence

from harness.sweep.commits.git import Git

# Where this many in a row cannot be tested, the rest are not worth their builds.
_MAX_SKIPS_IN_A_ROW = 32
# A commit from before the test came is on the good side, but does not prove a culprit.
_MARKS = {"passes": "good", "absent": "good", "fails": "bad", "inconclusive": "skip"}

# Gives the outcome of a commit's trial. It runs each commit only once.
Outcome = Callable[[str], str]


def suspects_between(git: Git, good: str, bad: str, outcome: Outcome) -> list[str]:
    """Return the commits of which one has broken it, the oldest first.

    The main line comes first, since a branch may break a test and mend it before its merge.
    """
    goods, bad = _bisect(git, [good], bad, outcome, "--first-parent")
    for commit in _between(git, goods, bad, "--first-parent", "--merges"):
        branches = git.parents(commit)[1:]
        goods += [tip for tip in branches if _MARKS[outcome(tip)] == "good"]
    on_all_branches = _between(git, goods, bad)
    if len(on_all_branches) == len(_between(git, goods, bad, "--first-parent")):
        return on_all_branches
    goods, bad = _bisect(git, goods, bad, outcome)
    suspects = _between(git, goods, bad)
    # Git takes all that is older than a good commit for good. A branch may start before a fix.
    if any(outcome(parent) == "passes" for parent in git.parents(suspects[0])):
        return suspects
    return [commit for commit in on_all_branches if commit not in goods]


def _bisect(
    git: Git, goods: Sequence[str], bad: str, outcome: Outcome, *options: str
) -> tuple[list[str], str]:
    """Return the commits that are known to be good, and the oldest that is known to be bad."""
    goods = list(goods)
    skipped: set[str] = set()
    skips_in_a_row = 0
    git.run("bisect", "start", "--no-checkout", *options, bad, *goods, "--")
    while skips_in_a_row < _MAX_SKIPS_IN_A_ROW:
        untried = set(_between(git, goods, bad, *options)) - skipped - {bad}
        commit = git.run("rev-parse", "BISECT_HEAD")
        if commit not in untried:
            break
        mark = _MARKS[outcome(commit)]
        # It exits with an error when only skipped commits are left.
        git.ask("bisect", mark, commit)
        skips_in_a_row = skips_in_a_row + 1 if mark == "skip" else 0
        if mark == "skip":
            skipped.add(commit)
        elif mark == "good":
            goods.append(commit)
        else:
            bad = commit
    return goods, bad


def _between(git: Git, goods: Sequence[str], bad: str, *options: str) -> list[str]:
    listing = git.run("rev-list", "--topo-order", "--reverse", *options, bad, "--not", *goods, "--")
    return listing.split()
