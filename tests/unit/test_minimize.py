from hypothesis import given
from hypothesis import strategies as st

from harness.sweep.bisection import minimize

PINS = list("abcdefgh")


@given(st.sets(st.sampled_from(PINS), min_size=1, max_size=4))
def test_exactly_the_culprits_are_found_and_no_trial_is_repeated(culprits):
    trials = []

    def fails(taken):
        trials.append(taken)
        return culprits <= set(taken)

    assert set(minimize(PINS, fails)) == culprits
    assert len(set(trials)) == len(trials)
    assert len(culprits) > 1 or len(trials) <= 6
