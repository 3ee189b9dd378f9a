"""Events recorded from real attempts, replayed through the whole of `harness run`, with threads."""

import base64
import json
import subprocess
from xml.etree import ElementTree

import pytest
from support import streams
from support.fake_backend import FakeMachine
from support.project import Project

from harness.agent import encoding, process_events, protocol
from harness.backends.protocol import NodeLost
from harness.builders.protocol import BuildError
from harness.cli.main import cli
from harness.util.errors import InfrastructureError

TEST = "test_suite.py::test_a"


class Replay(Project):
    """Each launch gets the next of `launches`: a recording's name, or a function of the call."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, folder / "cache")
        self.launches = []
        self.machine = FakeMachine(self._play)
        self.machine.install(monkeypatch, in_order=False)
        monkeypatch.chdir(self.root)
        monkeypatch.setenv("HARNESS_CACHE", str(folder / "cache"))
        monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def run(self, *arguments):
        self.save()
        status = cli.main(["run", *arguments], "harness", standalone_mode=False)
        self.out = self.root / "harness-results"
        self.jobs = json.loads((self.out / "results.json").read_text())["jobs"]
        self.verdicts = {test["id"]: test["verdict"] for test in self.jobs[0]["tests"]}
        # Whatever reads only junit.xml has to come to the same answer.
        junit = ElementTree.parse(self.out / "junit.xml").getroot()
        assert (junit.get("failures"), junit.get("errors")) != ("0", "0") or status == 0
        return status

    def _play(self, call):
        if call.program == "probes.probe":
            return []
        launch = self.launches.pop(0)
        if callable(launch):
            return launch(call)
        return map(encoding.from_dict, streams.load(launch)[1])


@pytest.fixture
def replay(tmp_path, monkeypatch):
    return Replay(tmp_path, monkeypatch)


def passing(*events):
    """Make a launch of a script that passes, and sends these before it ends."""
    return lambda _: [
        protocol.Launched(0),
        *events,
        protocol.Exited(0, 0, False, clean=True),
        protocol.Ended(),
    ]


def piece(name, content, purpose="artifact"):
    return protocol.FilePiece(purpose, name, base64.b64encode(content).decode(), True)


@pytest.mark.parametrize(
    ("recording", "status", "category"),
    [
        ("passes", 0, None),
        ("segfault", 1, "crash"),
        ("hang", 1, "stall"),
        ("blocked", 1, "user-code"),
        ("abort-at-exit", 1, "crash"),
        ("mismatch", 1, "user-code"),
        ("objection", 1, "user-code"),
    ],
)
def test_a_recorded_attempt_gives_its_status_and_its_cause(replay, recording, status, category):
    spec, _ = streams.load(recording)
    replay.suite("", **({"ranks": spec.ranks} if spec.ranks else {}))
    replay.launches = [recording, lambda _: [protocol.Ended()]]
    assert replay.run() == status
    causes = [test["cause"]["category"] for test in replay.jobs[0]["tests"] if test["cause"]]
    # The other results are of the tests that the second launch then left unrun.
    assert set(causes) - {"harness"} == ({category} if category else set())
    assert "harness: attempt 1" in (replay.out / "jobs/cell/suite/job.log").read_text()


def test_a_crash_that_a_retry_passes_is_flaky(replay):
    replay.suite("", ranks=2, retries=1)
    replay.launches = ["segfault", "passes"]
    assert (replay.run(), replay.verdicts[TEST]) == (0, "flaky")


def test_an_agent_that_dies_after_the_last_test_is_red(replay):
    replay.suite("", ranks=2)
    events = [encoding.from_dict(event) for event in streams.load("passes")[1]]
    replay.launches = [lambda _: [e for e in events if not isinstance(e, protocol.Ended)]]
    assert replay.run() == 1


def test_a_path_that_matches_nothing_is_red_beside_one_that_passes(replay):
    replay.suite("", ranks=2, paths=["test_suite.py", "gone"])
    replay.launches = ["passes"]
    assert (replay.run(), replay.verdicts["(no tests)"]) == (1, "error")


def test_a_folder_to_start_in_that_is_not_copied_is_red(replay):
    replay.script("", cwd="gone")
    assert (replay.run(), replay.verdicts) == (1, {"(start-up)": "error"})


def test_a_failed_setup_runs_no_test(replay):
    replay.script("", setup="make data")
    death = process_events.Halted("crash", [process_events.ProcessState(0, "exited", [])], 0, "")
    replay.launches = [lambda _: [protocol.Exited(0, 1, False), death, protocol.Ended()]]
    assert (replay.run(), replay.verdicts) == (1, {"(setup)": "error"})
    assert not replay.jobs[0]["parts"][0]["is_listed"]


def lose_the_node(_call):
    yield protocol.Launched(0)
    raise NodeLost("Lost node")


def test_a_new_allocation_is_set_up_again(replay):
    replay.script("", setup="make data", retries=1)
    replay.launches = [passing(), lose_the_node, passing(), passing()]
    assert (replay.run(), replay.launches) == (0, [])
    replay.launches = [passing(), lose_the_node, passing(), lose_the_node]
    assert replay.run() == 3


def test_the_packages_are_looked_at_once_in_each_allocation(replay):
    replay.script("", variants={"a": "", "b": ""}, retries=1)
    replay.launches = [lose_the_node, passing(), passing()]
    assert replay.run() == 0
    specs = [call.spec for call in replay.machine.calls if call.program == "supervisor"]
    assert [spec.pinned is not None for spec in specs] == [True, True, False]


@pytest.mark.parametrize(("losses", "status"), [(1, 0), (2, 3)])
def test_a_node_that_is_lost_before_the_start_uses_the_retries(replay, losses, status):
    left = [NodeLost("Lost node")] * losses

    def allocate(_job):
        if left:
            raise left.pop()

    replay.machine.allocate = allocate
    replay.script("", retries=1)
    replay.launches = [passing()]
    assert replay.run() == status


@pytest.mark.parametrize("error", [InfrastructureError("the engine died"), OSError(28, "Full")])
def test_a_fault_of_the_machine_is_status_3(replay, error):
    def fail(_call):
        raise error

    replay.script("")
    replay.launches = [fail]
    assert (replay.run(), replay.jobs[0]["status"]) == (3, "infrastructure")


@pytest.mark.parametrize(
    ("said", "expected", "status"),
    [
        (b"error: no such flag\n", None, 1),
        (b"error: no such flag\n", "no such flag", 0),
        (b"error: no such flag\n", "another fault", 1),
        (b"curl: (6) Could not resolve host: example.invalid\n", None, 3),
        (None, "no such flag", 1),
    ],
)
def test_a_build_is_green_only_if_it_ends_as_declared(replay, said, expected, status):
    def build(_cell, log):
        if said:
            log(said)
            raise BuildError("install.sh exited with code 1")

    replay.machine.build = build
    replay.script("")
    replay.launches = [passing()]
    if expected:
        replay.expect(build=True, message=expected)
    assert replay.run() == status


def test_pins_that_conflict_are_red_before_any_build(replay):
    replay.cell("cell", {"PYTHON_VERSION": "3.7", "TENSORFLOW_PACKAGE": "tensorflow==2.15.1"})
    replay.script("")
    assert (replay.run(), replay.verdicts, replay.machine.built) == (1, {"(pins)": "error"}, set())


def test_no_artifact_replaces_another_or_leaves_its_folder(replay):
    replay.script(
        "", variants={"a": "", "b": ""}, artifacts=["*.txt", "none"], artifact_limit="1KB"
    )
    gathered = protocol.ArtifactsSent(["*.txt"], {})
    replay.launches = [
        passing(piece("x.txt", b"1"), piece("same.txt", b"s"), piece("../up.txt", b"u"), gathered),
        passing(piece("x.txt", b"2"), piece("same.txt", b"s"), piece("big.txt", b"b" * 2000)),
    ]
    assert replay.run() == 0
    (job,) = replay.jobs
    assert [one["name"] for one in job["artifacts"]] == ["attempt-2/x.txt", "same.txt", "x.txt"]
    assert job["left_behind"].keys() == {"none", "../up.txt", "big.txt"}


def measuring(floor):
    return protocol.CoverageStarted(0, "", "", floor, None, {})


@pytest.mark.parametrize(
    ("combining", "status"),
    [
        ([measuring(90), protocol.CoverageTotal(95, "95", None, "table")], 0),
        ([measuring(90), protocol.CoverageTotal(50, "50", 90, "table")], 1),
        ([measuring(90), protocol.Output(None, "No data to report.\n")], 1),
        ([measuring(None), protocol.Output(None, "No data to report.\n")], 0),
        ([protocol.Output(None, "No module named 'coverage'\n")], 1),
    ],
)
def test_a_script_s_floor_counts_even_if_it_left_no_data(replay, combining, status):
    replay.script("", command="coverage run script.py")
    replay.launches = [passing(), lambda _: combining]
    assert replay.run() == status


def test_a_shard_whose_coverage_cannot_be_combined_is_red(replay):
    replay.script("", command="coverage run script.py")
    combining = [measuring(90), protocol.Output(None, "The data file is not a database\n")]
    replay.launches = [passing(), lambda _: combining]
    assert replay.run("--shard", "1/2") == 1


@pytest.mark.parametrize(("line", "status"), [("loss 0.1", 0), ("loss nan", 1), (None, 1)])
def test_a_script_prints_what_it_must_and_not_what_it_must_not(replay, line, status):
    replay.script("", must_print="loss", must_not_print="nan")
    found = [protocol.Printed(0, one, line) for one in ("loss", "nan") if line and one in line]
    replay.launches = [passing(*found)]
    assert replay.run() == status


def test_the_median_of_the_same_samples_is_a_metric_of_its_own(replay):
    replay.script("", measure={"time": r"(\d+)"})
    replay.add("metrics", "time", repeats="min", max=150)
    replay.add("metrics", "time_median", of="time", repeats="median", max=150)
    hardware = lambda _: [protocol.Probed(0, True, {"hardware": "CPU"}, {}, {}, {})]  # noqa: E731
    replay.launches = [passing(protocol.Measured(0, "time", ["1000"] * 59 + ["100"])), hardware]
    assert replay.run() == 1
    assert replay.verdicts == {"script": "passed", "script::(metric time_median)": "failed"}


def commit(replay):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--allow-empty", "-m", "a"]):
        subprocess.run(["git", *words], cwd=replay.root, check=True, capture_output=True)


def report_against_the_plan():
    return cli.main(["report", "harness-results", "--against-plan"], standalone_mode=False)


@pytest.mark.parametrize(
    ("name", "is_committed", "status"),
    [
        ("script.py", False, 1),
        ("cell/install.sh", False, 1),
        ("library.c", True, 1),
        ("generated.py", False, 0),
    ],
)
def test_a_plan_is_that_of_one_commit_whatever_else_a_step_made(replay, name, is_committed, status):
    replay.script("")
    replay.write(".gitignore", "harness-results\n")
    replay.save()
    commit(replay)
    replay.launches = [passing()]
    assert (replay.run(), report_against_the_plan()) == (0, 0)
    replay.write(name, "changed")
    if is_committed:
        commit(replay)
    assert report_against_the_plan() == status


def test_a_reused_pass_carries_out_the_plan_of_a_later_commit(replay):
    replay.script("", files=["script.py"])
    replay.write(".gitignore", "harness-results\n")
    replay.launches = [passing()]
    for text in ("one", "two"):
        replay.write("README", text)
        commit(replay)
        assert (replay.run("--reuse"), report_against_the_plan()) == (0, 0)
    assert replay.jobs[0]["reused_from"]


@pytest.mark.parametrize("text", ["edited", None])
def test_a_run_with_an_uncommitted_edit_does_not_carry_out_the_commit_s_plan(replay, text):
    replay.script("")
    replay.write("check.sh", "committed")
    replay.save()
    commit(replay)
    replay.write("check.sh", text) if text else (replay.root / "check.sh").unlink()
    replay.launches = [passing()]
    assert (replay.run(), report_against_the_plan()) == (0, 0)
    replay.write("check.sh", "committed")
    assert report_against_the_plan() == 1
