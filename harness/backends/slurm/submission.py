"""What `sbatch` is asked for: the job's needs, less what the site's own options replace."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.backends.cluster.backend import Share
from harness.backends.protocol import Resources
from harness.backends.slurm.partitions import Partitions, Size
from harness.config.clusters import Slurm

_MIN_DEFAULT_MINUTES = 60
# The generic resources by which a job gets GPUs, or parts of one.
_GPU_GRES = re.compile(r"(^|,)(gres[:/])?(gpu|shard|mps)\b")


@dataclass(frozen=True)
class Submission:
    options: list[str]
    size: Size
    partition: str | None
    # The time limit, unless the site's options give it.
    minutes: int | None
    # It asks for its GPUs with --gres, and not with one of the --gpus options.
    has_gres: bool


def submission_for(
    settings: Slurm, resources: Resources, partitions: Partitions, environ: Mapping[str, str]
) -> Submission:
    share = Share.of(resources)
    partition = _partition(settings, share, environ)
    site_gres = _value_of(settings, "--gres") or ""
    has_site_gres = bool(_GPU_GRES.search(site_gres))
    # Slurm refuses two ways of asking for one thing, so the site's own way replaces ours.
    has_site_cpus = _has(settings, r"--cpus-per-\w+|-c.*")
    omits_memory = _has(settings, r"--mem(-per-\w+)?") or partitions.lack_memory(partition)
    has_site_gpus = has_site_gres or _has(settings, r"--gpus.*|-G.*")
    size = Size(
        resources.nodes,
        0 if has_site_cpus else math.ceil(share.half_cores / 2),
        0 if omits_memory else share.mebibytes,
        0 if has_site_gpus else share.gpus,
        settings.gpu_type,
    )
    minutes = None
    if not _has(settings, r"--time|-t.*"):
        limit = partitions.time_limit(partition)
        minutes = settings.time_limit_minutes or _default_minutes(resources, limit)
    constraint = (share.gpus and settings.gpu_constraint) or settings.constraint
    values = {
        "--nodes": size.nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": size.cpus,
        "--mem": size.mebibytes and f"{size.mebibytes}M",
        "--time": minutes,
        "--partition": partition,
        "--account": settings.account,
        "--constraint": constraint,
        "--output": "/dev/null",
        "--chdir": "/",
    }
    options = [f"{name}={value}" for name, value in values.items() if value]
    if resources.exclusive and not _has(settings, "--exclusive|--oversubscribe|-s"):
        options.append("--exclusive")
    options += ["--no-requeue", *settings.options]
    if size.gpus:
        # Only the last --gres counts, so it repeats the site's others, such as a local disk.
        kind = f"gpu:{size.gpu_type}" if size.gpu_type else "gpu"
        options.append(f"--gres={kind}:{size.gpus},{site_gres}".removesuffix(","))
    return Submission(options, size, partition, minutes, has_gres=has_site_gres or size.gpus > 0)


def _partition(settings: Slurm, share: Share, environ: Mapping[str, str]) -> str | None:
    if in_options := _value_of(settings, "--partition", "-p"):
        return in_options
    if share.gpus and settings.gpu_partition:
        return settings.gpu_partition
    return settings.partition or environ.get("SBATCH_PARTITION")


def _default_minutes(resources: Resources, limit: int | None) -> int:
    """Allow three times what the job took last time."""
    seconds = resources.seconds or 0
    minutes = max(_MIN_DEFAULT_MINUTES, math.ceil(3 * seconds / 60))
    return min(minutes, limit or minutes)


def _has(settings: Slurm, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word.partition("=")[0]) for word in settings.options)


def _value_of(settings: Slurm, long: str, short: str | None = None) -> str | None:
    """Return the value that the site's options last give to one option."""
    value = None
    words = settings.options
    for word, following in zip(words, [*words[1:], None], strict=False):
        if word in (long, short):
            value = following
        elif word.startswith(f"{long}="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word.removeprefix(short)
    return value
