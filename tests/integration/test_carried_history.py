"""A tolerance in a generated pipeline, judged by the history of the builds before it."""

import json
from dataclasses import replace

import pytest
import yaml
from support.buildkite import Build, serving
from support.github import WORKFLOW, WorkflowRun

from harness.ci.steps import HISTORY_ARTIFACT
from harness.history.database import opened
from harness.results.store import load_results


@pytest.fixture
def measuring(on_host):
    on_host.script("print('100 a second')", measure={"speed": r"(\d+) a second"})
    on_host.add("metrics", "speed", better="higher", tolerance="10%")
    return on_host


def age_and_slow_down(project, history):
    """Repeat a history's one run on four earlier days, which is quicker than four builds."""
    results = load_results(history.parent)
    (job,) = results.jobs
    with opened(history) as database:
        for day in range(1, 5):
            earlier = replace(job.metrics[0], measured=day)
            database.record(replace(results, jobs=(replace(job, started=day, metrics=(earlier,)),)))
    project.write("script.py", "print('10 a second')")


def test_on_buildkite_a_pull_request_is_judged_by_its_base(measuring):
    first = "buildkite/harness pipeline --runtime host > steps.yml"

    def build(number, branch="main"):
        def on_this_host(step, _attempt):
            step["command"] = step["command"].replace(
                "buildkite/harness pipeline > steps.yml", first
            )

        return Build(measuring, number, branch).run(interfere=on_this_host)

    with serving(measuring.root.parent / "builds") as variables:
        measuring.environment.update(variables)
        base = build(1)
        assert base.passed
        age_and_slow_down(measuring, next(base.home.glob(f"artifacts/*/{HISTORY_ARTIFACT}")))
        measuring.environment["BUILDKITE_PULL_REQUEST_BASE_BRANCH"] = "main"
        request = build(2, "slower")
    assert request.statuses["Report"] == [1]
    assert "-90.0% against its baseline of 100" in request.annotation[1]


def with_workflow(project):
    assert project.harness("init", "--github").status == 0
    file = project.root / WORKFLOW
    file.write_text(file.read_text().replace("--provider", "--runtime host --provider"))
    return project


def test_on_github_the_cache_carries_it_even_from_a_red_run(measuring):
    first = WorkflowRun(with_workflow(measuring)).run()
    assert all(first.verdicts.values())
    history = first.artifacts / "harness-report-1/history.db"
    (cache,) = first.caches.iterdir()
    assert cache.read_bytes() == history.read_bytes()
    age_and_slow_down(measuring, history)
    cache.write_bytes(history.read_bytes())

    report = WorkflowRun(measuring).run().jobs["report"]
    assert (report.passed, len(list(first.caches.iterdir()))) == (False, 2)
    assert "-90.0% against its baseline of 100" in report.summary


def test_on_github_a_history_that_cannot_be_kept_is_red(measuring):
    run = WorkflowRun(with_workflow(measuring)).run(STAND_IN_FULL_CACHE="1")
    assert [name for name, has_passed in run.verdicts.items() if not has_passed] == ["report"]
    assert run.jobs["report"].summary.startswith("## PASSED")

    workflow = yaml.safe_load((measuring.root / WORKFLOW).read_text().replace("\non:", "\n'on':"))
    steps = workflow["jobs"]["report"]["steps"]
    steps[:] = [step for step in steps if "cache" not in step.get("uses", "")]
    measuring.write(WORKFLOW, json.dumps(workflow, indent=1))
    report = run.run().jobs["report"]
    assert not report.passed
    assert "run `harness init --github`" in report.commands("error")[0].data
