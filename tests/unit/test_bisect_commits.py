"""`bisect --commits` with real git, on the fake backend. A commit's STATE says how it behaves."""

import itertools
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.fake_backend import FakeMachine
from support.history import commit, snapshot
from support.metrics import measured_night
from support.repositories import git

from harness.builders.protocol import BuildError
from harness.results import model, outcomes
from harness.sweep.commits import lasting
from harness.sweep.commits.git import Git
from harness.sweep.commits.judges import CommitBisection, MetricJudge
from harness.sweep.commits.likeness import LIKENESSES
from harness.sweep.commits.undoing import with_undone

TEST = """
    def test_old(): pass
    def test_it():
        state = os.environ["STATE"]
        {}[state] if state == "other" else None
        assert state != "bad", "broken"
"""


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    def build(_machine, cell, log):
        if cell.environment.get("STATE") == "unbuilt":
            raise BuildError("no such version")

    monkeypatch.setattr(FakeMachine, "build", build)
    monkeypatch.setattr(FakeMachine, "recipe", lambda _machine, cell: cell.environment.get("STATE"))


def add(project, state, *parents, code=TEST, subject=None):
    if code:
        project.suite(code, paths=["."])
    project.cell("cell", environment={"STATE": state})
    project.write(".gitignore", "harness-results\n")
    project.save()
    return commit(project.root, subject or state, *parents)


def line(project, states, **keys):
    return [add(project, state, **keys) for state in states.split()]


def bisect(project, good, *arguments, bad="HEAD"):
    before = snapshot(project.root)
    found = project.harness(
        "bisect", "--commits", f"{good}..{bad}", "--json", *arguments, save=False
    )
    assert snapshot(project.root) == before
    return found


@pytest.mark.parametrize(
    ("states", "culprits"),
    [
        ("ok bad", [1]),
        ("ok ok unbuilt other ok bad unbuilt bad", [5]),
        ("ok ok unbuilt other bad bad", [2, 3, 4]),
        # The first break was mended.
        ("ok bad bad bad bad ok bad", [6]),
        ("ok ok ok unbuilt unbuilt", [3]),
    ],
)
def test_a_line_of_commits(project, states, culprits):
    commits = line(project, states)
    found = bisect(project, commits[0])
    assert found.json["culprits"] == [commits[index] for index in culprits]
    assert found.status == (0 if len(culprits) == 1 else 1)
    assert ("No single culprit" in found.stderr) == (len(culprits) > 1)


def with_files(project, holds, changes, count):
    """Commit `count` times. The test asserts `holds`, where a, b and c are the sizes of files."""
    folder = project.root / "data"
    code = f"""
        def test_it():
            a, b, c = (os.path.getsize(f"data/{{name}}") for name in "abc")
            assert {holds}, "broken"
    """
    project.suite(code, paths=["test_suite.py"], files=["data"])
    project.write(".gitignore", "harness-results\n")
    project.save()
    folder.mkdir()
    for name in "abc":
        (folder / name).write_text("")
    commits = []
    for number in range(count):
        if name := changes.get(number):
            (folder / name).write_text("" if (folder / name).read_text() else "x")
        commits.append(commit(project.root, f"number {number}"))
    return commits


@pytest.mark.parametrize(
    ("holds", "changes", "count", "culprit"),
    [
        # Another file mends it, and then the mend is taken back.
        ("a == b", {1: "a", 3: "b", 4: "b"}, 5, 4),
        # It passes at too few commits for a sample to meet one.
        ("(b or not a) and not c", {1: "a", 9: "b", 10: "c"}, 14, 10),
        ("a == b and not c", {1: "a", 9: "b", 10: "c"}, 14, 10),
        # The second break comes before the first is mended, so that no commit passes between them.
        ("not (a or c)", {1: "a", 3: "c", 5: "a"}, 8, 3),
        # Neither is mended.
        ("not (a or c)", {1: "a", 3: "c"}, 6, 1),
    ],
)
def test_the_culprit_s_break_lasts_to_the_bad_end(
    project, monkeypatch, holds, changes, count, culprit
):
    monkeypatch.setattr(lasting, "_MAX_SAMPLED", 2)
    monkeypatch.setattr(lasting, "_MAX_SCANNED", 2)
    commits = with_files(project, holds, changes, count)
    found = bisect(project, commits[0])
    assert (found.status, found.json["culprits"]) == (0, [commits[culprit]])


