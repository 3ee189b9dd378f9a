"""`run --watch`."""

import json
import signal
from functools import partial

import pytest
from support.project import MPI, PLUGINS, wait_until

TESTS = """
import heavy, light
def test_a(record_property):
    record_property("import", f"token-{heavy.token}")
def test_b():
    assert heavy.value + light.value == 3
"""


def test_each_save_is_run_with_fresh_code_and_failed_tests_first(anywhere):
    project, log = anywhere, anywhere.root / "watch.log"
    heavy = "import os\ntoken = os.urandom(8).hex()\nvalue = {}".format
    project.write("heavy.py", heavy(1))
    project.write("light.py", "value = 1")
    project.write("t/test_a.py", "def test_early(): pass")
    project.write("t/test_b.py", TESTS)
    project.add("suites", "suite", paths=["t"], files=["*.py"], ranks=2, preload=["heavy"])
    runs = []

    def next_run():
        runs.append(None)
        wait_until(lambda: log.read_text().count("Watching for") >= len(runs), "the next run")
        out = project.root / "harness-results"
        tests = json.loads((out / "results.json").read_text())["jobs"][0]["tests"]
        failed = [test["id"] for test in tests if test["verdict"] != "passed"]
        lines = (out / "jobs/cell/suite/job.log").read_text().splitlines()
        started = [one.rpartition("::")[2] for one in lines if "[0]<stdout>:harness: start" in one]
        return failed, started, (out / "junit.xml").read_text().partition("token-")[2][:16]

    with log.open("w") as output:
        process = project.start("run", "--watch", stdout=output)
    try:
        failed, started, first_import = next_run()
        assert (failed, started) == (["t/test_b.py::test_b"], ["test_early", "test_a", "test_b"])
        assert first_import

        project.write("light.py", "value = 2")
        # The failed test comes first. Once it has passed, it is replayed behind test_a.
        order = ["test_b", "test_a", "test_a", "test_b", "test_early"]
        assert next_run() == ([], order, first_import)

        settings = (project.root / "harness.toml").read_text()
        project.write("harness.toml", "[suites")
        next_run()
        assert "error: " in log.read_text()
        project.write("harness.toml", settings)
        assert next_run()[::2] == ([], first_import)

        project.write("heavy.py", heavy(2))
        failed, _, second_import = next_run()
        assert failed == ["t/test_b.py::test_b"]
        assert second_import != first_import
    finally:
        process.send_signal(signal.SIGINT)
        outcome = project.finish(process)
        print(log.read_text())
    assert outcome.status == 130
    assert log.read_text().count("changed: ") == 4
    assert project.leftovers() == []


def after_one_save(project, name, text, before=None):
    """Return the outcome of the second run. The first has to pass."""
    log = project.root.parent / "watch.log"
    with log.open("w") as output:
        process = project.start("run", "--watch", stdout=output)
    try:
        wait_until(lambda: "Watching for" in log.read_text(), "the first run")
        first = json.loads((project.root / "harness-results/results.json").read_text())
        if before:
            before()
        project.write(name, text)
        wait_until(lambda: log.read_text().count("Watching for") > 1, "the second run")
    finally:
        process.send_signal(signal.SIGINT)
        outcome = project.finish(process)
        print(log.read_text())
    assert first["jobs"][0]["status"] == "passed"
    return outcome


def test_a_file_that_the_import_has_read_is_read_again(project):
    project.write("heavy.py", "import runpy\nvalue = runpy.run_path('settings.py')['value']")
    project.write("settings.py", "value = 1")
    project.suite("import heavy\ndef test_it(): assert heavy.value == 1", preload=["heavy"])
    assert after_one_save(project, "settings.py", "value = 2").verdicts == {"test_it": "failed"}


@pytest.mark.parametrize(
    ("value", "changed"),
    [("len(os.listdir('data'))", "data/new"), ("int(open(os.environ['OUT']).read())", "outside")],
    ids=["listed-volume", "outside"],
)
def test_what_the_import_has_read_outside_the_copy_is_read_again(project, value, changed):
    outside = project.write("../outside", "1")
    project.write("../data/old", "")
    project.cell("cell", volumes=["../data:/harness-job/work/data:ro"])
    project.write("heavy.py", f"import os\nvalue = {value}\nimporter = os.getpid()")
    code = "import heavy\ndef test_it(): assert heavy.value == 1 and heavy.importer != os.getpid()"
    project.suite(code, preload=["heavy"], env={"OUT": str(outside)})
    saved = (project.root / "test_suite.py").read_text() + "\n"
    change = partial(project.write, f"../{changed}", "22")
    run = after_one_save(project, "test_suite.py", saved, before=change)
    assert run.verdicts == {"test_it": "failed"}


def test_coverage_is_that_of_the_last_run(project):
    project.cell("cell", {"REQUIREMENTS": f"{PLUGINS} {MPI}"})
    project.write("light.py", "def used():\n    return 1")
    project.suite("import light\ndef test_it(): light.used()", pytest_args="--cov=light")
    run = after_one_save(project, "test_suite.py", "import light\ndef test_it(): pass")
    assert (run.job["status"], (run.job["coverage"] or {}).get("percent")) == ("passed", 50)


def test_watch_does_not_go_with_failed(project):
    project.suite("def test_a(): pass")
    run = project.run("--watch", "--failed")
    assert (run.status, "not both" in run.stderr) == (2, True)
