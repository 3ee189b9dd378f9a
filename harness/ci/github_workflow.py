"""The files that `harness init --github` puts into a repository."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from harness.util.errors import ConfigError

WORKFLOW = ".github/workflows/harness.yml"

_TEMPLATES = Path(__file__).with_name("templates")


def workflow_files(options: Sequence[str]) -> dict[str, bytes]:
    """Map names in the repository to contents. `options` are for `harness pipeline`."""
    for word in options:
        # GitHub expands the one even inside quotes, and the other would break the YAML.
        if "${{" in word or not word.isprintable():
            raise ConfigError(f"{word!r}: a workflow cannot hold this path. Rename the folder.")
    template = (_TEMPLATES / "workflow.yml").read_text(encoding="utf-8")
    workflow = template.replace(" @OPTIONS@", f" {shlex.join(options)}".rstrip())
    script = (_TEMPLATES / "install-harness.sh").read_bytes()
    return {WORKFLOW: workflow.encode(), ".github/install-harness.sh": script}
