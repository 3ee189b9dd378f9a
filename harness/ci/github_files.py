"""The files that GitHub Actions reads: a step's summary, the artifacts and the workflow."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from harness.plan.request import RunRequest
from harness.util.errors import ConfigError
from harness.util.files import remove_tree

WORKFLOW = ".github/workflows/harness.yml"

_TEMPLATES = Path(__file__).with_name("templates")
# These name the files through which a step talks to the runner.
_VARIABLES = {"GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"}
# GitHub drops the whole of a larger summary.
_MAX_SUMMARY_BYTES = 1 << 20
_CUT_NOTICE = b"\n\nThis summary is cut short. report.html has all of it.\n"
# One such name makes upload-artifact refuse the whole folder. The range is bytes that are not text.
_REJECTED = re.compile(r'[":<>|*?\r\n\\\udc80-\udcff]')
_ATTEMPT = re.compile(r"attempt-(\d+)")
_MAX_NAME_BYTES = 240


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
        elif len(_CUT_NOTICE) <= room:
            whole_lines, _, _ = content[: room - len(_CUT_NOTICE)].rpartition(b"\n")
            summary.write(whole_lines + _CUT_NOTICE)


def attempt_folder(folder: Path, attempt: int) -> Path:
    """Keep a rerun's files apart: the report downloads those of every attempt."""
    return folder / f"attempt-{attempt}"


def drop_earlier_attempts(results: Path) -> None:
    """Leave only the latest attempt in the folder of each step."""
    for step in results.iterdir():
        if not step.is_dir():
            continue
        attempts = {}
        for path in step.iterdir():
            if found := _ATTEMPT.fullmatch(path.name):
                attempts[int(found[1])] = path
        for number in sorted(attempts)[:-1]:
            remove_tree(attempts[number])


def make_uploadable(folder: Path) -> list[Path]:
    """Percent-encode what upload-artifact rejects in names. Return the paths that had to change."""
    changed = []
    for parent, folders, files in os.walk(folder, topdown=False):
        for name in files + folders:
            if _REJECTED.search(name):
                path = Path(parent, name)
                path.rename(_free_path(path))
                changed.append(path)
    return changed


def _free_path(path: Path) -> Path:
    legal = _REJECTED.sub(lambda found: quote(os.fsencode(found[0])), path.name)
    name = legal.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    target = path.with_name(name)
    number = 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{number}-{name}")
    return target


def workflow_files(request: RunRequest, nightly_sweep: str) -> dict[str, bytes]:
    """Map names in the repository to contents. `request` is for `harness pipeline`."""
    options = request.argv()
    for word in options:
        # GitHub expands ${{ even inside quotes, and a line break would break the YAML.
        if "${{" in word or not word.isprintable():
            raise ConfigError(f"{word!r}: a workflow cannot hold this path. Rename the folder.")
    template = (_TEMPLATES / "workflow.yml").read_text(encoding="utf-8")
    sweep_options = request.selecting(cells=()).argv()
    workflow = template.replace("@SWEEP@", nightly_sweep)
    workflow = workflow.replace(" @OPTIONS@", f" {shlex.join(options)}".rstrip())
    workflow = workflow.replace(" @SWEEP_OPTIONS@", f" {shlex.join(sweep_options)}".rstrip())
    script = (_TEMPLATES / "install-harness.sh").read_bytes()
    return {WORKFLOW: workflow.encode(), ".github/install-harness.sh": script}
