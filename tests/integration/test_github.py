"""The workflow that `init --github` writes, executed by act."""

import os
import shutil
import subprocess
import zipfile

import pytest
from support.github import LOOPBACK_ONLY, NEW_NETWORK, WORKFLOW, WorkflowRun, commands_in
from support.needs import need_command

pytestmark = pytest.mark.usefixtures("light_venv")
GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}

FORGED = (
    "::error::forged\n  ::add-mask::forged\r::stop-commands::forged\n"
    "so ##[error]forged #\x1b[0m#[group]forged\n::endgroup::"
)
STAND_IN_WHEEL = {
    "stand_in.py": "def main(): return 'the installed one'",
    "harness-0.dist-info/METADATA": (
        "Metadata-Version: 2.1\nName: harness\nVersion: 0\n"
        "Provides-Extra: kubernetes\nRequires-Dist: absent-client; extra == 'kubernetes'\n"
    ),
    "harness-0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "harness-0.dist-info/entry_points.txt": "[console_scripts]\nharness = stand_in:main\n",
    "harness-0.dist-info/RECORD": "",
}


def stand_in_wheel(project):
    wheel = project.temporary / "harness-0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in STAND_IN_WHEEL.items():
            archive.writestr(name, text)
    return wheel


def edit_workflow(repository, old, new):
    file = repository / WORKFLOW
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def workflow_of(project, repository=None, options="--runtime venv"):
    repository = repository or project.root
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    assert project.harness("init", "--github").status == 0
    edit_workflow(repository, "--provider", f"{options} --provider")
    return WorkflowRun(project, repository)


def apart(project, **codes):
    project.config["github"] = {"step_for_each_job": True}
    for name, code in codes.items():
        project.suite(code, name=name)
    return workflow_of(project)


def test_act_is_started_only_where_there_is_nothing_but_loopback():
    need_command(*NEW_NETWORK, "true")
    with_a_bridge = ["sh", "-c", 'ip link add other type bridge && exec "$@"', "-"]
    argv = [*NEW_NETWORK, *with_a_bridge, *LOOPBACK_ONLY, "echo", "started"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.stdout, "the network has lo, other" in done.stderr) == ("", True)


def test_a_green_run_folds_its_logs_and_uploads_its_whole_folder(project):
    project.suite(
        """
        def test_a():
            print("from the test")
            (out,) = Path(os.environ["GITHUB_WORKSPACE"]).glob("harness-results/*/*/*")
            (out / "at 12:30").mkdir()
            (out / "at 12:30/##[error]\\n::error::x").write_text("kept")
        from pathlib import Path
        def test_known(): raise ValueError("as declared")
        """
    )
    project.expect(test="*test_known", message="as declared")
    run = workflow_of(project).run("merge_group", STAND_IN_DOWNLOADS="token")

    assert run.verdicts == {"plan": True, "cell/suite": True, "report": True}
    test = run.jobs["cell/suite"]
    report = run.jobs["report"]
    assert [command.name for command in test.commands()] == ["group", "endgroup"]
    folded, after = test.log.partition("::group::Log of cell/suite\n")[2].split("::endgroup::\n")
    assert ("from the test" in folded, after.startswith("KNOWN cell/suite")) == (True, True)
    assert (test.summary, report.commands()) == ("", [])
    assert report.summary.startswith("## PASSED: 1 job")
    (out,) = run.artifacts.glob("harness-test-*-1/*/*/*")
    assert {".harness-run", "junit.xml", "jobs"} <= set(os.listdir(out))
    assert [file.read_text() for file in out.glob("at 12%3A30/*")] == ["kept"]
    assert (run.artifacts / "harness-report-1/report.html").exists()


def test_a_failure_in_two_cells_of_a_subfolder_is_annotated_once(project):
    repository = project.root.parent / "repository"
    repository.mkdir()
    project.root = project.root.rename(repository / "our ci")
    project.cell("twin")
    project.config["github"] = {"step_for_each_job": True}
    project.suite("def test_a(): raise ValueError('100%, or: less')")
    run = workflow_of(project, repository).run()

    assert run.verdicts == {"plan": True, "cell/suite": False, "twin/suite": False, "report": False}
    errors = []
    for job in run.jobs.values():
        errors += job.commands("error")
    (error,) = errors
    assert error.properties["file"] == "our ci/test_suite.py"
    assert "ValueError: 100%, or: less" in error.data
    assert "twin/suite test_suite.py::test_a" in error.data
    assert run.jobs["report"].summary.startswith("## FAILED: 2 jobs")


