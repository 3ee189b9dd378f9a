"""Ranks with the same stack are shown once, so that an odd one stands out in every report."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.results import RANKS, hang, out_of_memory, results_of

from harness.agent import process_events
from harness.execution.logs import JobLogs
from harness.junit.writer import to_junit
from harness.reports.annotations import annotations_of
from harness.reports.console import Console
from harness.reports.html import to_html
from harness.reports.markdown import to_markdown
from harness.reports.terminal import print_summary
from harness.results import outcomes
from harness.results.counts import counts_of
from harness.results.ranks import group_ranks, message_of
from harness.util.text import name_ranks
from harness.verdicts.job.judging import judge


def terminal(results):
    stream = io.StringIO()
    print_summary(Console(stream), results, None)
    return stream.getvalue()


def page_data(results):
    return json.dumps(json.loads(re.search(r'json">(.*?)</script>', to_html(results))[1])["jobs"])


REPORTS = {
    "terminal": terminal,
    "markdown": lambda results: to_markdown(results, counts_of(results)),
    "junit": lambda results: ElementTree.fromstring(to_junit(results)).find(".//failure").text,
    "annotation": lambda results: annotations_of(results, lambda *_: None)[0].message,
    "html": page_data,
}


@pytest.fixture(scope="module")
def stuck():
    return hang()


def titles(*runs):
    return [group.title for group in group_ranks(runs)]


def failed(rank, details="", message="ValueError", **fields):
    return outcomes.Run(1, rank, "failed", message=message, details=details, **fields)


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        ([3], "rank 3"),
        ([2, 0, 1], "ranks 0, 1, 2"),
        ([0, 1, 2, 4, 6, 7], "ranks 0-2, 4, 6, 7"),
        ({*range(1024)} - {511}, "ranks 0-510, 512-1023"),
        (range(0, 1024, 2), f"ranks {', '.join(map(str, range(0, 32, 2)))} and 496 more"),
    ],
)
def test_ranks_are_named_by_their_ranges(ranks, name):
    assert name_ranks(ranks) == name


@pytest.mark.parametrize("report", REPORTS)
def test_one_odd_rank_in_1024_leads_and_the_rest_are_shown_once(stuck, report):
    text = REPORTS[report](results_of(stuck))
    assert text.count("waiting for rank 511") == 1
    assert text.index("rank 511 on node63: Timed out") < text.index("waiting for rank 511")
    assert "ranks 0-510, 512-1023 on 128 nodes" in text
    assert text.count("line 7 in test_hangs") == (report != "annotation")
    assert len(text) < 40_000


@pytest.mark.parametrize("report", REPORTS)
def test_the_only_node_is_not_named(stuck, report):
    test = replace(stuck, runs=tuple(replace(run, node="laptop") for run in stuck.runs))
    assert "laptop" not in REPORTS[report](results_of(test))


@pytest.mark.parametrize("report", ["terminal", "markdown", "annotation"])
def test_a_short_report_counts_the_ranks_that_it_leaves_out(report):
    runs = tuple(failed(rank, f"a.py:{rank}: ValueError") for rank in range(RANKS))
    text = REPORTS[report](results_of(outcomes.Test("a.py::t", "failed", runs=runs)))
    assert "report.html has 1016 more ranks." in text


def test_a_node_is_named_once(stuck):
    named = judge(stuck.id, stuck.runs, RANKS, names_nodes=True)
    assert message_of(named, True) == named.message == message_of(stuck, True) != stuck.message


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            "Thread 0x00007f01 (most recent call first):",
            "Thread 0x00007fab (most recent call first):",
        ),
        ("Exception in thread Thread-1, tid=77", "Exception in thread Thread-12, tid=4096"),
        ("self = <Model object at 0x7f3a10>", "self = <Model object at 0x55e0>"),
        ('File "/tmp/harness-a1_x/work/a.py"', 'File "/tmp/harness-9zz/work/a.py"'),
        (
            "main\nThread (most recent call first):\n a\nThread (most recent call first):\n b",
            "main\nThread (most recent call first):\n b\nThread (most recent call first):\n a",
        ),
    ],
)
def test_what_belongs_to_one_process_does_not_part_two_stacks(first, second):
    assert titles(failed(0, first), failed(1, second)) == ["ranks 0, 1"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ('File "a.py", line 3 in f', 'File "a.py", line 4 in f'),
        ("a.py:3: ValueError", "a.py:4: ValueError"),
        ('File "shard1.py", line 3 in f', 'File "shard2.py", line 3 in f'),
        (
            "main\nThread (most recent call first):\n a",
            "main\nThread (most recent call first):\n b",
        ),
        ("exited with code 1", "exited with code 137"),
    ],
)
def test_another_place_is_another_stack(first, second):
    assert titles(failed(0, first), failed(1, second)) == ["rank 0", "rank 1"]


def test_the_rank_at_fault_leads_then_the_rarest_and_last_those_that_passed():
    echo = outcomes.Cause("crash", 1, "peer gone", "", follow_on=True)
    runs = [outcomes.Run(1, 0, "passed"), failed(1, "echo", cause=echo)]
    runs += [outcomes.Run(1, rank, "stopped", details="usual") for rank in (2, 3)]
    runs.append(outcomes.Run(1, 4, "stopped", details="odd"))
    assert titles(*runs, failed(5)) == ["rank 5", "rank 1", "rank 4", "ranks 2, 3", "rank 0"]


@pytest.mark.parametrize("report", ["terminal", "markdown", "junit", "html"])
def test_an_odd_value_in_the_same_stack_is_shown(report):
    runs = [failed(rank, "a.py:3", "assert 3 == 4") for rank in range(RANKS)]
    runs[600] = failed(600, "a.py:3", "assert 7 == 4")
    text = REPORTS[report](results_of(outcomes.Test("a.py::t", "failed", runs=tuple(runs))))
    assert re.search(r"rank 600\W+assert 7 == 4", text)


def test_ranks_that_each_name_themselves_are_alike():
    killed = outcomes.Predicate("killed", is_passive=True)
    runs = [
        failed(n, message=f"Rank {n} on n{n} was killed", predicate=killed, node=f"n{n}")
        for n in range(2)
    ]
    (group,) = group_ranks(runs, shows_nodes=True)
    assert (group.summary, group.differences()) == ("ranks 0, 1 on n0, n1: killed", [])


@pytest.mark.parametrize(
    ("ranks", "start"), [(1, "rank 0 was killed"), (2, "ranks 0, 1 were killed")]
)
def test_a_death_is_said_of_all_the_ranks_that_had_it(ranks, start):
    test = out_of_memory(ranks)
    assert test.message == f"{start} by the kernel for lack of memory (SIGKILL)"
    assert group_ranks(test.runs)[0].message.startswith("killed by the kernel")


def test_the_log_has_each_stack_once_with_the_odd_one_first(tmp_path):
    def state(rank):
        frame = process_events.Frame("a.py", 9 if rank == 51 else 3, "test_a")
        function = "poll" if rank else "yield"
        native = [process_events.Frame("libmpi.so", 0, function)] if rank < 8 else []
        return rank, "testing", [[frame]], native

    fields = dict.fromkeys(process_events.Halted._fields, "")
    with JobLogs(tmp_path, Path(), ranked=True) as logs:
        logs.write(process_events.Halted(**{**fields, "processes": list(map(state, range(64)))}))
    log = (tmp_path / "job.log").read_text()
    assert re.findall(r"stack of (.*)", log) == ["rank 51", "ranks 0-50, 52-63"]
    assert [log.count(text) for text in ("line 3 in", "yield", "On ranks 1-7", "poll")] == [1] * 4
