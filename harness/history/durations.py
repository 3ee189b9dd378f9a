"""How long jobs last took on this machine. Losing the record costs only a worse order."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping

from harness.plan.jobs import Job
from harness.util.cache import cache_root

_MAX_ENTRIES = 20_000


class Durations:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._path = cache_root(environ) / "durations.json"
        self._seconds = self._read()

    def expected(self, job: Job) -> float | None:
        """Return how long a job last took, or else how long its suite took in another cell."""
        return self._seconds.get(job.name, self._seconds.get(job.suite_name))

    def record(self, jobs: Iterable[tuple[Job, float]]) -> None:
        timed = {name: seconds for job, seconds in jobs for name in (job.name, job.suite_name)}
        entries = list({**self._read(), **timed}.items())[-_MAX_ENTRIES:]
        partial = self._path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            partial.write_text(json.dumps(dict(entries)))
            partial.replace(self._path)

    def _read(self) -> dict[str, float]:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            return {
                name: float(value) for name, value in json.loads(self._path.read_text()).items()
            }
        return {}
