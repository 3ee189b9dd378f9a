"""One test for each kind of false green or false red, through the command line and the run loop.

The project is the model's, so no process starts.
"""

import shlex
from dataclasses import replace

import pytest
from model.agent import Mishap
from model.bench import opened_bench
from model.world import CLUSTER_KEYS, FILES, GONE, LAST, PRINTER, SLOW, Fault, World

from harness.app.planning import plan_for
from harness.junit.writer import to_junit
from harness.plan.request import RunRequest
from harness.reports.rerun import rerun_command
from harness.results.obligations import complaints, headline_of, obligations_of
from harness.verdicts.job.merging import held_against

FILE_A, FILE_B = FILES
NEW = "--history named.db --fail-on new"


class Lab:
    """One test's project. Call `project` first, and then the lab itself with each command."""

    def __init__(self, bench):
        self._bench = bench

    def project(self, *faults, **keys):
        self.world = World(self._bench.root, faults=[Fault(*fault) for fault in faults], **keys)
        self._bench.begin(self.world)

    def plant(self, *faults):
        self.world.faults = [Fault(*fault) for fault in faults]

    def __call__(self, command, mishap=None):
        self.world.write()
        self._bench.set_shell(self.world.is_shell_odd)
        self._bench.machine.begin(mishap and Mishap(*mishap))
        status, self.refusal = self._bench.harness(shlex.split(command))
        return status

    @property
    def results(self):
        return self._bench.results

    @property
    def launches(self):
        return [call.spec for call in self._bench.machine.calls if call.program == "supervisor"]

    @property
    def red(self):
        return {test.id: test.message for test in self._tests() if test.is_red}

    @property
    def verdicts(self):
        return {test.id: test.verdict for test in self._tests()}

    @property
    def complaints(self):
        return " ".join(obligation.complaint for obligation in complaints(self.results))

    def _tests(self):
        for job in self.results.jobs:
            yield from job.tests


@pytest.fixture(scope="module")
def bench():
    with opened_bench() as opened:
        yield opened


@pytest.fixture
def lab(bench):
    return Lab(bench)


# ---- Obligations


def test_a_green_run_has_met_each_of_its_obligations(lab):
    lab.project(ranks=2, rule="must_print", has_script=True)
    assert lab("run") == 0
    met = [obligation for obligation in obligations_of(lab.results) if obligation.state == "met"]
    assert {(obligation.kind, obligation.name) for obligation in met} >= {
        ("job", "a/unit"),
        ("job", "a/train"),
        ("test", LAST),
        ("test", "small"),
        ("pin", "LIB_PACKAGE"),
        ("world", "attempt 1"),
        ("world", "attempt 2"),
        ("output", "done"),
        ("metric", "speed"),
    }


@pytest.mark.parametrize(
    ("state", "options", "status", "word"),
    [
        ({}, "", 0, "PARTIAL"),
        ({}, "--strict", 3, "PARTIAL"),
        ({}, "--cell a --cell g", 3, "PARTIAL"),
        ({}, "--cell g", 3, "NOTHING RAN"),
        ({"has_gpus": True}, "", 0, "PASSED"),
        ({"has_gpus": True, "broken_cell": "g"}, "", 3, "PARTIAL"),
        ({"has_gpus": True, "broken_cell": "g", "recipe": "broken"}, "", 1, "FAILED"),
    ],
)
def test_only_missing_hardware_lets_a_job_not_run(lab, state, options, status, word):
    lab.project(other_cell="g", **state)
    assert (lab(f"run {options}"), headline_of(lab.results).word) == (status, word)


def test_a_spent_budget_is_not_green_until_the_sweep_is_resumed(lab):
    lab.project()
    assert [lab("sweep s --budget 0"), lab("sweep s --resume")] == [3, 0]


@pytest.mark.parametrize(
    ("mishap", "retries", "status"),
    [("interrupt", 1, 130), ("node", 0, 3), ("node", 1, 0), ("agent", 0, 1)],
)
def test_a_mishap_is_green_only_if_the_tests_ran_after_all(lab, mishap, retries, status):
    lab.project(retries=retries)
    assert lab("run", (mishap, 2)) == status
    assert lab("run --failed") == 0
    assert bool(lab.launches) == bool(status)


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_agent_that_ends_without_a_word_is_red(lab, ranks):
    lab.project(("cell", "silent"), ranks=ranks)
    assert lab("run") == 1
    assert "Never ran" in lab.red["(start-up)"]


