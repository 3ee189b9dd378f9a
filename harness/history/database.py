"""The history database: one SQLite file, with a row for each job that ran."""

import contextlib
import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.diagnosis import cause_key, cause_of
from harness.history.environment import environment_of
from harness.history.schema import migrate
from harness.results.metrics import Measurement
from harness.results.model import CellResult, JobResult, Results
from harness.results.names import script_of
from harness.results.outcomes import Test
from harness.results.parts import lacks_shards, make_a_whole
from harness.util.errors import ConfigError, InfrastructureError
from harness.util.text import printable
from harness.verdicts.job.baselines import Point
from harness.verdicts.job.judging import faults_in

DEFAULT_HISTORY = "harness-history.db"
_LOCK_TIMEOUT_SECONDS = 120
_SERIES = (
    "SELECT id FROM series WHERE (cell, suite, metric, test, hardware, processes) "
    "= (?, ?, ?, ?, ?, ?)"
)


@dataclass(frozen=True)
class Entry:
    """One recorded run of a job. `History` looks up its verdicts and environment by these ids."""

    cell: str
    suite: str
    started: float
    verdicts_id: str
    environment_id: str


class History:
    """An open database. `opened` makes it and upgrades the file, and closes it after the block."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._blob = lru_cache(maxsize=64)(self._read_blob)

    def record(self, results: Results) -> None:
        """Store all of a run's jobs, or none. Recording a job twice changes nothing."""
        cells = {cell.name: cell for cell in results.cells}
        with _transaction(self._connection):
            for job in filter(_is_a_run, results.jobs):
                started = job.reused_at if job.reused_from else job.started
                cell = cells.get(job.cell) or CellResult(job.cell)
                self._record_job(job, cell, started or results.started)

    def _record_job(self, job: JobResult, cell: CellResult, started: float) -> None:
        verdicts = self._store({test.id: test.verdict for test in job.tests})
        environment = self._store(environment_of(job, cell))
        self._connection.execute(
            "INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, 0, ?, ?)",
            (job.cell, job.suite, started, job.status, verdicts, environment),
        )
        self._record_times(job, started)
        self._record_measurements(job)
        causes = {test.id: causes_of(test) for test in job.tests if test.is_red}
        if causes:
            self._connection.execute(
                "INSERT OR IGNORE INTO causes VALUES (?, ?, ?, ?)",
                (job.cell, job.suite, started, self._store(causes)),
            )

    def times(self, cell: str, suite: str) -> dict[str, float]:
        """Return what each test last took in a cell, or else in the last cell that ran it."""
        row = self._connection.execute(
            "SELECT times FROM times WHERE suite = ? ORDER BY cell = ? DESC, started DESC, cell",
            (suite, cell),
        ).fetchone()
        times: dict[str, float] = json.loads(row[0]) if row else {}
        return times

    def _record_times(self, job: JobResult, started: float) -> None:
        finished: set[str] = set()
        for part in job.parts:
            finished.update(part.finished)
        times = {test.id: test.seconds for test in job.tests if test.id in finished}
        if job.rules.is_script:
            times = _times_of_scripts(job, times)
        if not times:
            return
        # Only a run of every test shows which tests are gone.
        if not make_a_whole(job.parts) or not all(part.is_listed for part in job.parts):
            times = self.times(job.cell, job.suite) | times
        self._connection.execute(
            "INSERT INTO times VALUES (?, ?, ?, ?) ON CONFLICT (suite, cell) DO UPDATE "
            "SET started = excluded.started, times = excluded.times "
            "WHERE excluded.started > started",
            (job.cell, job.suite, started, json.dumps(times)),
        )

    def _record_measurements(self, job: JobResult) -> None:
        """Each is stored under its own time, so a job that is reused or resumed adds none."""
        for measurement in job.metrics:
            if measurement.value is None:
                continue
            series = _series_of(job.cell, job.suite, measurement)
            self._connection.execute(
                "INSERT OR IGNORE INTO series VALUES (NULL, ?, ?, ?, ?, ?, ?)", series
            )
            self._connection.execute(
                f"INSERT OR REPLACE INTO measurements VALUES (({_SERIES}), ?, ?, ?)",
                (*series, measurement.measured, measurement.value, measurement.verdict),
            )

    def points(self, cell: str, suite: str, like: Measurement) -> list[Point]:
        """List the earlier measurements of the same series as `like`, oldest first."""
        rows = self._connection.execute(
            f"SELECT measured, value, verdict FROM measurements WHERE series = ({_SERIES}) "
            "AND measured < ? ORDER BY measured",
            (*_series_of(cell, suite, like), like.measured),
        )
        return list(map(Point._make, rows))

    def entries(self, cell: str, suite: str | None, before: float) -> list[Entry]:
        """List a cell's jobs that started before a time, newest first."""
        rows = self._connection.execute(
            "SELECT cell, suite, started, verdicts, setting FROM jobs "
            "WHERE cell = ? AND suite = coalesce(?, suite) AND started < ? ORDER BY started DESC",
            (cell, suite, before),
        )
        return [Entry(*row) for row in rows]

    def verdicts(self, entry: Entry) -> dict[str, str]:
        return self._blob(entry.verdicts_id)

    def environment(self, entry: Entry) -> dict[str, str]:
        return self._blob(entry.environment_id)

    def causes(self, entry: Entry, test: str) -> list[str] | None:
        """Return the causes of a failure, or None if the release that recorded it kept none."""
        row = self._connection.execute(
            "SELECT causes FROM causes WHERE cell = ? AND suite = ? AND started = ?",
            (entry.cell, entry.suite, entry.started),
        ).fetchone()
        causes: list[str] | None = self._blob(row[0]).get(test) if row else None
        return causes

    def _store(self, content: dict[str, Any]) -> str:
        encoded = json.dumps(content, sort_keys=True).encode()
        key = hashlib.sha256(encoded).hexdigest()[:24]
        if not self._connection.execute("SELECT 1 FROM blobs WHERE id = ?", (key,)).fetchone():
            self._connection.execute(
                "INSERT INTO blobs VALUES (?, ?)", (key, zlib.compress(encoded))
            )
        return key

    def _read_blob(self, key: str) -> dict[str, Any]:
        (compressed,) = self._connection.execute(
            "SELECT content FROM blobs WHERE id = ?", (key,)
        ).fetchone()
        content: dict[str, Any] = json.loads(zlib.decompress(compressed))
        return content


