"""Notice an exception whose message only leads into that of another process or task."""

import re

from harness.diagnosis.findings import EXCEPTION, FRAME, Finding

# The other exception follows for sure, with its own traceback.
_PASSES_ON = re.compile(
    r"Caught \w+ (?:in|on) .*(?:worker|replica|thread)|sub-exceptions?\)$|^RayTaskError"
    r"|Traceback \(most recent call last\):$"
)
# Ray, Spark, process pools and PyTorch may put a few lines of their own before it.
_MAY_PASS_ON = re.compile(
    r"\bray::\S+ \(pid=|^(?:RaySystemError|PythonException|Py4JJavaError|CheckpointException)"
    r"|RemoteTraceback$|^\w+: On WorkerInfo\("
)
_MAX_OWN_LINES = 3
_DECORATION = re.compile(r"[-=*_\"]*")


class Wrapper:
    """A rank's reader has it `open` each exception, and then `read` each line that follows.

    While `is_open`, the next exception takes the place of the last one.
    """

    def __init__(self) -> None:
        self.is_open = False
        # How many more lines may come before the other exception starts.
        self._lines_left = 0

    def open(self, finding: Finding, text: str) -> None:
        self.is_open = bool(_PASSES_ON.search(text))
        self._lines_left = 0
        if self.is_open or finding.role != "exception":
            return
        if _MAY_PASS_ON.search(text):
            self._lines_left = _MAX_OWN_LINES + 1
        elif text.endswith(":"):
            self._lines_left = 1

    def read(self, text: str) -> None:
        if not self._lines_left or _DECORATION.fullmatch(text):
            return
        self._lines_left -= 1
        if "Traceback (most recent" in text or FRAME.match(text) or _is_exception(text):
            self.is_open = True
            self._lines_left = 0


def _is_exception(text: str) -> bool:
    found = EXCEPTION.fullmatch(text)
    return bool(found and found["colon"])
