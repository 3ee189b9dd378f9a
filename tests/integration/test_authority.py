"""pytest is the authority: we add reasons to be red, and take none away."""

import pytest
from support.places import in_venv_and_once_in_docker
from support.project import MPI, PLUGINS

MODES = {"alone": {}, "mpi": {"ranks": 2}, "xdist": {"workers": 2}}
HALF_COVERED = "def a():\n    return 1\ndef b():\n    x = 1\n    y = 2\n    return x + y"
FAILS_ONCE = """
    import library
    def test_a(): library.a(), library.b()
    def test_b():
        is_first_time = not os.path.exists(os.environ["FLAG"])
        open(os.environ["FLAG"], "w").close()
        assert not is_first_time
"""


@pytest.fixture
def project(project):
    project.cell("cell", {"REQUIREMENTS": f"{PLUGINS} {MPI}"})
    return project


@pytest.fixture(params=MODES)
def keys(request):
    return MODES[request.param]


def with_floor(project, percent):
    project.write("library.py", HALF_COVERED)
    project.write("pytest.ini", f"[pytest]\naddopts = --cov=library --cov-fail-under={percent}")


def test_a_coverage_floor_is_red_and_quoted_even_beside_a_known_failure(project, keys):
    with_floor(project, 90)
    code = "import library\ndef test_a(): assert globals().get('rank') == 0, 'old'"
    project.suite(code, **keys)
    project.expect(test="*::test_a", message="old")
    run = project.run()
    assert (run.status, run.verdicts) == (1, {"test_a": "known", "(coverage)": "error"})
    assert "less than fail-under=90" in run.stdout


@pytest.mark.parametrize("paths", [["t"], ["t/test_a.py", "t/test_b.py"]])
def test_a_floor_under_ranks_is_about_all_files_together(project, paths):
    with_floor(project, 100)
    for name in "ab":
        project.write(f"t/test_{name}.py", f"import library\ndef test_{name}(): library.{name}()")
    project.add("suites", "suite", paths=paths, ranks=1)
    run = project.run()
    assert (run.status, run.verdicts) == (0, {"test_a": "passed", "test_b": "passed"})


def test_a_retry_is_not_held_to_the_floor_that_all_tests_met(project):
    with_floor(project, 100)
    project.suite(FAILS_ONCE, retries=1, env={"FLAG": str(project.root / "flag")})
    assert project.run().verdicts == {"test_a": "passed", "test_b": "flaky"}


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_sessionfinish(session):\n    print('ERROR: leaks')\n    session.exitstatus = 1",
        "def pytest_terminal_summary(terminalreporter):\n"
        "    terminalreporter.write_line('ERROR: leaks')\n"
        "    terminalreporter._session.exitstatus = 1",
        "def pytest_sessionfinish():\n    import pytest\n    pytest.exit('leaks', 7)",
        "def pytest_runtest_logfinish():\n    SESSION.shouldfail = 'leaks'\n"
        "def pytest_sessionstart(session):\n    globals()['SESSION'] = session",
    ],
    ids=["status", "summary", "exit", "shouldfail"],
)
def test_a_plugin_that_fails_the_run_is_not_hidden_by_a_known_failure(project, hook):
    project.write("conftest.py", hook)
    project.suite("def test_a(): assert 0, 'old'")
    project.expect(test="*::test_a", message="old")
    run = project.run()
    assert (run.status, run.verdicts) == (1, {"test_a": "known", "(exit)": "failed"})
    assert "leaks" in run.tests["(exit)"]["message"]


def test_two_items_with_one_id_each_have_a_result_through_a_relaunch(project, keys):
    conftest = """
        import pytest
        def pytest_pycollect_makeitem(collector, name, obj):
            if name.startswith("test_"):
                return pytest.Function.from_parent(collector, name="same", callobj=obj)
    """
    project.write("conftest.py", conftest)
    project.suite("def test_a(): os.abort()\ndef test_b(): pass\ndef test_c(): assert 0", **keys)
    assert project.run().verdicts == {"same": "failed", "same #2": "passed", "same #3": "failed"}