def _is_a_run(job: JobResult) -> bool:
    """Shards count once they are merged, or else the first would change the others' split."""
    return job.ran and not lacks_shards(job)


def _series_of(cell: str, suite: str, measurement: Measurement) -> tuple[str | int, ...]:
    test = printable(measurement.test)
    return cell, suite, measurement.name, test, measurement.hardware, measurement.processes


def causes_of(test: Test) -> list[str]:
    """Name each cause of a failure, less the numbers and paths that vary from night to night."""
    names = []
    for message, found in faults_in(test):
        cause = found or cause_of("harness", message)
        category, error = cause_key(cause)
        origin = f" ({cause.origin})" if cause.origin else ""
        names.append(f"[{category}] {error}{origin}")
    return list(dict.fromkeys(names))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[History]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)
        with contextlib.closing(connection):
            with _transaction(connection):
                migrate(connection, path)
            yield History(connection)
    except sqlite3.OperationalError as error:
        raise InfrastructureError(f"{path}: {error}. Check the path and the disk.") from error
    except (sqlite3.DatabaseError, zlib.error) as error:
        raise ConfigError(f"{path}: {error}. Restore it, or give --history another.") from error


@contextlib.contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    # IMMEDIATE makes a second writer wait at the start, where it can, and not fail midway.
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _times_of_scripts(job: JobResult, times: dict[str, float]) -> dict[str, float]:
    """A script runs whole, whichever of its tests count. So shards divide scripts, not tests."""
    attempts = {attempt.target: attempt.seconds for attempt in job.attempts}
    scripts = dict.fromkeys(map(script_of, times))
    return {script: times.get(script, attempts.get(script, 0)) for script in scripts}
