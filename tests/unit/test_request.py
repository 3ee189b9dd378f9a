"""One record carries a run's options: into argv, into results.json, and into `--failed`."""

import json
from dataclasses import fields, replace
from pathlib import Path

from support.project import DATA

from harness.cli import run as run_command
from harness.plan.request import RunRequest, Selection
from harness.results.model import Results
from harness.results.store import load_results, to_json

EVERY_OPTION = RunRequest(
    Selection(
        *(("a", "b*"), ("s",), ("nightly",), "not x", ("t.py::a[-1 2]",), 3, "sweep", "token"),
        markers="not slow",
        pytest_args=("--deselect", "a b", "--"),
        env=("A=b=c", "HOME"),
        nodes=2,
        after=("t.py::b", "u.py"),
        verify=("replicas", "one-rank"),
    ),
    config=Path("other folder/harness.toml"),
    runtime="venv",
    sources=(("horovod", Path("../a=b")),),
    packages=(("tfra", Path("x.whl")), ("horovod", Path("/y"))),
    registry="registry.example.com/cells",
    no_check=True,
    no_prune=True,
    without_gpus=True,
    strict=True,
    max_jobs=2,
    measurements=3,
    history=Path("h.db"),
    fail_on="new",
    out=Path("elsewhere"),
    exit_first=True,
    show_output=True,
    pdb=True,
    cold=True,
    hash_seed=7,
    repeat=4,
    backend="slurm",
    shard=(2, 3),
    split="even",
    reuse=True,
    reuse_store=Path("passes"),
)


def test_the_example_sets_every_field():
    # Only a request with no --config has these.
    for record in (replace(EVERY_OPTION, test_paths=("tests",)), EVERY_OPTION.selection):
        assert [f.name for f in fields(record) if getattr(record, f.name) == f.default] == []


def test_a_request_s_argv_parses_back_into_it(monkeypatch):
    monkeypatch.setattr(run_command, "run", lambda request, *_: request)
    # Only `sweep` and `pipeline` have --no-prune.
    request = replace(EVERY_OPTION, no_prune=False)
    assert run_command.command.main(request.argv(), standalone_mode=False) == request
    assert RunRequest().argv() == []


def test_results_store_the_request_whole(tmp_path):
    (tmp_path / "results.json").write_bytes(to_json(Results(1, request=EVERY_OPTION)))
    assert load_results(tmp_path).request == EVERY_OPTION


def test_a_rerun_takes_the_options_that_decide_how_tests_run():
    setup = Selection(ranks=3, nodes=2, sweep="sweep", refresh="token", env=("A=b=c", "HOME"))
    setup = replace(setup, verify=EVERY_OPTION.selection.verify)
    setup = replace(setup, markers="not slow", pytest_args=EVERY_OPTION.selection.pytest_args)
    expected = replace(EVERY_OPTION, selection=setup, fail_on="any", out=RunRequest().out)
    expected = replace(expected, exit_first=False, show_output=False, pdb=False)
    expected = replace(expected, shard=None, split=None, reuse=False, measurements=None)
    assert RunRequest().repeating(EVERY_OPTION) == expected


def test_a_rerun_s_own_options_win():
    request = RunRequest(Selection(ranks=1), runtime="docker").repeating(EVERY_OPTION)
    assert (request.selection.ranks, request.runtime, request.max_jobs) == (1, "docker", 2)


def test_the_options_of_the_first_release_are_read_from_its_rerun_command(tmp_path):
    assert load_results(DATA / "stored/schema-1").request.runtime == "docker"
    argv = ("harness", "run", "--ranks", "4", "--source", "a=/b", "--no-check", "--cell", "c")
    job = {"cell": "c", "suite": "s", "status": "failed", "rerun": argv}
    (tmp_path / "results.json").write_text(json.dumps({"schema": 1, "started": 1, "jobs": [job]}))
    expected = RunRequest(Selection(ranks=4), sources=(("a", Path("/b")),), no_check=True)
    assert load_results(tmp_path).request == expected
