"""How the coordinator compares the ranks' collectives."""

import random
from types import SimpleNamespace

import pytest

from harness.agent import call_records as records
from harness.agent import check_events, process_events, protocol
from harness.agent.coordinator import call_groups
from harness.agent.coordinator.calls import CallWatch
from harness.agent.flight_recorder import Entry, Group, world_name
from harness.agent.spec import AttemptSpec


class Ranks:
    """Plays the records of some ranks, each of which has begun the test "t"."""

    def __init__(self, size=2, joined=None, **keys):
        self.published = []
        self.size = size
        self.now = 0
        spec = AttemptSpec(timeout=99, startup_timeout=99, grace=10, ranks=size, **keys)
        self.watch = CallWatch(spec, self.published.append)
        for rank in range(size if joined is None else joined):
            self.write(rank, records.Joined("mpi", "world", rank, size, False))
            self.write(rank, records.Entered("mpi", "g", "G", size))
        self.start("t")

    def play(self, event):
        self.watch.observe(event, self.now)
        self.watch.review(self.now)

    def write(self, rank, record):
        self.write_together([(rank, record)])

    def write_together(self, written):
        lines = [records.to_line(rank, 7, record).decode() for rank, record in written]
        distinct = list(dict.fromkeys(lines))
        self.play(check_events.Calls(distinct, list(map(distinct.index, lines))))

    def call(self, rank, name="Bcast", **fields):
        self.write(rank, records.Call("mpi", "g", name, **fields))

    def start(self, test, *ranks):
        for rank in ranks or range(self.size):
            self.play(protocol.Started(rank, test))

    def finish(self, *ranks, test="t", outcome="passed", is_done=True):
        for rank in ranks or range(self.size):
            self.write(rank, records.Rested(is_done, False))
            self.play(protocol.Finished(rank, test, outcome, "", 0, [], False, []))

    def end(self):
        self.play(protocol.Ended())
        return [event for event in self.published if isinstance(event, check_events.CallsCompared)]

    @property
    def found(self):
        return [event for event in self.published if isinstance(event, check_events.Mismatched)]


def blamed(found):
    return [rank for _, rank, _, _ in found.blamed]


def test_a_pass_after_a_plugins_rerun_says_what_was_not_compared():
    ranks = Ranks()
    for rank in (0, 1):
        ranks.call(rank)
        ranks.play(protocol.Rerun(rank, "t"))
        ranks.call(rank)
    ranks.finish()
    (compared,) = ranks.end()
    assert (compared.calls, compared.gap, ranks.found) == (1, "", [])
    assert "after its first failure were not compared" in compared.notice


@pytest.mark.parametrize("field", ["op", "dtype", "length", "root"])
def test_the_odd_rank_is_named_however_the_records_are_interleaved(field):
    chance = random.Random(field)
    ranks = Ranks(3)
    turns = [0, 1, 2] * 50
    chance.shuffle(turns)
    made = [0, 0, 0]
    for rank in turns:
        made[rank] += 1
        ranks.call(rank, **{field: 2 if rank == 1 and made[rank] in (31, 40) else 1})
    ranks.finish()
    (found,) = ranks.found
    assert (found.test, found.call, blamed(found)) == ("t", "Call 31 on G", [1])
    assert found.sides == [([0, 2], f"called Bcast({field}=1)"), ([1], f"called Bcast({field}=2)")]
    assert ranks.watch.is_out_of_step


def test_what_is_unknown_matches_anything():
    ranks = Ranks()
    ranks.call(0, "Bcast", dtype="int32")
    ranks.call(1, None)
    ranks.finish()
    assert ranks.end() == [check_events.CallsCompared("t", 1, [0, 1], [], "", "")]
    assert not ranks.found


def test_one_more_batch_is_traced_back_to_where_the_lines_part():
    ranks = Ranks()
    for rank, lines in enumerate([(5, 5, 5, 6), (5, 5, 6)]):
        for line in lines:
            ranks.call(rank, file="a.py", line=line)
    ranks.finish()
    (found,) = ranks.found
    assert (found.call, blamed(found)) == ("Call 4 on G", [1])
    assert "since call 3: rank 0 at a.py:5, rank 1 at a.py:6" in found.hint


