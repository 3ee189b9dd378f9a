"""The generated steps, executed with a stand-in agent, real containers and a real registry."""

import os
import re
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest
from support.buildkite import LOST, Build, serving
from support.github import WORKFLOW, WorkflowRun
from support.needs import need_command
from support.project import DATA, wait_until

from harness.app.buildkite_artifacts import pack
from harness.results.model import COVERAGE_FOLDER


@pytest.fixture
def registry(in_docker, tmp_path):
    need_command("docker-registry", "--version")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = tmp_path / "registry.yml"
    storage = f"storage: {{filesystem: {{rootdirectory: {tmp_path / 'registry'}}}}}"
    config.write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '127.0.0.1:{port}'}}\n")

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", config], **quiet) as server:
        wait_until(is_up, "the registry")
        in_docker.config["buildkite"] = {"registry": f"127.0.0.1:{port}/cells"}
        yield
        server.terminate()


def test_a_green_build_pushes_once_and_tests_what_it_pushed(in_docker, registry):
    in_docker.cell("cell", {"UNIQUE": in_docker.mark})
    in_docker.cell("twin", {"UNIQUE": in_docker.mark}, {"ONLY": "differs here"})
    in_docker.suite("def test_a(): comm.barrier()", ranks=2)
    build = Build(in_docker)

    def as_a_fresh_agent(step, _attempt):
        if step["label"] == "cell/suite":
            tag = re.search(r"harness-cell:\w+", build.logs["Build cell"])[0]
            subprocess.run(["docker", "rmi", tag], check=True)

    build.run(interfere=as_a_fresh_agent)
    assert build.passed
    assert list(build.statuses)[1:] == [
        "Check pins",
        "Build cell",
        "cell/suite",
        "twin/suite",
        "Report",
    ]
    assert "(pushed)" in build.logs["Build cell"]
    (log,) = build.home.glob("artifacts/test-cell*/**/builds/cell.log")
    assert "Pulling from cells" in log.read_text()
    assert build.annotation[0] == "success"
    assert "PASSED: 2 jobs" in build.annotation[1]

    again = Build(in_docker, 2).run(
        interfere=lambda step, _: LOST if "/" in step["label"] else None
    )
    assert "already in the registry" in again.logs["Build cell"]

    # The registry has the layers by now, which saves most of the time of a second test.
    check_that_github_pushes_too(in_docker)


def check_that_github_pushes_too(in_docker):
    del in_docker.services["twin"]
    in_docker.cell("cell", {"UNIQUE": f"{in_docker.mark}-github"})
    # The workflow has no network to build with. The engine, which pushes, is outside that.
    assert in_docker.harness("build").status == 0
    assert in_docker.harness("init", "--github").status == 0
    file = in_docker.root / WORKFLOW
    option = f"--registry {in_docker.config['buildkite']['registry']}"
    file.write_text(file.read_text().replace("--provider", f"{option} --provider"))
    config = in_docker.temporary / "docker"
    login = ["--var=HARNESS_REGISTRY_USER=someone", "--secret=HARNESS_REGISTRY_PASSWORD=hunter2"]
    run = WorkflowRun(in_docker).run(options=login, DOCKER_CONFIG=config)

    assert run.verdicts == {"plan": True, "Build cell": True, "cell/suite": True, "report": True}
    assert "(pushed)" in run.jobs["Build cell"].log
    assert "Login Succeeded" in run.jobs["cell/suite"].log
    assert "127.0.0.1" not in (config / "config.json").read_text()


def test_a_failing_a_retried_and_a_lost_job(in_docker):
    in_docker.suite(
        "def test_a():\n    print('\\n+++ forged\\r--- forged')\n    assert 0", name="fails"
    )
    for name in ("retried", "lost"):
        in_docker.suite("def test_a(): pass", name=name)
    in_docker.config["buildkite"] = {"step_for_each_job": True}

    def interfere(step, attempt):
        if step["label"] == "cell/retried" and attempt == 0:
            return {"DOCKER_HOST": f"unix://{in_docker.root}/absent.sock"}
        return LOST if step["label"] == "cell/lost" else None

    build = Build(in_docker).run(interfere=interfere)
    statuses = [
        build.statuses[label] for label in ("cell/fails", "cell/retried", "cell/lost", "Report")
    ]
    assert statuses == [[1], [3, 0], [LOST] * 3, [1]]
    style, text = build.annotation
    assert style == "error"
    assert "| cell | **FAIL 1 of 1 failed** | PASS 1 passed | **FAIL 1 of 1 failed** |" in text
    assert "cell/lost `(missing)`" in text
    log = build.logs["cell/fails"]
    assert "+++ forged" in log
    headers = re.findall(r"(?m)^(?:---|\+\+\+|~~~) .*", log)
    assert headers == [
        "--- Log of cell/fails",
        "+++ FAIL cell/fails",
        "+++ Failures",
        "+++ Summary",
    ]


