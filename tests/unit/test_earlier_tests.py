"""A failure that needs an earlier test: retries, reruns, merges and `bisect`. Also `--repeat`."""

import json
import re
import shlex

import pytest

# The fake agent restores the environment after each launch, so that stands for a process's state.
_HEADER = """
import os, pathlib, pytest

def ran(name):
    "Note a run, and return its number."
    with open({log!r}, "a") as log:
        print(name, file=log)
    return pathlib.Path({log!r}).read_text().split().count(name)
"""
BODIES = {
    "ok": "",
    "leaks": "os.environ['STATE'] = '1'",
    "victim": "assert 'STATE' not in os.environ, 'state was left'",
    "broken": "assert False, 'broken'",
    "flaky": "assert count > 1, 'by chance'",
    "second": "assert count != 2, 'the second time'",
    "odd": "assert count not in (1, 3, 4, 7), 'by chance'",
    "changing": "assert count > 1, 'at first'\n    1 / (count - 3)",
    "shy": "count % 2 and pytest.skip('not now'); assert count != 2",
    "once": "assert count == 1, 'only once'; os.environ['STATE'] = '1'",
    "needy": "os.environ['STATE']; assert count > 1, 'by chance'",
}


class Suite:
    """Writes tests whose names say what they do, and reads back which of them ran."""

    def __init__(self, project):
        self.project = project
        self._log = project.root.parent / "log"

    def write(self, names, file="tests/test_a.py", top="", **keys):
        code = _HEADER.format(log=str(self._log)) + top
        for name in names.split():
            body = BODIES[name.rstrip("0123456789")]
            code += f"\ndef test_{name}():\n    count = ran({name!r})\n    {body}\n"
        self.project.write(file, code)
        self.project.add("suites", "suite", paths=["tests"], **keys)

    def ran(self):
        names = self._log.read_text().split()
        self._log.unlink()
        return " ".join(names)

    def rerun(self, outcome, *more):
        (command,) = re.findall(r"rerun: \S+ run (.*)", outcome.text)
        return self.project.run(*shlex.split(command), *more)


@pytest.fixture
def suite(project):
    return Suite(project)


def test_a_test_that_always_fails_behind_another_is_red(suite):
    suite.write("leaks victim ok", retries=1)
    outcome = suite.project.run()
    assert (outcome.status, outcome.verdicts["test_victim"]) == (1, "failed")
    assert "passes alone, and fails behind the earlier test tests/test_a.py::test_leaks" in (
        outcome.text
    )
    assert suite.ran() == "leaks victim ok victim leaks victim"
    assert len(outcome.tests["test_leaks"]["runs"]) == 1
    assert suite.rerun(outcome).verdicts == {"test_victim": "failed"}


def test_an_ordinary_failure_is_retried_without_the_earlier_tests(suite):
    suite.write("ok broken", retries=1)
    outcome = suite.project.run()
    assert suite.ran() == "ok broken broken"
    assert not re.search("--after|alone", outcome.text)


@pytest.mark.parametrize("count", [2, 6])
def test_one_replay_serves_every_test_of_a_process(suite, count):
    flaky = [f"flaky{number}" for number in range(count)]
    suite.write(f"ok {' '.join(flaky)} ok2", retries=1)
    outcome = suite.project.run()
    assert (outcome.status, outcome.verdicts["test_flaky1"]) == (0, "flaky")
    assert suite.ran().split() == ["ok", *flaky, "ok2", *flaky, "ok", *flaky]


def test_a_flaky_test_may_need_what_an_earlier_one_set_up(suite):
    suite.write("leaks needy", retries=1)
    assert suite.project.run().verdicts["test_needy"] == "flaky"


def test_a_new_failure_in_a_replay_is_kept_and_proves_nothing(suite):
    suite.write("once victim", retries=1)
    outcome = suite.project.run()
    assert outcome.verdicts == {"test_once": "failed", "test_victim": "failed"}


def test_a_replay_that_chance_has_spoilt_is_made_again(suite):
    suite.write("second flaky", retries=1)
    assert suite.project.run().verdicts == {"test_second": "flaky", "test_flaky": "flaky"}


