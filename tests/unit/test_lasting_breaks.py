"""The search for a lasting break, on made-up histories with merges. Three files hold a bit each."""

import random
from functools import cache

import pytest

from harness.sweep.commits.git import Git
from harness.sweep.commits.lasting import Breaks
from harness.sweep.commits.undoing import with_undone

BITS = range(3)


def make_history(git, rng):
    """Commit number N is the branch cN. Return each one's state, by its number."""
    states = []
    stream = []

    def add(state, *parents):
        number = len(states)
        states.append(state)
        stream.append(f"commit refs/heads/c{number}\ncommitter a <> {number} +0000\ndata 0\n")
        for word, parent in zip(("from", "merge"), parents, strict=False):
            stream.append(f"{word} refs/heads/c{parent}\n")
        stream.extend(f"M 100644 inline f{bit}\ndata 1\n{state >> bit & 1}\n" for bit in BITS)
        return number

    def child_of(parent):
        flipped = 1 << rng.randrange(3) if rng.random() < 0.35 else 0
        return add(states[parent] ^ flipped, parent)

    tip = add(0)
    for _ in range(rng.randrange(4, 14)):
        if rng.random() < 0.25:
            base = states[tip]
            side = tip
            for _ in range(rng.randrange(1, 4)):
                side = child_of(side)
            tip = child_of(tip)
            tip = add(base ^ ((base ^ states[side]) | (base ^ states[tip])), tip, side)
        else:
            tip = child_of(tip)
    git.run("init", "--quiet")
    git.output("fast-import", "--quiet", given="".join(stream).encode())
    git.run("checkout", "--quiet", "--detach", "c0")
    return states


@pytest.mark.parametrize("seed", range(36, 44))
def test_a_named_commit_fails_and_the_bad_end_needs_it(tmp_path, seed):
    rng = random.Random(seed)
    git = Git(tmp_path)
    choices = ["passes", "fails", "fails", "fails", "passes" if seed % 3 else "inconclusive"]
    outcomes = [rng.choice(choices) for _ in range(8)]
    states = make_history(git, rng)
    assert states[-1], "this seed's ends are alike"
    outcomes[0] = "passes"
    outcomes[states[-1]] = "fails"

    @cache
    def outcome(commit):
        return outcomes[int(git.run("show", *(f"{commit}:f{bit}" for bit in reversed(BITS))), 2)]

    bad = git.hash_of(f"c{len(states) - 1}")
    found = Breaks(git, bad, outcome).lasting(git.hash_of("c0"))
    if len(found.suspects) == 1 and not found.doubt:
        (culprit,) = found.suspects
        assert outcome(culprit) != "passes"
        later = git.run("rev-list", "--first-parent", "--ancestry-path", f"{culprit}..{bad}")
        is_mended = "passes" in map(outcome, later.split())
        assert not is_mended or outcome(with_undone(git, bad, culprit)) == "passes"
