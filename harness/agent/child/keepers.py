"""Find the keeper that this process belongs to, with no help from the environment.

The text of this file also goes into a built cell's .pth file, where every Python of the cell runs
it. So it imports nothing of ours, and does nothing in a process that no test has started.
"""

import os
import sys


def find_keeper() -> "tuple[str, int] | None":
    """Return the folder that holds the agent's package, and the keeper's process index."""
    pid = os.getppid()
    try:
        while pid > 1:
            argv = arguments_of(pid)
            # A keeper's command is: python -I -S HOME/harness_agent/__main__.py rank.keeper ...
            if argv[4:5] == ["rank.keeper"]:
                home = os.path.dirname(os.path.dirname(argv[3]))
                with open(os.path.join(home, "..", "scratch", f"index-{pid}"), "rb") as file:
                    return home, int(file.read())
            pid = parent_of(pid)
    except (OSError, IndexError):
        # An ancestor has just ended.
        return None
    return None


def arguments_of(pid: int) -> "list[str]":
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        # After the program's name come its state and its parent.
        return int(file.read().rpartition(b")")[2].split()[1])


if __name__ == "harness.pth" and (keeper := find_keeper()):
    sys.path.append(keeper[0])
    __import__("harness_agent")
    sys.path.remove(keeper[0])
    __import__("harness_agent.child.start", fromlist=["start"]).start(keeper[1])
