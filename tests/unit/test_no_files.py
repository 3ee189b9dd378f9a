"""A run with no harness.toml, and the paths that a user types with or without one."""

import shlex
import shutil
import sys

import pytest
from support import fake_agent
from support.fake_backend import FakeMachine
from support.history import commit
from support.in_process import InProcessProject
from support.repositories import git

from harness.config.project import load_project

PASSES = "def test_a(): pass\n"
FAILS = "def test_b(): assert 0\n"
A = "tests/test_a.py::test_a"
B = "tests/deep/test_b.py::test_b"


class BareProject(InProcessProject):
    """Has no files of the harness, and adds no option to a command."""

    def __init__(self, folder, machine):
        super().__init__(folder)
        self.machine = machine
        self.top = self.root
        self.environment["PATH"] = str(folder / "bin")
        (folder / "bin").mkdir()
        (folder / "bin/python").symlink_to(sys.executable)

    def save(self):
        pass

    def command_line(self, arguments):
        return ["harness", *map(str, arguments)]

    def enter(self, folder):
        self.root = self.top / folder

    @property
    def spec(self):
        return [call.spec for call in self.machine.calls if call.program == "supervisor"][-1]


@pytest.fixture
def bare(tmp_path, monkeypatch):
    machine = FakeMachine(fake_agent.play)
    machine.install(monkeypatch)
    project = BareProject(tmp_path, machine)
    project.write("tests/test_a.py", PASSES)
    project.write("tests/deep/test_b.py", FAILS)
    return project


@pytest.fixture(params=["no files", "harness.toml"])
def either(request, bare):
    if request.param == "harness.toml":
        bare.write("harness.toml", 'suites.unit.paths = ["tests"]')
    return bare


def ids(run):
    return sorted(test["id"] for test in run.job["tests"])


def rerun_of(run):
    (line,) = (line for line in run.stdout.splitlines() if " --test " in line)
    words = shlex.split(line)
    return words[words.index("run") :]


@pytest.mark.parametrize(
    ("folder", "words", "tests"),
    [
        (".", "", [B, A]),
        (".", ".", [B, A]),
        (".", "./tests/", [B, A]),
        (".", "tests tests/deep", [B, A]),
        (".", "tests//deep/", [B]),
        (".", "{top}/tests/test_a.py", [A]),
        (".", "{top}/../link/tests/test_a.py", [A]),
        (".", f"./{A}", [A]),
        (".", f"{A} tests/deep", [B, A]),
        (".", f"--test ./{A}", [A]),
        (".", "tests -k test_b", [B]),
        ("tests", "test_a.py::test_a", [A]),
        ("tests", f"--test {A}", [A]),
        ("tests", "--test deep", [B]),
        ("tests/deep", ".", [B]),
        ("tests/deep", "../test_a.py", [A]),
        ("../bin", "../project/tests/test_a.py", [A]),
    ],
)
def test_a_path_may_be_typed_in_any_way(either, folder, words, tests):
    (either.top.parent / "link").symlink_to(either.top)
    (either.top / ".git").mkdir()
    either.enter(folder)
    run = either.run(*words.format(top=either.top).split())
    assert (run.status, ids(run)) == (int(B in tests), tests)
    assert run.results["runtime"] == "host"


@pytest.mark.parametrize(
    ("folder", "path"), [(".", "tests"), ("tests", "deep"), ("../bin", "../project/tests")]
)
def test_a_failure_can_be_run_again_from_where_it_was_run(either, folder, path):
    (either.top / ".git").mkdir()
    either.enter(folder)
    command = rerun_of(either.run(path))
    assert ids(either.run("--failed")) == [B]
    assert ids(either.harness(*command)) == [B]
    (either.top / "tests/deep/test_b.py").write_text("def test_b(): pass")
    fixed = either.run("--failed")
    assert (fixed.status, ids(fixed)) == (0, [B])


def test_failed_finds_the_results_at_the_top_from_a_subfolder(either):
    first = either.run("tests")
    either.write("tests/deep/test_b.py", "def test_b(): pass")
    either.enter("tests/deep")
    assert either.run("--failed").status == 0
    assert first.verdicts == {"test_b": "passed"}


