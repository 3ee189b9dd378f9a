"""Results that earlier releases wrote keep their verdicts and their reports."""

import json
from dataclasses import replace

import pytest
from support.project import DATA
from support.results import out_of_memory

from harness.results import model
from harness.results.metrics import Measurement
from harness.results.obligations import exit_status
from harness.results.store import load_results, to_json
from harness.verdicts.job.merging import merge
from harness.verdicts.job.reruns import failures_in

STORED = DATA / "stored/schema-1-with-parts"
STATUSES = {"partial": 0, "with-options": 1, "shard-1": 0, "shard-2": 0, "missing": 1, "rerun": 0}


def load(name):
    return load_results(STORED / f"{name}.json")


def merged(*names):
    return exit_status(merge([load(name) for name in names]))


@pytest.mark.parametrize(("name", "status"), STATUSES.items())
def test_each_opens_with_its_tests_and_its_exit_status(tmp_path, name, status):
    (tmp_path / "results.json").write_bytes(to_json(load(name)))
    new = json.loads((tmp_path / "results.json").read_text())
    old = json.loads((STORED / f"{name}.json").read_text())
    assert exit_status(load(name)) == exit_status(load_results(tmp_path)) == status
    assert new["request"].pop("selection").items() >= old["request"].pop("selection").items()
    assert new["request"].items() >= old["request"].items()
    for ours, theirs in zip(new["jobs"], old["jobs"], strict=True):
        assert ours.keys() >= theirs.keys()
        assert [(t["id"], t["verdict"], t["message"]) for t in ours["tests"]] == [
            (t["id"], t["verdict"], t["message"]) for t in theirs["tests"]
        ]


def test_old_shards_still_add_up_and_still_owe_their_output():
    assert merged("shard-1", "shard-2") == 0
    assert merged("shard-1") == 1
    assert merged("shard-2", "shard-2") == 1
    assert [check.state for check in load("shard-2").jobs[0].parts[0].checks] == ["open"]


def test_what_an_old_report_missed_stays_missing():
    (ran, absent) = merge([load("missing"), load("shard-2")]).jobs
    assert (ran.status, absent.status) == ("passed", "failed")


def test_an_old_failure_with_options_is_not_cleared_without_them():
    red = load("with-options")
    green = load("partial")
    (job, _) = green.jobs
    later = replace(job, parts=(replace(job.parts[0], started=2e9),))
    assert exit_status(merge([red, replace(green, jobs=(later,))])) == 1


def test_results_of_the_first_release_get_their_versions_and_stacks(tmp_path):
    content = json.loads((DATA / "stored/schema-1/results.json").read_text())
    content["cells"][0]["args"]["NUMPY_PACKAGE"] = "numpy==1.26.4"
    (tmp_path / "results.json").write_text(json.dumps(content))
    results = load_results(tmp_path)
    assert "1.26.4" in results.cells[0].stack
    assert {"numpy", "python"} <= {version.name for version in results.jobs[0].versions}


def test_facts_that_were_only_in_messages_get_their_fields(tmp_path):
    remark = "it was red in the last run, and no rank gave it now"
    lost = Measurement("speed", "t", 1, (), None, verdict="invalid", remark=remark, is_lost=True)
    test = out_of_memory(ranks=2)
    job = model.JobResult(
        "cell",
        "suite",
        "failed",
        rerun=("harness", "run"),
        tests=(test,),
        metrics=(lost,),
        parts=(model.Part(1, "finished", tests=(test,), metrics=(lost,)),),
        left_behind={"*.png": "no new file matches it", "link": "not a plain file"},
        unmatched_globs=("*.png",),
    )

    def as_it_was(record):
        for field in ("predicate", "named_ranks", "is_lost", "unmatched_globs"):
            record.pop(field, None)
        return record

    old = json.loads(to_json(model.Results(1, jobs=(job,))), object_hook=as_it_was)
    old["jobs"][0]["rerun"][0] = "/venv/bin/harness"
    (tmp_path / "results.json").write_text(json.dumps(old))
    assert load_results(tmp_path).jobs == (job,)


def test_an_old_rerun_forgets_nothing():
    assert list(failures_in(load("rerun"))) == ["cell/unit"]
