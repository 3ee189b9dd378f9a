"""The files through which a step talks to GitHub's runner."""

from collections.abc import Mapping
from pathlib import Path

_VARIABLES = {"GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"}
# GitHub drops the whole of a larger summary.
_MAX_SUMMARY_BYTES = 1 << 20
_CUT = b"\n\nThis summary is cut short. report.html has all of it.\n"


def without_runner_files(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a test or a build may inherit."""
    return {name: value for name, value in environ.items() if name not in _VARIABLES}


def add_to_summary(file: Path, markdown: str) -> None:
    """Append as many whole lines as fit. Another command of the step may have written first."""
    content = markdown.encode(errors="backslashreplace") + b"\n"
    with file.open("ab") as summary:
        room = _MAX_SUMMARY_BYTES - summary.tell()
        if len(content) <= room:
            summary.write(content)
        elif len(_CUT) <= room:
            summary.write(content[: room - len(_CUT)].rpartition(b"\n")[0] + _CUT)
