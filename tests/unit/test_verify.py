"""The checks of `verify` as obligations, and the comparisons between runs, on the fake backend.

Each variant of the script trains as the variable of its name says, with the arguments of
`events_of` as JSON. A key such as "1" holds the arguments for that number of ranks.
"""

import json
import shlex

import pytest
from support.fake_backend import FakeMachine
from support.in_process import InProcessProject
from support.trainings import events_of

from harness.agent import check_events, process_events
from harness.agent import protocol as events

HALVED = json.dumps({"gradient": 0.5})
SUMMED = json.dumps({"2": {"gradient": 2}})
UNTRAINED = json.dumps({"trainers": []})


def play(call):
    if call.program != "supervisor":
        return
    spec = call.spec
    ranks = spec.ranks or 1
    how = json.loads(call.environment.get(spec.script_name, "{}"))
    how = {**how, **how.get(str(ranks), {})}
    how = {key: value for key, value in how.items() if not key.isdigit()}
    status = how.pop("status", 0)
    trainers = how.pop("trainers", range(ranks))
    models = how.pop("models", 1)
    yield from map(events.Launched, range(ranks))
    if lost := how.pop("lost", None):
        yield check_events.StepsLost(0, lost)
    for rank in trainers if "steps" in spec.verify else ():
        for model in range(models):
            yield from events_of(rank, rank, ranks, model=model, **how)
    for rank in range(ranks):
        yield events.Exited(rank, status, False, clean=not status)
    if status:
        yield process_events.Halted("crash", [], 0, "")
    yield events.Ended()


@pytest.fixture
def machine(monkeypatch):
    machine = FakeMachine(play)
    machine.install(monkeypatch)
    return machine


@pytest.fixture
def project(tmp_path, machine):
    return InProcessProject(tmp_path)


def train(project, **keys):
    project.script("", **{"ranks": 2, "variants": {"fit": "", "other": ""}, **keys})


def two_cells(project, new, **keys):
    """The cell that is compared comes first, so it ends before its reference."""
    project.services.clear()
    project.cell("new", environment=new)
    project.cell("old")
    train(project, reference_cell="old", **keys)


def red(run):
    found = {}
    for name, job in run.jobs.items():
        for test in job["tests"]:
            if test["verdict"] in ("failed", "error"):
                found[f"{name} {test['id']}"] = test["cause"]["category"]
    return found


def states(job):
    return {check["name"]: check["state"] for check in job["checks"] if check["kind"] == "verify"}


def merged(project, *folders):
    return project.harness("report", *folders, "--out", "harness-results")


def test_checks_that_saw_steps_are_met(project):
    train(project, verify=["replicas", "one-rank"])
    run = project.run()
    assert (run.status, states(run.job)) == (0, {"replicas": "met", "one-rank": "met"})
    assert "PASSED" in run.stdout


@pytest.mark.parametrize(
    ("keys", "how", "name", "words"),
    [
        ({"verify": "replicas"}, UNTRAINED, "(replicas)", "saw no optimizer step in the whole job"),
        ({"verify": "one-rank"}, UNTRAINED, "(one-rank)", "saw no optimizer step"),
        ({"reference_cell": "cell"}, UNTRAINED, "(reference_cell)", "saw no optimizer step"),
        ({"verify": "collectives"}, "{}", "(collectives)", "saw no collective call"),
        ({"verify": "replicas"}, '{"trainers": [0]}', "(replicas)", "no record from rank 1"),
        ({"verify": "one-rank"}, '{"trainers": [0]}', "(one-rank)", "no record from rank 1"),
        ({"verify": "one-rank"}, '{"lost": "a hook failed"}', "fit::(one-rank)", "a hook failed"),
        ({"verify": "replicas"}, '{"lost": "a hook failed"}', "fit::(replicas)", "a hook failed"),
    ],
)
def test_a_check_that_saw_nothing_is_red(project, keys, how, name, words):
    train(project, env={"fit": how, "other": how}, **keys)
    run = project.run()
    assert (run.status, red(run)[f"cell/script {name}"]) == (1, "harness")
    assert words in {test["id"]: test["message"] for test in run.job["tests"]}[name]
    read = project.harness("report", "harness-results/junit.xml", "--out", "read")
    assert (read.status, words in read.stdout) == (1, True)
    assert project.run("--failed").status == 1


