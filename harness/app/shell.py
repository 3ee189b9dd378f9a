"""A user's own command in a cell, set up as a job would be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.agent.layout import TESTS_FOLDER
from harness.backends.local.gpus import GpuLocks, find_gpus, lease_folder
from harness.execution.agent import Site
from harness.execution.cells import Cells, FailedBuild
from harness.plan.jobs import Job, Plan
from harness.sources.checkouts import Sources
from harness.sources.git import GitCache
from harness.sources.workload import workload_of
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError, Unavailable

_ENTER = f"""\
mkdir -p {TESTS_FOLDER} && cd {TESTS_FOLDER} || exit
[ $# -gt 0 ] && exec "$@"
command -v bash >/dev/null && exec bash --norc
exec sh
"""


def open_shell(
    plan: Plan,
    cells: Cells,
    job: Job | None,
    checkouts: Mapping[str, Path],
    argv: Sequence[str],
    environ: Mapping[str, str],
    cancel: Cancel,
) -> int:
    """In a GPU cell, the shell leases every GPU that is free."""
    cell = plan.cells[0]
    try:
        site = Site(cells.runtime, cells.prepared(cell))
        if job:
            sources = Sources(plan.project, checkouts, GitCache(environ, cancel))
            files = workload_of(job, sources.tree_of(job, lambda: cells.installed(cell)).root).files
            site = replace(
                site, files=files, environment=job.suite.env, isolated=job.suite.isolated
            )
        if obstacle := cells.runtime.obstacle(cell, site.isolated):
            raise Unavailable(obstacle)
    except (Unavailable, FailedBuild) as reason:
        raise InfrastructureError(f"No shell in {cell.name}: {reason}.") from reason
    present = [gpu.uuid for gpu in find_gpus(environ).gpus] if cell.gpu else []
    locks = GpuLocks(present, lease_folder(environ))
    site = replace(site, gpus=[gpu for _ in present for gpu in locks.take(1) or ()])
    try:
        command = site.command(["sh", "-c", _ENTER, "sh", *argv], {})
        return cells.runtime.interact(site.prepared, command)
    finally:
        locks.give_back(site.gpus)
