"""The agent works from Python 3.8 with pytest 6.2 to the newest of both."""

import pytest
from support.needs import need_python
from support.project import MPI

STACKS = {
    "oldest": ("3.8", "pytest==6.2.5 pytest-xdist==2.5.0 pytest-cov==2.12.1 coverage==6.5.0"),
    "newest": ("3.15", "pytest==9.2.0 pytest-xdist==3.9.0 pytest-cov==7.1.0"),
}
FAULTS = """
    mine = globals().get("rank", 1) == 1
    def test_passes(): pass
    def test_skips(): pytest.skip("why")
    @pytest.mark.xfail
    def test_xfails(): assert 0
    class Case(unittest.TestCase):
        def tearDown(self):
            if "blocked" in self.id() and mine:
                time.sleep(9999)
        def test_subtest(self):
            for n in range(3):
                with self.subTest(n=n):
                    self.assertFalse(mine and n == 1, "second subtest")
        def test_teardown_blocked(self):
            self.assertFalse(mine, "before teardown")
    def test_hangs():
        if mine: ctypes.PyDLL(None).sleep(9999)
    def test_crashes():
        if mine: ctypes.string_at(0)
    def test_last(): pass
"""


@pytest.fixture(params=STACKS)
def stack(request, project):
    python, tools = STACKS[request.param]
    need_python(python)
    project.cell("cell", {"PYTHON_VERSION": python, "REQUIREMENTS": f"{tools} {MPI}"})
    return python


@pytest.mark.parametrize("keys", [{"ranks": 2}, {"workers": 2}], ids=["mpi", "xdist"])
def test_every_kind_of_fault(project, stack, keys):
    project.suite(FAULTS, timeout=2, grace=1, **keys)
    run = project.run()

    assert run.job["loaded"]["facts"]["python"].startswith(f"{stack}.")
    failures = {
        "test_subtest": "second subtest",
        "test_teardown_blocked": "before teardown",
        "test_hangs": "sleep(9999)",
        "test_crashes": "SIGSEGV",
    }
    assert run.verdicts == {
        **dict.fromkeys(["test_passes", "test_last"], "passed"),
        **dict.fromkeys(["test_skips", "test_xfails"], "skipped"),
        **dict.fromkeys(failures, "failed"),
    }
    for name, words in failures.items():
        assert words in run.tests[name]["message"]
        assert run.tests[name]["cause"]["rank"] == (1 if "ranks" in keys else None)


def test_a_script(project, stack):
    project.script("assert rank == 0, 'not root'\ncomm.barrier()", ranks=2, grace=1)
    assert project.run().tests["script"]["message"] == "rank 1: AssertionError: not root"


def test_the_hooks_on_collectives_leave_no_frame_in_a_traceback(project, stack):
    code = """
        import traceback
        def test_refused():
            with pytest.raises(TypeError) as raised: comm.Bcast("no buffer")
            for frame in traceback.extract_tb(raised.tb):
                assert "harness_agent" not in frame.filename
        def test_root(): comm.bcast(1, root=rank)
    """
    project.suite(code, ranks=2, verify=["collectives"])
    assert project.run().verdicts == {"test_refused": "passed", "test_root": "failed"}


@pytest.mark.parametrize("is_package", [False, True])
def test_ranks_honour_every_way_to_ignore_a_file(project, stack, is_package):
    for name in ("test_conftest", "test_option", "test_ini", "old/test_folder", "deep/test_glob"):
        project.write(f"t/{name}.py", "raise SystemExit('ignored')")
    for name in ("test_a", "deep/test_b"):
        code = "import sys\nassert not hasattr(sys, 'seen')\nsys.seen = 1\n"
        project.write(f"t/{name}.py", f"{code}def {name[-6:]}(shared): pass")
    for folder in ("t", "t/deep") if is_package else ():
        project.write(f"{folder}/__init__.py", "")
    conftest = """
        import pytest
        collect_ignore, collect_ignore_glob = ["test_conftest.py"], ["*_glob.py"]
        @pytest.fixture(scope="package")
        def shared(): pass
    """
    project.write("t/conftest.py", conftest)
    project.write("pytest.ini", "[pytest]\naddopts = --ignore=t/test_ini.py\nnorecursedirs = old")
    project.add("suites", "suite", paths=["t"], ranks=2, pytest_args="--ignore=t/test_option.py")
    assert project.run().verdicts == {"test_a": "passed", "test_b": "passed"}


def test_coverage_artifacts_markers_and_the_debugger(project, stack):
    project.write("app/library.py", "def role(rank):\n    if rank:\n        return 1\n    return 0")
    code = """
        import library
        @pytest.mark.parallel([1, 3])
        def test_covers(): library.role(rank)
        def test_stops():
            open(f"out-{rank}", "w").close()
            if rank:
                breakpoint()
            comm.barrier()
        def test_fails(): assert not rank
    """
    floor = "--cov=. --cov-branch --cov-fail-under=100"
    project.suite(code, ranks=2, cwd="app", artifacts="out-*", pytest_args=floor)
    with project.write("../typed", "p rank + 100\nc\np rank + 200\nc\n").open() as typed:
        run = project.run("--pdb", stdin=typed)
    assert "[1] 101" in run.stdout
    assert "[1] 201" in run.stdout
    assert [name for name, verdict in run.verdicts.items() if verdict != "passed"] == ["test_fails"]
    assert (len(run.verdicts), run.job["coverage"]["percent"]) == (4, 100)
    assert [artifact["name"] for artifact in run.job["artifacts"]] == ["out-0", "out-1"]
