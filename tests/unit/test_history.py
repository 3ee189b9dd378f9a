"""The history under many writers, a kill, and foreign files; and what it makes of a night."""

import json
import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from support.project import DATA

from harness.history.database import opened
from harness.history.regressions import with_regressions
from harness.results import model, outcomes
from harness.results.store import load_results, to_json
from harness.util.errors import ConfigError


def night(number, cell="cell", **verdicts):
    tests = tuple(outcomes.Test(name, verdict) for name, verdict in verdicts.items())
    part = model.Part(number, "finished", collected=tuple(n for n in verdicts if n != "(exit)"))
    job = model.JobResult(cell, "s", "failed", tests=tests, parts=(part,))
    return model.Results(number, jobs=(job,))


def nights_of(path, cell="cell"):
    with opened(path) as history:
        return [entry.started for entry in history.entries(cell, None, math.inf)]


def news(path, *nights):
    for number, verdicts in enumerate(nights, 1):
        results = with_regressions(night(number, **verdicts), path)
    return {(c.kind, c.test): c.since or (c.flaky_runs, c.runs) for c in results.news.changes}


def test_a_reused_pass_is_told_against_the_nights_since_it_ran(tmp_path):
    news(tmp_path / "h.db", {"a": "passed"}, {"a": "failed"})
    job = replace(night(1, a="passed").jobs[0], reused_from="a store", reused_at=3)
    results = with_regressions(model.Results(3, jobs=(job,)), tmp_path / "h.db")
    assert [(change.kind, change.test) for change in results.news.changes] == [("fixed", "a")]


def test_a_night_is_told_against_the_last_on_which_each_test_ran(tmp_path):
    assert news(
        tmp_path / "h.db",
        {
            "old": "passed",
            "gap": "failed",
            "fixed": "failed",
            "shaky": "flaky",
            "(build)": "error",
        },
        {
            "old": "failed",
            "gap": "skipped",
            "fixed": "error",
            "shaky": "passed",
            "(exit)": "error",
        },
        {"old": "failed", "gap": "failed", "fixed": "passed", "shaky": "flaky", "fresh": "failed"},
    ) == {
        ("still", "old"): 2,
        ("still", "gap"): 1,
        ("fixed", "fixed"): 1,
        ("fixed", "(exit)"): 2,
        ("new", "fresh"): (0, 0),
        ("flaky", "shaky"): (2, 3),
    }


WRITER = """
import os, sys
from pathlib import Path
from harness.history.database import opened
from harness.results.model import JobResult, Results, Test

def jobs(number):
    tests = tuple(Test(os.urandom(30).hex(), "passed") for _ in range(int(sys.argv[3])))
    yield JobResult(sys.argv[2], "s", "passed", tests=tests)
    if sys.argv[4:] and number == 3:
        os.kill(os.getpid(), 9)

for number in range(1, 16):
    with opened(Path(sys.argv[1])) as history:
        history.record(Results(number, jobs=jobs(number)))
"""


def writer(*arguments):
    return subprocess.Popen([sys.executable, "-c", WRITER, *map(str, arguments)])


def test_concurrent_writers_lose_nothing(tmp_path):
    path = tmp_path / "h.db"
    writers = [writer(path, cell, 1) for cell in "abc"]
    assert [process.wait() for process in writers] == [0, 0, 0]
    assert [len(nights_of(path, cell)) for cell in "abc"] == [15, 15, 15]


def test_a_kill_in_the_middle_of_a_write_loses_no_earlier_night(tmp_path):
    """The write is larger than SQLite's cache, so part of it is in the file by then."""
    path = tmp_path / "h.db"
    assert writer(path, "cell", 70_000, "dies").wait() == -9
    assert path.with_name("h.db-journal").exists()
    assert nights_of(path) == [2, 1]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 99", "newer harness"),
        ("PRAGMA application_id = 1", "another program"),
    ],
)
def test_a_database_that_is_not_ours_to_write_is_left_alone(tmp_path, statement, words):
    path = tmp_path / "h.db"
    nights_of(path)
    with closing(sqlite3.connect(path)) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=words):
        with_regressions(night(1, test="passed"), path)
    assert path.read_bytes() == before


def test_what_schema_1_stored_opens_whole(tmp_path):
    stored = DATA / "stored/schema-1"
    results = load_results(stored)
    old = json.loads((stored / "results.json").read_text())
    assert_holds(json.loads(to_json(results)), {**old, "schema": model.SCHEMA})
    shutil.copy(stored / "history.db", tmp_path)
    (job,) = results.jobs
    job = replace(job, started=2e9, parts=(replace(job.parts[0], started=2e9),))
    tonight = replace(results, jobs=(job,))
    changes = with_regressions(tonight, tmp_path / "history.db").news.changes
    assert {(change.kind, change.test) for change in changes} == {
        ("still", "test_it.py::test_fails"),
        ("flaky", "test_it.py::test_flaky"),
    }


def assert_holds(new, old):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for index, value in enumerate(old):
            assert_holds(new[index], value)
    else:
        assert new == old


def test_a_failure_of_no_test_is_new_again_after_a_night_without_it(tmp_path):
    nights = {"(exit)": "error"}, {"a": "passed"}, {"(exit)": "error"}
    assert ("new", "(exit)") in news(tmp_path / "h.db", *nights)


def test_a_job_s_own_part_is_no_earlier_night(tmp_path):
    first = night(1, a="failed")
    second = night(2, b="passed")
    with_regressions(first, tmp_path / "h.db")
    parts = (*first.jobs[0].parts, *second.jobs[0].parts)
    merged = replace(second, jobs=(replace(first.jobs[0], parts=parts),))
    changes = with_regressions(merged, tmp_path / "h.db").news.changes
    assert [(change.kind, change.test) for change in changes] == [("new", "a")]


@pytest.mark.parametrize(
    ("verdict", "categories", "kind"),
    [
        ("failed", ["user-code"], "still"),
        ("error", ["user-code"], "new"),
        ("failed", ["crash"], "new"),
        ("failed", ["user-code", "crash"], "new"),
    ],
)
def test_with_no_recorded_cause_only_an_ordinary_failure_is_old(
    tmp_path, verdict, categories, kind
):
    with_regressions(night(1, a="failed"), tmp_path / "h.db")
    with closing(sqlite3.connect(tmp_path / "h.db")) as database, database:
        database.execute("DELETE FROM causes")
    causes = (outcomes.Cause(category, None, "it broke", "") for category in categories)
    runs = tuple(outcomes.Run(1, rank, "failed", cause=cause) for rank, cause in enumerate(causes))
    now = night(2, a=verdict)
    now = replace(
        now, jobs=(replace(now.jobs[0], tests=(outcomes.Test("a", verdict, runs=runs),)),)
    )
    assert [change.kind for change in with_regressions(now, tmp_path / "h.db").news.changes] == [
        kind
    ]