def test_a_held_job_gets_a_runner_only_once_its_own_gate_has_passed(project):
    chain = [("second", "first"), ("third", "second")]
    project.config["hold"] = [{"suite": one, "until": {"suite": gate}} for one, gate in chain]
    passing = "def test_a(): pass"
    flaky = "def test_a(): assert os.environ['GITHUB_RUN_ATTEMPT'] != '1'"
    run = apart(project, third=passing, second=flaky, first=passing, other=flaky)

    report = run.run().jobs["report"]
    ran = {name: passed for name, passed in run.verdicts.items() if name.startswith("cell/")}
    assert ran == {"cell/first": True, "cell/other": False, "cell/second": False}
    assert not report.passed
    assert "held, since cell/second did not pass" in report.summary
    assert "(missing)" not in report.summary

    run.run(only=["cell/other", "cell/second", "cell/third"])
    assert run.jobs["report"].summary.startswith("## PASSED: 4 jobs")


def test_a_lost_job_is_red_and_a_rerun_replaces_only_what_it_ran(project):
    flaky = "def test_a(): assert os.environ['GITHUB_RUN_ATTEMPT'] != '1'"
    run = apart(project, good="def test_a(): pass", lost="def test_a(): pass", flaky=flaky)

    report = run.run(STAND_IN_LOST="cell-lost").jobs["report"]
    assert not report.passed
    row = "| cell | PASS 1 passed | **FAIL 1 of 1 failed** | **FAIL 1 of 1 failed** |"
    assert row in report.summary
    assert "cell/lost (missing)" in report.commands("error")[-1].properties["title"]

    report = run.run(only=["cell/lost", "cell/flaky"]).jobs["report"]
    assert (report.passed, report.commands()) == (True, [])
    assert report.summary.startswith("## PASSED: 3 jobs (3 passed); tests: 3 passed\n")
    assert len(list(run.artifacts.glob("harness-test-cell-good-*"))) == 1

    # Its green results of the first attempt are still there.
    report = run.run(only=["cell/good"], STAND_IN_LOST="cell-good").jobs["report"]
    assert not report.passed
    assert report.summary.startswith("## FAILED: A test job ended as failure")


def test_after_a_failed_download_the_report_says_what_is_missing(project):
    run = apart(project, a="def test_a(): pass").run(STAND_IN_DOWNLOADS="none")
    assert run.verdicts == {"plan": True, "cell/a": True, "report": False}
    report = run.jobs["report"]
    assert report.summary.startswith("## FAILED: The download of the results failed")
    assert "cell/a (missing)" in report.commands("error")[-1].properties["title"]


@pytest.mark.parametrize("fault", ["bad configuration", "bad pins"])
def test_a_failed_plan_is_red(project, fault):
    if fault == "bad pins":
        project.cell("cell", {"TENSORFLOW_PACKAGE": "tensorflow==2.16.1", "PYTHON_VERSION": "3.8"})
    run = apart(project, a="")
    if fault == "bad configuration":
        project.write("harness.toml", "nonsense = 1")
    assert run.run().verdicts == {"plan": False, "report": False}
    assert run.jobs["report"].summary.startswith("## FAILED: The plan job ended as failure")


def test_an_experimental_cell_may_fail_but_not_get_lost(project):
    project.services["cell"]["labels"]["harness.experimental"] = "true"
    run = apart(project, a="def test_a(): assert 0").run()
    assert run.verdicts == {"plan": True, "cell/a (may fail)": True, "report": True}
    assert [command.name for command in run.jobs["report"].commands()] == ["warning"]

    assert not WorkflowRun(project).run(STAND_IN_LOST="cell-a").jobs["report"].passed


def test_a_fork_s_gpu_job_stays_off_our_runner_and_is_red(project):
    project.cell("cell", deploy=GPU)
    project.config["github"] = {"gpu_runner": "own-gpu"}
    project.suite("def test_a(): pass")
    sides = {"head": {"repo": {"full_name": "them/it"}}, "base": {"repo": {"full_name": "us/it"}}}
    run = workflow_of(project).run("pull_request", {"pull_request": sides})
    assert run.verdicts == {"plan": True, "cell/suite": False, "report": False}
    assert run.jobs["cell/suite"].matrix["runner"] == ["ubuntu-latest"]
    assert run.jobs["report"].commands("error")[0].properties["title"] == "NOT RUN cell/suite"
    assert run.jobs["report"].summary.startswith("This pull request is from a fork")


def test_a_nightly_sweep_carries_its_history(project):
    project.suite("def test_a(): assert os.environ['MODE'] == 'good'")
    project.add("sweeps", "modes", base="cell", axes={"env.MODE": ["good", "bad"]})
    first = workflow_of(project)
    edit_workflow(project.root, 'NIGHTLY_SWEEP: ""', "NIGHTLY_SWEEP: modes")
    report = first.run("schedule").jobs["report"]
    assert (report.passed, "### Newly failing" in report.summary) == (False, True)

    second = WorkflowRun(project).run("workflow_dispatch", {"inputs": {"sweep": "modes"}})
    assert all(second.verdicts.values())
    assert "### Still failing" in second.jobs["report"].summary
    assert (second.artifacts / "harness-report-1/compatibility.md").exists()