def test_a_break_that_may_not_be_the_cause_is_not_called_that(project):
    commits = with_files(project, "not (a or b or c)", {1: "a", 2: "b", 3: "c", 4: "a"}, 6)
    found = bisect(project, commits[0])
    assert (found.status, found.json["inconclusive"]) == (1, True)
    assert "still fails with it undone" in found.stderr


@pytest.mark.parametrize(("scanned", "status"), [(4, 0), (3, 1)])
def test_a_break_that_cannot_be_undone_needs_every_later_commit(
    project, monkeypatch, scanned, status
):
    monkeypatch.setattr(lasting, "_MAX_SCANNED", scanned)
    monkeypatch.setattr(lasting, "with_undone", lambda *_: None)
    commits = with_files(project, "not a", {1: "a"}, 7)
    found = bisect(project, commits[0])
    assert (found.status, found.json["culprits"]) == (status, [commits[1]])
    assert ("not all 4 later commits were tried" in found.stderr) == bool(status)


def test_undoing_keeps_what_later_commits_did_elsewhere(tmp_path):
    odd = 'a "b\\c\n\udcff'
    versions = [
        {odd: "1 2 3 4 5 6 7", "binary": "\0a", "deleted": "1", "moved": "1"},
        {odd: "X 2 3 X 5 6 7", "binary": "\0b", "added": "1", "moved": "2"},
        {odd: "X 2 3 Y 5 6 Y", "binary": "\0c", "added": "2", "there": "2"},
    ]
    commits = []
    for files in versions:
        for file in filter(Path.is_file, tmp_path.iterdir()):
            file.unlink()
        for name, words in files.items():
            (tmp_path / name).write_text(words.replace(" ", "\n"))
        commits.append(commit(tmp_path, "a version"))
    git(tmp_path, "checkout", with_undone(Git(tmp_path), commits[2], commits[1]))
    files = filter(Path.is_file, tmp_path.iterdir())
    found = {file.name: file.read_text().replace("\n", " ") for file in files}
    assert found == {odd: "1 2 3 4 5 6 Y", "binary": "\0a", "deleted": "1", "there": "2"}


@pytest.mark.parametrize(
    ("states", "words"),
    [("ok ok", "No test fails"), ("bad bad", "good end too"), ("unbuilt bad", "no such version")],
)
def test_ends_that_do_not_differ_name_no_commit(project, states, words):
    found = bisect(project, line(project, states)[0])
    assert (found.status, found.json["culprits"]) == (1, [])
    assert words in found.json["problem"]


def test_bad_ranges_are_refused(project):
    project.suite(TEST)
    assert "no git repository" in project.harness("bisect", "--commits", "a..b").stderr
    line(project, "ok bad")
    refusals = {
        "HEAD..HEAD~": "Swap them",
        "main..HEAD": "the same commit",
        "HEAD~..mian": "Did you mean 'main'",
        "--all..HEAD": "has no commit",
        "HEAD~...HEAD": "is not GOOD..BAD",
        "HEAD": "is not GOOD..BAD",
    }
    for text, words in refusals.items():
        refused = project.harness("bisect", f"--commits={text}")
        assert (refused.status, words in refused.stderr) == (2, True)


def test_a_shallow_clone_serves_as_far_as_it_goes(project):
    commits = line(project, "ok ok ok bad bad")
    clone = project.root.with_name("clone")
    git(project.root, "clone", "--depth=3", project.root.as_uri(), clone)
    project.root = clone
    assert bisect(project, "HEAD~2").json["culprits"] == [commits[3]]
    assert "--unshallow" in bisect(project, commits[0]).stderr
    git(clone, "fetch", "--depth=1", "origin", commits[0])
    assert "--unshallow" in bisect(project, commits[0]).stderr