def test_an_exit_at_import_fails_that_file_and_the_others_run(project, keys):
    project.write("t/test_a.py", "import sys\nsys.exit(0)")
    project.write("t/test_b.py", "def test_b(): pass")
    project.add("suites", "suite", paths=["t"], **keys)
    run = project.run()
    assert run.verdicts == {"t/test_a.py": "error", "test_b": "passed"}
    assert "SystemExit: 0" in run.tests["t/test_a.py"]["message"]


def test_under_ranks_a_folder_that_kills_its_importer_costs_no_other_file(project):
    for name in ("t/a/test_a", "t/b/test_b", "t/test_c"):
        project.write(f"{name}.py", f"def {name[-6:]}(): pass")
    project.write("t/b/conftest.py", "import os\nos.abort()")
    project.write("t/test_0.py", "import os\nos.abort()")
    project.add("suites", "suite", paths=["t"], ranks=2, max_relaunches=0)
    assert project.run().verdicts == {
        **dict.fromkeys(["t/b", "t/test_0.py"], "failed"),
        **dict.fromkeys(["test_a", "test_c"], "passed"),
    }


def test_files_that_were_never_collected_are_red_though_every_crash_is_known(project):
    for name in "ab":
        project.write(f"t/test_{name}.py", "import os\nos.abort()")
    project.add("suites", "suite", paths=["t"], max_relaunches=0)
    project.expect(message="SIGABRT")
    assert project.run().verdicts == {"t/test_a.py": "known", "(start-up)": "error"}


@in_venv_and_once_in_docker("keys", MODES, docker="xdist")
def test_a_unix_socket_fits_in_the_temporary_folders(anywhere, keys):
    # The test's own TMPDIR is as long as any that the harness could choose.
    anywhere.environment["TMPDIR"] = "/tmp"
    code = """
        import socket, tempfile
        def test_with_a_name_of_thirty_letters(tmp_path):
            assert len(tempfile.gettempdir()) < 16
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(str(tmp_path / ("s" * 36)))
    """
    anywhere.cell("cell")
    anywhere.suite(code, **keys)
    assert anywhere.run().status == 0


def test_a_suites_own_tmpdir_is_used_and_nothing_in_it_is_lost(project, tmp_path):
    kept = tmp_path / "large/pytest-0/kept"
    kept.parent.mkdir(parents=True)
    kept.touch()
    code = f"""
        import tempfile
        def test_it(tmp_path):
            assert tempfile.gettempdir() == "{tmp_path}/large"
            assert str(tmp_path).startswith(tempfile.gettempdir())
    """
    project.suite(code, env={"TMPDIR": f"{tmp_path}/large"})
    assert project.run().verdicts == {"test_it": "passed"}
    assert kept.exists()


def test_a_test_that_only_rank_zero_runs_costs_no_state(project):
    code = """
        state = []
        def test_1(): state.append(1)
        @pytest.mark.skipif(rank != 0, reason="root only")
        def test_2(): pass
        def test_3(): assert state == [1]
    """
    project.suite(code, ranks=2)
    assert set(project.run().verdicts.values()) == {"passed"}


def test_subtests_obey_skips_and_expectations(project):
    code = """
        class Case(unittest.TestCase):
            def test_skips(self):
                with self.subTest("gpu"):
                    self.skipTest("no GPU")
            def test_old(self):
                for name in "ab":
                    with self.subTest(name):
                        self.fail("old bug")
            def test_old_and_new(self):
                for message in ("old bug", "new bug"):
                    with self.subTest(message):
                        self.fail(message)
        def test_old_by_fixture(subtests):
            with subtests.test():
                assert 0, "old bug"
    """
    project.suite(code, skips=[])
    project.expect(test="*::test_old*", message="old bug")
    run = project.run()
    assert run.verdicts == {
        **dict.fromkeys(["test_skips", "test_old_and_new"], "failed"),
        **dict.fromkeys(["test_old", "test_old_by_fixture"], "known"),
    }
    assert run.tests["test_old_and_new"]["message"].startswith("AssertionError: new bug")


