"""What keeps a job from running here, as far as is known before anything is built."""

from harness.config.pins import arg_value
from harness.plan import Job
from harness.runtimes.protocol import Runtime
from harness.schedule.demand import gpus_needed
from harness.schedule.machine import Machine
from harness.text import count_of


def obstacle_to(job: Job, runtime: Runtime, machine: Machine, without_gpus: bool) -> str | None:
    needed, present = gpus_needed(job), len(machine.gpus)
    if needed > present and not without_gpus:
        if not present:
            return "this machine has no GPU"
        return f"it needs {count_of(needed, 'GPU')}, and this machine has {present}"
    kind = arg_value(job.cell, "MPI_KIND")
    if job.suite.ranks and job.launcher == "mpi" and kind not in (None, "OpenMPI"):
        return f"the cell has {kind}, and the launchers are Open MPI and Gloo"
    return runtime.obstacle(job.cell, job.suite.isolated)
