"""Status 0 means that all that was selected is truly as declared, and a healthy project gets it.

HARNESS_TESTS_SEQUENCES=FIRST:END plays other seeds. A failure prints its whole sequence.
"""

import os
from dataclasses import fields

import pytest

from harness.plan.request import RunRequest, Selection
from model.bench import opened_bench
from model.options import VALUES
from model.sequence import Sequence

SEEDS = range(*map(int, os.environ.get("HARNESS_TESTS_SEQUENCES", "0:2000").split(":")))
BATCH = 500
KINDS = (
    *("run", "report", "--failed", "--resume", "--reuse", "--fail-on", "--repeat"),
    *("--shard", "--allow-deselected", "--against-plan"),
)


@pytest.fixture
def bench():
    with opened_bench() as opened:
        yield opened


def test_every_field_of_a_request_has_values_to_draw():
    names = {field.name for record in (RunRequest, Selection) for field in fields(record)}
    assert names - {"selection"} == VALUES.keys()


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_every_exit_status_is_true(bench, first):
    for seed in range(first, first + BATCH):
        Sequence(seed, bench).play()
    # A model that only ever saw one answer would prove nothing.
    assert all(bench.statuses[kind, is_red] for kind in KINDS for is_red in (False, True))
