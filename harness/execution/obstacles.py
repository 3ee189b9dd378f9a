"""What a run cannot do on this machine, and what it was asked for but did not run."""

from collections.abc import Mapping

from harness.agent.spec import enclosing_ids
from harness.backends.local.machine import Machine
from harness.backends.resources import gpus_needed
from harness.builders.protocol import Runtime
from harness.pins.check import Checker
from harness.pins.pinned import arg_value
from harness.plan.jobs import Job, Plan
from harness.results.model import JobResult
from harness.results.names import BUILD, PINS
from harness.util.patterns import matches
from harness.util.text import count_of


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


def unserved_selectors(plan: Plan, results: Mapping[str, JobResult]) -> tuple[str, ...]:
    served = [job for job in results.values() if job.status not in ("not-run", "not-applicable")]
    asked = {"cell": plan.selection.cells, "suite": plan.selection.suites}
    return tuple(
        f"--{kind} {pattern}"
        for kind, patterns in asked.items()
        for pattern in patterns
        if not any(matches(getattr(job, kind), pattern) for job in served)
    )


def unmatched_tests(plan: Plan, results: Mapping[str, JobResult]) -> tuple[str, ...]:
    tried = [(job, results[job.name]) for job in plan.jobs if not job.keyword]
    asked = (t for job, r in tried if r.ran or r.status == "deselected" for t in job.tests)
    tests = [test for _, result in tried for test in result.tests]
    found = {name for test in tests for name in enclosing_ids(test.id)}
    # A file that failed to import may well hold the test.
    broken = {test.id for test in tests if test.is_red}
    return tuple(
        test
        for test in dict.fromkeys(asked)
        if test not in found and broken.isdisjoint([*enclosing_ids(test), BUILD, PINS])
    )
