"""The processes and threads that a test starts itself."""

import subprocess
import textwrap

import pytest
import uv
from support.fast_clock import with_fast_clock
from support.needs import need_python
from support.project import DATA

PLAIN = (DATA / "children/plain.py").read_text()
PYTORCH = (DATA / "children/pytorch.py").read_text()
CATEGORIES = {"raises": "user-code", "crashes": "crash", "hangs": "stall"}


def line_of(fault, code):
    (number,) = [n for n, line in enumerate(code.splitlines(), 1) if line.endswith(f"# {fault}")]
    return number


def blame_of(test):
    return test["cause"]["category"], test["cause"].get("rank"), test["runs"][0].get("line")


def notices_of(test):
    return [(one["message"], one.get("count", 1)) for one in test["runs"][0].get("notices", [])]


def find_python(version):
    need_python(version)
    command = [uv.find_uv_bin(), "python", "find", "--no-project", version]
    return subprocess.check_output(command, text=True).strip()


def add_suite(project, code, **keys):
    project.write("test_suite.py", code)
    project.add("suites", "suite", paths=["test_suite.py"], **keys)


@pytest.mark.quick
def test_a_childs_error_is_the_cause_only_of_a_failure_that_points_at_it(anywhere):
    # Below the test's own folder, the path of the fork server's socket would be too long.
    anywhere.environment["TMPDIR"] = "/tmp"
    add_suite(anywhere, PLAIN)
    run = anywhere.run("-k", "not hang")
    tests = run.tests

    errors = {name: test["cause"]["error"] for name, test in tests.items() if test.get("cause")}
    assert errors["test_called_process_error"] == "ValueError: 512 rows"
    assert errors["test_task_error"] == "ValueError: shard 4 is empty"
    assert errors["test_grandchild"] == "ZeroDivisionError: division by zero"
    assert errors["test_own_error_after_a_tolerated_grandchild"].startswith("IndexError")
    assert errors["test_unrelated_assertion"].startswith("AssertionError: assert 'other words'")
    assert errors["test_unrelated_program"].startswith("CalledProcessError")
    assert errors["test_failure_in_its_own_words"] == "KeyError: 'checked'"
    assert errors["test_shell_script[stops]"] == "ZeroDivisionError: division by zero"
    assert errors["test_shell_script[goes on]"].startswith("CalledProcessError")
    assert "Also: A child process (python -c) died of ZeroDivisionError" in run.stdout
    assert errors["test_python_that_is_not_watched[gone]"].startswith("IndexError")
    assert errors["test_python_that_is_not_watched[goes on]"].startswith("CalledProcessError")
    assert "IndexError" in str(notices_of(tests["test_python_that_is_not_watched[goes on]"]))
    assert errors["test_empty_queue_after_an_expected_failure"] == "Empty"
    assert errors["test_empty_queue_of_a_joined_worker"] == "ValueError: shard 9 is empty"
    assert errors["test_beside_an_earlier_tests_child"] == "KeyError: 'new'"
    assert notices_of(tests["test_beside_an_earlier_tests_child"]) == []
    (note,) = tests["test_after_a_leftover"]["notes"]
    assert note.endswith(": a worker of multiprocessing (hangs)")
    for method in ("fork", "spawn", "forkserver"):
        test = tests[f"test_exit_code[{method}]"]
        assert blame_of(test) == ("user-code", None, line_of("raises", PLAIN))
    for name in ("test_crash_behind_a_shell", "test_broken_pool"):
        assert blame_of(tests[name]) == ("crash", None, line_of("crashes", PLAIN))

    passed = {name: notices_of(test) for name, test in tests.items() if not test.get("cause")}
    assert passed == {
        "test_passes_with_dead_children": [
            ("A child process (raises) died of ValueError: shard 5 is empty", 3)
        ],
        "test_passes_with_a_dead_thread": [
            ("A thread (prefetch) died of ValueError: shard 6 is empty", 1)
        ],
        "test_passes_with_a_warning": [("FutureWarning: this is old", 1)],
        "test_passes_with_a_terminated_child": [],
        "test_passes_with_a_worker_left": [],
        "test_passes_with_a_dying_child": [
            ("A child process (dies_slowly) died of ValueError: shard 7 is empty", 1)
        ],
    }
    assert all(text in run.stdout for text in ("shard 5 is", "shard 6 is", "this is old"))


def test_an_error_that_a_commands_script_has_tolerated_is_only_quoted(project):
    project.write("bad.py", "raise ValueError('tolerated')")
    project.write("crash.py", "import ctypes; ctypes.string_at(0)")
    exits = "The process exited with code 1"
    scripts = {
        "python": ("python bad.py || true; python -c '{}[2]'", "KeyError: 2", "ValueError"),
        "exit": ("python bad.py || true; exit 1", exits, "ValueError"),
        "unwatched": ("python -S bad.py || true; exit 1", exits, "ValueError"),
        "crash": ("python crash.py || true; exit 1", exits, "Segmentation fault"),
        "again": ("python bad.py || true; python bad.py || exit 1", "ValueError: tolerated", ""),
    }
    for name, (script, _, _) in scripts.items():
        project.add("suites", name, command=["sh", "-c", script])
    jobs = project.run().jobs

    for name, (_, error, quoted) in scripts.items():
        (test,) = jobs[f"cell/{name}"]["tests"]
        assert test["cause"]["error"] == error, name
        assert [quoted in text for text, _ in notices_of(test)] == ([True] if quoted else []), name


