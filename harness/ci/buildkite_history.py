"""Carry a sweep's history from the last build that kept one. No variable names that build."""

import json
import subprocess
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

from harness.ci.buildkite import history_mark
from harness.ci.steps import HISTORY_ARTIFACT
from harness.util.errors import ConfigError, InfrastructureError

_API = "https://api.buildkite.com/v2"
_ANSWER_SECONDS = 60


def fetch_history(sweep: str, environ: Mapping[str, str]) -> str:
    """Download the history, and say what happened. A fault is raised, so that none is lost."""
    if not environ.get("BUILDKITE_API_TOKEN"):
        return "No history: BUILDKITE_API_TOKEN is not set, so every night is a first night."
    query = {
        "branch": environ.get("BUILDKITE_BRANCH", ""),
        f"meta_data[{history_mark(sweep)}]": "kept",
        "exclude_jobs": "true",
    }
    for build in _get(environ, "builds", query):
        if build["id"] == environ.get("BUILDKITE_BUILD_ID"):
            continue
        found = _get(environ, f"builds/{build['number']}/artifacts", {"path": HISTORY_ARTIFACT})
        if any(one["path"] == HISTORY_ARTIFACT and one["state"] == "finished" for one in found):
            download = ["artifact", "download", HISTORY_ARTIFACT, ".", "--build", build["id"]]
            if (
                subprocess.call(["buildkite-agent", *download])
                or not Path(HISTORY_ARTIFACT).exists()
            ):
                raise InfrastructureError(
                    f"Cannot download the history of build {build['number']}."
                )
            return f"Took the history from build {build['number']}."
    return "No earlier build kept a history. This is the first night."


def _get(environ: Mapping[str, str], resource: str, query: Mapping[str, str]) -> Any:
    try:
        organization, pipeline = (
            quote(environ[f"BUILDKITE_{kind}_SLUG"], safe="")
            for kind in ("ORGANIZATION", "PIPELINE")
        )
    except KeyError as name:
        raise ConfigError(f"{name} is not set. Run this in a Buildkite job.") from None
    home = environ.get("BUILDKITE_API_URL", _API)
    request = Request(
        f"{home}/organizations/{organization}/pipelines/{pipeline}/{resource}?{urlencode(query)}"
    )
    request.add_unredirected_header("Authorization", f"Bearer {environ['BUILDKITE_API_TOKEN']}")
    try:
        with urlopen(request, timeout=_ANSWER_SECONDS) as reply:
            return json.load(reply)
    except (OSError, ValueError, HTTPException) as error:
        raise InfrastructureError(
            f"Buildkite's API failed: {error}. The token needs read_builds and read_artifacts."
        ) from error
