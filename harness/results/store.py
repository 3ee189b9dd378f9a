"""Write and read results.json."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.plan.request import RunRequest, Selection
from harness.results.model import RESULTS_FILE, SCHEMA, Results
from harness.util.errors import ConfigError

_GIVE_A_FOLDER = "Give the --out folder of a run"


class UnreadableResults(ConfigError):
    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(f"{file}: {problem}.")
        self.problem = problem


def to_json(results: Results) -> bytes:
    content = {"schema": results.schema, **vars(results)}
    return json.dumps(content, default=_as_plain_data, separators=(",", ":")).encode() + b"\n"


def load_results(path: Path) -> Results:
    """Read results.json, given the file or the run folder that holds it."""
    file = path / RESULTS_FILE if path.is_dir() else path
    try:
        content = json.loads(file.read_bytes())
        schema = content["schema"]
        if schema > SCHEMA:
            raise UnreadableResults(file, f"written by a newer harness (schema {schema}). Upgrade")
        return _adapter().validate_python(content)
    except OSError as error:
        raise UnreadableResults(file, f"{error.strerror}. {_GIVE_A_FOLDER}") from error
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError) as error:
        problem = f"cut short, or not a harness's results. {_GIVE_A_FOLDER}"
        raise UnreadableResults(file, problem) from error


def request_of(results: Results) -> RunRequest:
    """Return a run's options. The first release stored them only in its commands to rerun a job."""
    if results.request:
        return results.request
    argv = next((job.rerun for job in results.jobs if job.rerun), ())
    given = dict(pairwise(argv))

    def named(flag: str) -> tuple[tuple[str, Path], ...]:
        pairs = (value.partition("=") for word, value in pairwise(argv) if word == flag)
        return tuple((name, Path(path)) for name, _, path in pairs)

    ranks = int(given["--ranks"]) if "--ranks" in given else None
    return RunRequest(
        Selection(ranks=ranks, sweep=given.get("--sweep"), refresh=given.get("--refresh", "")),
        runtime=given.get("--runtime", "auto"),
        sources=named("--source"),
        packages=named("--package"),
        no_check="--no-check" in argv,
        without_gpus="--without-gpus" in argv,
    )


def _as_plain_data(value: object) -> object:
    return str(value) if isinstance(value, Path) else vars(value)


@cache
def _adapter() -> TypeAdapter[Results]:
    return TypeAdapter(Results)