def test_a_known_failure_before_it_spoils_no_replay(suite):
    suite.write("broken flaky", retries=1)
    suite.project.expect(test="*broken", message="broken")
    outcome = suite.project.run()
    assert outcome.verdicts == {"test_broken": "known", "test_flaky": "flaky"}
    assert len(outcome.tests["test_broken"]["runs"]) == 1


def test_failed_clears_a_test_only_behind_the_same_tests(suite):
    suite.write("leaks")
    suite.write("victim", "tests/test_b.py")
    assert suite.project.run().status == 1
    for _ in range(2):
        outcome = suite.project.run("--failed")
        assert (outcome.status, outcome.verdicts) == (1, {"test_victim": "failed"})
        assert "passes alone" in outcome.text
    # The earlier test is gone.
    suite.write("ok")
    assert suite.project.run("--failed").status == 0
    assert "Nothing failed" in suite.project.run("--failed").text


def test_failed_needs_no_replay_of_a_test_that_has_failed_alone(suite):
    suite.write("ok broken", retries=1)
    suite.project.run()
    suite.ran()
    suite.project.write("tests/test_a.py", "def test_ok(): 1 / 0\ndef test_broken(): pass")
    assert suite.project.run("--failed").status == 0


def test_an_import_of_another_file_counts_as_an_earlier_test(suite):
    suite.write("victim")
    suite.write("ok", "tests/test_b.py")
    suite.write("ok2", "tests/test_c.py", top=BODIES["leaks"])
    assert suite.project.run().status == 1
    outcome = suite.project.run("--failed")
    assert "other test files are imported" in outcome.text
    assert suite.rerun(outcome).status == 1
    assert suite.project.harness("bisect", "--json").json["culprits"] == ["tests/test_c.py"]


def test_without_retries_the_rerun_command_has_the_earlier_tests_if_they_are_cheap(suite):
    suite.write("leaks victim ok")
    outcome = suite.project.run()
    assert suite.ran() == "leaks victim ok"
    assert suite.rerun(outcome).status == 1
    assert suite.ran() == "leaks victim"


def test_a_pass_alone_clears_nothing_in_a_merge_or_for_failed(suite):
    project = suite.project
    suite.write("leaks victim", retries=1)
    outcome = project.run()
    project.run("--out", "red")
    alone = ("--test", "tests/test_a.py::test_victim")
    suite.write("leaks victim ok", retries=1)
    assert project.run(*alone, "--out", "alone").status == 0
    assert project.harness("report", "red", "alone", "--out", "merged").status == 1
    assert project.run(*alone).status == 0
    assert project.run("--failed").status == 1
    suite.write("victim leaks", retries=1)
    assert suite.rerun(outcome, "--out", "fixed").status == 0
    assert project.harness("report", "red", "fixed", "--out", "merged").status == 0


def test_after_refuses_what_would_not_run_before_the_test(suite):
    suite.write("leaks victim")
    assert "--after needs --test" in suite.project.run("--after", "tests").text
    outcome = suite.project.run("--after", "typo.py", "--test", "tests/test_a.py::test_victim")
    assert outcome.status == 1
    assert "--after typo.py names no test" in outcome.text
    assert "rerun:" not in outcome.text
    suite.write("leaks victim", isolation="test")
    assert suite.project.run("--after", "tests", "--test", "tests").status == 2


@pytest.mark.parametrize(
    ("typed", "ran"),
    [
        # The earlier test is among the --test, and no test is left out.
        ("--after tests/test_b.py --test tests/test_a.py", "ok leaks victim"),
        ("--after tests/test_a.py --after tests/test_c.py --test tests/test_b.py", "leaks victim"),
        (
            "--after typo.py --after tests/test_a.py --test tests/test_a.py::test_victim",
            "leaks victim",
        ),
    ],
)
def test_the_rerun_command_of_a_run_with_after_repeats_the_failure(suite, typed, ran):
    suite.write("leaks victim")
    suite.write("ok", "tests/test_b.py")
    if "test_c.py" in typed:
        suite.write("ok2", "tests/test_c.py")
    outcome = suite.project.run(*typed.split())
    suite.ran()
    assert suite.rerun(outcome).verdicts == {"test_victim": "failed"}
    assert suite.ran() == ran
    suite.project.write("tests/test_a.py", "def test_leaks(): pass\ndef test_victim(): pass")
    assert suite.rerun(outcome).status == 0


