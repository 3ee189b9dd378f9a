"""Which of this machine's GPUs a job may get, or why none will do."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.backends.local.gpus import Gpu, GpuInventory
from harness.config.cell import Cell
from harness.pins.check import Checker, Finding
from harness.pins.pinned import build_flags, system_version
from harness.plan.jobs import Job
from harness.util.errors import InfrastructureError, Unavailable
from harness.util.text import count_of


@dataclass(frozen=True)
class Placement:
    inventory: GpuInventory
    # None with --no-check.
    checker: Checker | None
    runtime: str

    def findings(self, cell: Cell, gpu: Gpu) -> list[Finding]:
        facts = {
            "runtime": self.runtime,
            "driver": self.inventory.driver or "",
            "gpu-name": gpu.name,
            "compute-capability": "{}.{}".format(*gpu.compute_capability),
        }
        return self.checker.on_machine(cell, facts) if self.checker else []

    def fit_for(self, cell: Cell) -> list[Gpu]:
        """List the GPUs that no rule is against, newest first."""
        by_model = {gpu.name: gpu for gpu in self.inventory.gpus}
        unfit = {name for name, gpu in by_model.items() if self._objection(cell, gpu)}
        fit = (gpu for gpu in self.inventory.gpus if gpu.name not in unfit)
        return sorted(fit, key=lambda gpu: gpu.compute_capability, reverse=True)

    def choices(self, job: Job) -> list[Gpu]:
        """List the GPUs to lease from, best first. Raise if there are too few."""
        fit, needed = self.fit_for(job.cell), job.gpus_needed
        groups = [fit]
        if needed > 1 and not (job.suite.workers and needed <= _processes(job)):
            # These GPUs work together, so they are all whole or all slices.
            groups = [[gpu for gpu in fit if not gpu.is_slice]]
            groups += [] if _against_slices(job) else [[gpu for gpu in fit if gpu.is_slice]]
        for group in groups:
            if len(group) >= needed:
                # A card that is much older than the rest is there for a display.
                oldest = group[needed - 1].compute_capability[0] - 1
                return [gpu for gpu in group if gpu.compute_capability[0] >= oldest]
        if self.inventory.fault:
            raise InfrastructureError(self.inventory.fault)
        raise Unavailable(self._shortage(job, fit))

    def _shortage(self, job: Job, fit: Sequence[Gpu]) -> str:
        present, needed = self.inventory.gpus, job.gpus_needed
        if not present and self.inventory.undivided:
            return "this machine's GPUs are in MIG mode, and have no slices"
        if not present:
            return "this machine has no GPU"
        needs = f"it needs {count_of(needed, 'GPU')}"
        if len(fit) < len(present) and (not fit or len(fit) < needed <= len(present)):
            unfit = max((g for g in present if g not in fit), key=lambda g: g.compute_capability)
            objection = self._objection(job.cell, unfit)
            return f"{needs}, and only {len(fit)} will do. {objection}" if fit else objection
        if needed > len(present):
            return f"{needs}, and this machine has {len(present)}"
        why = _against_slices(job) or "they cannot be used together with whole ones"
        return f"{needs}, and MIG slices will not do, since {why}"

    def _objection(self, cell: Cell, gpu: Gpu) -> str:
        red = (finding.message for finding in self.findings(cell, gpu) if finding.is_red)
        return next(red, "").removesuffix(".")


def _processes(job: Job) -> int:
    suite = job.suite
    return job.gpus_needed if suite.workers == "auto" else suite.ranks or suite.workers or 1


def _against_slices(job: Job) -> str | None:
    if job.gpus_needed > _processes(job):
        return "CUDA shows a process only one"
    if system_version(job.cell, "nccl") or "NCCL" in build_flags(job.cell).values():
        return "NCCL does not work between them"
    return None