def test_one_process_has_no_replica(project):
    project.script("")
    run = project.run("--verify", "replicas")
    assert (run.status, "no two ranks" in run.stdout) == (1, True)


def test_one_rank_owes_nothing_in_a_list_and_is_partial_otherwise(project):
    train(project, ranks=[1, 2], verify=["replicas", "one-rank"])
    run = project.run()
    assert (run.status, "PASSED" in run.stdout) == (0, True)
    train(project, verify=["replicas", "one-rank"])
    run = project.run("--ranks", 1)
    assert (run.status, "PARTIAL" in run.stdout) == (0, True)


def test_a_selection_waives_a_check_until_its_parts_make_a_whole(project):
    train(project, verify="replicas", env={"fit": UNTRAINED, "other": UNTRAINED})
    for name in ("fit", "other"):
        run = project.run("--test", name, "--out", name)
        assert (run.status, "PARTIAL" in run.stdout) == (0, True)
        assert "in the tests that were selected" in run.stdout
    assert red(merged(project, "fit", "other")) == {"cell/script (replicas)": "harness"}


@pytest.mark.parametrize(("fit", "status"), [("{}", 0), (UNTRAINED, 1)])
def test_shards_owe_a_check_together(project, fit, status):
    train(project, verify="replicas", env={"fit": fit, "other": UNTRAINED})
    for index in (1, 2):
        assert project.run("--shard", f"{index}/2", "--out", f"shard{index}").status == 0
    assert merged(project, "shard1", "shard2").status == status


def test_a_run_without_the_option_clears_nothing(project):
    train(project, env={"fit": UNTRAINED, "other": UNTRAINED})
    assert project.run("--verify", "replicas", "--out", "with").status == 1
    assert project.run("--out", "without").status == 0
    assert merged(project, "with", "without").status == 1


def test_steps_of_older_code_do_not_count(project):
    train(project, verify="replicas")
    assert project.run("--out", "before").status == 0
    train(project, verify="replicas", env={"fit": UNTRAINED, "other": UNTRAINED})
    project.run("--out", "after")
    assert merged(project, "before", "after").status == 1


def test_a_check_that_saw_nothing_is_never_an_old_failure(project):
    train(project, verify="replicas", env={"fit": UNTRAINED, "other": UNTRAINED})
    for _ in range(2):
        assert project.run("--history", "h.db", "--fail-on", "new").status == 1


@pytest.mark.parametrize(("other", "status"), [(UNTRAINED, 1), ("{}", 0)])
def test_an_old_failure_does_not_excuse_a_check_that_saw_nothing(project, other, status):
    early = json.dumps({"trainers": [], "status": 3})
    train(project, verify="replicas", env={"fit": early, "other": other})
    assert red(project.run("--history", "h.db")).keys() == {"cell/script fit"}
    run = project.run("--history", "h.db", "--fail-on", "new")
    assert (run.status, "does not excuse the check" in run.stdout) == (status, bool(status))


def test_a_lost_record_that_is_declared_hides_no_other(project):
    lost = '{"lost": "a hook failed"}'
    train(project, verify="replicas", env={"fit": lost, "other": lost})
    project.expect(message="lacks a record of fit")
    assert red(project.run()) == {"cell/script other::(replicas)": "harness"}


def test_a_lost_record_that_is_declared_hides_no_absent_rank(project):
    lost = json.dumps({"trainers": [], "lost": "it trains with Optax"})
    train(project, verify="replicas", env={"fit": lost, "other": '{"trainers": [0]}'})
    project.expect(message="lacks a record of fit")
    assert red(project.run()) == {"cell/script (replicas)": "harness"}


