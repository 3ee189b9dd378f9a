"""Green means it ran: empty jobs, skips, retries and known failures."""

import pytest

FLAKY = """
    def test_steady(): pass
    def test_flaky():
        flag = os.environ["FLAG"]
        is_first_time = not os.path.exists(flag)
        comm.barrier()
        open(flag, "w").close()
        assert not (is_first_time and rank == 1), "first time"
"""


@pytest.mark.parametrize("keys", [{}, {"ranks": 2}, {"workers": 2}], ids=["alone", "mpi", "xdist"])
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def helper(): pass", "No tests were collected"),
        ("def test_a(): pytest.skip('no GPU')", "All tests were skipped: no GPU (1)"),
        ("pytest.importorskip('absent')\ndef test_a(): pass", "could not import 'absent'"),
    ],
    ids=["none", "skipped", "file-skipped"],
)
def test_a_job_that_ran_nothing_is_red(project, keys, code, words):
    project.suite(code, **keys)
    run = project.run()
    assert run.status == 1
    assert words in run.tests["(no tests)"]["message"]
    assert run.junit.get("errors") == "1"


def test_a_path_that_matches_nothing_is_red_beside_the_tests_that_ran(project):
    project.suite("def test_a(): pass", paths=["test_suite.py", "gone/*.py"])
    run = project.run()
    assert run.verdicts == {"(no tests)": "error", "test_a": "passed"}
    assert "gone/*.py" in run.tests["(no tests)"]["message"]


def test_options_in_pytest_ini_cannot_make_a_job_green_without_running(project):
    project.suite("def test_a(): assert 0")
    project.write("pytest.ini", "[pytest]\naddopts = --collect-only")
    assert project.run().verdicts == {"test_a": "error"}


@pytest.mark.quick
def test_a_pass_on_retry_is_flaky_and_keeps_its_runs(project):
    project.suite(FLAKY, ranks=2, retries=2, env={"FLAG": str(project.root / "flag")})
    run = project.run()
    assert (run.status, run.verdicts) == (0, {"test_steady": "passed", "test_flaky": "flaky"})
    runs = [(r["attempt"], r["rank"], r["outcome"]) for r in run.tests["test_flaky"]["runs"]]
    # Attempt 2 ran it alone, which proves nothing.
    assert runs == [(1, 1, "failed"), (1, 0, "passed"), (3, 0, "passed"), (3, 1, "passed")]
    assert len(run.tests["test_steady"]["runs"]) == 2
    assert "Flaky" in run.stdout
    assert run.junit.get("failures") == "0"
    assert "first time" in run.junit.find(".//flakyFailure").get("message")


def test_retries_end_and_skip_what_cannot_help(project):
    project.suite(
        """
        def test_broken(): assert 0
        def test_mismatch(): raise ImportError("ops.so: undefined symbol: _ZN4absl")
        def test_known(): raise ValueError("declared")
        """,
        retries=2,
    )
    project.expect(test="*::test_known", message="declared")
    runs = {name: len(test["runs"]) for name, test in project.run().tests.items()}
    assert runs == {"test_broken": 3, "test_mismatch": 1, "test_known": 1}


@pytest.mark.quick
def test_failed_reruns_only_the_last_failures(project):
    project.suite("def test_a(): pass", name="green")
    code = "@pytest.mark.parametrize('n', ['a b', 'x::y'])\ndef test_a(n): assert n == {!r}"
    project.suite(code.format("a b"), ranks=2)
    assert project.run().status == 1
    project.suite(code.replace("n == {!r}", "n"), ranks=2)
    rerun = project.run("--failed")
    assert rerun.status == 0
    assert [test["id"] for test in rerun.job["tests"]] == ["test_suite.py::test_a[x::y]"]
    assert "Nothing failed" in project.run("--failed").stdout


def test_expectations_are_strict(project):
    project.suite(
        """
        def test_known(): raise ValueError("old fault")
        def test_other_message(): raise ValueError("new fault")
        def test_fixed(): pass
        def test_new_on_one_rank(): raise ValueError("new fault" if rank else "old fault")
        """,
        ranks=2,
    )
    project.expect(cell="c*", test="test_suite.py::*", message="old fault")
    run = project.run()
    assert run.status == 1
    assert list(run.verdicts.values()) == ["known", "failed", "failed", "failed"]
    assert "but with 'old fault'" in run.tests["test_other_message"]["message"]
    assert "Passed, but is expected to fail" in run.tests["test_fixed"]["message"]


def test_known_failures_are_shown_and_exit_zero(project):
    project.suite("def test_a(): os.abort()\ndef test_b(): pass")
    project.expect(test="*::test_a", message=["SIGSEGV", "SIGABRT"], reason="<why>")
    run = project.run()
    assert (run.status, run.job["status"]) == (0, "known")
    assert "<why>" in run.stdout
    assert run.junit.find(".//skipped").get("message") == "Known failure: <why>"


@pytest.mark.parametrize(
    ("ending", "status"), [("echo 'no OK'; exit 1", 0), ("echo other; exit 1", 1), ("", 1)]
)
def test_an_expectation_can_cover_a_build(project, ending, status):
    project.write("cell/install.sh", f"#!/bin/sh\n{ending}\n")
    project.script("", command="true")
    project.expect(build=True, message="no OK")
    assert project.run().status == status
    assert project.harness("build").status == status


def test_failures_with_one_cause_are_grouped_across_tests_and_cells(project):
    project.cell("second")
    project.suite(
        """
        def test_a():
            print("E dnn.cc:417] Loaded runtime CuDNN library: 8.4.1 but source was")
            raise RuntimeError("DNN library is not found.")
        def test_b():
            raise RuntimeError("DNN library is not found.")
        def test_c():
            raise KeyError("unrelated")
        """
    )
    run = project.run()
    headings = [line for line in run.stdout.splitlines() if line.startswith("[")]
    assert headings == [
        "[cudnn] Loaded runtime CuDNN library: 8.4.1 but source was",
        "[user-code] KeyError: 'unrelated'",
    ]


def test_an_xfail_on_one_rank_is_no_pass(project):
    project.suite("@pytest.mark.xfail\ndef test_a(): assert rank == 0\ndef test_b(): pass", ranks=2)
    assert project.run().verdicts == {"test_a": "skipped", "test_b": "passed"}


def test_a_cause_deep_in_a_message_is_brought_to_its_first_line(project):
    project.suite("def test_a(): raise TypeError('in user code:\\n\\n    KeyError: deep')")
    assert project.run().junit.find(".//failure").get("message").endswith("[KeyError: deep]")


def test_failed_holds_a_job_to_its_rules_if_it_reruns_every_test(project):
    project.suite("import absent\ndef test_a(): pass", must_print="done")
    project.run()
    project.suite("def test_a(): pass", must_print="done")
    assert project.run("--failed").verdicts == {"test_a": "passed", "(output)": "error"}


def test_a_line_that_a_selection_left_unprinted_blames_the_selection(project):
    project.suite("def test_a(): print('done')\ndef test_b(): pass", must_print="done")
    run = project.run("-k", "test_b")
    assert (run.status, "The selection may have left out" in run.stdout) == (1, True)