def test_the_stored_command_works_at_the_top(bare):
    bare.enter("tests")
    _, *stored = bare.run("deep").job["rerun"]
    bare.enter(".")
    assert ids(bare.harness(*stored)) == [B]


def test_a_rerun_command_does_not_list_all_that_a_glob_gave(bare):
    files = [bare.write(f"tests/test_{number}.py", PASSES) for number in range(4)]
    command = rerun_of(bare.run(*files, "tests/deep/test_b.py"))
    assert command[1:3] == ["tests", "--runtime"]
    assert ids(bare.harness(*command)) == [B]


def test_a_later_run_of_other_paths_clears_no_failure(bare):
    bare.run("tests/deep", "--out", "first")
    bare.run("tests/test_a.py", "--out", "second")
    assert bare.harness("report", "first", "second").status == 1


def test_a_failure_outlasts_a_run_of_other_paths(bare):
    bare.run("tests")
    assert bare.run("tests/test_a.py").status == 0
    rerun = bare.run("--failed")
    assert (rerun.status, ids(rerun)) == (1, [B])


def test_a_run_of_paths_that_hold_a_failure_clears_it(bare):
    bare.run("tests/deep")
    bare.write("tests/deep/test_b.py", "def test_b(): pass\n")
    assert bare.run("tests").status == 0
    assert "Nothing failed" in bare.run("--failed").stdout


def test_settings_beside_the_tests_do_not_cut_off_the_folder_that_they_are_run_from(bare):
    bare.write("tests/pytest.ini", "[pytest]")
    assert ids(bare.run("tests")) == [B, A]


def test_options_from_the_environment_apply(bare):
    bare.environment["PYTEST_ADDOPTS"] = "-W 'error::DeprecationWarning'"
    bare.run("tests")
    assert bare.spec.pytest.args == ["-W", "error::DeprecationWarning"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\ntestpaths =\n  tests/deep\n  absent"),
        ("tox.ini", "\ufeff[pytest]\r\ntestpaths = tests/d*\r\n"),
        ("setup.cfg", "[tool:pytest]\ntestpaths = ./tests/deep/"),
        ("pyproject.toml", "[tool.pytest.ini_options]\ntestpaths = 'tests/deep'"),
        ("pyproject.toml", "[tool.pytest]\ntestpaths = ['tests/deep']"),
        ("pytest.toml", "[pytest]\ntestpaths = ['tests/deep']"),
    ],
)
def test_no_path_means_what_pytest_collects(bare, name, text):
    bare.write(name, text)
    assert ids(bare.run()) == [B]
    assert ids(bare.run(".")) == [B, A]
    bare.enter("tests")
    assert ids(bare.run()) == [B, A]
    assert (bare.spec.cwd, bare.spec.pytest.paths) == ("tests", ["tests"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --config harness.toml", "harness.toml: no such file"),
        ("--config harnes.toml run tests", "harnes.toml: no such file"),
        ("run test", "Did you mean 'tests'?"),
        (f"run tests/deep --test {A}", "is in no PATH"),
        ("run tests/test_a.py::test_absent", "matches no test"),
        ("run tests --runtime docker", "Run `harness init`"),
        ("run --watch -- --co", "Give --collect-only or --watch"),
        ("check", "harness.toml: no such file"),
        ("pipeline", "harness.toml: no such file"),
    ],
)
def test_what_is_refused(bare, words, message):
    (bare.top / ".git").mkdir()
    refused = bare.harness(*words.split())
    assert (refused.status, message in refused.text) == (2, True)


def test_a_listing_that_fails_leaves_the_results_alone(bare):
    green = bare.run(A)
    assert bare.run("absent", "--", "--co").status == 2
    assert bare.harness("report", green.out).status == 0


def test_of_a_shared_folder_only_the_code_is_copied(bare):
    bare.top.chmod(0o1777)
    for name in ("test_c.py", "helper.py", "lib/__init__.py", "other/file"):
        bare.write(name, PASSES)
    assert bare.run("test_c.py").status == 0
    copied = {name for name in bare.machine.calls[0].files if name.startswith("work/")}
    assert copied == {"work/test_c.py", "work/helper.py", "work/lib/__init__.py"}


