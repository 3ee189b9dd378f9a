"""Commands that run unittest, or write JUnit files. tests/unit/test_runners.py has the rules."""

import pytest
from support.needs import need_python

EVERY_OUTCOME = """
    import io, os, time, unittest

    class Plain(unittest.TestCase):
        def test_passes(self): pass
        def test_fails(self): self.assertEqual(1, 2)
        @unittest.skip("why")
        def test_skips(self): pass
        @unittest.expectedFailure
        def test_xfails(self): assert 0
        @unittest.expectedFailure
        def test_xpasses(self): pass
        def test_subtests(self):
            for n in range(3):
                with self.subTest(n=n):
                    self.assertNotEqual(n, 1)
        def test_skips_each_subtest(self):
            with self.subTest():
                self.skipTest("no GPU")
        def test_skips_one_subtest(self):
            with self.subTest():
                self.skipTest("no GPU")
            with self.subTest():
                pass
        def test_nests(self):
            inner = unittest.FunctionTestCase(lambda: 1 / 0)
            assert unittest.TextTestRunner(io.StringIO()).run(unittest.TestSuite([inner])).errors

    class SetUp(unittest.TestCase):
        @classmethod
        def setUpClass(cls): raise ValueError("no class")
        def test_first(self): pass
        def test_second(self): pass

    class TearDown(unittest.TestCase):
        @classmethod
        def tearDownClass(cls): raise ValueError("left over")
        def test_last(self): pass

    class Ultimate(unittest.TestCase):
        def tearDown(self): os._exit(0)
        def test_exits(self): self.fail("before its tear-down")
        def test_unreached(self): pass
"""
RESULTS = {
    "(import test_broken)": ("error", "ModuleNotFoundError: No module named 'nowhere'"),
    "test_passes": ("passed", ""),
    "test_fails": ("failed", "AssertionError: 1 != 2"),
    "test_skips": ("skipped", "why"),
    "test_xfails": ("skipped", "xfail: "),
    "test_xpasses": ("failed", "Unexpected success"),
    "test_subtests": ("failed", "AssertionError: 1 == 1 in the subtest (n=1)"),
    "test_skips_each_subtest": ("skipped", "no GPU"),
    "test_skips_one_subtest": ("passed", ""),
    "test_nests": ("passed", ""),
    "test_first": ("error", "ValueError: no class"),
    "test_second": ("error", "ValueError: no class"),
    "test_last": ("failed", "ValueError: left over"),
    "test_exits": ("failed", "AssertionError: before its tear-down"),
    "test_unreached": ("error", "Never ran: the command ended in script::test_each::Ultimate::"),
}
DRIVER = """
    class Case(unittest.TestCase):
        def test_differs(self): self.assertEqual(rank, 0)
        def test_ends(self):
            if rank and "crash" in sys.argv:
                ctypes.string_at(0)
            comm.barrier()

    class Quiet(unittest.TestResult):
        def addFailure(self, test, err): pass

    tests = unittest.defaultTestLoader.loadTestsFromTestCase(Case)
    tests.run(Quiet())
    sys.exit("status" in sys.argv and rank)
"""
KNOWN = """
    import unittest
    class Case(unittest.TestCase):
        def test_a(self): self.fail("planted")
"""
WRITER = """
    failure = '<failure message="wrong sum"/>' if rank else ""
    with open(os.path.expandvars(sys.argv[1]), "w") as file:
        file.write(f'<testsuite><testcase classname="T" name="a">{failure}</testcase></testsuite>')
"""


def outcomes(test):
    return {run["rank"]: run["outcome"] for run in test["runs"]}


@pytest.mark.parametrize("python", [pytest.param(None, marks=pytest.mark.quick), "3.8", "3.15"])
def test_every_outcome_of_unittest(project, python):
    if python:
        need_python(python)
        project.cell("cell", {"PYTHON_VERSION": python, "REQUIREMENTS": "pytest"})
    project.write("test_broken.py", "import nowhere")
    project.write("test_each.py", EVERY_OUTCOME)
    project.script("", command="python -m unittest")
    run = project.run()
    assert run.verdicts == {name: verdict for name, (verdict, _) in RESULTS.items()}
    for name, (_, start) in RESULTS.items():
        assert run.tests[name]["message"].startswith(start)


@pytest.mark.quick
def test_a_driver_s_tests_have_each_rank_s_outcome(project):
    project.script(DRIVER, ranks=2, variants={name: name for name in ("zero", "status", "crash")})
    run = project.run()
    assert {test["id"]: outcomes(test) for test in run.job["tests"]} == {
        "zero::script::Case::test_differs": {0: "passed", 1: "failed"},
        "zero::script::Case::test_ends": {0: "passed", 1: "passed"},
        "status::script::Case::test_differs": {0: "passed", 1: "failed"},
        "status::script::Case::test_ends": {0: "passed", 1: "passed"},
        "crash::script::Case::test_differs": {0: "passed", 1: "failed"},
        "crash::script::Case::test_ends": {0: "stopped", 1: "failed"},
    }
    assert "rank 1: AssertionError: 1 != 0" in run.stdout
    assert "--test zero::script::Case::test_differs" in run.stdout