@pytest.mark.parametrize("beside", ["", "-k one", "-m 'not slow'", "-- --dtype=fp16"])
def test_a_test_that_is_gone_is_an_error_beside_any_selection(lab, beside):
    lab.project()
    assert lab(f"run --test {PRINTER} --test {GONE} {beside}") == 2
    assert lab.complaints == f"{GONE} matches no test. Was it renamed?"
    assert lab("run --failed") == 2


@pytest.mark.parametrize("beside", ["-k one", "-m 'not slow'"])
def test_a_named_test_that_another_option_leaves_out_is_waived(lab, beside):
    lab.project()
    assert lab(f"run --test {PRINTER} --test {SLOW} {beside}") == 0


def test_a_step_leaves_a_test_that_it_lacks_to_the_report(lab):
    lab.project(has_script=True)
    named = f"--test {PRINTER} --test small"
    for suite in ("unit", "train"):
        assert lab(f"run --allow-deselected --suite {suite} {named} --out out/{suite}") == 0
    assert lab("report out/unit --out out/one") == 2
    assert lab(f"report out/unit out/train --against-plan {named} --out out/both") == 0
    assert lab(f"report out/unit out/train --against-plan {named} --test {GONE} --out out/x") != 0


def test_a_file_that_cannot_be_imported_may_hold_a_named_test(lab):
    lab.project((FILE_A, "import-error"))
    assert (lab(f"run --test {PRINTER}"), lab.complaints) == (1, "")


@pytest.mark.parametrize("command", ["run", "run --backend slurm"])
@pytest.mark.parametrize(
    ("rule", "fault", "result"),
    [("must_print", (PRINTER, "mute"), "(output)"), ("floor", (LAST, "uncovered"), "(coverage)")],
)
def test_a_rule_about_the_whole_job_is_judged_whatever_else_is_red(
    lab, command, rule, fault, result
):
    lab.project((SLOW, "fail"), rule=rule, shards=2)
    assert [lab(f"{command} {NEW}") for _ in range(2)] == [1, 0]
    lab.plant((SLOW, "fail"), fault)
    assert (lab(f"{command} {NEW}"), set(lab.red)) == (1, {SLOW, result})


@pytest.mark.parametrize("rule", ["must_print", "floor"])
def test_a_rerun_of_some_tests_owes_no_rule_about_all_of_them(lab, rule):
    lab.project((SLOW, "fail"), rule=rule)
    assert lab("run") == 1
    lab.plant()
    assert (lab("run --failed"), list(lab.verdicts)) == (0, [SLOW])


@pytest.mark.parametrize("fault", ["wrong-pin", "lone-world"])
def test_a_pin_or_a_world_that_is_wrong_is_broken(lab, fault):
    lab.project(("cell", fault), ranks=2)
    assert lab("run") == 1
    assert "broken" in {check.state for check in lab.results.jobs[0].checks}


# ---- --fail-on new


def test_an_old_failure_that_stops_the_run_is_not_excused(lab):
    lab.project((PRINTER, "fail"))
    assert [lab(f"run {NEW}"), lab(f"run {NEW}"), lab(f"run {NEW} -x")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("fault", "keys"),
    [((PRINTER, "crash"), {"max_relaunches": 0}), ((LAST, "skip"), {"rule": "skips"})],
)
def test_a_test_that_did_not_run_is_never_an_old_failure(lab, fault, keys):
    lab.project(fault, **keys)
    assert [lab(f"run {NEW}") for _ in range(3)] == [1, 1, 1]


def test_a_job_that_is_missing_each_night_is_never_an_old_failure(lab):
    lab.project(other_cell="b")
    for _ in range(3):
        assert lab("run --cell a --out out/a") == 0
        assert lab(f"report out/a --against-plan {NEW} --out out/report") == 1


