"""results.json, in and out."""

import json
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.results.model import RESULTS_FILE, SCHEMA, Results
from harness.util.errors import ConfigError


def to_json(results: Results) -> bytes:
    content = {"schema": results.schema, **vars(results)}
    return json.dumps(content, default=vars, separators=(",", ":")).encode() + b"\n"


def load_results(path: Path) -> Results:
    """Take the file, or the run folder that holds it."""
    file = path / RESULTS_FILE if path.is_dir() else path
    try:
        content = json.loads(file.read_bytes())
        schema = content["schema"]
        if schema > SCHEMA:
            raise ConfigError(f"{file}: written by a newer harness (schema {schema}). Upgrade.")
        return _adapter().validate_python(content)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}. Give the --out folder of a run.") from error
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"{file}: cut short, or not a harness's results. Give the --out folder of a run."
        ) from error


@cache
def _adapter() -> TypeAdapter[Results]:
    return TypeAdapter(Results)