def test_a_hang_after_a_known_failure_on_every_rank_is_red(project):
    code = """
        @pytest.fixture
        def thing():
            yield
            time.sleep(9999)
        def test_a(thing): assert 0, "old"
    """
    project.suite(code, ranks=2, grace=1)
    project.expect(test="*::test_a", message="old")
    test = project.run().tests["test_a"]
    assert (test["verdict"], test["cause"]["category"]) == ("failed", "stall")


SPAWN = "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
ALONE = 'unset $(env | grep -oE "^(PMIX|OMPI_MCA_(ess|orte))[^=]*"); exec "$@"'


@pytest.mark.parametrize("is_script", [False, True])
def test_ranks_that_are_each_alone_are_an_environment_fault(project, is_script):
    project.write("alone.sh", ALONE)
    keys = {"ranks": 2, "wrapper": "sh alone.sh", "env": {"OMPI_MCA_ess_singleton_isolated": "1"}}
    if is_script:
        project.script("assert comm.allreduce(1) == comm.size\nMPI.Finalize()", **keys)
    else:
        project.suite("def test_a(): assert comm.allreduce(1) == comm.size", **keys)
    run = project.run()
    assert (run.status, "passed" in run.verdicts.values()) == (1, False)
    assert "put ranks 0, 1 in a world of 1" in run.tests["(environment)"]["message"]


@pytest.mark.parametrize(("wrapper", "status"), [("sh alone.sh", 1), ("env", 0)])
def test_a_script_that_leaves_the_work_to_a_child_is_held_to_the_world(project, wrapper, status):
    project.write("alone.sh", ALONE)
    project.write("spawn.py", SPAWN)
    keys = {"ranks": 2, "wrapper": wrapper, "env": {"OMPI_MCA_ess_singleton_isolated": "1"}}
    project.script("", command="python spawn.py script.py", **keys)
    run = project.run()
    assert (run.status, "put ranks 0, 1 in a world of 1" in run.stdout) == (status, bool(status))


def test_a_rank_in_the_right_world_may_have_a_helper_that_is_alone(project):
    project.write("alone.sh", ALONE)
    code = "subprocess.check_call(['sh', 'alone.sh', 'python', '-c', 'from mpi4py import MPI'])"
    project.script(code, ranks=2, env={"OMPI_MCA_ess_singleton_isolated": "1"})
    assert project.run().verdicts == {"script": "passed"}


def test_under_ranks_an_option_from_one_path_s_conftest_serves_all_paths(project):
    project.write("a/conftest.py", "def pytest_addoption(parser): parser.addoption('--size')")
    for name in "ab":
        test = f"def test_{name}(pytestconfig): assert pytestconfig.getoption('size') == '3'"
        project.write(f"{name}/test_{name}.py", test)
    project.add("suites", "suite", paths=["a", "b"], ranks=2, pytest_args="--size=3")
    assert project.run().verdicts == {"test_a": "passed", "test_b": "passed"}


@pytest.mark.parametrize(
    ("wrapper", "command", "verdict"),
    [
        ("true", "python script.py", "failed"),
        ("python -c pass", "python script.py", "failed"),
        ("true", "script.py", "failed"),
        ("python -c pass", "script.py", "failed"),
        ("python -m py_compile", "script.py", "failed"),
        ("python -u", "script.py", "passed"),
        ("python spawn.py", "script.py", "passed"),
        ("python -m coverage run -p", "script.py", "passed"),
        ("true", "sh -c true", "failed"),
        (["sh", "-c", '[ $OMPI_COMM_WORLD_RANK = 1 ] || exec "$@"', "sh"], "true", "failed"),
        ("env A=1", "sh -c true", "passed"),
        ("python -m mpi4py", "script.py", "passed"),
        ("sh -e", "script.sh", "passed"),
    ],
)
def test_a_wrapper_has_to_start_its_script(project, wrapper, command, verdict):
    project.write("script.sh", "true")
    project.write("spawn.py", SPAWN)
    project.script("", ranks=2, wrapper=wrapper, command=command)
    test = project.run().tests["script"]
    assert test["verdict"] == verdict
    assert ("without starting the script" in test["message"]) == (verdict == "failed")