@pytest.mark.parametrize("has_run", [False, True])
def test_bisect_finds_the_earlier_test(suite, has_run):
    suite.write("ok1 ok2 broken leaks ok3")
    suite.write("ok4 ok5 victim ok6", "tests/test_b.py", retries=1)
    if has_run:
        suite.project.run()
    words = () if has_run else ("tests/test_b.py::test_victim",)
    outcome = suite.project.harness("bisect", "--json", *words)
    found = json.loads(outcome.stdout)
    assert (outcome.status, found["test"]) == (0, "tests/test_b.py::test_victim")
    assert found["culprits"] == ["tests/test_a.py::test_leaks"]
    assert "after importing tests/test_a.py: passes" in outcome.text


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("broken", "fails alone too"),
        ("flaky", "flaky"),
        ("ok2", "No selected"),
        ("odd", "flaky"),
        ("needy", "Alone it neither passes nor fails so .KeyError"),
        ("changing", "Behind the same tests it now neither passes nor fails so .*ZeroDivision"),
    ],
)
def test_bisect_blames_no_innocent_test(suite, name, problem):
    suite.write(f"leaks {name}")
    outcome = suite.project.harness("bisect", "--test", f"tests/test_a.py::test_{name}")
    assert outcome.status == 1
    assert re.search(f"No culprit.*{problem}", outcome.text)


def test_repeat_gives_each_rate_and_any_failure_is_red(suite):
    suite.write("ok second broken shy", retries=2)
    outcome = suite.project.run("--repeat", "4")
    rates = {name: test["rate"] for name, test in outcome.tests.items()}
    assert rates == {
        "test_ok": [0, 4],
        "test_second": [1, 4],
        "test_broken": [4, 4],
        "test_shy": [1, 2],
    }
    assert (outcome.status, outcome.verdicts["test_second"]) == (1, "failed")
    assert "Failed in 1 of 4 runs" in outcome.text


def test_one_lucky_run_does_not_clear_a_failure_under_repeat(suite):
    project = suite.project
    suite.write("second")
    assert project.run("--reuse", "--out", "lucky").status == 0
    suite.ran()
    assert project.run("--reuse", "--repeat", "3").status == 1
    later = project.run("--reuse", "--out", "later")
    assert (later.status, later.job["reused_from"]) == (0, None)
    assert project.harness("report", "harness-results", "later", "--out", "merged").status == 1
    suite.ran()
    assert project.run("--failed").tests["test_second"]["rate"] == [1, 3]


def test_a_known_failure_that_passes_in_one_repetition_is_red(suite):
    suite.write("flaky")
    suite.project.expect(test="*flaky", message="by chance")
    assert "Passed, but is expected to fail" in suite.project.run("--repeat", "2").text


def test_x_ends_the_repetitions_at_the_first_failure(suite):
    suite.write("second")
    assert suite.project.run("--repeat", "5", "-x").tests["test_second"]["rate"] == [1, 2]


def test_failed_does_not_clear_a_file_that_another_s_import_breaks(suite):
    suite.write("ok", top=BODIES["leaks"])
    suite.write("ok2", "tests/test_b.py", top=BODIES["victim"])
    assert suite.project.run().status == 1
    assert suite.project.run("--failed").verdicts == {"tests/test_b.py": "error"}


def test_failed_does_not_take_a_known_failure_alone_for_a_fix(suite):
    suite.write("leaks")
    code = f"import os\ndef test_known():\n    {BODIES['victim']}\n    raise KeyError('declared')"
    suite.project.write("tests/test_b.py", code)
    suite.project.expect(test="*known", message="declared")
    assert suite.project.run().status == 1
    assert suite.project.run("--failed").verdicts == {"test_known": "failed"}


def test_failed_does_not_clear_a_skip_that_an_earlier_test_brings_about(suite):
    suite.write("leaks", skips=[])
    code = "import os, pytest\ndef test_shy():\n    if 'STATE' in os.environ: pytest.skip('busy')"
    suite.project.write("tests/test_b.py", code)
    assert suite.project.run().status == 1
    assert suite.project.run("--failed").status == 1