def test_a_wrong_folder_is_not_taken_for_a_project_without_files(bare):
    bare.write("ci/harness.toml", "")
    assert "Pass --config ci/harness.toml" in bare.run().stderr
    bare.enter("cell")
    assert "no folder of tests" in bare.run().stderr


def test_a_path_in_a_source_is_named_from_that_source(bare):
    bare.write("harness.toml", 'sources.up.path = "tests"\nsuites.up = {source="up", paths="."}')
    assert ids(bare.run("tests/test_a.py")) == ["test_a.py::test_a"]
    assert ids(bare.run("test_a.py")) == ["test_a.py::test_a"]


def test_ignored_files_are_copied_but_no_environment_and_no_large_data(bare):
    bare.write(".gitignore", "*.so\n")
    for name in ("lib/built.so", "lib/__init__.py", "env/pyvenv.cfg", "conda/conda-meta/history"):
        bare.write(name, "")
    for name in ("data/rows", "lib/weights", "tests/deep/sample"):
        with bare.write(name, "").open("w") as file:
            file.truncate(2 << 30)
    assert ids(bare.run("tests")) == [B, A]
    call = bare.machine.calls[0]
    copied = {name.removeprefix("work/") for name in call.files if name.startswith("work/")}
    assert {name for name in copied if not name.startswith(("cell/", "tests/"))} == {
        ".gitignore",
        "lib/__init__.py",
        "lib/built.so",
    }
    linked = [volume.target.partition("work/")[2] for volume in call.cell.container.volumes]
    assert linked == ["data", "lib/weights", "tests/deep/sample"]


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("compose.yml", "services: {db: {image: postgres}}", 0),
        ("compose.yml", "services: {a: {build: {args: {SIX_PACKAGE: six}}}}", 2),
        ("docker-compose.test.yaml", "services: {a: {image: b}}", 2),
        ("harness.toml", 'compose = "docker-compose.test.yml"\nsuites.a.paths = "tests"', 2),
    ],
)
def test_the_default_cell_does_not_stand_in_for_a_lost_matrix(bare, name, text, status):
    bare.write("harness.toml", 'suites.unit.paths = ["tests"]')
    bare.write(name, text)
    assert bare.run(A).status == status


@pytest.mark.parametrize(
    ("venv", "service", "runtime"),
    [
        (False, "", "host"),
        (False, "{environment: {A: b}}", "host"),
        (False, "{build: {args: {A: b}}}", "auto"),
        (True, "{}", "venv"),
        (True, "{build: {args: {A: b}}}", "venv"),
        (True, "{build: cell}", "auto"),
        (True, "{build: absent}", "auto"),
        (True, "{image: python}", "auto"),
    ],
)
def test_auto_means_docker_only_for_cells_that_are_meant_for_it(bare, venv, service, runtime):
    config = bare.write("harness.toml", 'venv.install = "make"' if venv else "")
    bare.write("docker-compose.test.yml", f"services:\n  one: {service}\n")
    assert load_project(config, {}).runtime_for("auto") == runtime


@pytest.mark.parametrize(
    ("folder", "path"), [(".", "tests/new/test_c.py::test_c"), ("tests", "new")]
)
def test_a_path_to_bisect_that_only_the_bad_end_has(either, folder, path):
    (either.top.parent / "bin/git").symlink_to(shutil.which("git"))
    either.write(".gitignore", "harness-results")
    commits = []
    for value in "10":
        either.write("tests/value", value)
        commits.append(commit(either.top, value))
    code = """
        from pathlib import Path
        def test_c(): assert "1" in next(Path().rglob("value")).read_text()
    """
    either.write("tests/new/test_c.py", code)
    bad = commit(either.top, "Add the test")
    git(either.top, "checkout", commits[0])
    either.enter(folder)
    found = either.harness("bisect", "--commits", f"HEAD..{bad}", "--json", path)
    assert found.json["culprits"] == [commits[1]]
