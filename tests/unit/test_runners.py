"""The rules for a command's own tests, from unittest or from JUnit files, on the fake backend."""

import base64
import shlex

import pytest
from support.fake_backend import FakeMachine
from support.in_process import InProcessProject

from harness.agent import process_events, protocol
from harness.agent.coordinator.watchdog import Watchdog
from harness.agent.spec import AttemptSpec
from harness.agent.unittest_commands import calls_unittest
from harness.backends.protocol import NodeLost
from harness.history.comparison import RED

DRIVER = "unittest.main()"
GOOD = {"a": "pass", "b": "pass"}
BAD = {"a": "pass", "b": "fail"}
GOOD_FILE = '<testsuite><testcase classname="T" name="a"/></testsuite>'
BAD_FILE = (
    '<testsuite><testcase classname="T" name="a"><failure message="{}"/></testcase></testsuite>'
)


class Commands(InProcessProject):
    """Each launch gets the next of `launches`, a function of its spec. The last is repeated."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder)
        self.launches = []
        self.launched = []
        FakeMachine(self._play).install(monkeypatch)

    def _play(self, call):
        if call.program == "probes.hardware":
            yield protocol.Probed(0, True, {"hardware": "CPU"}, {}, {}, {})
        if call.program != "supervisor":
            return
        self.cancel = call.cancel
        self.launched.append(call.spec.script_name)
        launch = self.launches.pop(0) if len(self.launches) > 1 else self.launches[0]
        for index in range(call.spec.test_processes):
            yield protocol.Launched(index)
            yield protocol.Started(index, call.spec.script_name)
        yield from launch(call.spec)
        yield protocol.Ended()

    def play(self, *launches, options=()):
        self.launches = list(launches)
        self.launched = []
        return self.run(*options)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    return Commands(tmp_path, monkeypatch)


def exits(*statuses):
    for index, status in enumerate(statuses):
        yield protocol.Exited(index, status, False, clean=status == 0)
    if any(statuses):
        states = [
            process_events.ProcessState(index, "exited", []) for index in range(len(statuses))
        ]
        yield process_events.Halted("crash", states, 0, "")


def unittest_run(*ranks, statuses=None, events=()):
    """Each rank is a map from its tests to what they do."""

    def launch(spec):
        ended = []
        for index, tests in enumerate(ranks):
            status = yield from _run_rank(spec.script_name, index, tests)
            ended.append(status)
        yield from events
        yield from exits(*(statuses or ended))

    return launch


def _run_rank(script, index, tests, pid=0, after_failure="nothing"):
    yield protocol.TestsFound(index, [f"{script}::{name}" for name in tests], pid, after_failure)
    for name, deed in tests.items():
        test = f"{script}::{name}"
        yield protocol.Started(index, test)
        if deed == "lose node":
            raise NodeLost("Lost node")
        if deed in ("crash", "exit"):
            return -11 if deed == "crash" else 0
        if deed == "fail":
            yield protocol.Failed(index, test, "call", "AssertionError: planted", "", "")
        outcome = {"pass": "passed", "fail": "failed", "skip": "skipped"}[deed]
        yield protocol.Finished(index, test, outcome, "no way", 1, [], False, [])
    yield protocol.Started(index, script)
    return int("fail" in tests.values())


def plain(*statuses):
    return lambda _: exits(*statuses)


def writing(files, statuses=(0,), owner=None):
    def launch(spec):
        yield from exits(*statuses)
        for name, text in files.items():
            content = base64.b64encode(text.encode()).decode()
            yield protocol.JunitPiece(spec.junit[0], name, owner, content, True, "")

    return launch


@pytest.mark.parametrize(
    ("launch", "verdicts"),
    [
        (unittest_run(GOOD), {"a": "passed", "b": "passed"}),
        (unittest_run(BAD), {"a": "passed", "b": "failed"}),
        (unittest_run(BAD, statuses=[0]), {"a": "passed", "b": "failed"}),
        (unittest_run(BAD, statuses=[3]), {"a": "passed", "b": "failed", "script": "failed"}),
        (unittest_run(GOOD, statuses=[1]), {"a": "passed", "b": "passed", "script": "failed"}),
        (unittest_run({}), {"(no tests)": "error"}),
        (unittest_run({}, statuses=[5]), {"(no tests)": "error"}),
        (unittest_run({"a": "skip"}), {"a": "skipped", "(no tests)": "error"}),
        (unittest_run({"a": "crash", "b": "pass"}), {"a": "failed", "b": "error"}),
        (unittest_run({"a": "exit", "b": "pass"}), {"a": "failed", "b": "error"}),
        (plain(0), {"script": "passed"}),
    ],
)
def test_the_tests_and_the_exit_status_both_count(commands, launch, verdicts):
    commands.script(DRIVER)
    run = commands.play(launch)
    assert run.verdicts == verdicts
    assert run.status == (set(verdicts.values()) != {"passed"})


@pytest.mark.parametrize(
    ("launch", "verdicts"),
    [
        (unittest_run(GOOD, BAD, statuses=[1, 1]), {"a": "passed", "b": "failed"}),
        (unittest_run(GOOD, {"a": "pass"}), {"a": "passed", "b": "passed"}),
        (unittest_run(GOOD, {}), {"a": "passed", "b": "passed", "(no tests)": "error"}),
        (
            unittest_run(GOOD, statuses=[0, 0]),
            {"a": "passed", "b": "passed", "(no tests)": "error"},
        ),
        (unittest_run(GOOD, {"a": "crash", "b": "pass"}), {"a": "failed", "b": "error"}),
        (unittest_run(GOOD, statuses=[0, -11]), {"a": "error", "b": "error", "script": "failed"}),
    ],
)
def test_a_test_needs_a_result_from_each_rank_that_has_it(commands, launch, verdicts):
    commands.script(DRIVER, ranks=2)
    assert commands.play(launch).verdicts == verdicts


@pytest.mark.parametrize(
    ("test", "launch", "status"),
    [
        ("*::b", unittest_run(BAD), 0),
        ("*::b", unittest_run(GOOD), 1),
        ("*::b", unittest_run(BAD, statuses=[3]), 1),
        ("*::b", unittest_run({"a": "fail", "b": "fail"}), 1),
        ("*::a", unittest_run({"a": "crash", "b": "pass"}), 1),
        ("script", unittest_run(BAD), 0),
        ("script", unittest_run(GOOD), 1),
        ("script", unittest_run({"a": "crash", "b": "pass"}), 0),
        ("*", unittest_run(BAD), 0),
        ("*", unittest_run(GOOD), 1),
    ],
)
def test_an_expectation_names_a_test_or_its_script(commands, test, launch, status):
    commands.script(DRIVER)
    commands.expect(test=test, message=["planted", "SIGSEGV"])
    assert commands.play(launch).status == status


def test_a_runner_that_stops_at_a_failure_blames_no_test_of_the_other_ranks(commands):
    def launch(_spec):
        yield from _run_rank("script", 0, {"a": "pass", "b": "crash"})
        yield protocol.TestsFound(1, ["script::b"])
        yield from _run_rank("script", 1, {"a": "fail"})
        yield protocol.Exited(1, 1, False)
        states = [
            process_events.ProcessState(0, "testing", []),
            process_events.ProcessState(1, "exited", []),
        ]
        yield process_events.Halted("crash", states, 0, "")

    commands.script(DRIVER, ranks=2)
    run = commands.play(launch)
    assert run.verdicts == {"a": "failed", "b": "error"}
    assert run.tests["b"]["message"].startswith("Never ran: the command ended in script::a")


def test_skips_and_printed_lines_are_judged(commands):
    commands.script(DRIVER, skips=[], must_print="done")
    run = commands.play(unittest_run({"a": "pass", "b": "skip"}))
    assert run.verdicts == {"a": "passed", "b": "failed", "script": "failed"}


def test_a_metric_stays_the_script_s(commands):
    commands.script(DRIVER, measure={"speed": r"(\d+)"})
    run = commands.play(unittest_run(GOOD, events=[protocol.Measured(0, "speed", ["3"])]))
    assert run.status == 0
    assert [(one["test"], one["value"]) for one in run.job["metrics"]] == [("script", 3)]
    assert commands.play(unittest_run(GOOD)).verdicts["(metric speed)"] == "error"


@pytest.mark.parametrize(
    ("first", "second", "verdicts"),
    [
        (unittest_run(BAD), GOOD, {"a": "passed", "b": "flaky"}),
        (unittest_run(BAD), {"a": "fail", "b": "pass"}, {"a": "failed", "b": "flaky"}),
        (unittest_run(BAD), {"a": "pass"}, {"a": "passed", "b": "failed"}),
        (unittest_run({"a": "crash", "b": "pass"}), GOOD, {"a": "flaky", "b": "passed"}),
        (plain(1), GOOD, {"script": "flaky", "a": "passed", "b": "passed"}),
        (plain(1), {"a": "skip"}, {"script": "failed", "a": "skipped"}),
        (
            unittest_run({"(import m)": "fail"}),
            {"a": "pass"},
            {"(import m)": "flaky", "a": "passed"},
        ),
    ],
)
def test_a_retry_runs_the_whole_command(commands, first, second, verdicts):
    commands.script(DRIVER, retries=1)
    assert commands.play(first, unittest_run(second)).verdicts == verdicts
    assert len(commands.launched) == 2


def test_an_interrupt_keeps_the_results_so_far_and_invents_none(commands):
    def launch(_spec):
        yield from _run_rank("script", 0, {"a": "fail", "b": "crash", "c": "pass"})
        commands.cancel.request("SIGINT")
        commands.cancel.check()

    commands.script(DRIVER)
    run = commands.play(launch)
    assert (run.status, run.verdicts) == (130, {"a": "failed"})


def test_a_lost_node_spoils_the_whole_attempt(commands):
    commands.script(DRIVER, retries=1)
    run = commands.play(unittest_run({"a": "fail", "b": "lose node"}), unittest_run(GOOD))
    assert run.verdicts == {"a": "passed", "b": "passed"}


@pytest.mark.parametrize(
    ("options", "tests", "status", "verdicts"),
    [
        ("--test script::a", BAD, 0, {"a": "passed"}),
        ("--test script::b", BAD, 1, {"b": "failed"}),
        ("--test script::gone", GOOD, 2, {}),
        ("-k ::b", BAD, 1, {"b": "failed"}),
        ("-k 'not ::b'", BAD, 0, {"a": "passed"}),
        ("-k nothing", GOOD, 2, {}),
        ("--test script::b", {"a": "crash", "b": "pass"}, 1, {"a": "failed", "b": "error"}),
    ],
)
def test_a_selection_chooses_the_tests_that_count(commands, options, tests, status, verdicts):
    commands.script(DRIVER)
    run = commands.play(unittest_run(tests), options=shlex.split(options))
    assert (run.status, run.verdicts) == (status, verdicts)


@pytest.mark.parametrize(
    ("code", "keyword", "launched"),
    [
        (DRIVER, "test_x", ["small", "large"]),
        (DRIVER, "small and test_x", ["small"]),
        (DRIVER, "small or test_x", ["small", "large"]),
        (DRIVER, "not large", ["small"]),
        ("train()", "test_x", []),
        ("train()", "arg", ["large"]),
    ],
)
def test_a_keyword_starts_only_what_may_have_a_test_for_it(commands, code, keyword, launched):
    commands.script(code, variants={"small": "", "large": ""})
    commands.play(plain(0), options=["-k", keyword])
    assert commands.launched == launched


def test_a_script_without_tests_does_not_pass_for_a_selected_test(commands):
    commands.script(DRIVER)
    assert commands.play(plain(0), options=["-k", "test_x"]).status == 2
    assert commands.play(plain(0), options=["--test", "script::a"]).status == 2


@pytest.mark.parametrize(
    "first",
    [
        unittest_run(BAD),
        unittest_run({"a": "crash", "b": "pass"}),
        unittest_run(GOOD, statuses=[3]),
        unittest_run({"a": "pass", "(import m)": "fail"}),
        unittest_run({}),
        plain(1),
    ],
)
def test_failed_is_green_only_after_the_fix(commands, first):
    commands.script(DRIVER)
    assert commands.play(first).status == 1
    assert commands.play(first, options=["--failed"]).status == 1
    assert commands.play(unittest_run(GOOD), options=["--failed"]).status == 0


def test_failed_does_not_hide_a_test_that_the_fix_broke(commands):
    commands.script(DRIVER)
    commands.play(unittest_run(BAD))
    run = commands.play(unittest_run({"a": "fail", "b": "pass"}), options=["--failed"])
    assert run.verdicts == {"a": "failed", "b": "passed"}


def test_a_merge_clears_only_what_a_later_run_selected(commands):
    commands.script(DRIVER)
    commands.play(unittest_run(BAD), options=["--out", "first"])
    commands.play(unittest_run(GOOD), options=["--out", "a", "--test", "script::a"])
    commands.play(unittest_run(GOOD), options=["--out", "b", "--test", "script::b"])
    assert commands.harness("report", "first", "a").status == 1
    assert commands.harness("report", "first", "b").status == 0


def test_a_fault_that_comes_back_is_new(commands):
    commands.script(DRIVER)
    options = ["--history", "history.db", "--fail-on", "new"]
    nights = [plain(1), unittest_run(GOOD), plain(1), plain(1)]
    assert [commands.play(night, options=options).status for night in nights] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("keys", "good", "empty"),
    [
        ({}, unittest_run(GOOD), unittest_run({})),
        ({"junit": "out.xml"}, writing({"out.xml": GOOD_FILE}, owner=0), plain(0)),
    ],
)
def test_a_lack_of_tests_is_never_an_old_failure(commands, keys, good, empty):
    commands.script(DRIVER, variants={"small": "", "large": ""}, **keys)
    options = ["--history", "history.db", "--fail-on", "new"]
    assert [commands.play(good, empty, options=options).status for _ in range(2)] == [1, 1]


def test_a_named_test_is_not_called_renamed_when_its_script_died_early(commands):
    commands.script(DRIVER)
    run = commands.play(plain(1), options=["--test", "script::a"])
    assert run.status == 1
    assert "renamed" not in run.text


def test_shards_divide_the_variants_by_their_times(commands):
    commands.script(DRIVER, variants={"small": "", "large": ""})
    options = ["--history", "history.db"]
    commands.play(unittest_run(GOOD), options=options)
    for shard in "12":
        commands.play(unittest_run(GOOD), options=[*options, f"--shard={shard}/2", "--out", shard])
        assert len(commands.launched) == 1
    assert commands.harness("report", "1", "2").status == 0


@pytest.mark.parametrize(
    ("files", "status", "verdicts", "words"),
    [
        ({"out.xml": GOOD_FILE}, 0, {"a": "passed"}, ""),
        ({"out.xml": f"\ufeff{GOOD_FILE}\r\n"}, 0, {"a": "passed"}, ""),
        ({"out.xml": BAD_FILE.format("planted")}, 8, {"a": "failed"}, "planted"),
        ({"out.xml": BAD_FILE.format("planted")}, 0, {"a": "failed"}, "planted"),
        ({"out.xml": BAD_FILE}, 139, {"a": "failed", "script": "failed"}, "SIGSEGV"),
        ({"out.xml": GOOD_FILE}, 8, {"a": "passed", "script": "failed"}, "code 8"),
        ({}, 0, {"(junit)": "error"}, "wrote no file that matches *.xml"),
        ({"out.xml": ""}, 0, {"(junit)": "error"}, "out.xml is empty"),
        ({"out.xml": GOOD_FILE[:-5]}, 0, {"(junit)": "error"}, "out.xml is cut short"),
        ({"a.xml": GOOD_FILE, "b.xml": "<testsuite/>"}, 0, {"a": "passed", "(junit)": "error"}, ""),
    ],
)
def test_junit_files_hold_the_tests(commands, files, status, verdicts, words):
    commands.script("", junit="*.xml")
    run = commands.play(writing(files, [status], owner=0))
    assert run.verdicts == verdicts
    assert words in run.stdout


@pytest.mark.parametrize(
    ("names", "is_green"),
    [
        (["out-0.xml", "out-1.xml"], True),
        (["py3/rank00/t_7.xml", "py3/rank01/t_7.xml"], True),
        (["out.xml"], False),
        (["out-0.xml"], False),
        (["out-0.xml", "out-1.xml", "all.xml"], False),
        (["out-4711.xml", "out-4712.xml"], False),
    ],
)
def test_each_rank_needs_a_file_that_is_its_own(commands, names, is_green):
    commands.script("", junit="**/*.xml", ranks=2)
    run = commands.play(writing(dict.fromkeys(names, GOOD_FILE), [0, 0]))
    assert run.verdicts == {"a": "passed", **({} if is_green else {"(junit)": "error"})}


def test_a_known_failure_does_not_explain_another_rank_s_status(commands):
    commands.script("", junit="*.xml", ranks=2)
    commands.expect(test="*::a", message="planted")
    files = {"0.xml": GOOD_FILE, "1.xml": BAD_FILE.format("planted")}
    assert commands.play(writing(files, [0, 1])).status == 0
    assert commands.play(writing(files, [2, 1])).status == 1


def test_the_output_of_a_ctest_test_says_why_it_failed(commands):
    commands.script("", junit="out.xml")
    case = '<testcase name="a" classname="a" status="fail"><failure message="Failed"/>'
    file = f"<testsuite>{case}<system-out>start\nwrong sum</system-out></testcase></testsuite>"
    (test,) = commands.play(writing({"out.xml": file}, [8], owner=0)).job["tests"]
    assert (test["id"], test["message"]) == ("script::a", "Failed [wrong sum]")


def test_a_secret_in_a_junit_file_is_masked_before_it_is_cut(commands):
    secret = "k9&" + "Zq7" * 3000
    commands.script("", junit="out.xml", env={"RUNNER_TOKEN": secret})
    file = BAD_FILE.format("x" * 5000 + secret.replace("&", "&amp;"))
    run = commands.play(writing({"out.xml": file}, [1], owner=0))
    assert run.verdicts == {"a": "failed"}
    assert "Zq7Zq7" not in (run.out / "results.json").read_text()


def first_halt(timeline, startup_timeout=30):
    """Return the cause and the time of the halt, for a script whose events come at these times."""
    spec = AttemptSpec(30, startup_timeout, 5, ranks=2, script=["x"], script_name="s")
    watchdog = Watchdog(spec, 0)
    timeline = {0: [protocol.Launched(0), protocol.Launched(1)]} | timeline
    for now in range(200):
        for event in timeline.get(now, ()):
            watchdog.observe(event, now)
        if halt := watchdog.check(now):
            return halt.cause, now
    return None


def starts(test, *ranks):
    return [protocol.Started(rank, f"s::{test}") for rank in ranks]


def fails(test, rank):
    return protocol.Failed(rank, f"s::{test}", "call", "planted", "", "")


@pytest.mark.parametrize(
    ("timeline", "halt"),
    [
        ({1: starts("a", 0, 1), 21: starts("b", 0, 1)}, ("timeout", 52)),
        ({1: starts("a", 0), 21: starts("b", 0)}, ("timeout", 52)),
        ({1: starts("a", 0, 1), 2: [fails("a", 1), *starts("b", 1)]}, ("blocked", 8)),
        ({1: starts("a", 0, 1), 2: [fails("a", 1), *starts("b", 0, 1)]}, ("timeout", 33)),
        ({1: starts("a", 0, 1), 2: [fails("a", 0), fails("a", 1)]}, ("timeout", 32)),
        ({1: starts("a", 0), 2: [protocol.Exited(1, 1, False)], 6: starts("b", 0)}, ("crash", 11)),
        ({1: starts("a", 0), 2: [protocol.Exited(1, -11, False)]}, ("crash", 3)),
    ],
)
def test_the_timeout_and_the_grace_apply_to_each_test(timeline, halt):
    assert first_halt(timeline) == halt


def case_with(content):
    case = f'<testsuite><testcase name="a">{content}</testcase></testsuite>'
    return writing({"out.xml": case}, [1], owner=0)


@pytest.mark.parametrize(
    "content",
    [
        '<failure message="Failed">{}</failure>',
        '<failure message="Failed"/><system-out>{}</system-out>',
        '<failure message="Failed"/><system-out>error: {}\n1 FAILED TEST</system-out>',
        '<failure message="old"/><failure message="Failed">{}</failure>',
    ],
)
def test_another_text_under_the_same_message_is_a_new_failure(commands, content):
    commands.script("", junit="out.xml")
    nights = [
        "Mon Jan 4 23:59:01 off by 1 at 0x7ffe12 in /tmp/tmpab_xq after 950ms",
        "Tue Feb 15 00:00:07 off by 1 at 0x55aa0b in /tmp/tmpzzk3p after 1.5s",
        "the data file is corrupt",
    ]
    options = ["--history", "history.db", "--fail-on", "new"]
    runs = [commands.play(case_with(content.format(text)), options=options) for text in nights]
    assert [run.status for run in runs] == [1, 0, 1]


@pytest.mark.parametrize("tag", ["failure", "error"])
def test_every_failure_of_a_case_has_to_be_declared(commands, tag):
    commands.script("", junit="out.xml")
    commands.expect(test="*::a", message="planted")
    known = f'<{tag} message="planted"/><failure message="planted again"/>'
    assert commands.play(case_with(known)).status == 0
    run = commands.play(case_with(f'{known}<failure message="brand new"/>'))
    assert run.status == 1
    assert run.tests["a"]["message"].startswith("brand new")


def unseen(output, owes_tests=None):
    """A command that prints this. With `owes_tests`, its first Python is seen."""

    def launch(_spec):
        if owes_tests is not None:
            yield protocol.PythonStarted(0, 1, "python a.py", True, owes_tests)
            yield protocol.PythonEnded(0, 1, "well")
        yield protocol.Output(0, output)
        yield from exits(0)

    return launch


@pytest.mark.parametrize(
    ("launch", "status"),
    [
        (unseen("", owes_tests=True), 1),
        (unseen("", owes_tests=False), 0),
        (unseen("Ran 2 tests in 0.1s\n\nOK (skipped=1)\n", owes_tests=True), 0),
        (unseen("== 2 passed, 1 skipped in 0.12s ==\n", owes_tests=True), 0),
        (unseen("Ran 0 tests in 0.000s\n\nOK\n"), 1),
        (unseen("Ran 0 tests in 0.000s\n\nNO TESTS RAN\n", owes_tests=False), 1),
        (unseen("Ran 2 tests in 0.1s\n\nOK (skipped=2)\n"), 1),
        (unseen("Ran 2 tests in 0.1s\n\nFAILED (failures=1)\n"), 1),
        (unseen("Ran 1 test in 0.1s\n\nOK\n"), 0),
    ],
)
def test_a_run_that_is_not_seen_is_judged_by_its_summary(commands, launch, status):
    commands.script(DRIVER)
    assert commands.play(launch).status == status


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("import unittest\nif has_gpu: unittest.main()", True),
        ("from unittest import main as go\ndef start(): go()", True),
        ("import tensorflow as tf\ntf.test.main()", True),
        ("from torch.testing._internal.common_utils import run_tests\nrun_tests()", True),
        ("import unittest\nunittest.TextTestRunner().run(suite)", True),
        ("import unittest\nif args.self_test: unittest.main()", False),
        ("import unittest  # unittest.main()", False),
        ("def run_tests(): pass\nrun_tests()", False),
        ("from mine import test\ntest.main()", False),
    ],
)
def test_which_scripts_call_unittest(source, calls):
    assert calls_unittest(source.encode()) == calls


def shell(after_failure, status, *pythons):
    """Each Python is its tests, or else how it ends without any."""

    def launch(spec):
        for pid, python in enumerate(pythons, 1):
            yield protocol.PythonStarted(0, pid, f"python {pid}.py", python != "status")
            if python == "exit while loading":
                yield protocol.LoadingTests(0, pid, True)
                yield protocol.PythonEnded(0, pid, "well")
            elif python in ("status", "exception"):
                yield protocol.PythonEnded(0, pid, python)
            else:
                code = yield from _run_rank(spec.script_name, 0, python, pid, after_failure)
                if code == 1:
                    yield protocol.Failed(0, None, "script", "SystemExit: True", "", "")
                if code >= 0:
                    yield protocol.PythonEnded(0, pid, "status" if code else "well")
        yield from exits(status)

    return launch


@pytest.mark.parametrize(
    ("launch", "red"),
    [
        (shell("nothing", 1, {"c": "pass"}, BAD), []),
        (shell("make", 2, BAD), []),
        (shell("goes on", 3, BAD, {"c": "pass"}), []),
        (shell("unknown", 0, BAD, {"c": "pass"}), []),
        (shell("unknown", 1, BAD), ["(rest)"]),
        (shell("unknown", 139, {"b": "crash"}), ["(rest)"]),
        (shell("goes on", 1, BAD, "status"), ["(rest)"]),
        (shell("goes on", 1, "exception", BAD), ["(no tests)", "(rest)"]),
        (shell("unknown", 0, BAD, "exception"), ["(no tests)"]),
        (shell("unknown", 0, BAD, "exit while loading"), ["(no tests)"]),
        (shell("unknown", 0, BAD, {}), ["(no tests)"]),
        (shell("make", 139, BAD), ["script"]),
    ],
)
def test_a_known_failure_hides_nothing_else_in_a_script(commands, launch, red):
    commands.script(DRIVER)
    commands.expect(test="*::b", message=["planted", "SIGSEGV"])
    run = commands.play(launch)
    assert [name for name, verdict in run.verdicts.items() if verdict in RED] == red
    assert run.status == bool(red)
    assert "SystemExit" not in run.text


@pytest.mark.parametrize(
    "options", ["-k ::a", "--test script::later", "--history history.db --fail-on new"]
)
def test_a_script_that_may_have_stopped_at_a_failure_is_never_green(commands, options):
    commands.script(DRIVER)
    for _ in range(2):
        run = commands.play(shell("unknown", 1, BAD), options=options.split())
        assert (run.status, run.verdicts["(rest)"]) == (1, "error")
        assert "renamed" not in run.text


def test_failed_clears_a_script_that_stopped_at_a_failure(commands):
    commands.script(DRIVER)
    commands.play(shell("unknown", 1, BAD))
    assert commands.play(shell("nothing", 1, GOOD, {"c": "fail"}), options=["--failed"]).status == 1
    assert commands.play(shell("nothing", 0, GOOD, {"c": "pass"}), options=["--failed"]).status == 0


@pytest.mark.parametrize("deeds", [("skip", "pass"), ("pass", "skip")])
@pytest.mark.parametrize(("skips", "verdict"), [([], "failed"), (["no way"], "passed")])
def test_one_python_s_pass_does_not_hide_another_s_skip(commands, deeds, skips, verdict):
    commands.script(DRIVER, skips=skips)
    launch = shell("nothing", 0, *({"a": deed} for deed in deeds))
    assert commands.play(launch).verdicts == {"a": verdict}


@pytest.mark.parametrize(
    ("file", "tests"),
    [
        (GOOD_FILE, {"script::T::a": "passed", "script::m::T::a": "failed"}),
        (BAD_FILE.format("reworded"), {"script::T::a": "failed"}),
    ],
)
def test_a_failure_under_unittest_counts_once_beside_junit_files(commands, file, tests):
    def launch(spec):
        yield protocol.FailedAside(0, "script::m::T::a", "AssertionError: planted", "")
        yield from writing({"out.xml": file}, owner=0)(spec)

    commands.script("", junit="out.xml")
    assert {test["id"]: test["verdict"] for test in commands.play(launch).job["tests"]} == tests


@pytest.mark.parametrize(
    ("timeline", "startup_timeout", "time"),
    [
        ({1: [protocol.PythonStarted(0, 1, "", False)]}, 90, 31),
        ({1: [protocol.PythonStarted(0, 1, "", True)]}, 90, 91),
        ({1: [protocol.PythonStarted(0, 1, "", True)]}, 10, 31),
        ({1: [protocol.LoadingTests(0, 1, True)]}, 10, 12),
        ({1: [protocol.LoadingTests(0, 1, True)], 80: [protocol.TestsFound(0, [])]}, 90, 111),
    ],
)
def test_the_way_to_the_first_test_has_the_startup_timeout(timeline, startup_timeout, time):
    assert first_halt(timeline, startup_timeout) == ("timeout", time)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_hold_follows_the_job_that_ranks_puts_in_a_list_s_place(commands, ranks):
    commands.script(DRIVER, ranks=[1, 2])
    suites = commands.config["suites"]
    suites["main"] = dict(suites["script"])
    commands.config["hold"] = [{"suite": "main@np1", "until": {"suite": "script@np1"}}]
    run = commands.play(plain(*[1] * ranks), options=["--ranks", str(ranks)])
    assert list(run.statuses.values()) == ["failed", "not-run"]
