"""What a line that the user types at the debugger's prompt means for the attempt."""


def leaves_the_debugger(line: str) -> bool:
    return line.strip() in ("c", "cont", "continue") or quits_the_debugger(line)


def quits_the_debugger(line: str) -> bool:
    return not line or line.strip() in ("q", "quit", "exit")
