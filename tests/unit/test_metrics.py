"""How metrics are judged against a history, and compared between cells."""

import random
import shutil
from dataclasses import replace

import pytest
from support.metrics import SPEED, TEST, measured_night
from support.project import DATA

from benchmarks.simulation import night, simulate
from harness.agent.rank.reporter import _properties
from harness.config.project import load_project
from harness.history.regressions import with_regressions
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest, Selection
from harness.reports.markdown import to_markdown
from harness.reports.wording import notices
from harness.results import model, outcomes
from harness.results.counts import counts_of
from harness.results.obligations import exit_status
from harness.results.parts import parts_of
from harness.results.store import load_results, to_json
from harness.util.errors import ConfigError
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import merge
from harness.verdicts.job.reruns import as_rerun, failed_jobs

STEADY = (100, 101, 99, 100, 102, 100)
FAILURE = f"{TEST}::(metric speed)"


@pytest.fixture
def record(tmp_path):
    """Record the next night in a history that the first release began."""
    path = tmp_path / "h.db"
    nights = []
    shutil.copy(DATA / "stored/schema-1/history.db", path)

    def record(*values, **options):
        for value in values:
            nights.append(value)
            results = with_regressions(measured_night(len(nights), cell=value, **options), path)
        return results

    record.path = path
    return record


def verdict(results):
    return results.jobs[0].metrics[0].verdict


def test_a_drop_is_caught_at_once_and_noise_is_not():
    caught, alarms, comparisons = simulate(seed=1, series=200, nights=60)
    assert (caught >= 0.95, alarms < 0.001, comparisons) == (True, True, 11_000)


@pytest.mark.parametrize("rate", [0.002, 0.01])
def test_a_slow_drift_is_caught(rate):
    rng = random.Random(0)
    past = []
    means = (100 * (1 - rate) ** number for number in range(365))
    assert 78 < next(mean for mean in means if night(rng, mean, past).is_red) < 94


def test_a_drift_is_explained_from_where_it_began(record):
    record(*STEADY * 3)
    record(98, 96, 95, 94, 93, 92, 91, pin="2")
    results = record((88,) * 3, pin="2")
    assert verdict(results) == "drifted"
    assert results.news.differences == {"cell/s": {"pin NCCL": ("1", "2")}}


def test_a_regression_names_what_changed_and_stays_red(record):
    record(*STEADY)
    first = record((70, 71, 69), pin="2")
    assert [(c.kind, c.test) for c in first.news.changes] == [("new", FAILURE)]
    assert (
        "speed is 70 samples/s: -30.0% against its baseline of 100"
        in first.jobs[0].tests[1].message
    )
    later = record(*[(70.5,) * 3] * 30, pin="2")
    excusing = replace(later, terms=model.Terms(excuses_old_failures=True))
    assert (exit_status(later), exit_status(excusing)) == (1, 0)
    assert later.news.differences == {"cell/s": {"pin NCCL": ("1", "2")}}
    assert later.news.trends["cell/s"].pin_changes == {7 * 86400: "pin NCCL: 1 -> 2"}
    assert [change.kind for change in record(100).news.changes] == ["fixed"]


def test_a_lower_value_may_be_the_better_one(record):
    latency = replace(SPEED, better="lower")
    assert verdict(record(*STEADY, (50,) * 3, rule=latency)) == "ok"
    assert verdict(record((130,) * 3, rule=latency)) == "regressed"


def test_noise_widens_the_tolerance(record):
    assert verdict(record(100, 120, 80, 110, 85, 100, (84,) * 3)) == "ok"


def test_no_noise_excuses_a_collapse(record):
    assert verdict(record(100, 200, 60, 150, 70, 100, (5,) * 3)) == "regressed"


def test_one_value_is_only_suspect_until_the_next_run_agrees(record):
    suspect = record(*STEADY, 70)
    assert (verdict(suspect), exit_status(suspect)) == ("suspect", 3)
    assert "speed looks worse" in next(notices(suspect))
    assert verdict(record(70)) == "regressed"


def test_other_hardware_has_its_own_history_and_mends_nothing(record):
    record(*STEADY, (70,) * 3)
    results = record((50,) * 3, hardware="4 x CPU")
    assert (verdict(results), exit_status(results), results.news.changes) == ("unjudged", 0, ())
    assert "neither passed nor failed: too little history" in next(notices(results))


def test_a_job_that_is_kept_is_no_new_measurement(record):
    kept = record(100)
    for number in range(2, 9):
        job = replace(kept.jobs[0], started=86400 * number)
        with_regressions(replace(kept, started=job.started, jobs=(job,)), record.path)
    last = with_regressions(measured_night(9, cell=100), record.path)
    assert last.jobs[0].metrics[0].remark.endswith("1 of 5 runs")


def test_an_accepted_baseline_holds_and_covers_no_further_loss(record):
    message = record(*STEADY, (70,) * 3).jobs[0].tests[1].message
    assert '{ cell = "cell", since = 1970-01-08T00:00:00Z, reason = "..." }' in message
    accepted = replace(SPEED, accepted=((7 * 86400, "a larger model"),))
    assert {verdict(record((50,) * 3, rule=accepted)) for _ in range(4)} == {"regressed"}
    (metric,) = record(69, rule=accepted).jobs[0].metrics
    assert (metric.verdict, metric.level) == ("ok", 70)
    assert metric.remark.endswith("a larger model")


