"""A process dies in the middle of a test."""

import pytest
from support.places import in_venv_and_once_in_docker

DEATHS = {
    "segfault": ("ctypes.string_at(0)", "died of SIGSEGV"),
    "abort": ("os.abort()", "died of SIGABRT"),
    "exit-3": ("os._exit(3)", "exited with code 3"),
    "exit-0": ("os._exit(0)", "exited with code 0"),
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", "died of SIGKILL"),
}
WORKER_DEATHS = {kind: DEATHS[kind] for kind in ("segfault", "exit-0")}
AROUND = {"test_before": "passed", "test_dies": "failed", "test_after": "passed"}


def dies_on_rank_one(death):
    return f"""
        def test_before(): comm.barrier()
        def test_dies():
            if rank == 1:
                {death}
            comm.barrier()
        def test_after(): comm.barrier()
    """


@in_venv_and_once_in_docker("ending", DEATHS, docker="kill")
def test_the_rank_that_died_is_named(anywhere, ending):
    death, words = ending
    anywhere.suite(dies_on_rank_one(death), ranks=3)
    run = anywhere.run()

    assert run.verdicts == AROUND
    test = run.tests["test_dies"]
    assert test["message"].startswith(f"rank 1 {words}")
    assert (test["cause"]["rank"], test["cause"]["category"]) == (1, "crash")
    assert [rank_run["outcome"] for rank_run in test["runs"]] == ["failed", "stopped", "stopped"]
    assert run.tests["test_after"]["relaunched"]
    assert "memory" not in run.stdout


def test_mpi_abort_names_the_rank_that_called_it(project):
    project.suite(dies_on_rank_one("comm.Abort(7)"), ranks=2)
    run = project.run()
    assert run.verdicts == AROUND
    assert run.tests["test_dies"]["cause"]["rank"] == 1
    assert "code 7, through a call of MPI_Abort" in run.tests["test_dies"]["message"]


@pytest.mark.quick
def test_a_segfault_shows_the_python_stack(project):
    project.suite(dies_on_rank_one("ctypes.string_at(0)"), ranks=2)
    assert "in test_dies" in project.run().tests["test_dies"]["runs"][0]["details"]


def test_the_line_before_an_abort_is_the_cause(project):
    line = "Could not load library libcudnn_ops_infer.so.8. Error: no such file"
    project.suite(dies_on_rank_one(f"print({line!r}); os.abort()"), ranks=2)
    cause = project.run().tests["test_dies"]["cause"]
    assert (cause["category"], cause["error"]) == ("cudnn", line)


def test_an_out_of_memory_kill_is_called_that(in_docker):
    in_docker.cell("cell", mem_limit="300m")
    in_docker.suite(dies_on_rank_one("hoard = [b'x' * (1 << 24) for _ in range(400)]"), ranks=2)
    run = in_docker.run()
    assert run.verdicts == AROUND
    cause = run.tests["test_dies"]["cause"]
    assert (cause["category"], cause["rank"]) == ("out-of-memory", 1)


@pytest.mark.quick
def test_a_bad_exit_after_a_clean_report_is_red(project):
    code = "import atexit\ndef test_a():\n    if rank: atexit.register(os._exit, 5)"
    project.suite(code, ranks=2)
    run = project.run()
    assert (run.status, run.verdicts) == (1, {"test_a": "passed", "(exit)": "failed"})
    assert run.tests["(exit)"]["message"].startswith("rank 1 exited with code 5")


def test_a_plugin_that_fails_the_session_is_red(project):
    project.suite("def test_a(): pass")
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 1")
    assert project.run().verdicts == {"test_a": "passed", "(exit)": "failed"}


@pytest.mark.parametrize("keys", [{}, {"ranks": 2}, {"workers": 2}], ids=["alone", "mpi", "xdist"])
def test_pytest_exit_with_status_zero_is_not_green(project, keys):
    project.suite("def test_a(): pytest.exit('bye', 0)\ndef test_b(): pass", **keys)
    verdicts = project.run().verdicts
    assert (verdicts["test_a"], verdicts["test_b"]) == ("failed", "passed")


@pytest.mark.quick
@in_venv_and_once_in_docker("ending", WORKER_DEATHS, docker="segfault")
def test_a_dead_xdist_worker_is_reported_with_its_signal(anywhere, ending):
    death, words = ending
    code = f"def test_before(): pass\ndef test_dies(): {death}\ndef test_after(): pass"
    anywhere.suite(code, workers=2)
    run = anywhere.run()
    assert run.verdicts == AROUND
    assert run.tests["test_dies"]["message"].startswith(f"The xdist worker {words}")


@pytest.mark.parametrize("options", ["", "--dist loadfile"])
def test_more_crashes_than_xdist_would_bear(project, options):
    code = "@pytest.mark.parametrize('n', range(20))\ndef test_a(n):\n    if n % 2: os._exit(9)"
    project.suite(code, workers=2, pytest_args=options)
    run = project.run()
    passed = {f"test_a[{n}]": "passed" for n in range(0, 20, 2)}
    failed = {f"test_a[{n}]": "failed" for n in range(1, 20, 2)}
    assert run.verdicts == passed | failed
    assert all(len(test["runs"]) == 1 for test in run.job["tests"])


@pytest.mark.parametrize("then", ["pass", "time.sleep(9999)"], ids=["returns", "goes-on"])
def test_a_killed_xdist_controller_is_the_only_cause_and_the_rest_go_on(project, then):
    project.write("conftest.py", "import os\nos.environ.setdefault('CONTROLLER', str(os.getpid()))")
    project.suite(
        f"""
        def test_before(): pass
        def test_running():
            os.kill(int(os.environ["CONTROLLER"]), signal.SIGKILL)
            while os.path.exists(f"/proc/{{os.environ['CONTROLLER']}}"):
                time.sleep(0.01)
            {then}
        def test_after(): pass
        """,
        workers=1,
    )
    run = project.run()
    assert run.verdicts == {
        **dict.fromkeys(["test_before", "test_after"], "passed"),
        **dict.fromkeys(["test_running", "(exit)"], "failed"),
    }
    assert [line for line in run.stdout.splitlines() if line.startswith("[")] == [
        "[crash] The xdist controller died of SIGKILL (signal 9)"
    ]


def test_a_crash_on_import_costs_only_its_file(project):
    project.write("t/test_a.py", "import ctypes\nctypes.string_at(0)")
    project.write("t/test_b.py", "def test_b(): pass")
    project.add("suites", "suite", paths=["t"], workers=2)
    assert project.run().verdicts == {"t/test_a.py": "failed", "test_b": "passed"}


@pytest.mark.parametrize(
    ("requirements", "keys", "words"),
    [
        ("pytest==7.4.4", {"ranks": 2}, "mpirun: command not found"),
        ("pytest==7.4.4", {"workers": 2}, "No module named 'xdist'"),
        ("pytest==7.4.4", {"wrapper": "no-such-tool"}, "no-such-tool: command not found"),
        ("iniconfig", {}, "No module named 'pytest'"),
    ],
)
def test_a_cell_that_lacks_a_tool_says_which(project, requirements, keys, words):
    project.cell("cell", {"REQUIREMENTS": requirements})
    project.environment["PATH"] = "/usr/bin:/bin"
    project.suite("def test_a(): pass", **keys)
    run = project.run()
    assert run.status == 1
    assert words in run.job["tests"][0]["message"]