@pytest.mark.parametrize("fault", [(FILE_B, "import-error"), (LAST, "fail")])
@pytest.mark.parametrize("options", ["", "--reuse"])
def test_a_failure_that_comes_back_after_a_fix_is_new(lab, fault, options):
    lab.project()
    statuses = []
    for faults in ([], [fault], [], [fault], [fault]):
        lab.plant(*faults)
        statuses.append(lab(f"run {NEW} {options}"))
    assert statuses == [0, 1, 0, 1, 0]


def test_a_failure_under_other_options_is_not_an_old_one(lab):
    lab.project((LAST, "fail"))
    assert [lab(f"run {NEW} -- --dtype=fp16"), lab(f"run {NEW}"), lab(f"run {NEW}")] == [1, 1, 0]


def test_nothing_is_excused_if_no_test_ran(lab):
    lab.project(recipe="broken")
    assert [lab(f"run {NEW}") for _ in range(2)] == [1, 1]


# ---- Sameness

OPTIONS = {
    "ranks": "--ranks 3",
    "env": "--env A=1",
    "runtime": "--runtime docker",
    "backend": "--backend slurm",
    "packages": "--package lib=lib.whl",
    "cold": "--cold",
    "pytest_args": "-- --dtype=fp16",
}


@pytest.mark.parametrize("when", OPTIONS)
def test_only_the_same_options_clear_a_failure(lab, when):
    lab.project((LAST, "fail", when), ranks=2)
    assert lab(f"run --out out/red {OPTIONS[when]}") == 1
    assert lab("run --failed --out out/red") == 1
    assert lab("run --out out/other") == 0
    assert lab("report out/red out/other --out out/both") == 1
    assert (lab("run --failed --out out/both"), list(lab.red)) == (1, [LAST])
    lab.plant()
    assert lab("run --failed --out out/both") == 0
    assert (lab("run --failed --out out/both"), lab.launches) == (0, [])


def test_an_option_that_only_changes_what_pytest_prints_makes_no_other_setup(lab):
    lab.project((LAST, "fail"))
    assert lab("run") == 1
    lab.plant()
    assert (lab("run --failed -- -vv --tb=long"), lab.results.not_repeated) == (0, ())


def test_a_rerun_in_another_shell_is_red_though_it_passes(lab):
    lab.project((LAST, "fail", "shell"), is_shell_odd=True)
    assert lab("run") == 1
    lab.world.is_shell_odd = False
    assert (lab("run --failed"), lab.red) == (1, {})
    assert "did not repeat with the same setup" in lab.complaints
    assert lab("run --out out/green") == 0
    assert lab("report harness-results out/green --out out/both") == 1


@pytest.mark.parametrize("options", ["-k one", "--ranks 3"])
def test_a_rerun_that_was_asked_for_less_is_green_and_forgets_nothing(lab, options):
    lab.project((PRINTER, "fail"), (LAST, "fail"), ranks=2)
    assert lab("run") == 1
    lab.plant()
    assert (lab(f"run --failed {options}"), lab.results.not_repeated) == (0, ("a/unit",))
    lab.plant((LAST, "fail"))
    assert lab("run --failed") == 1


def test_a_skip_clears_no_failure(lab):
    lab.project((PRINTER, "fail"), (LAST, "fail"))
    assert lab("run") == 1
    lab.plant((LAST, "skip"))
    assert (lab("run --failed -k test"), list(lab.red)) == (1, [LAST])


def test_failed_is_not_green_after_a_refused_run(lab):
    lab.project()
    assert [lab("run"), lab("run --cell typo"), lab("run --failed")] == [0, 2, 2]


def test_failed_runs_a_job_that_the_machine_could_not(lab):
    lab.project(other_cell="b", broken_cell="b")
    assert [lab("run"), lab("run --failed")] == [3, 3]
    lab.world.broken_cell = None
    assert (lab("run --failed"), [job.name for job in lab.results.jobs]) == (0, ["b/unit"])


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ("--ranks 3", {}, "options ranks"),
        ("--env A=1", {}, "options env"),
        ("", {"pin": "2"}, "cell args"),
        ("", {"retries": 1}, "suite retries"),
        ("", {"faults": [Fault(LAST, "fail")]}, "code python files"),
    ],
)
def test_results_of_something_else_do_not_carry_out_the_plan(lab, options, change, words):
    lab.project(ranks=2)
    assert lab(f"run --out out/run {options}") == 0
    assert lab(f"report out/run --against-plan {options} --out out/same") == 0
    vars(lab.world).update(change)
    assert lab("report out/run --against-plan --out out/other") == 1
    assert words in lab.red["(missing)"]
    assert lab("report out/other out/run --out out/again") == 1


