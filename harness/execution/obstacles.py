"""What keeps a job from running, as far as is known before anything is built."""

from harness.compat.check import Checker
from harness.config.pins import arg_value
from harness.plan import Job
from harness.runtimes.protocol import Runtime
from harness.schedule.demand import gpus_needed
from harness.schedule.machine import Machine
from harness.text import count_of


def obstacle_to(
    job: Job, runtime: Runtime, machine: Machine, checker: Checker, without_gpus: bool = False
) -> str | None:
    needed, present = gpus_needed(job), len(machine.gpus)
    if needed and not without_gpus:
        if not present:
            return "this machine has no GPU"
        if needed > present:
            return f"it needs {count_of(needed, 'GPU')}, and this machine has {present}"
        for finding in checker.on_machine(job.cell, gpu_facts(machine)):
            if finding.is_red:
                return finding.message.removesuffix(".")
    kind = arg_value(job.cell, "MPI_KIND")
    if job.suite.ranks and job.launcher == "mpi" and kind not in (None, "OpenMPI"):
        return f"its MPI_KIND is '{kind}', and the launchers are for 'OpenMPI' and 'None' (Gloo)"
    return runtime.obstacle(job.cell, job.suite.isolated)


def gpu_facts(machine: Machine) -> dict[str, str]:
    """A job may be leased any of the GPUs, so the oldest counts."""
    inventory = machine.inventory
    if not (inventory.gpus and inventory.driver):
        return {}
    major, minor = min(gpu.compute_capability for gpu in inventory.gpus)
    return {"driver": inventory.driver, "compute-capability": f"{major}.{minor}"}
