"""What is made of `sinfo`'s answers, for sites that the test cluster is not like."""

import pytest

from harness.backends.slurm.commands import Refusal
from harness.backends.slurm.partitions import Partitions, Size, gpus_in

SINFO = """\
cpu*|90|64|256000|(null)|1-infinite|2-12:00:00|alloc
gpu|3|32|512000|gpu:a100:4(S:0-1),nic:2|1-2|4:00:00|mix
gpu|1|32|512000|gpu:h100:8(S:0),gpu:1g.10gb:7|1-2|4:00:00|drain*
big|9|64|1|(null)|4-infinite|infinite|idle~
"""


class Site:
    def __init__(self, **answers):
        self.answers = answers

    def run(self, program, *_arguments):
        if program not in self.answers:
            raise Refusal("Access/permission denied")
        return self.answers[program]


@pytest.mark.parametrize(
    ("names", "size", "shortage", "are_in_service"),
    [
        ("gpu", Size(2, 4, 9000, 4, "a100"), None, True),
        ("gpu", Size(1, 4, 9000, 8, None), None, False),
        ("gpu", Size(2, 4, 9000, 8, None), "gpu has 1", False),
        ("gpu", Size(3, 4, 9000, 1, "a100"), "gpu allows a job 1-2", True),
        ("big", Size(2, 1, 0, 0, None), "big allows a job 4-infinite", False),
        ("cpu,gpu", Size(1, 65, 0, 0, None), "cpu has none, and gpu has none", False),
        # A site's plugin may send a job to any partition.
        (None, Size(1, 1, 9000, 1, "a100"), None, True),
    ],
)
def test_a_shortage_is_told_from_nodes_that_are_down(names, size, shortage, are_in_service):
    partitions = Partitions(Site(sinfo=SINFO))
    found = partitions.shortage(names, size)
    assert (found and found.partition("the partition ")[2]) == shortage
    assert partitions.are_in_service(names, size) == are_in_service


def test_limits_of_time_and_memory():
    partitions = Partitions(Site(sinfo=SINFO))
    names = None, "gpu", "gpu,cpu", "gpu,big", "unknown"
    assert list(map(partitions.time_limit, names)) == [3600, 240, 3600, None, None]
    assert list(map(partitions.lack_memory, (None, "big", "big,cpu"))) == [False, True, False]
    lifted = Partitions(Site(sinfo=SINFO, sacctmgr="\nDenyOnLimit,PartitionTimeLimit\n"))
    assert lifted.time_limit("gpu") is None


def test_nothing_is_assumed_of_a_site_that_hides_its_nodes():
    partitions = Partitions(Site())
    size = Size(999, 1, 1, 0, None)
    assert (partitions.shortage("gpu", size), partitions.time_limit("gpu")) == (None, None)
    assert not (partitions.are_in_service("gpu", size))
    assert not (partitions.lack_memory("gpu"))


@pytest.mark.parametrize(
    ("gres", "count"),
    [("gpu:2(IDX:0-1)", 2), ("gpu:2080:4", 4), ("gpu:a:1(S:0),gpu:b:2", 3), ("vgpu:4,shard:8", 0)],
)
def test_gpus_are_counted(gres, count):
    assert gpus_in(gres) == count