def test_a_script_that_is_known_to_fail_first_owes_no_steps(project):
    early = json.dumps({"trainers": [], "status": 3})
    train(project, verify="replicas", env={"fit": early, "other": early})
    project.expect(message="code 3")
    assert project.run().job["status"] == "known"


def test_models_that_are_too_many_to_compare_are_a_notice(project):
    train(project, verify="one-rank", env={"fit": '{"models": 17}', "other": '{"models": 15}'})
    run = project.run()
    assert (run.status, "fit: only 16 models were compared" in run.stdout) == (0, True)


def test_a_divergence_is_not_retried(project, machine):
    train(project, verify="replicas", retries=2, env={"fit": '{"drift": 1}'})
    run = project.run("--test", "fit")
    assert red(run) == {"cell/script fit": "divergence"}
    assert (len(run.job["attempts"]), states(run.job)) == (1, {"replicas": "broken"})


def test_one_rank_fails_the_test_that_differs_until_it_is_fixed(project):
    train(project, verify="one-rank", env={"fit": SUMMED})
    assert red(project.run()) == {"cell/script fit": "divergence"}
    assert red(project.run("--failed")) == {"cell/script fit": "divergence"}
    train(project, verify="one-rank")
    assert project.run("--failed").status == 0


@pytest.mark.parametrize(
    ("alone", "words"),
    [
        ({"batch": 0.7, "gradient": 1.2}, "other data"),
        ({"status": 3}, "it fails there"),
        ({"trainers": []}, "1 optimizer made steps here, and 0 there"),
    ],
)
def test_what_cannot_be_compared_is_red_and_no_divergence(project, alone, words):
    train(project, verify="one-rank", env={"fit": json.dumps({"1": alone})})
    run = project.run()
    assert red(run) == {"cell/script fit::(one-rank)": "harness"}
    assert words in run.tests["(one-rank)"]["message"]
    project.expect(test="fit::(one-rank)", message="Cannot be compared")
    assert project.run().status == 0


@pytest.mark.parametrize("scope", [{"test": "fit"}, {}])
def test_a_known_difference_must_keep_failing(project, scope):
    two_cells(project, {"fit": HALVED})
    project.expect(cell="new", message="Trains a different model", **scope)
    assert project.run().statuses == {"new/script": "known", "old/script": "passed"}
    for cell in ("new", "old"):
        assert project.run("--cell", cell, "--out", cell).status == 0
    assert merged(project, "new", "old").statuses["new/script"] == "known"
    project.cell("new")
    run = project.run()
    assert (run.status, "expected to fail" in run.stdout) == (1, True)


def test_a_cell_that_differs_fails_and_its_rerun_command_has_the_reference(project):
    two_cells(project, {"fit": HALVED})
    run = project.run()
    assert red(run) == {"new/script fit": "divergence"}
    assert "Trains a different model than in old" in run.stdout
    (line,) = [line for line in run.stdout.splitlines() if "rerun: " in line]
    words = shlex.split(line)
    assert red(project.run(*words[words.index("run") + 1 :])) == red(run)


def test_cells_that_ran_apart_meet_in_the_report(project):
    two_cells(project, {"fit": HALVED})
    alone = project.run("--cell", "new", "--out", "new")
    assert (alone.status, "PARTIAL" in alone.stdout) == (0, True)
    assert "not compared with old" in alone.stdout
    project.run("--cell", "old", "--out", "old")
    assert red(merged(project, "new", "old")) == {"new/script fit": "divergence"}
    # A report of a report judges alike.
    (project.root / "harness-results").rename(project.root / "both")
    assert red(merged(project, "both")) == {"new/script fit": "divergence"}


