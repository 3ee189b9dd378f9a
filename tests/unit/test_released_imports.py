"""What the first release let programs import stays where it was."""

import importlib

import pytest
from support.project import DATA

RELEASED = {
    "harness.cli.main": "main",
    "harness.config.compose": "ComposeFile read_compose",
    "harness.results.diagnosis": (
        "cause_key cause_of diagnose_exception diagnose_exit diagnose_log diagnose_signal stated"
    ),
    "harness.results.model": (
        "RESULTS_FILE SCHEMA Outcome Verdict Status Cause Run Test Attempt Loaded JobResult "
        "CellResult SweepCell Sweep Change News Results count_verdicts"
    ),
    "harness.results.store": "load_results to_json",
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_imports(module):
    assert set(RELEASED[module].split()) <= set(vars(importlib.import_module(module)))


def test_a_program_for_the_first_release_reads_and_writes_results(tmp_path):
    from harness.results.model import count_verdicts
    from harness.results.store import load_results, to_json

    results = load_results(DATA / "stored/schema-1")
    (tmp_path / "results.json").write_bytes(to_json(results))
    assert load_results(tmp_path) == results
    assert count_verdicts(results.jobs[0].tests)["failed"] == 1
