"""The summary in the terminal and in summary.md: the grid, and what a failure says."""

import io
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from support.metrics import measured_night
from support.results import matrix, results_of

from harness.history.regressions import with_regressions
from harness.junit.writer import to_junit
from harness.reports.console import Console
from harness.reports.grid import grid_of
from harness.reports.markdown import to_markdown
from harness.reports.terminal import print_summary
from harness.results import model, outcomes
from harness.results.counts import counts_of
from harness.results.notices import Notice
from harness.util import masking


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def printed(monkeypatch):
    def print_at(results, width=80, stream=io.StringIO):
        monkeypatch.setattr("os.environ", {"COLUMNS": str(width), "NO_COLOR": "1"})
        console = Console(stream())
        print_summary(console, results, None)
        return console.stream.getvalue()

    return print_at


def markdown(results):
    return to_markdown(results, counts_of(results))


@pytest.mark.parametrize(
    ("status", "verdicts", "label"),
    [
        ("passed", "passed passed skipped", "PASS 2 passed"),
        ("passed", "passed flaky", "PASS 1 passed, 1 flaky"),
        ("known", "passed known known", "KNOWN 2 of 3 failed"),
        ("failed", "passed known failed error skipped", "FAIL 2 of 4 failed"),
        ("deselected", "", "-"),
    ],
)
def test_a_label_counts_what_explains_the_status(status, verdicts, label):
    tests = tuple(outcomes.Test("a", verdict) for verdict in verdicts.split())
    job = model.JobResult("c", "s", status, tests=tests)
    assert grid_of(model.Results(1, jobs=(job,))).label(job) == label


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("suites", [1, 6, 30])
def test_the_grid_fits_the_terminal_and_has_every_job_that_ran(printed, width, suites):
    text = printed(matrix(suites), width, Terminal)
    assert max(map(len, text.splitlines())) <= width
    assert text.count("KNOWN 1 of 2 failed") == 3 * suites


def test_each_entry_stays_under_its_heading_when_the_grid_is_turned(printed):
    jobs = [
        model.JobResult(cell, f"a-suite-with-a-long-name-{n}", "passed")
        for cell in ("old", "new")
        for n in range(3)
    ]
    jobs[-1] = replace(jobs[-1], status="failed")
    assert printed(model.Results(1, jobs=tuple(jobs))).splitlines()[1:5] == [
        "                            old   new",
        "a-suite-with-a-long-name-0  PASS  PASS",
        "a-suite-with-a-long-name-1  PASS  PASS",
        "a-suite-with-a-long-name-2  PASS  FAIL",
    ]


def test_what_did_not_run_is_said_once(printed):
    for text in (printed(matrix()), markdown(matrix())):
        assert "NOT RUN in 5 cells:" in text
        assert text.count("this machine has no GPU") == 1
        assert text.count("gpu-cuda11.8") == 5
        assert "1 suite n/a in every cell: the cell pins no PyTorch" in text
        assert "torch" not in text


@pytest.mark.parametrize(
    "change",
    [
        {"reason": "its source is missing"},
        {"status": "passed", "reason": None},
        {"tests": (outcomes.Test("a", "failed"),)},
    ],
)
def test_a_cell_keeps_its_row_unless_one_reason_tells_all(change):
    *others, last = matrix().jobs
    grid = grid_of(model.Results(1, jobs=(*others, replace(last, **change))))
    assert last.cell in grid.rows
    assert [len(idle.cells) for idle in grid.idle] == [4]


def test_a_run_to_which_nothing_applies_says_why(printed):
    jobs = tuple(job for job in matrix().jobs if job.suite == "torch")
    assert "n/a in 8 cells: the cell pins no PyTorch" in printed(model.Results(1, jobs=jobs))


def test_only_a_terminal_has_wrapped_sentences_and_they_keep_secrets(printed, monkeypatch):
    monkeypatch.setattr(masking, "_secrets", masking._Secrets())
    masking.learn_secrets({"API_TOKEN": "correct horse battery"})
    message = "word " * 13 + "correct horse battery" + " more" * 9
    results = results_of(outcomes.Test("a", "failed", message=message))
    wrapped = printed(results, stream=Terminal)
    assert max(map(len, wrapped.splitlines())) <= 80
    assert "horse" not in wrapped
    assert masking.mask(message) in printed(results)


