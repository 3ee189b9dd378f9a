"""Which calls count as a wait that only another rank can end."""

import sys

from harness.agent.rank.collectives import members_awaited


class Work:
    """Has the name of PyTorch's handle, and judges its caller in place of waiting."""

    def wait(self, timeout=None):
        return members_awaited(sys._getframe(1), 2)


def test_a_wait_with_a_timeout_of_its_own_is_left_to_raise():
    work = Work()
    for_ever = work.wait()
    by_position = work.wait(5)
    by_keyword = work.wait(timeout=5)
    assert (for_ever, by_position, by_keyword) == ((), None, None)