def test_no_test_or_build_can_issue_a_command(project):
    project.write("forged", "").write_bytes(FORGED.encode())
    meddle = (
        'for file in "$GITHUB_ENV" "$GITHUB_STEP_SUMMARY"; do echo meddled=1 >>"$file"; done\n'
        "cat forged; cat forged >&2\n"
    )
    project.write("meddle.sh", meddle)
    script = (project.root / "cell/install.sh").read_text()
    failing = f'if [ "$BROKEN" ]; then\n{meddle}exit 1; fi\nexec '
    project.write("cell/install.sh", script.replace("exec ", failing))
    project.cell("broken", {"BROKEN": "1"})
    project.suite(
        f"""
        @pytest.mark.parametrize("text", ["##[error]forged", "::error::forged"])
        def test_a(text):
            subprocess.run(["sh", "meddle.sh"])
            raise ValueError({FORGED!r})
        def test_b(): pytest.exit({FORGED!r})
        """,
    )
    project.write("::error::##[error]forged.py", "def test_c(): assert 0")
    project.add("suites", "path", paths=["::*.py"])
    assert project.harness("build", "--cell", "cell").status == 0
    run = workflow_of(project).run()

    for name in ("cell", "broken"):
        job = run.jobs[name]
        assert "##\\[error]forged" in job.log
        assert [command.name for command in job.commands()] == ["group", "endgroup"] * 2
        assert (job.passed, job.summary) == (False, "")
    annotations = run.jobs["report"].commands()
    assert {(command.name, command.properties["title"][0]) for command in annotations} == {
        ("error", "[")
    }
    assert not any(commands_in(annotation.data) for annotation in annotations)


def test_a_run_in_a_workflow_of_your_own_annotates_and_summarises(on_host):
    project = on_host
    summary = project.temporary / "summary"
    project.write("upstream/test_theirs.py", "def test_a(): raise KeyError('theirs')")
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=project.root / "upstream", check=True)
    project.add("sources", "upstream", git="upstream", ref="HEAD")
    project.add("suites", "theirs", source="upstream", paths=["test_theirs.py"])
    # A file of the same name in the repository is not the one that failed.
    project.write("test_theirs.py", "")
    project.suite("def test_a(): raise ValueError(os.environ.get('GITHUB_STEP_SUMMARY', 'unset'))")
    project.environment.update(
        GITHUB_ACTIONS="true", GITHUB_WORKSPACE=str(project.root), GITHUB_STEP_SUMMARY=str(summary)
    )

    def files(outcome):
        errors = [command for command in commands_in(outcome.stdout) if command.name == "error"]
        return {
            command.data.partition("\n")[0]: command.properties.get("file") for command in errors
        }

    expected = {"KeyError: 'theirs'": None, "ValueError: unset": "test_suite.py"}
    assert files(project.run()) == expected
    assert summary.read_text() == (project.root / "harness-results/summary.md").read_text() + "\n"

    project.environment["GITHUB_STEP_SUMMARY"] = str(project.root)
    report = project.harness("report", "harness-results")
    assert (report.status, files(report), "has no summary" in report.stderr) == (1, expected, True)

    project.environment["HARNESS_GITHUB_REPORT"] = "off"
    assert files(project.harness("report", "harness-results")) == {}


def test_a_runner_with_no_harness_is_told_how_to_install_it(project):
    assert project.harness("init", "--github").status == 0
    script = [shutil.which("sh"), project.root / ".github/install-harness.sh"]
    done = subprocess.run(script, env={"PATH": "/absent"}, capture_output=True, text=True)
    assert (done.returncode, "HARNESS_REQUIREMENT" in commands_in(done.stdout)[0].data) == (2, True)


def test_runners_install_the_harness_and_only_test_jobs_its_extra(project):
    project.services = {"cell": {"image": "example.com/cell:1"}}
    project.suite("")
    run = workflow_of(project, options="--backend kubernetes")
    # Installing the real one, with all that it needs, would take a minute.
    wheel = (
        f"HARNESS_REQUIREMENT: ${{{{ github.job != 'plan' && '{stand_in_wheel(project)}' || '' }}}}"
    )
    edit_workflow(project.root, 'HARNESS_REQUIREMENT: ""', wheel)
    jobs = run.run(PIP_NO_INDEX="1").jobs
    assert "No matching distribution found for absent-client" in jobs["cell/suite"].log
    assert "the installed one" in jobs["report"].log