def test_the_machine_of_a_report_need_not_have_the_steps_variables(lab):
    lab.project(is_shell_odd=True)
    assert lab("run --runtime docker --cold --shard 1/2 --out out/1") == 0
    lab.world.is_shell_odd = False
    assert lab("run --runtime docker --cold --shard 2/2 --out out/2") == 0
    assert lab("report out/1 out/2 --against-plan --out out/report") == 0


def test_halves_with_different_setups_do_not_carry_out_the_plan(lab):
    lab.project()
    assert [lab("run -k one --out out/1"), lab("run -k 'not one' --cold --out out/2")] == [0, 0]
    assert lab("report out/1 out/2 --against-plan --out out/report") == 1
    assert lab("report out/1 --against-plan --out out/report") == 1
    assert SLOW in lab.red["(missing)"]
    assert lab("run -k 'not one' --out out/2") == 0
    assert lab("report out/report out/2 --out out/whole") == 0


def test_a_pass_on_another_commit_does_not_clear_a_failure_on_the_planned_one(lab):
    lab.project((LAST, "fail"))
    assert lab("run --out out/1") == 1
    lab.plant()
    assert lab("run --out out/2") == 0
    assert lab("report out/1 out/2 --against-plan --out out/fixed") == 0
    lab.plant((LAST, "fail"))
    assert lab("report out/1 out/2 --against-plan --out out/reverted") == 1


@pytest.mark.parametrize(
    "runs", [["--out out/1"], [f"--shard {n}/2 --out out/{n}" for n in (1, 2)]]
)
def test_failed_clears_a_failure_in_a_report_that_was_held_against_the_plan(lab, runs):
    lab.project((LAST, "fail"))
    assert 1 in [lab(f"run {options}") for options in runs]
    folders = " ".join(options.split()[-1] for options in runs)
    assert lab(f"report {folders} --against-plan --out out/report") == 1
    assert lab("run --failed --out out/report") == 1
    lab.plant()
    assert lab("run --failed --out out/report") == 0


def test_failed_clears_what_a_report_missed(lab):
    lab.project(other_cell="b")
    assert lab("run --cell a --shard 1/2 --out out/1") == 0
    assert lab("report out/1 --against-plan --out out/report") == 1
    lab.world.pin = "2"
    assert (lab("run --failed --out out/report"), len(lab.launches)) == (0, 2)


@pytest.mark.parametrize("command", ["sweep s --resume", "run --reuse"])
@pytest.mark.parametrize(
    ("when", "change"),
    [
        ("volume", {"is_volume_bad": True}),
        ("shell", {"is_shell_odd": True}),
        ("pin", {"pin": "2"}),
        ("recipe", {"recipe": "odd"}),
    ],
)
def test_a_pass_is_kept_only_while_everything_is_the_same(lab, command, when, change):
    lab.project((LAST, "fail", when), has_volume=when == "volume")
    assert [lab(command), lab(command)] == [0, 0]
    assert bool(lab.launches) == (when == "volume")
    vars(lab.world).update(change)
    assert lab(command) == 1


@pytest.mark.parametrize("cluster", CLUSTER_KEYS)
def test_a_pass_is_not_kept_once_the_cluster_s_settings_have_changed(lab, cluster):
    command = f"run --reuse --backend {cluster} --runtime docker --registry example.com/cells"
    for key in CLUSTER_KEYS[cluster]:
        lab.project((LAST, "fail", "cluster"))
        assert ([lab(command), lab(command)], lab.launches) == ([0, 0], [])
        lab.world.cluster_key = key
        assert lab(command) == 1
        lab.world.cluster_key = None
        assert lab("run --failed") == 0


def test_a_mistyped_test_does_not_haunt_a_resumed_sweep(lab):
    lab.project()
    assert [lab(f"sweep s --test {GONE}"), lab("sweep s --resume --runtime docker")] == [2, 0]


# ---- Metrics