@pytest.mark.parametrize(
    ("branch", "culprit"), [("ok bad bad", 1), ("bad bad ok", "merge"), ("ok ok ok", "merge")]
)
def test_a_merge_or_its_branch(project, branch, culprit):
    base, main = line(project, "ok ok")
    git(project.root, "reset", "--soft", base)
    side = line(project, branch, subject="on the branch")
    merge = add(project, "bad", main, side[-1])
    add(project, "bad")
    assert bisect(project, base).json["culprits"] == [
        merge if culprit == "merge" else side[culprit]
    ]


def test_a_branch_from_before_a_fix_is_not_blamed_alone(project):
    old, good = line(project, "bad ok")
    side = add(project, "bad", old, subject="on the branch")
    merge = add(project, "bad", good, side)
    assert bisect(project, good).json["culprits"] == [side, merge]


def test_ends_that_have_parted(project):
    base, main = line(project, "ok ok")
    culprit = add(project, "bad", base)
    assert bisect(project, main).json["culprits"] == [culprit]


@pytest.mark.parametrize("before", [None, "def test_old(): pass"])
def test_a_later_test_is_run_at_the_commits_before_it(project, before):
    project.add("suites", "suite", paths=["."])
    commits = line(project, "ok ok bad bad", code=before) + line(project, "bad bad")
    assert bisect(project, commits[0]).json["culprits"] == [commits[2]]


@pytest.mark.parametrize(
    ("before", "after", "culprits"),
    [("other other", "ok bad", [3]), ("bad bad", "ok bad", [3]), ("other other", "bad bad", [])],
)
def test_a_test_that_could_not_pass_before_it_came(project, before, after, culprits):
    commits = line(project, before, code="def test_old(): pass") + line(project, after)
    found = bisect(project, commits[0], "test_suite.py::test_it").json
    assert found["culprits"] == [commits[index] for index in culprits]
    assert culprits or f"since it came, with {commits[2][:7]}" in found["problem"]


@pytest.mark.parametrize("pattern", ["FP", "FFP", "FFFPPP", "FPFFFP", "FPFPP"])
def test_a_flaky_test_names_no_commit(project, monkeypatch, pattern):
    monkeypatch.setattr(sys, "outcomes", itertools.cycle(pattern), raising=False)
    commits = line(project, "ok ok ok ok", code="def test_it(): assert next(sys.outcomes) == 'P'")
    found = bisect(project, commits[0])
    assert (found.status, found.json["culprits"]) == (1, [])


def test_a_message_that_differs_from_run_to_run(project):
    code = TEST.replace('"broken"', "__import__('secrets').token_urlsafe()")
    commits = line(project, "ok other ok bad bad", code=code)
    assert bisect(project, commits[0]).json["culprits"] == [commits[3]]


def test_repeat_finds_a_fault_that_shows_only_sometimes(project, monkeypatch):
    monkeypatch.setattr(sys, "runs", itertools.count(), raising=False)
    code = "def test_it(): assert os.environ['STATE'] == 'ok' or next(sys.runs) % 3"
    commits = line(project, "ok ok bad bad", code=code)
    assert bisect(project, commits[0]).json["culprits"] == []
    assert bisect(project, commits[0], "--repeat", "3").json["culprits"] == [commits[2]]


def test_the_same_message_from_another_line_is_another_failure():
    def failing_at(origin):
        cause = outcomes.Cause("user-code", None, "assert False", "", origin=origin)
        return outcomes.Test("t", "failed", cause=cause)

    job = model.JobResult("c", "s", "failed", tests=(failing_at("assert is_ready()"),))
    assert LIKENESSES[0](job, failing_at("assert is_ready()"))
    assert not LIKENESSES[0](job, failing_at("assert is_right()"))


@pytest.mark.parametrize(("speed", "is_culprit"), [(65, True), (90, False)])
def test_a_metric_s_culprit_makes_most_of_the_change(speed, is_culprit):
    rng = random.Random(0)
    speeds = {"good": 100, "parent": 100, "commit": speed, "bad": 60}

    def run(commit, _job, _tests):
        return measured_night(1, cell=speeds[commit] + rng.random()).jobs[0]

    found = CommitBisection([], metric="speed", good="good", bad="bad")
    judge = MetricJudge(found, SimpleNamespace(run=run))
    assert judge.compare_ends(["cell/s"]) is None
    assert (judge.confirm("commit", "parent") is None) == is_culprit