def test_junit_files_do_not_stand_in_for_a_comparison(project):
    two_cells(project, {"fit": HALVED})
    for cell in ("new", "old"):
        assert project.run("--cell", cell, "--out", cell).status == 0
    for reference in ("old", "old/junit.xml"):
        report = merged(project, "new/junit.xml", reference)
        assert (report.status, "not compared with old" in report.stdout) == (1, True)


def test_the_junit_file_of_cells_that_agree_is_green(project):
    two_cells(project, {})
    assert project.run("--out", "both").status == 0
    assert merged(project, "both/junit.xml").status == 0


def test_only_a_rerun_that_is_compared_clears_a_difference(project):
    two_cells(project, {"fit": HALVED})
    project.run("--out", "first")
    project.run("--cell", "new", "--out", "second")
    assert merged(project, "first", "second").status == 1
    assert red(project.run("--failed")) == {"new/script fit": "divergence"}
    project.cell("new")
    run = project.run("--failed")
    assert (run.status, states(run.jobs["new/script"])) == (0, {"reference_cell": "met"})


def test_a_reference_with_other_code_is_no_divergence(project):
    two_cells(project, {"fit": HALVED})
    project.run("--cell", "old", "--out", "old")
    project.write("script.py", "edited = True")
    project.run("--cell", "new", "--out", "new")
    run = merged(project, "new", "old")
    assert red(run) == {"new/script fit::(reference_cell)": "harness"}
    assert "other code" in run.stdout


def test_a_reference_that_fails_vouches_for_nothing(project):
    two_cells(project, {})
    project.cell("old", environment={"fit": '{"status": 3}'})
    project.expect(cell="old", message="code 3")
    assert red(project.run()) == {"new/script fit::(reference_cell)": "harness"}


def test_reused_jobs_are_compared_afresh(project, machine):
    two_cells(project, {})
    assert project.run("--reuse").status == 0
    project.cell("old", environment={"fit": HALVED})
    for _ in range(2):
        run = project.run("--reuse")
        assert run.jobs["new/script"]["reused_from"]
        assert red(run) == {"new/script fit": "divergence"}
    project.cell("old")
    machine.calls.clear()
    assert (project.run("--reuse").status, machine.calls) == (0, [])


def test_a_sweep_shows_the_cell_that_runs_but_differs(project):
    two_cells(project, {})
    values = {"same": "{}", "halved": HALVED, "dies": '{"status": 3}', "moved": '{"start": 2}'}
    axis = [{"name": name, "env": {"fit": value}} for name, value in values.items()]
    project.add("sweeps", "s", base="new", axes={"how": axis})
    for options in ([], ["--resume"]):
        run = project.harness("sweep", "s", *options)
        rows = json.loads((run.out / "compatibility.json").read_text())["rows"]
        assert [row["outcome"] for row in rows] == ["works", "differs", "fails", "not compared"]


@pytest.mark.parametrize(
    ("keys", "how"),
    [
        ({"reference_cell": "old"}, HALVED),
        ({"verify": "one-rank"}, SUMMED),
        ({"verify": "replicas"}, '{"drift": 1}'),
    ],
)
def test_bisect_names_the_variable(project, keys, how):
    two_cells(project, {"A": "1", "fit": how, "Z": "1"})
    train(project, **keys)
    found = project.harness("bisect", "old", "new", "--json").json
    assert (found["culprits"], found["test"]) == (["fit"], "fit")


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ({"verify": "replica"}, [], "replicas"),
        ({"verify": "one-rank"}, [], "needs `ranks`"),
        ({}, ["--verify", "one-rank"], "no selected suite has `ranks`"),
        ({}, ["--verify", "all"], "'replicas'"),
        ({"reference_cell": "cel"}, [], "Did you mean 'cell'?"),
        ({"reference_cell": "cell", "needs": "gpu"}, [], "does not run in cell"),
    ],
)
def test_a_check_that_could_not_work_is_refused(project, keys, options, words):
    project.script("", **keys)
    run = project.run(*options)
    assert (run.status, words in run.stderr) == (2, True)
