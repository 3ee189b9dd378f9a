"""What GitHub tells the plan job about the run that it belongs to."""

import json
from collections.abc import Mapping
from pathlib import Path

from harness.util.errors import ConfigError

TRUST_VARIABLE = "HARNESS_TRUST_FORKS"


def is_untrusted(environ: Mapping[str, str]) -> bool:
    """Say whether the run is for a fork's pull request, and the workflow does not trust forks."""
    file = environ.get("GITHUB_EVENT_PATH")
    if not file or environ.get(TRUST_VARIABLE) == "true":
        return False
    try:
        pull_request = json.loads(Path(file).read_bytes()).get("pull_request")
        if not pull_request:
            return False
        # A fork that has been deleted is null.
        head = pull_request["head"]["repo"] or {}
        return bool(head.get("full_name") != pull_request["base"]["repo"]["full_name"])
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(
            f"{file}: GITHUB_EVENT_PATH does not tell whether this is a fork's code ({error}). "
            "Outside GitHub Actions, unset it."
        ) from error


def is_enterprise_server(environ: Mapping[str, str]) -> bool:
    server = environ.get("GITHUB_SERVER_URL", "https://github.com")
    return not server.endswith(("//github.com", ".ghe.com"))