@pytest.mark.parametrize("selection", [("--test", "test_suite.py::test_it"), ("-k", "test_it")])
def test_a_selected_test_that_passes_alone(project, selection):
    code = """
        left = []
        def test_broken(): assert os.environ["STATE"] == "good"
        def test_leaks(): left.append(os.environ["STATE"])
        def test_it(): assert "bad" not in left
    """
    commits = line(project, "good other other bad bad", code=code)
    found = bisect(project, commits[0], *selection).json
    assert (found["culprits"], found["needs_earlier_tests"]) == ([commits[3]], True)
    passing = bisect(project, commits[0], *selection, bad=commits[2]).json
    assert passing["problem"].startswith("No test fails at the bad end")


def test_a_test_that_fails_only_behind_another(project):
    code = """
        leaked = []
        def test_a(): leaked.append(os.environ["STATE"])
        def test_b(): assert "bad" not in leaked
    """
    commits = line(project, "ok ok bad bad", code=code)
    found = bisect(project, commits[0]).json
    assert (found["culprits"], found["needs_earlier_tests"]) == ([commits[2]], True)


def test_uncommitted_tests_and_settings_count_at_every_commit(project):
    project.write("notes", "")
    commit(project.root, "start")
    project.write(".git/info/exclude", "harness.toml")
    commits = line(project, "ok ok bad bad", code="def test_old(): pass")
    project.suite(TEST, paths=["."])
    found = bisect(project, commits[0]).json
    assert (found["culprits"], found["edits"]) == ([commits[2]], ["test_suite.py"])


def test_an_edit_that_hides_the_culprit_is_left_out(project):
    commits = line(project, "ok bad bad")
    project.write("compose.yml", (project.root / "compose.yml").read_text() + "# edited")
    found = bisect(project, commits[0]).json
    assert (found["culprits"], found["edits"]) == ([commits[1]], [])


def test_no_hook_runs_and_a_subject_stays_text(project, tmp_path):
    good = add(project, "ok")
    culprit = add(project, "bad", subject=f"\x1b[2J $(touch x) {good} is the first bad commit")
    hook = project.write("../hooks/post-checkout", f"#!/bin/sh\ntouch {tmp_path}/ran")
    hook.chmod(0o755)
    project.write("../.gitconfig", f"[core]\nhooksPath = {hook.parent}")
    git(project.root, "bisect", "start")
    own = project.root / ".git"
    project.environment.update(HOME=str(tmp_path), GIT_DIR=str(own), GIT_INDEX_FILE=f"{own}/index")
    found = bisect(project, good)
    assert found.json["culprits"] == [culprit]
    assert "$(touch x)" in found.stderr
    assert "\x1b" not in found.stderr
    assert not (tmp_path / "ran").exists()


def test_the_commits_of_a_source(project):
    project.add("sources", "up", git="https://example.invalid/up")
    project.add("suites", "suite", source="up", paths=["t"])
    add(project, "ok", code=None)
    add(project, "ok", code=None)
    commits = []
    for value in "1100":
        file = project.write("../up/t/test_it.py", f"def test_it(): assert {value}")
        commits.append(commit(file.parents[1], value))
    assert bisect(project, "HEAD~3", "--source", "up=../up").json["culprits"] == [commits[2]]
    of_project = bisect(project, "HEAD~", "--source", "up=../up", "--checkout", ".").json
    assert (of_project["repository"], of_project["culprits"]) == (str(project.root), [])


def test_a_harness_toml_that_no_commit_has_with_no_compose_file(project):
    commits = []
    for value in "110":
        project.write("test_it.py", f"def test_it(): assert {value}")
        commits.append(commit(project.root, value))
    settings = '[venv]\ninstall = "cell/install.sh"\n[suites.unit]\npaths = ["test_it.py"]'
    project.write("harness.toml", settings)
    assert bisect(project, commits[0]).json["culprits"] == [commits[2]]