def test_a_red_metric_survives_storing_and_merging_until_it_is_measured_again(record, tmp_path):
    (tmp_path / "results.json").write_bytes(to_json(record(*STEADY, (70,) * 3)))
    red = load_results(tmp_path)
    other = model.Part(1e9, "finished", "", "other", tests=(outcomes.Test("b", "passed"),))
    job = replace(red.jobs[0], parts=(other,), metrics=(), started=1e9)
    assert exit_status(merge([red, model.Results(1e9, jobs=(job,))])) == 1
    assert exit_status(merge([red, record(100)])) == 0


def test_a_red_metric_that_a_rerun_no_longer_gives_stays_red(record):
    last = record(*STEADY, (50, 50, 50))

    def rerun(last, is_given):
        now = measured_night(9, cell=100)
        (part,) = parts_of(now.jobs[0])
        part = replace(part, selected=(TEST,), metrics=part.metrics if is_given else ())
        now = replace(now, jobs=(conclude(now.jobs[0], [part]),))
        return as_rerun(now, failed_jobs(last), RunRequest())

    for _ in range(2):
        last = rerun(last, is_given=False)
        red = {test.id: test.message for test in last.jobs[0].tests if test.is_red}
        assert red == {FAILURE: "speed is declared, but no rank gave it"}
    assert exit_status(rerun(last, is_given=True)) == 0


def test_a_long_training_keeps_the_last_values_of_each_metric():
    kept = _properties([("speed", 7), *(("loss", step) for step in range(1500)), ("top1", 1)])
    assert kept == [("speed", "7"), *(("loss", str(n)) for n in range(500, 1500)), ("top1", "1")]


def test_a_sweep_says_which_pin_costs_how_much():
    values = {"a1": 100, "a2": 102, "b1": 66, "b2": 68}
    cells = tuple(model.SweepCell(name, {"nccl": name[0], "tf": name[1]}) for name in values)
    results = replace(measured_night(1, **values), sweep=model.Sweep("s", cells))
    text = to_markdown(results, counts_of(results))
    assert "| b | 1 | works | 66 samples/s (-35.3% against 102) |" in text
    assert "| a | 2 | works | 102 samples/s (best) |" in text
    costs = [line for line in text.splitlines() if " changes " in line]
    assert costs == ["nccl b changes speed by -34% against a."]


def project_with(folder, metric, **files):
    (folder / "docker-compose.test.yml").write_text("services: {cell: {image: x}}")
    suites = "".join(f'[suites.{name}]\npaths = "{name}.py"\n' for name in files)
    (folder / "harness.toml").write_text(f"{suites}[metrics.speed]\n{metric}\n")
    for name, code in files.items():
        (folder / f"{name}.py").write_text(code)
    return load_project(folder / "harness.toml", {})


@pytest.mark.parametrize(
    ("metric", "files", "owing"),
    [
        ("", {"a": "record_property('speed', 1)", "b": "record_property('loss', 1)"}, ["a"]),
        ("", {"a": "record_property(name, 1)", "b": "x = 'speed'"}, ["a"]),
        ("", {"a": ""}, ["a"]),
        ('suites = "b*"', {"a": "record_property('speed', 1)", "b": ""}, ["b"]),
    ],
)
def test_only_the_suites_of_a_metric_owe_it(tmp_path, metric, files, owing):
    jobs = make_plan(project_with(tmp_path, metric, **files), Selection()).jobs
    assert [job.suite_name for job in jobs if job.required_metrics] == owing


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("min = 1", "cannot tell which suite gives it"),
        ('suites = "c"', "'c' matches no suite"),
        ('tolerance = "10%"', "add better"),
        ("min = 1\ntolerance = 0.1", "write a percentage"),
        ('min = 1\ntolerance = "100%"', "smaller `tolerance`"),
        ("min = 2\nmax = 1", "no value could pass"),
        ("min = nan", "finite"),
        ('min = 1\ntolerance = "5%"\naccept = [{ since = 2026-01-31 }]', "reason"),
        ('min = 1\ntolerance = "5%"\naccept = [{ since = "today", reason = "a" }]', "write a day"),
    ],
)
def test_a_bad_metric_is_refused(tmp_path, metric, words):
    with pytest.raises(ConfigError, match=words):
        make_plan(project_with(tmp_path, metric, a="", b=""), Selection())


def test_another_failure_does_not_hide_a_missing_metric():
    job = measured_night(1, cell=100).jobs[0]
    (part,) = parts_of(job)
    rules = replace(job.rules, metrics=tuple(replace(r, required=True) for r in job.rules.metrics))
    part = replace(part, metrics=(), tests=(*part.tests, outcomes.Test("t.py::other", "failed")))
    tests = conclude(replace(job, rules=rules), [part]).tests
    assert [test.id for test in tests if test.is_red] == ["t.py::other", "(metric speed)"]