def test_a_run_keeps_the_history_that_a_tolerance_needs(lab):
    lab.project(("small", "slow"), has_script=True)
    assert (lab("run"), list(lab.red)) == (1, ["small::(metric speed)"])


@pytest.mark.parametrize("step", ["--measurements 3", "--shard 1/1"])
def test_values_that_are_left_for_a_report_need_its_history(lab, step):
    lab.project(("small", "slow"), has_script=True)
    assert lab(f"run {step} --out out/step") == 0
    assert lab("report out/step --out out/report") == 2
    assert "Give --history" in lab.complaints
    assert lab("report out/step --history named.db --out out/report") == 1


@pytest.mark.parametrize(
    ("lost", "option"),
    [(["results.json"], ""), (["results.json", ".harness-run"], "--against-plan")],
)
def test_junit_xml_does_not_make_up_for_a_step_s_lost_results(lab, lost, option):
    lab.project(("small", "slow"), has_script=True)
    assert lab("run --measurements 3 --out out/step") == 0
    step = lab.world.root / "out/step"
    (step / "junit.xml").write_bytes(to_junit(lab.results))
    for name in lost:
        (step / name).unlink()
    assert lab(f"report out/step {option} --history named.db --out out/report") == 1
    (message,) = lab.red.values()
    assert "came without its run's results.json" in message


def test_an_unjudged_value_clears_no_regression(lab):
    lab.project(("small", "slow"), has_script=True)
    assert lab("run --history named.db --out out/red") == 1
    assert lab("run --history out/new.db --out out/unjudged") == 0
    assert lab("report out/red out/unjudged --out out/both") == 1
    assert lab("run --failed --history out/new.db --out out/red") == 1
    assert "could not be judged" in lab.red["small::(metric speed)"]
    lab.plant()
    assert lab("run --failed --out out/red") == 0


@pytest.mark.parametrize(
    "commands",
    [
        ["run --history named.db"],
        ["run --measurements 3 --out out/1", "report out/1 --history named.db --out out/2"],
    ],
)
def test_the_rerun_command_of_a_regression_is_red(lab, commands):
    lab.project(("small", "slow"), has_script=True)
    (lab.world.root / "harness-history.db").unlink()
    assert [lab(command) for command in commands][-1] == 1
    job = lab.results.jobs[1]
    assert lab(rerun_command(job, job.tests[-1]).removeprefix("harness")) == 1


@pytest.mark.parametrize(
    ("fault", "retries", "launches", "verdict"),
    [("low-once", 0, 1, "failed"), ("low-once", 2, 2, "flaky"), ("low", 2, 3, "failed")],
)
def test_a_breached_bound_obeys_retries(lab, fault, retries, launches, verdict):
    lab.project((SLOW, fault), rule="bound", retries=retries)
    assert lab("run") == (verdict == "failed")
    assert (len(lab.launches), lab.verdicts[f"{SLOW}::(metric accuracy)"]) == (launches, verdict)


@pytest.mark.parametrize(
    ("options", "status"), [("", 1), ("-- --dtype=fp16", 1), ("-k one", 0), ("-- --ignore=x", 0)]
)
def test_a_metric_is_owed_unless_its_test_may_have_been_left_out(lab, options, status):
    lab.project((SLOW, "unmeasured"), rule="bound")
    assert lab(f"run {options}") == status


def test_a_value_records_how_many_processes_gave_it(lab):
    lab.project(rule="bound", ranks=2)
    assert (lab("run"), lab.results.jobs[0].metrics[0].processes) == (0, 2)


def test_a_job_that_does_not_apply_hides_no_later_one_from_the_plan(lab):
    lab.project(other_cell="g", has_gpus=True)
    lab("run --cell a --out out")
    plan = plan_for(RunRequest())
    grid = (replace(plan.grid[0], inapplicable="it needs more"), *plan.grid[1:])
    held = held_against(lab.results, replace(plan, grid=grid), lambda _: {})
    assert [job.status for job in held.jobs] == ["passed", "failed"]


def test_a_rerun_that_printed_more_is_cleared_by_one_that_does_not(lab):
    lab.project((FILE_A, "import-error"), rule="floor")
    assert lab("run -- --dtype=fp16") == lab("run --failed -- -v") == 1
    lab.plant()
    assert lab("run --failed") == 0