def test_a_red_metric_names_the_pins_that_changed_since_it_was_good(printed, tmp_path):
    nights = [("2.18", 100)] * 3 + [("2.19", 101), ("2.19", 99)] * 4 + [("2.20", (66, 65, 67))] * 3
    for number, (pin, value) in enumerate(nights, 1):
        results = with_regressions(measured_night(number, pin=pin, cell=value), tmp_path / "h.db")
    written = ElementTree.fromstring(to_junit(results)).findtext("*/*/failure")
    for text in (printed(results), markdown(results), written):
        assert "Changed since its last good run: pin NCCL: 2.19 -> 2.20\n" in text


def test_only_a_new_failure_is_put_down_to_what_changed(printed):
    tests = [outcomes.Test(name, "failed", message=f"{name} broke") for name in ("old", "new")]
    changes = (
        model.Change("still", "cell", "suite", "old"),
        model.Change("new", "cell", "suite", "new"),
    )
    news = model.News(changes, {"cell/suite": {"pin NCCL": ("1", "2")}})
    text = printed(replace(results_of(*tests), news=news))
    assert "new broke\n    Changed since the last green run: pin NCCL: 1 -> 2" in text
    assert text.count("Changed since") == 1


def junit_case(results):
    return ElementTree.fromstring(to_junit(results)).find("*/testcase")


def noticing(name, *notices, verdict="passed", ranks=(0,), **fields):
    runs = tuple(outcomes.Run(1, rank, verdict, notices=notices) for rank in ranks)
    return outcomes.Test(name, verdict, runs=runs, **fields)


DEATH = Notice("thread", "A thread died of ValueError: batch 7", "in prefetch", "data.py", 12)


def test_a_death_in_passing_tests_is_quoted_once_with_its_place(printed):
    results = results_of(noticing("a", DEATH, ranks=(0, 1)), noticing("b", DEATH))
    for text in (printed(results), markdown(results)):
        assert text.count(DEATH.message) == 1
        assert "a, ranks 0, 1, data.py:12, and 1 other test" in text
    written = junit_case(results).findtext("system-err")
    assert written == f"{DEATH.message} (ranks 0, 1, data.py:12)\nin prefetch"


@pytest.mark.parametrize(("error", "count"), [("Empty: no batch", 1), ("ValueError: batch 7", 0)])
def test_a_death_in_a_failed_test_follows_its_message_unless_it_is_the_cause(printed, error, count):
    cause = outcomes.Cause("user-code", 0, error, "Look.")
    text = printed(results_of(noticing("a", DEATH, verdict="failed", message=error, cause=cause)))
    assert text.count(DEATH.message) == text.count(f"{error}\n    Also: {DEATH.message}") == count


def test_warnings_are_bounded_and_the_projects_own_come_first(printed):
    noise = [Notice("warning", f"DeprecationWarning: old {n}") for n in range(50)]
    own = Notice("warning", "UserWarning: ours", file="test_a.py", line=3)
    tests = [noticing(f"t{n}", *noise) for n in range(100)]
    results = results_of(*tests, noticing("last", own))
    text = printed(results)
    assert "Warnings\n  UserWarning: ours\n    cell/suite  last, rank 0, test_a.py:3\n" in text
    assert (text.count("Deprecation"), markdown(results).count("Deprecation")) == (4, 19)
    assert "report.html has 46 more." in text


def test_rates_are_listed_from_the_highest_and_notes_follow_each_failure(printed):
    note = "It passes alone."
    results = results_of(
        outcomes.Test("rare", "failed", message="no", rate=(1, 300), notes=(note,)),
        outcomes.Test("often", "failed", message="no", rate=(150, 300), notes=(note,)),
        outcomes.Test("fine", "passed", rate=(0, 300)),
        outcomes.Test("never ran", "skipped", rate=(0, 300)),
    )
    for text in (printed(results), markdown(results)):
        assert text.count(note) == 2
        table = text.partition("Rates of failure")[2]
        assert table.index("150 of 300 runs (50%)") < table.index("1 of 300 runs (0.333%)")
        assert "1 other test never failed in 300 runs." in table
    assert f"{note}\n\nFailed in 1 of 300 runs" in junit_case(results).findtext("failure")
