"""One digest of all that a job's result depends on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import harness
from harness.builders.protocol import Prepared
from harness.plan.jobs import Job
from harness.util.cache import digest, digest_files


def inputs_digest(
    job: Job, prepared: Prepared, files: Mapping[str, Path], gpu_models: Sequence[str]
) -> str:
    """Hash all that a job's result depends on. `files` are those that are copied into the cell."""
    cell = job.cell
    return digest(
        [prepared.key, prepared.identity, dict(cell.environment), asdict(cell.container), cell.gpu],
        digest_files(files),
        [job.suite.model_dump(mode="json"), job.launcher],
        [job.keyword, sorted(job.tests), job.pytest_options],
        [one.model_dump(mode="json", exclude={"cell", "suite"}) for one in job.expectations],
        _own_version(),
        sorted(set(gpu_models)) if cell.gpu else [],
    )


@cache
def _own_version() -> str:
    """Hash our own code, since a checkout changes while its version number does not."""
    home = Path(harness.__file__).parent
    code = (file for pattern in ("*.py", "*.toml") for file in home.rglob(pattern))
    return digest_files({str(file.relative_to(home)): file for file in code})
