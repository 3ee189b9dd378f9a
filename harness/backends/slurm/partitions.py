"""What `sinfo` says of the partitions.

Slurm refuses in the same words a job that is too large and one whose nodes are down. Counting the
nodes tells them apart.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.backends.slurm.commands import Commands
from harness.util.concurrency import Once
from harness.util.errors import InfrastructureError
from harness.util.text import count_of

_FORMAT = "%P|%D|%c|%m|%G|%s|%l|%t"
_ROW = re.compile(r"^([^|\n]+)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)\|([\w-]+)\|(.*)\|(.*)$", re.M)
_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+")
_GPUS = re.compile(r"\bgpu:(?:([^:,(]+):)?(\d+)(?=[,(\s]|$)")
_IN_SERVICE = ("idle", "mix", "alloc", "comp")


def gpus_in(gres: str, gpu_type: str | None = None) -> int:
    """Count the GPUs in a list of generic resources, such as gpu:a100:2(S:0),nic:1."""
    return sum(int(count) for kind, count in _GPUS.findall(gres) if gpu_type in (None, kind))


@dataclass(frozen=True)
class Size:
    """What a job asks of each node. 0 stands for what only the site's options say."""

    nodes: int
    cpus: int
    mebibytes: int
    gpus: int
    gpu_type: str | None

    def __str__(self) -> str:
        parts = []
        if self.cpus:
            parts.append(count_of(self.cpus, "CPU"))
        if self.mebibytes:
            parts.append(f"{self.mebibytes} MiB of memory")
        if self.gpus:
            parts.append(count_of(self.gpus, f"{self.gpu_type or ''} GPU".strip()))
        nodes = count_of(self.nodes, "node")
        return f"{nodes} with {', '.join(parts)}" if parts else nodes


@dataclass(frozen=True)
class _Group:
    """The nodes of one partition that are alike."""

    partition: str
    is_default: bool
    count: int
    cpus: int
    mebibytes: int
    gres: str
    # The partition's limits, as sinfo prints them: 1-infinite, and 1-12:00:00.
    job_sizes: str
    time_limit: str
    is_in_service: bool

    def fits(self, size: Size) -> bool:
        has_gpus = gpus_in(self.gres, size.gpu_type) >= size.gpus
        return has_gpus and self.cpus >= size.cpus and self.mebibytes >= size.mebibytes

    def allows(self, nodes: int) -> bool:
        least, *_ = limits = self.job_sizes.split("-")
        most = limits[-1]
        if least.isdecimal() and nodes < int(least):
            return False
        return not most.isdecimal() or nodes <= int(most)


class Partitions:
    """One serves a backend. It reads the settings once, and the nodes' states whenever asked.

    `names` is what --partition takes, or None if the site chooses. A site may hide its nodes, and
    nothing is then assumed about them.
    """

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._groups: Once[list[_Group]] = Once()
        self._has_lifting_qos: Once[bool] = Once()

    def lack_memory(self, names: str | None) -> bool:
        """Say whether Slurm was told nothing of the nodes' memory, and so takes each for 1 MiB."""
        groups = self._chosen(names)
        return bool(groups) and all(group.mebibytes <= 1 for group in groups)

    def time_limit(self, names: str | None) -> int | None:
        """Return the most minutes that a job may ask for, if there is a limit."""
        limits = []
        for group in self._chosen(names):
            match = _TIME.fullmatch(group.time_limit)
            if not match:
                return None
            days, hours, minutes = map(int, match.groups("0"))
            limits.append((24 * days + hours) * 60 + minutes)
        if not limits or self._has_lifting_qos.get("", self._some_qos_lifts_time_limits):
            return None
        return max(limits)

    def shortage(self, names: str | None, size: Size) -> str | None:
        """Say why no partition could hold a job, even with all its nodes in service."""
        by_partition: dict[str, list[_Group]] = {}
        for group in _named(self._read(), names):
            by_partition.setdefault(group.partition, []).append(group)
        shortages = []
        for partition, groups in by_partition.items():
            count = sum(group.count for group in groups if group.fits(size))
            if count < size.nodes:
                shortages.append(f"{partition} has {count or 'none'}")
            elif not groups[0].allows(size.nodes):
                shortages.append(f"{partition} allows a job {groups[0].job_sizes}")
            else:
                return None
        if not shortages:
            return None
        return f"it needs {size}, and the partition {', and '.join(shortages)}"

    def are_in_service(self, names: str | None, size: Size) -> bool:
        """Say whether all the nodes that fit a job are known to be in service."""
        fitting = [group for group in _named(self._read(), names) if group.fits(size)]
        return bool(fitting) and all(group.is_in_service for group in fitting)

    def _chosen(self, names: str | None) -> list[_Group]:
        groups = _named(self._groups.get("", self._read), names)
        return [group for group in groups if names or group.is_default]

    def _read(self) -> list[_Group]:
        listing = self._ask("sinfo", "--all", "--exact", "--noheader", f"--format={_FORMAT}")
        groups = []
        for name, count, cpus, memory, gres, job_sizes, limit, state in _ROW.findall(listing):
            group = _Group(
                partition=name.removesuffix("*"),
                is_default=name.endswith("*"),
                count=int(count),
                cpus=int(cpus),
                mebibytes=int(memory),
                gres=gres,
                job_sizes=job_sizes,
                time_limit=limit,
                is_in_service=state in _IN_SERVICE,
            )
            groups.append(group)
        return groups

    def _some_qos_lifts_time_limits(self) -> bool:
        flags = self._ask("sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=flags")
        return "PartitionTimeLimit" in flags

    def _ask(self, program: str, *arguments: str) -> str:
        try:
            return self._commands.run(program, *arguments)
        except InfrastructureError:
            return ""


def _named(groups: Sequence[_Group], names: str | None) -> list[_Group]:
    return [group for group in groups if not names or group.partition in names.split(",")]
