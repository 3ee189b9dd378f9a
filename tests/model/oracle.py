"""What an exit status must mean, given all that truly happened in the runs behind it."""

from dataclasses import dataclass, field

from model.truth import ALL_SKIPPED, BUILD, CELL, FLOOR, MACHINE, OUTPUT, STEPS, Truth
from model.world import FILES, TESTS, VARIANTS

_OF_ALL_TESTS = (OUTPUT, FLOOR, ALL_SKIPPED, STEPS, "accuracy")
_TOLD_TO_A_PLAN = {"ranks", "env", "pytest_args", "verify"}


@dataclass
class Episode:
    """One job in one command: what was true of it, and what was really run."""

    time: int
    truth: Truth
    reached: set = field(default_factory=set)
    # It was meant to run only some of the selected tests, as a shard or with --failed.
    is_share: bool = False
    is_rerun: bool = False
    # A selection has left out the first test.
    lacks_the_first: bool = False
    # All that an edit can change.
    state: tuple = ()

    @property
    def seen_wrong(self):
        """Return what was wrong, and cannot have escaped notice."""
        has_run = any(test in self.reached for test in self.truth.tests)
        has_run_all = has_run and self.reached.issuperset(self.truth.tests)
        return {
            name: how
            for name, how in self.truth.wrong.items()
            if name in self.reached
            or (name == CELL and has_run)
            or (name in _OF_ALL_TESTS and has_run_all and not self.is_share)
        }

    @property
    def unrun(self):
        if self.is_share or self.truth.lacks_hardware:
            return []
        return [test for test in self.truth.tests if test not in self.reached]

    def shows_right(self, name, is_a_failure=True):
        if name in self.truth.wrong and name not in _OF_ALL_TESTS:
            return False
        if name in (CELL, *_OF_ALL_TESTS) or name.endswith(" at exit"):
            return bool(self.reached)
        return name in self.reached and not (is_a_failure and self.truth.skips(name))


def outstanding(episodes):
    """Name each failure that no later run of the same thing has made good, and each unrun test."""
    found = []
    for episode in episodes:
        job, call = episode.truth.job, episode.truth.call
        others = [other for other in episodes if other.truth.job == job]
        later = [one for one in others if one.time > episode.time and one.truth.call == call]
        for name, how in episode.seen_wrong.items():
            proofs = [one for one in later if how != "behind" or not _hides_leak(one, episode)]
            if not any(one.shows_right(name) for one in proofs):
                found.append((job, name))
        for test in episode.unrun:
            if not any(test in other.reached for other in others):
                found.append((job, test))
    return found


def _hides_leak(later, episode):
    """`--failed` owes the same order. A narrower run may clear a failure only after an edit."""
    is_unedited = later.state == episode.state
    return later.truth.has_a_leak and (later.is_rerun or (later.lacks_the_first and is_unedited))


def not_shown_by(episodes, truth):
    """Name the tests of a planned job that did not pass on this commit, with the plan's options."""
    alike = [
        one
        for one in episodes
        if one.truth.job == truth.job
        # The plan's machine does not have what a --source held.
        and (one.truth.version == truth.version or "sources" in one.truth.call)
        and one.truth.call & _TOLD_TO_A_PLAN == truth.call & _TOLD_TO_A_PLAN
    ]
    return [test for test in truth.tests if not any(one.shows_right(test, False) for one in alike)]


def ran_other_options(episodes, planned):
    calls = {frozenset(truth.call & _TOLD_TO_A_PLAN) for truth in planned}
    return any(one.truth.call & _TOLD_TO_A_PLAN not in calls for one in episodes)


class History:
    """The failures that --fail-on new may take for old ones."""

    def __init__(self):
        self._red = {}

    def record(self, episode):
        job, call = episode.truth.job, episode.truth.call - {"shell"}
        names = {*TESTS, *FILES, *VARIANTS, *episode.truth.tests}
        for name in names.intersection(episode.reached).difference(episode.truth.wrong):
            # A test that skips, or gives no figure, shows nothing.
            if name in FILES or name not in episode.truth.silent:
                self._red.pop((job, name), None)
        for name, how in episode.truth.wrong.items():
            self._red.setdefault((job, name), set()).add((call, how))

    def excuses(self, truth, name):
        if name in (MACHINE, ALL_SKIPPED) or truth.wrong[name] in ("skip", "silent"):
            return False
        if name in (*_OF_ALL_TESTS, CELL, BUILD) or name.endswith(" at exit"):
            # Another failure may bring one of these about, as a crash loses coverage.
            return any(job == truth.job for job, _ in self._red)
        earlier = self._red.get((truth.job, name), ())
        how = truth.wrong[name]
        alike = {how, *_ALIKE.get(how, ())}
        return any(call == truth.call - {"shell"} and then in alike for call, then in earlier)


_PLANTED = ("fail", "flake", "behind", "rare")
_ALIKE = {**dict.fromkeys(_PLANTED, _PLANTED), "low": ["low-once"], "low-once": ["low"]}
