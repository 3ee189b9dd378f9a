"""Read the shells above a process from /proc. They are gone by the time its test fails."""

import os

from .keepers import arguments_of, parent_of

SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
MAX_SCRIPT = 1 << 16


def shells_above() -> "list[tuple[list[str], str, list[str]]]":
    """Up to the next Python, give each shell's arguments, its script, and what it has run."""
    shells = []
    try:
        command = arguments_of(os.getpid())
        pid = os.getppid()
        while "python" not in (program := os.path.basename(os.readlink(f"/proc/{pid}/exe"))):
            argv = arguments_of(pid)
            parent = parent_of(pid)
            # A subshell runs a part of its parent's script.
            if argv != arguments_of(parent):
                if program in SHELLS:
                    shells.append((argv, script_of(pid, argv)[:MAX_SCRIPT], command))
                command = argv
            pid = parent
    except Exception:
        # An ancestor has just ended or is another user's, or the program has mocked `open`.
        pass
    return shells


def script_of(pid: int, argv: "list[str]") -> str:
    """A shell keeps its script open, and may have left the folder in which it was named."""
    names = {os.path.basename(word) for word in argv[1:]}
    for number in sorted(os.listdir(f"/proc/{pid}/fd"), key=int, reverse=True):
        link = f"/proc/{pid}/fd/{number}"
        if os.path.isfile(link) and os.path.basename(os.readlink(link)) in names:
            with open(link, "rb") as file:
                return file.read().decode(errors="replace")
    return ""