def test_a_failed_image_is_named_and_an_experimental_cell_fails_softly(in_docker, registry):
    in_docker.services.clear()
    in_docker.write("cell/Dockerfile", "ARG BASE_IMAGE\nFROM $BASE_IMAGE\nRUN echo no luck; false")
    in_docker.cell("broken")
    in_docker.script("", command="true")
    build = Build(in_docker).run()
    assert "broken/script" not in build.statuses
    assert "The build failed: no luck" in build.annotation[1]
    assert not build.passed

    in_docker.services["broken"]["labels"]["harness.experimental"] = "true"
    assert Build(in_docker, 2).run().passed


def test_a_report_with_no_artifact_at_all_is_red(in_docker):
    in_docker.suite("")
    build = Build(in_docker).run(interfere=lambda step, _: LOST if "/" in step["label"] else None)
    assert (build.statuses["Report"], build.annotation[0]) == ([1], "error")


def test_the_report_is_retried_when_its_download_or_its_disk_fails(in_docker):
    for name in "ab":
        in_docker.suite("def test_a(): pass", name=name)
    in_docker.write("full-disk/harness", "#!/bin/sh\nexit 3").chmod(0o755)

    def interfere(step, attempt):
        faults = [{"STAND_IN_OUTAGE": "1"}, {"PATH": f"full-disk:{DATA}:{os.environ['PATH']}"}, {}]
        return faults[attempt] if step["label"] == "Report" else None

    build = Build(in_docker).run(interfere=interfere)
    assert (build.statuses["cell"], build.statuses["Report"]) == ([0], [3, 3, 0])
    assert "PASSED: 2 jobs" in build.annotation[1]


def test_a_step_packs_the_artifacts_that_buildkite_would_not_take(in_docker):
    code = "for n in range({}): open(f'{{n}}.txt', 'w').write(str(n))"
    for name, count in (("many", 5001), ("few", 2)):
        command = ["python", "-c", code.format(count)]
        in_docker.add("suites", name, command=command, artifacts=["*.txt"])
    build = Build(in_docker).run()
    assert build.passed
    assert "could not be" not in build.logs["cell"]

    downloaded = in_docker.temporary / "downloaded"
    for step in build.home.glob("artifacts/*"):
        shutil.copytree(step, downloaded, dirs_exist_ok=True)
    step_report, report = sorted(downloaded.rglob("summary.md"), reverse=True)
    for summary in (step_report, report):
        links = re.findall(r"\]\(([^)]*/artifacts/[^)]*)\)", summary.read_text())
        files = {Path(link).name: summary.parent / link for link in links}
        assert sorted(files) == ["0.txt", "1.txt", "artifacts.zip"]
        assert files["1.txt"].read_text() == "1"
        with zipfile.ZipFile(files["artifacts.zip"]) as archive:
            assert (len(archive.namelist()), archive.read("5000.txt")) == (5001, b"5000")


def test_results_are_uploaded_before_the_other_artifacts_or_else_with_them(on_host):
    faults = {"cell/first": {"STAND_IN_QUOTA": "1"}, "cell/late": {"STAND_IN_OUTAGE": "1"}}
    for name in ("first", "late"):
        on_host.suite("def test_a(): pass", name=name)

    def interfere(step, _attempt):
        step["command"] = step["command"].replace("pipeline >", "pipeline --runtime host >")
        return faults.get(step["label"])

    build = Build(on_host).run(interfere=interfere)
    first = [file.name for file in build.home.glob("artifacts/*first*/**/*") if file.is_file()]
    assert first == ["results.json"]
    assert "could not be uploaded ahead" in build.logs["cell/late"]
    assert (build.passed, "PASSED: 2 jobs" in build.annotation[1]) == (True, True)


def test_html_coverage_is_packed_too_and_its_data_is_not(on_host):
    on_host.suite("def test_a(): pass")
    out = on_host.run().out
    coverage = out / "jobs/cell/suite" / COVERAGE_FOLDER
    for name in ("coverage.xml", *(f"htmlcov/{number}.html" for number in range(50))):
        on_host.write(coverage / name, name)
    pack(out, 50)
    left = sorted(file.name for file in coverage.rglob("*") if file.is_file())
    assert left == ["coverage.xml", "htmlcov.zip"]
    with zipfile.ZipFile(coverage / "htmlcov/htmlcov.zip") as archive:
        assert archive.read("49.html") == b"htmlcov/49.html"


def test_a_nightly_sweep_carries_its_history(in_docker):
    in_docker.suite("def test_a(): assert os.environ['MODE'] == 'good'")
    in_docker.add("sweeps", "modes", base="cell", axes={"env.MODE": ["good", "bad"]})
    with serving(in_docker.root.parent / "builds") as variables:
        in_docker.environment.update(variables, SWEEP="modes")
        first, second = (Build(in_docker, night).run("nightly.yml") for night in (1, 2))
        in_docker.environment["BUILDKITE_API_TOKEN"] = "expired"
        in_docker.environment["BUILDKITE_BRANCH"] = "main"
        assert in_docker.harness("fetch-history", "modes").status == 3

    assert (first.passed, "### Newly failing" in first.annotation[1]) == (False, True)
    assert (second.passed, "### Still failing" in second.annotation[1]) == (True, True)
    assert "env.MODE alone separates red from green" in second.annotation[1]
