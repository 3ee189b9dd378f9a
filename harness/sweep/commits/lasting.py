"""Find a break that lasts to the bad end. `git bisect` may stop at one that was mended since."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.sweep.commits.git import Git
from harness.sweep.commits.search import Outcome, suspects_between
from harness.sweep.commits.undoing import with_undone
from harness.util.text import count_of

# How many later commits are tried in case one has mended it: the next that change the culprit's
# files, a sample of all, and a larger one if undoing the culprit proves nothing.
_MAX_NEXT_CHANGES = 3
_MAX_SAMPLED = 12
_MAX_SCANNED = 32
_MAX_FILES_FOLLOWED = 200


@dataclass(frozen=True)
class Break:
    # One of these has broken it. The oldest is first.
    suspects: list[str]
    # A later commit that passes.
    mend: str | None = None
    # Why it is still the cause at the bad end, or else why it may not be.
    proof: str | None = None
    doubt: str | None = None
    # The bad end with the culprit undone, if the culprit's parent fails for an older break.
    undone: str | None = None


class Breaks:
    """Made for one search, which is a call of `lasting`."""

    def __init__(self, git: Git, bad: str, outcome: Outcome) -> None:
        self._git = git
        self._bad = bad
        self._outcome = outcome

    def lasting(self, good: str) -> Break:
        found = self._next_after(good)
        while found.mend:
            found = self._next_after(found.mend)
        return found

    def _next_after(self, good: str) -> Break:
        suspects = suspects_between(self._git, good, self._bad, self._outcome)
        culprit = suspects[-1]
        if culprit == self._bad:
            return Break(suspects)
        later = _line_between(self._git, culprit, self._bad)
        changes = _changing_its_files(self._git, culprit, later)[:_MAX_NEXT_CHANGES]
        mend = self._first_passing([*changes, *_spread(later, _MAX_SAMPLED)])
        if mend or len(suspects) > 1:
            return Break(suspects, mend)
        without_it = self._outcome_without(self._bad, culprit)
        if without_it == "passes":
            return Break(suspects, proof="The bad end passes with it undone")
        if without_it == "fails" and (found := self._beside_a_second(culprit, later)):
            return found
        if mend := self._first_passing(_spread(later, _MAX_SCANNED)):
            return Break(suspects, mend)
        if without_it == "fails":
            return Break(suspects, doubt="the bad end still fails with it undone")
        if len(later) > _MAX_SCANNED:
            commits = count_of(len(later), "later commit")
            doubt = f"it cannot be undone at the bad end, and not all {commits} were tried"
            return Break(suspects, doubt=doubt)
        return Break(suspects, proof="No later commit passes")

    def _beside_a_second(self, first: str, later: Sequence[str]) -> Break | None:
        """Find what breaks it with the first break undone, and tell which of the two lasts."""
        git = self._git
        second, *others = suspects_between(
            git, first, self._bad, lambda commit: self._outcome_without(commit, first)
        )
        around = {second, *others, *git.parents(second)}
        if mend := self._first_passing(commit for commit in later if commit in around):
            return Break([first], mend)
        # On a branch, it may be the mend of the first.
        if others or self._outcome(second) == "passes":
            return None
        undone = with_undone(git, self._bad, second)
        if undone is None:
            return None
        if self._outcome(undone) == "passes":
            proof = (
                f"The bad end passes with it undone. An older break is gone: {git.commit(first)}"
            )
            return Break([second], proof=proof, undone=undone)
        if self._outcome_without(undone, first) == "passes":
            proof = f"The bad end passes only with a later commit undone too: {git.commit(second)}"
            return Break([first], proof=proof)
        return None

    def _outcome_without(self, commit: str, change: str) -> str:
        if self._git.ask("merge-base", "--is-ancestor", change, commit) is None:
            return self._outcome(commit)
        undone = with_undone(self._git, commit, change)
        return self._outcome(undone) if undone else "inconclusive"

    def _first_passing(self, commits: Iterable[str]) -> str | None:
        return next((commit for commit in commits if self._outcome(commit) == "passes"), None)


def _line_between(git: Git, old: str, new: str) -> list[str]:
    """List one line of descent, the oldest first. It keeps to the main line as far as it can."""
    parents = {}
    listing = git.run("rev-list", "--ancestry-path", "--parents", f"{old}..{new}", "--")
    for entry in listing.splitlines():
        commit, *its_parents = entry.split()
        parents[commit] = its_parents
    line = [new]
    while line[-1] != old:
        line.append(next(one for one in parents[line[-1]] if one in parents or one == old))
    return line[-2:0:-1]


def _changing_its_files(git: Git, culprit: str, later: Sequence[str]) -> list[str]:
    if not later:
        return []
    files = git.records("diff-tree", "-r", "-m", "--no-commit-id", "--name-only", culprit)
    arguments = ["--full-history", f"{culprit}..{later[-1]}", "--", *files[:_MAX_FILES_FOLLOWED]]
    changes = set(git.run("rev-list", *arguments).split())
    return [commit for commit in later if commit in changes]


def _spread(commits: Sequence[str], count: int) -> list[str]:
    """Take so many at even distances, the newest first."""
    count = min(count, len(commits))
    return [commits[-1 - number * len(commits) // count] for number in range(count)]
