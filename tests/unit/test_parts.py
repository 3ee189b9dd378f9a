"""When one part has run all that another did, and which splits still stand."""

import pytest

from harness.results import outcomes
from harness.results.model import Check, Part, ShardRecord
from harness.results.parts import Split, cover, is_whole, of_one_split, repeats, standing_splits

A = "t/a.py::a"
B = "t/b.py::b"
FP16 = {"options": {"env": "fp16"}}


def part(started=1, ending="finished", shard=None, **keys):
    record = ShardRecord(*shard, "") if shard else None
    return Part(started, ending, shard=record, **keys)


@pytest.mark.parametrize(
    "keys",
    [{"keyword": "a"}, {"selected": (A,)}, {"pytest_options": ("-m", "a")}, {"shard": (1, 2)}],
)
def test_a_narrower_part_repeats_only_its_like(keys):
    narrow = part(**keys)
    whole = part()
    assert (is_whole(narrow), repeats(narrow, whole)) == (False, False)
    assert (repeats(narrow, narrow), repeats(whole, narrow)) == (True, True)


@pytest.mark.parametrize(
    ("later", "earlier", "scope", "expected"),
    [
        ({"shard": (2, 2)}, {"shard": (1, 2)}, None, False),
        ({"shard": (1, 2), "setup": FP16}, {"shard": (1, 2)}, None, False),
        ({"keyword": "a"}, {"keyword": "a", "selected": None}, None, False),
        ({"selected": (A,)}, {"selected": (A, B)}, None, False),
        ({"selected": (A,)}, {"selected": (A, B)}, "t/a.py", True),
        ({"selected": (A,)}, {"selected": ("t",)}, "t/a.py", False),
    ],
)
def test_a_part_repeats_only_what_it_was_asked_for(later, earlier, scope, expected):
    assert repeats(part(**later), part(**earlier), scope) == expected


def test_a_part_that_is_no_shard_is_of_no_split():
    assert not of_one_split(part(), part(shard=(1, 2)))


def test_a_file_is_not_covered_if_its_folder_was_left_out():
    later = part(selected=("u",), left_out=("t",), is_listed=True)
    assert not cover([later], part(), "t/a.py")


@pytest.mark.parametrize(
    ("later", "stands"),
    [
        ([part(2)], False),
        ([part(1)], True),
        ([part(2, "unfinished")], True),
        ([part(2, setup=FP16)], True),
        ([part(2, shard=(1, 2))], True),
        ([part(2, shard=(1, 2)), part(3, shard=(2, 2))], False),
    ],
)
def test_a_split_stands_until_the_same_has_run_whole(later, stands):
    first = part(shard=(1, 3))
    assert any(first in split.parts for split in standing_splits([first, *later])) == stands


@pytest.mark.parametrize(
    ("endings", "last"),
    [
        (["finished", "not-run"], "finished"),
        (["finished", "unfinished"], "unfinished"),
        (["not-run"], "not-run"),
    ],
)
def test_only_a_shard_that_was_tried_replaces_an_earlier_one(endings, last):
    (split,) = standing_splits([part(n, ending, (1, 2)) for n, ending in enumerate(endings)])
    assert [shard.ending for shard in split.parts] == [last]


def test_a_split_has_the_tests_and_open_checks_of_each_shard_and_is_listed_only_if_all_are():
    test = outcomes.Test(A, "failed")
    check = Check("pin", "LIB")
    first = part(shard=(1, 2), tests=(test,), checks=(check,), is_listed=True, left_out=(B,))
    split = Split([first, part(2, shard=(2, 2))])
    assert (split.as_one_part().tests, split.as_one_part().is_listed) == ((test,), False)
    assert (split.checks, split.dropped_tests()) == ((check,), [])
