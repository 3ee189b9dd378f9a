"""The Slurm backend."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence

from harness.backends.cluster.backend import ClusterBackend, QueueWait, Share
from harness.backends.local.process import ProcessRunner
from harness.backends.protocol import Allocation, Resources
from harness.backends.slurm.admission import why_never
from harness.backends.slurm.batch import SCRIPT, batch_job
from harness.backends.slurm.cells import (
    EnvironmentOf,
    StepCommand,
    converter_for,
    in_container,
    on_shared_files,
)
from harness.backends.slurm.commands import PROGRAMS, Commands, Refusal
from harness.backends.slurm.enclosing import Enclosing
from harness.backends.slurm.partitions import Partitions
from harness.backends.slurm.steps import Steps, srun_options
from harness.backends.slurm.submission import Submission, submission_for
from harness.builders.checks import Check
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.config.clusters import Slurm
from harness.plan.jobs import Job
from harness.plan.request import RunRequest
from harness.sources.volumes import create_missing_sources, missing_source
from harness.util.cache import cache_root
from harness.util.concurrency import Cancel
from harness.util.errors import Unavailable
from harness.util.text import count_of

_NO_ENROOT = (
    "enroot is not on PATH, so each job imports its image on each node, within its own memory and "
    "time. Run the harness where enroot is, or raise the suite's `memory` by the image's size."
)


class SlurmBackend(ClusterBackend):
    """Submits a batch job for each job, or shares out the allocation that we are in."""

    name = "slurm"

    def __init__(
        self,
        settings: Slurm,
        environment_of: EnvironmentOf | None,
        environ: Mapping[str, str],
        request: RunRequest,
        cancel: Cancel,
    ) -> None:
        """`environment_of` is for cells on the shared file system. Without it, they are images."""
        super().__init__(settings, request, cancel)
        self._settings = settings
        self._environment_of = environment_of
        self._environ = environ
        self._commands = Commands(environ)
        self._is_venv = request.runtime == "venv"
        self._partitions = Partitions(self._commands)
        self._enclosing = None
        if job := environ.get("SLURM_JOB_ID"):
            self._enclosing = Enclosing(self._commands, job)
        # Each user has a folder, since CUDA keeps its files private.
        self._cuda_cache = cache_root(environ) / f"cuda-{os.getuid()}"

    def why_not_runnable(self, job: Job) -> Unavailable | None:
        if self._enclosing:
            gpus = Share.of(self._resources(job)).gpus
            if why := self._enclosing.why_too_small(job.suite.nodes, gpus):
                return Unavailable(why)
        return (
            super().why_not_runnable(job) or self._unmountable(job.cell) or missing_source(job.cell)
        )

    def warnings(self, job: Job) -> Sequence[str]:
        if self._environment_of or converter_for(self._settings, self._environ):
            return ()
        return [_NO_ENROOT]

    def submission(self, prepared: Prepared, resources: Resources) -> str:
        job = self._enclosing.job if self._enclosing else "JOB"
        options = srun_options(job, "NODE", self._gpu_options(resources))
        step = shlex.join(
            ["srun", *options, *self._step_command(prepared, resources).argv, "NODE_SERVER"]
        )
        steps = f"# on {count_of(resources.nodes, 'node')}:\n{step}"
        if self._enclosing:
            return steps
        sbatch = shlex.join(["sbatch", *self._submission(resources).options])
        return f"{sbatch} <<'END'\n{SCRIPT}END\n{steps}"

    def checks(self) -> Iterator[Check]:
        if missing := [name for name in PROGRAMS if not self._commands.paths[name]]:
            yield Check("Slurm", "missing", f"no {', '.join(missing)} on PATH", "use a login node")
            return
        try:
            answer = self._commands.run("scontrol", "ping").strip()
        except Refusal as refusal:
            yield Check("Slurm", "missing", str(refusal))
            return
        yield Check("Slurm", "ok" if " UP" in answer else "missing", " ".join(answer.split()))
        if self._enclosing:
            nodes = count_of(len(self._enclosing.gpus_by_node), "node")
            yield Check("allocation", "ok", f"jobs share the {nodes} of job {self._enclosing.job}")

    def why_never(self, prepared: Prepared, resources: Resources) -> str | None:
        if self._enclosing:
            return None
        return why_never(self._commands, self._partitions, self._submission(resources))

    @contextlib.contextmanager
    def _hold(
        self, prepared: Prepared, resources: Resources, wait: QueueWait
    ) -> Iterator[Allocation]:
        create_missing_sources(prepared.cell)
        gpus = Share.of(resources).gpus
        if gpus:
            self._cuda_cache.mkdir(0o700, parents=True, exist_ok=True)
        step_command = self._step_command(prepared, resources)
        if self._enclosing:
            holding = self._enclosing.share(resources.nodes, gpus, wait)
        else:
            submission = self._submission(resources)
            holding = batch_job(
                self._commands, self._partitions, resources.name, submission, wait, self._cancel
            )
        with holding as (job, nodes):
            steps = Steps(self._commands, job, step_command, self._settings.scratch, self._cancel)
            try:
                with steps.started(nodes, gpus, self._gpu_options(resources), wait) as servers:
                    yield servers
            finally:
                if self._enclosing:
                    self._enclosing.lose(steps.lost)

    def _submission(self, resources: Resources) -> Submission:
        return submission_for(self._settings, resources, self._partitions, self._environ)

    def _gpu_options(self, resources: Resources) -> list[str]:
        """A step inherits what its job asked for, which is right only if that was for each node."""
        gpus = Share.of(resources).gpus
        if not gpus:
            return ["--gres=none"]
        if not self._enclosing and self._submission(resources).has_gres:
            return []
        # Slurm 22.05 refuses --gres here if another node of the job has fewer.
        return [f"--gpus={gpus}"]

    def _unmountable(self, cell: Cell) -> Unavailable | None:
        if self._environment_of:
            return ProcessRunner(self._environment_of).why_not_runnable(cell, ())
        for volume in cell.container.volumes:
            if volume.kind != "bind":
                return Unavailable(f"only Docker can mount the volume at {volume.target}")
        return None

    def _step_command(self, prepared: Prepared, resources: Resources) -> StepCommand:
        cuda_cache = str(self._cuda_cache) if resources.gpus else None
        if self._environment_of:
            return on_shared_files(prepared, self._environment_of, self._is_venv, cuda_cache)
        return in_container(prepared, self._settings, cuda_cache, self._environ)