def test_calls_after_a_failure_are_not_compared_but_the_next_test_s_are():
    ranks = Ranks()
    ranks.call(0, "Allreduce")
    ranks.play(protocol.Failed(1, "t", "call", "own", "", ""))
    ranks.call(1, "Barrier")
    ranks.finish(outcome="failed")
    assert not ranks.found
    ranks.start("u")
    ranks.call(0, root=0)
    ranks.call(1, root=1)
    ranks.finish(test="u")
    assert [(found.test, found.call) for found in ranks.found] == [("u", "Call 1 on G")]


@pytest.mark.parametrize(("is_in_thread", "found"), [(True, []), (False, [("t", [1])])])
def test_only_a_thread_at_work_may_make_its_call_in_the_next_test(is_in_thread, found):
    ranks = Ranks()
    ranks.call(0)
    ranks.finish(is_done=False)
    ranks.start("u")
    ranks.call(1, is_in_thread=is_in_thread)
    if not is_in_thread:
        ranks.call(0)
    ranks.finish(test="u")
    ranks.end()
    assert [(one.test, blamed(one)) for one in ranks.found] == found


@pytest.mark.parametrize("seed", range(30))
def test_what_is_found_does_not_depend_on_how_many_records_come_together(seed):
    chance = random.Random(seed)
    program = [records.Call("mpi", chance.choice("gh"), "Bcast", line=n % 3) for n in range(60)]
    odd = chance.randrange(40)
    programs = []
    for rank in range(3):
        own = [call._replace(root=int(rank == 1 and n >= odd)) for n, call in enumerate(program)]
        refused = [records.Call("mpi", "g", "Scan"), records.Raised("mpi", "g", False)]
        own[odd // 2 : odd // 2] = refused * (rank == 2)
        programs.append([records.Entered("mpi", "h", "H", 3), *own])
    turns = [rank for rank, own in enumerate(programs) for _ in own]
    chance.shuffle(turns)
    written = [(rank, programs[rank].pop(0)) for rank in turns]
    ranks = Ranks(3)
    while written:
        count = chance.choice([1, 5, 200])
        ranks.write_together(written[:count])
        del written[:count]
    ranks.finish()
    group = program[odd].group
    number = [call.group for call in program[: odd + 1]].count(group)
    (found,) = ranks.found
    assert (found.call, blamed(found)) == (f"Call {number} on {group.upper()}", [1])


def test_a_group_may_get_the_name_of_one_that_another_rank_has_yet_to_destroy():
    ranks = Ranks()
    for rank in (0, 1):
        ranks.write(rank, records.Freed("mpi", "g"))
        ranks.write(rank, records.Entered("mpi", "g", "the second", 2))
        ranks.call(rank, root=rank)
    ranks.finish()
    assert [found.call for found in ranks.found] == ["Call 1 on the second"]


def test_stores_of_one_name_in_two_folders_make_two_worlds(tmp_path):
    def name(path):
        return world_name(SimpleNamespace(_get_default_store=lambda: SimpleNamespace(path=path)))

    (tmp_path / "link").symlink_to(tmp_path / "a")
    assert name(f"{tmp_path}/a/store") == name(f"{tmp_path}/link/store")
    assert name(f"{tmp_path}/a/store") != name(f"{tmp_path}/b/store")


def test_calls_of_a_library_that_only_a_parent_has_started_are_ignored():
    ranks = Ranks()
    ranks.write(0, records.Entered("torch", "g", "G", 2))
    ranks.write(0, records.Call("torch", "g", "barrier"))
    ranks.finish()
    assert (ranks.end(), ranks.found) == ([], [])


def test_a_script_s_left_over_call_is_not_paired_with_one_of_a_later_test():
    ranks = Ranks(script=["python"], script_name="script")
    ranks.finish(1)
    ranks.start("u", 1)
    ranks.call(1)
    ranks.call(1)
    ranks.call(0)
    ranks.finish(0)
    assert [(found.test, blamed(found)) for found in ranks.found] == [("t", [1])]


@pytest.mark.parametrize(("is_from_library", "counts"), [(False, []), (True, ["if failed"])])
def test_a_call_that_raised_may_have_been_meant_to(is_from_library, counts):
    ranks = Ranks()
    ranks.call(0, "Scan")
    ranks.write(0, records.Raised("mpi", "g", is_from_library))
    ranks.call(0)
    ranks.call(1)
    ranks.finish()
    assert [found.counts for found in ranks.found] == counts
    assert not ranks.watch.is_out_of_step


def test_an_expected_call_counts_only_if_it_is_not_withdrawn():
    ranks = Ranks()
    ranks.call(0, "all_reduce", is_expected=True)
    ranks.now = 50
    ranks.call(1, "barrier")
    ranks.write(0, records.Withdrawn("mpi", "g"))
    ranks.call(0, "barrier")
    ranks.finish()
    assert not ranks.found


def test_a_call_on_another_group_does_not_make_an_expected_one_count():
    ranks = Ranks()
    for rank in (0, 1):
        ranks.write(rank, records.Entered("mpi", "h", "H", 2))
        ranks.call(rank, "all_reduce", is_expected=True)
        ranks.write(rank, records.Call("mpi", "h", "barrier"))
        ranks.write(rank, records.Withdrawn("mpi", "g"))
        ranks.call(rank, root=rank)
    ranks.finish()
    assert [found.call for found in ranks.found] == ["Call 1 on G"]


def test_ranks_that_stay_in_different_calls_get_only_the_grace():
    ranks = Ranks()
    ranks.call(0, "Barrier")
    ranks.call(1)
    ranks.watch.review(2)
    assert (ranks.watch.is_stuck(9), ranks.watch.is_stuck(11)) == (False, True)
    ranks.finish()
    assert not ranks.watch.is_stuck(12)


def test_a_rank_with_no_record_is_absent_and_the_others_calls_have_a_bound(monkeypatch):
    monkeypatch.setattr(call_groups, "MAX_CALLS_AHEAD", 5)
    ranks = Ranks(joined=1)
    for _ in range(9):
        ranks.call(0)
    (compared,) = ranks.end()
    assert (compared.calls, compared.ranks, compared.absent) == (9, [0], [1])
    assert compared.gap == "rank 0 got over 5 calls ahead on G"


@pytest.mark.parametrize(
    ("other", "phase", "sides"),
    [
        ("barrier", "testing", ["called all_reduce", "called barrier"]),
        (None, "waiting", ["called all_reduce", "finished the test without it"]),
        # It is only late.
        (None, "testing", []),
        ("all_reduce", "testing", []),
    ],
)
@pytest.mark.parametrize("has_failed", [False, True])
def test_the_flight_recorder_names_the_call_of_a_hang(other, phase, sides, has_failed):
    ranks = Ranks(joined=0)
    if has_failed:
        ranks.play(protocol.Failed(1, "t", "call", "Failed: Timeout (>2.0s)", "", ""))
        sides = []
    for rank, name in enumerate(["all_reduce", other]):
        # The first differs too, but holds nobody up.
        entries = [Entry(1, "broadcast", "IF"[rank], [[1]], True, 60, None, None, False)]
        if name:
            entries.append(Entry(2, name, "", [], False, 60, None, None, False))
        groups = {"0": Group([0, 1], entries, len(entries))}
        ranks.play(check_events.FlightRecord(rank, "world", rank, False, groups))
    states = [
        process_events.ProcessState(0, "testing", []),
        process_events.ProcessState(1, phase, []),
    ]
    ranks.play(process_events.Halted("timeout", states, 9, ""))
    assert [text for found in ranks.found for _, text in found.sides] == sides
