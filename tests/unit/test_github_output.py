"""What the harness prints and writes for GitHub's runner."""

import io
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.github import commands_in

from harness.app.publishing import annotate
from harness.ci.github_files import add_to_summary, drop_earlier_attempts, make_uploadable
from harness.ci.logs import Annotation
from harness.plan.request import RunRequest
from harness.reports.console import Console, print_json
from harness.results import model, outcomes

PIECES = [*":#[], \t\r\n\x85\xa0\u2028\ufeff%", "::", "##[", "::error::", "%0A", "\x1b[0m", "--- "]
HOSTILE = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def printed(write, ci="GITHUB_ACTIONS"):
    stream = io.StringIO()
    with mock.patch.dict(os.environ, {"GITHUB_ACTIONS": "", "BUILDKITE": "", ci: "true"}):
        write(Console(stream))
    return stream.getvalue()


@settings(max_examples=500)
@given(st.lists(HOSTILE, max_size=3), st.integers(0, 2))
@example(["::error::x"], 2)
@example([":", ":error::x"], 0)
@example(["#", "#\x1b[0m[error]x"], 0)
@example(["--- ", "x"], 0)
def test_no_line_is_a_command(spans, indent):
    def write(console):
        console.line(*spans, indent=indent)

    assert commands_in(printed(write)) == []
    assert not re.search(r"(?:^|[\r\n])--- ", printed(write, "BUILDKITE"))


@given(HOSTILE)
def test_a_fold_or_an_annotation_is_only_itself(text):
    def write(console):
        with console.folded(text):
            console.annotate(Annotation("error", f"a{text}", text, f"a{text}", 3))

    group, error, end = commands_in(printed(write))
    assert (group.name, error.name, end.name) == ("group", "error", "endgroup")
    assert error.properties.keys() == {"file", "line", "title"}
    assert error.properties["file"] == f"a{text}"


def test_elsewhere_text_is_left_alone():
    assert printed(lambda console: console.line("::a::##[b]"), "NO_CI") == "::a::##[b]\n"


def test_json_holds_no_command(capsys):
    print_json({"test": "\\###[error]x"})
    text = capsys.readouterr().out
    assert (commands_in(text), json.loads(text)) == ([], {"test": "\\###[error]x"})


def failure(*runs, name="test_a.py::test_a", verdict="failed"):
    return outcomes.Test(name, verdict, message="ValueError: no", runs=runs)


def at(file, line, attempt=1, outcome="failed"):
    return outcomes.Run(attempt, 0, outcome, file=file, line=line)


@pytest.fixture
def annotations(tmp_path, monkeypatch):
    files = ["ci/test_a.py", "ci/helper.py", "lib/test_a.py", "other/test_a.py", "other/.git"]
    for name in [*(f"repository/{name}" for name in files), "outside/test_a.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("GITHUB_WORKSPACE", os.getcwd())
    Path("ci/docker-compose.test.yml").write_text("services: {cell: {image: a}}")
    Path("ci/harness.toml").write_text(
        "sources.near.path = '../lib'\nsources.far = { git = 'fetched', ref = 'v1' }\n"
        "suites.own.paths = '.'\nsuites.near = { source = 'near', paths = '.' }\n"
        "suites.far = { source = 'far', paths = '.' }"
    )

    def of(*tests, suite="own", checkout=None):
        request = RunRequest(sources=(("far", Path(checkout)),) if checkout else ())
        job = model.JobResult("cell", suite, "failed", tests=tests)
        results = model.Results(0, jobs=(job,), request=request)
        return commands_in(printed(lambda c: annotate(c, results, Path("ci/harness.toml"), False)))

    return of


def place_of(command):
    return command.properties.get("file"), command.properties.get("line")


@pytest.mark.parametrize(
    ("runs", "place"),
    [
        ([at("helper.py", 7)], ("ci/helper.py", "7")),
        ([at(None, None)], ("ci/test_a.py", None)),
        ([at("generated.py", 7)], ("ci/test_a.py", None)),
        ([at("../../outside/test_a.py", 7)], ("ci/test_a.py", None)),
        ([at("test_a.py", 1, outcome="stopped"), at("helper.py", 2)], ("ci/helper.py", "2")),
        ([at("test_a.py", 1), at("test_a.py", 2, attempt=2)], ("ci/test_a.py", "2")),
    ],
)
def test_a_failure_is_annotated_where_it_happened(annotations, runs, place):
    assert [place_of(annotation) for annotation in annotations(failure(*runs))] == [place]


@pytest.mark.parametrize(
    ("suite", "checkout", "place"),
    [
        ("near", None, ("lib/test_a.py", "7")),
        ("far", None, (None, None)),
        ("far", "lib", ("lib/test_a.py", "7")),
        ("far", "other", (None, None)),
        ("far", "../outside", (None, None)),
    ],
)
def test_only_files_of_the_repository_are_named(annotations, suite, checkout, place):
    (annotation,) = annotations(failure(at("test_a.py", 7)), suite=suite, checkout=checkout)
    assert place_of(annotation) == place


def test_annotations_beyond_the_limit_are_counted(annotations):
    tests = [failure(at("test_a.py", line), name=f"test_a.py::t{line}") for line in range(1, 14)]
    *errors, notice = annotations(*tests, failure(at("helper.py", 1), verdict="known"))
    assert [error.name for error in errors] == ["error"] * 10
    assert (notice.name, "3 more failures" in notice.data) == ("notice", True)


def test_a_summary_stays_within_the_limit(tmp_path):
    file = tmp_path / "summary"
    for _ in range(3):
        add_to_summary(file, "größer\n" * 70_000)
    assert (1 << 20) - 100 < file.stat().st_size <= 1 << 20
    assert file.read_text().endswith(
        "größer\n\nThis summary is cut short. report.html has all of it.\n"
    )


def test_renaming_for_an_upload_loses_no_file(tmp_path):
    names = ["a:b", "a%3Ab", "?" * 200, "?" * 201, os.fsdecode(b"\xff"), "plain"]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(str(number))
    assert len(make_uploadable(tmp_path)) == 4
    found = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert sorted(found.values()) == list("012345")
    assert all(re.fullmatch(r"[\w%-]+", name) for name in found)


def test_the_latest_attempt_is_found_by_number(tmp_path):
    for number in (1, 9, 10):
        (tmp_path / f"step/attempt-{number}").mkdir(parents=True)
    drop_earlier_attempts(tmp_path)
    assert os.listdir(tmp_path / "step") == ["attempt-10"]