def test_a_hang_is_blamed_on_the_child_that_holds_up_the_rest(project):
    add_suite(project, PLAIN, timeout=3)
    tests = project.run("-k", "hang").tests

    hangs = line_of("hangs", PLAIN)
    assert {name: blame_of(test) for name, test in tests.items()} == {
        "test_hang_of_a_worker": ("stall", 1, hangs),
        "test_hang_in_native_code": ("stall", 1, line_of("is native", PLAIN)),
        "test_hang_after_a_crash": ("crash", 1, line_of("crashes", PLAIN)),
        "test_hang_of_its_own": ("stall", None, hangs),
        "test_hang_until_its_own_timeout": ("stall", None, hangs),
        "test_hang_in_inline_code": ("stall", None, line_of("is inline", PLAIN)),
    }
    assert "(python -c) was at <string>:2" in tests["test_hang_in_inline_code"]["message"]
    assert "child" not in tests["test_hang_of_its_own"]["message"]
    assert "barrier.wait()" in tests["test_hang_of_a_worker"]["runs"][0]["details"]


@pytest.mark.parametrize("keys", [{}, {"workers": 1}], ids=["alone", "xdist"])
def test_a_child_does_what_it_would_do_under_plain_pytest(project, keys):
    keys = {**keys, "env": {"OTHER_PYTHONS": f"{find_python('3.8')}:{find_python('3.15')}"}}
    add_suite(project, (DATA / "children/unchanged.py").read_text(), **keys)
    run = project.run()

    assert set(run.verdicts.values()) == {"passed"}
    # Only the cell's .pth file reaches these.
    for how in ("no variables", "isolated"):
        test = run.tests[f"test_the_output_is_that_of_a_python_without_hooks[{how}-look]"]
        assert "died of KeyError: 'last'" in str(notices_of(test))


def test_the_ranks_of_an_mpirun_that_a_test_or_a_script_starts(project):
    train = """
        import ctypes; from sys import argv; from time import sleep
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            ctypes.string_at(0) if "crashes" in argv else 1 / 0 if "raises" in argv else sleep(99)
        MPI.COMM_WORLD.barrier()
    """
    project.write("train.py", train)
    start = """
        MPIRUN = "mpirun --allow-run-as-root --oversubscribe -n 2 python -m mpi4py train.py".split()
    """
    test = "def test_it(): subprocess.run([*MPIRUN, 'crashes'], check=True)"
    project.suite(textwrap.dedent(start) + test)
    project.script(textwrap.dedent(start) + "sys.exit(subprocess.call([*MPIRUN, 'raises']))")
    command = "mpirun --allow-run-as-root --oversubscribe -n 2 python train.py hangs"
    project.add("suites", "command", command=command, timeout=6)
    jobs = project.run().jobs

    assert blame_of(jobs["cell/suite"]["tests"][0]) == ("crash", 1, 5)
    assert blame_of(jobs["cell/script"]["tests"][0]) == ("user-code", 1, 5)
    assert blame_of(jobs["cell/command"]["tests"][0]) == ("stall", 1, 5)


def test_the_child_of_a_forked_test(project):
    project.cell("cell", {"REQUIREMENTS": "pytest==7.4.4 pytest-forked==1.6.0"})
    code = "def test_it(): subprocess.run([sys.executable, '-c', '1 / 0'], check=True)"
    project.suite(code, pytest_args="--forked")
    (test,) = project.run().tests.values()
    assert test["cause"]["error"] == "ZeroDivisionError: division by zero"


def test_each_fault_of_pytorchs_rank_1_is_blamed_on_it(project):
    project.with_pytorch({"REQUIREMENTS": "pytest==7.4.4 torch==2.13.0 numpy==2.2.6"})
    # PyTorch's test classes import this package, and use it only in PyTorch's own tests.
    project.write("expecttest.py", "from unittest import TestCase")
    project.write("test_suite.py", PYTORCH)
    project.write("test_case.py", (DATA / "children/pytorch_case.py").read_text())
    keys = with_fast_clock(project)
    keys["env"]["GLOO_SOCKET_IFNAME"] = "lo"
    project.add("suites", "suite", paths=["test_suite.py", "test_case.py"], **keys)
    tests = project.run().tests

    expected = {"test_loader": ("crash", None, line_of("loads", PYTORCH))}
    expected["test_torchrun"] = ("user-code", 1, line_of("raises", PYTORCH))
    for fault, category in CATEGORIES.items():
        for name in (f"test_spawn[{fault}]", f"test_pool[{fault}]", f"test_{fault}"):
            expected[name] = (category, 1, line_of(fault, PYTORCH))
    assert {name: blame_of(test) for name, test in tests.items()} == expected
