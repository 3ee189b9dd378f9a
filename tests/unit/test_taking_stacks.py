"""Taking the stacks of real processes, with the taker paused between its signals."""

import os
import subprocess
import sys
import time

from harness.agent import stacks

START = """\
import ctypes, os, sys
from harness.agent import stacks
stacks.in_root = lambda *parts: os.path.join(sys.argv[1], parts[-1])
stacks.offer_stack({})
"""
SLEEPER = "print(flush=True); ctypes.PyDLL(None).sleep(999)\nos.write({}, b'!')"
WAITER = "print(flush=True); os.read({}, 1)\nctypes.PyDLL(None).pause()"


def test_a_rank_that_the_signal_wakes_does_not_free_another_first(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    ranks = []
    for index, code in enumerate([SLEEPER.format(writer), WAITER.format(reader)]):
        script = tmp_path / f"rank{index}.py"
        script.write_text(START.format(index) + code)
        argv = [sys.executable, script, tmp_path]
        ranks.append(subprocess.Popen(argv, stdout=subprocess.PIPE, pass_fds=(reader, writer)))
        ranks[-1].stdout.readline()
    kill = os.kill

    def kill_slowly(pid, number):
        time.sleep(0.1)
        kill(pid, number)

    monkeypatch.setattr(os, "kill", kill_slowly)
    monkeypatch.setattr(stacks, "in_root", lambda _, *names: os.path.join(tmp_path, *names))
    try:
        taken = stacks.take_stacks([0, 1], [rank.pid for rank in ranks], with_native=False)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        os.close(reader)
        os.close(writer)
    threads, _ = taken[1]
    assert "os.read" in threads[0][0].source