def test_a_known_failure_is_green_only_where_it_hides_nothing(on_host):
    on_host.write("known.py", KNOWN)
    on_host.write("early.py", "raise SystemExit(0)")
    on_host.write("Makefile", "test:\n\tPYTHONPATH=. python -m unittest known\n")
    on_host.write("each.sh", "for m; do python -m unittest $m || rc=1; done; exit $rc")
    commands = {
        "make": "make test; exit $?",
        "each": "sh each.sh known known",
        "stops": "set -e; python -m unittest known; false",
        "exits": "sh each.sh known early",
    }
    variants = {name: [command] for name, command in commands.items()}
    on_host.script("", command="sh -c", variants=variants)
    on_host.expect(test="*::test_a", message="planted")
    tests = on_host.run().job["tests"]
    others = {test["id"] for test in tests if test["verdict"] != "known"}
    assert others == {"stops::(rest)", "exits::(no tests)", "exits::(rest)"}
    assert len(tests) == len(others) + len(commands)


def test_a_command_that_ends_well_without_its_tests_is_red(on_host):
    case = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass\n"
    again = "import subprocess, sys\nif not sys.argv[1:]:\n    sys.exit(subprocess.call(%r))\n"
    on_host.write("early.py", f"raise SystemExit(0)\n{case}unittest.main()")
    on_host.write("again.py", again % ["python", "again.py", "T"] + f"{case}unittest.main()")
    on_host.write("good.py", f"{case}unittest.main()")
    commands = {
        "early": "python early.py",
        "module": "python -u -m early -v",
        # Without -S, the .pth file that other tests left in this Python would load our hooks.
        "unseen": "python -IS -m unittest -k nothing; true",
        "again": "python again.py",
        "good": "python -IS good.py",
    }
    on_host.script("", command="sh -c", variants={name: [line] for name, line in commands.items()})
    assert {test["id"]: test["verdict"] for test in on_host.run().job["tests"]} == {
        "early::(no tests)": "error",
        "module::(no tests)": "error",
        "unseen::(no tests)": "error",
        "again": "passed",
        "good": "passed",
    }


def test_a_junit_file_does_not_hide_a_failure_under_unittest(project):
    project.write("known.py", KNOWN)
    project.write("good.txt", '<testsuite><testcase name="a"/></testsuite>')
    command = ["sh", "-c", "python -m unittest known; cp good.txt out.xml"]
    project.script("", command=command, junit="out.xml")
    assert project.run().verdicts == {"a": "passed", "test_a": "failed"}


def test_a_crash_on_another_node_names_its_test(in_docker):
    in_docker.script(DRIVER, command="python script.py crash", ranks=2, nodes=2)
    tests = in_docker.run().tests
    assert outcomes(tests["test_differs"]) == {0: "passed", 1: "failed"}
    assert "SIGSEGV" in tests["test_ends"]["message"]


def test_what_a_pytest_test_does_with_unittest_is_its_own_business(project):
    project.write(
        "test_nested.py",
        """
        import unittest
        def test_a():
            assert unittest.TextTestRunner().run(unittest.FunctionTestCase(lambda: 1 / 0)).errors
        """,
    )
    project.script("", command="python -m pytest")
    assert project.run().verdicts == {"script": "passed"}


@pytest.mark.quick
def test_each_rank_writes_a_junit_file(project):
    variants = {"numbered": "out-{rank}.xml", "own": ["$HARNESS_ARTIFACTS/out-{rank}.xml"]}
    project.script(WRITER, ranks=2, junit="out-{rank}.xml", variants=variants)
    tests = {test["id"]: test["message"] for test in project.run().job["tests"]}
    assert tests == dict.fromkeys(["numbered::T::a", "own::T::a"], "rank 1: wrong sum")


def test_a_junit_file_that_the_command_did_not_write_is_red(project):
    project.write("reports/copied.xml", '<testsuite><testcase name="a"/></testsuite>')
    setup = "cp reports/copied.xml reports/left.xml"
    project.script("", command="chmod 600 reports/copied.xml", setup=setup, junit="reports")
    (test,) = project.run().job["tests"]
    assert [run["message"].partition(", and")[0] for run in test["runs"]] == [
        "reports/copied.xml was there before the command started",
        "reports/left.xml was there before the command started",
    ]


def test_ranks_may_use_one_name_only_on_different_nodes(in_docker):
    in_docker.script(WRITER, command="python script.py out.xml", ranks=2, junit="out.xml")
    assert "is not one rank's own" in in_docker.run().tests["(junit)"]["message"]
    (test,) = in_docker.run("--nodes", "2").job["tests"]
    assert outcomes(test) == {0: "passed", 1: "failed"}
    assert len({run["node"] for run in test["runs"]}) == 2