@pytest.mark.parametrize(
    ("wrapper", "command", "code", "words"),
    [
        ('"$@" 2>&1 | cat', "python script.py", "raise KeyError('real')", "KeyError: 'real'"),
        ('"$@"; echo done', "python script.py", "os._exit(3)", "exited with code 3"),
        ('"$@" | cat', "python script.py", "ctypes.string_at(0)", "died of SIGSEGV"),
        ('exec "$@"', "python script.py", "ctypes.string_at(0)", "died of SIGSEGV"),
        ('"$@" | cat', "sh -c 'exit 4'", "", "exited with code 4"),
        ('python "$@" | cat', "script.py", "raise KeyError('real')", "KeyError: 'real'"),
        ('python -c "import absent"; exec "$@"', "python script.py", "1 / 0", "ZeroDivisionError"),
        ('python -c "import absent"; "$@" | cat', "python script.py", "", None),
    ],
)
def test_the_verdict_is_the_script_s_whatever_its_wrapper_does(
    project, wrapper, command, code, words
):
    project.write("wrapper.sh", wrapper)
    project.script(code, wrapper="sh wrapper.sh", command=command)
    test = project.run().tests["script"]
    assert test["verdict"] == ("failed" if words else "passed")
    assert words in test["message"] if words else not test["message"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", "[tool.pytest.ini_options]\nfilterwarnings = ['error']"),
        ("setup.cfg", "[tool:pytest]\nfilterwarnings = error"),
        ("t/conftest.py", "def pytest_runtest_setup(): assert False"),
    ],
)
def test_files_brings_what_pytest_reads_unless_it_is_excluded(project, name, text):
    project.write(name, text)
    project.write("t/unit/test_a.py", "import warnings\ndef test_a(): warnings.warn('old')")
    project.add("suites", "suite", paths=["t/unit"], files=[])
    assert project.run().status == 1
    project.add("suites", "suite", paths=["t/unit"], files=[], exclude=[name])
    assert project.run().status == 0


@pytest.mark.parametrize(
    ("handling", "verdict"),
    [
        ("except SystemExit: pass", "passed"),
        ("except SystemExit: raise SystemExit(0)", "passed"),
        ("except SystemExit: raise", "failed"),
        ("finally: pass", "failed"),
    ],
)
def test_a_system_exit_counts_only_if_nothing_catches_it(project, handling, verdict):
    code = (
        f"def main():\n    try: sys.exit(2)\n    {handling}\nif rank: main()\nelse: time.sleep(3)"
    )
    project.script(code, ranks=2, grace=1)
    test = project.run().tests["script"]
    assert (test["verdict"], "SystemExit: 2" in test["message"]) == (verdict, verdict == "failed")


@pytest.mark.parametrize(
    ("folder", "install"),
    [
        ("mine", "cp -r $FROM $SITE"),
        ("src/mine", "cp -r $FROM $SITE"),
        ("src/mine", "python -m zipfile -c $SITE/mine.egg $FROM; echo mine.egg >$SITE/mine.pth"),
    ],
    ids=["flat", "src", "zipped"],
)
def test_an_installed_copy_of_the_project_that_differs_is_red_and_says_how(
    project, folder, install
):
    site = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    script = f"set -e\nuv pip install -q pytest==7.4.4\nFROM={project.root}/{folder} SITE={site}"
    project.write("cell/install.sh", f"#!/bin/sh\n{script}\n{install}")
    project.write(f"{folder}/__init__.py", "ANSWER = 42")
    project.suite("import mine\ndef test_a(): assert mine.ANSWER == 42")
    assert project.run().status == 0
    project.write(f"{folder}/__init__.py", "ANSWER = 41")
    run = project.run()
    assert f"differs from {folder}/__init__.py" in run.tests["(environment)"]["message"]
    assert (run.status, "--package" in run.stdout) == (1, True)
