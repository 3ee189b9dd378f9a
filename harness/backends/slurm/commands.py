"""Slurm's programs, and what `squeue` says of our jobs."""

import contextlib
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.util.errors import InfrastructureError
from harness.util.masking import is_secret

PROGRAMS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")

_TIMEOUT_SECONDS = 120
# Many jobs wait at once, and share one answer for this long.
_FRESH_SECONDS = 0.3
# The variables of an enclosing job would change what we ask for. These few do not, and are kept.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_ACCOUNT")
_FULL_QUEUE = re.compile(r"(Max|Grp)Submit|temporarily un")
_NO_CONTROLLER = re.compile(r"Unable to contact|Socket timed out|Zero Bytes|did not answer|standby")


class Refusal(InfrastructureError):
    """A program of Slurm's has failed. The message is in its own words."""

    @property
    def is_for_a_full_queue(self) -> bool:
        """Say whether the job would be taken once others have left the queue."""
        return bool(_FULL_QUEUE.search(str(self)))

    @property
    def is_unanswered(self) -> bool:
        return bool(_NO_CONTROLLER.search(str(self)))


@dataclass(frozen=True)
class JobState:
    state: str
    nodes: str
    partition: str
    reason: str

    @property
    def is_starting(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "REQUEUED")

    @property
    def is_in_the_queue(self) -> bool:
        return self.is_starting or self.state in ("RUNNING", "SUSPENDED", "COMPLETING")


def without_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name in _KEPT_VARIABLES
        or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_"))
    }


class Commands:
    """Runs Slurm's programs for all the jobs of one backend, which share its recent `squeue`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        # Only a site with accounting needs the last.
        names = (*PROGRAMS, "sacctmgr")
        self.paths = {name: shutil.which(name, path=environ.get("PATH")) for name in names}
        # Slurm stores a batch job's variables, so secrets are left out.
        self.environment = {
            name: value
            for name, value in without_job_variables(environ).items()
            if name in _KEPT_VARIABLES or not is_secret(name, value)
        }
        self._states: dict[str, JobState] = {}
        self._listed_at = 0.0
        self._mutex = threading.Lock()

    def path(self, program: str) -> str:
        if path := self.paths[program]:
            return path
        raise InfrastructureError(f"{program} is not on PATH. Run the harness on a login node")

    def run(self, program: str, *arguments: str, stdin: str = "") -> str:
        return self.completed(program, *arguments, stdin=stdin).stdout

    def completed(
        self, program: str, *arguments: str, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        try:
            done = subprocess.run(
                [self.path(program), *arguments],
                input=stdin,
                env=self.environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                # Ctrl-C is for us to act on.
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise Refusal(f"{program} did not answer within {_TIMEOUT_SECONDS} s") from None
        if done.returncode:
            output = done.stderr or done.stdout
            message = "; ".join(line.strip() for line in output.split("\n") if line.strip())
            raise Refusal(message or f"{program} exited with code {done.returncode}")
        return done

    def state_of(self, job: str) -> JobState | None:
        """Return None for a job that Slurm has forgotten."""
        with self._mutex:
            if job not in self._states or time.monotonic() > self._listed_at + _FRESH_SECONDS:
                self._states = self.our_jobs()
                self._listed_at = time.monotonic()
            return self._states.get(job)

    def our_jobs(self) -> dict[str, JobState]:
        options = ["--me", "--noheader", "--all", "--states=all", "--format=%A|%T|%N|%P|%r"]
        states = {}
        for line in self.run("squeue", *options).splitlines():
            job, *fields = line.split("|", 4)
            if len(fields) == 4:
                states[job] = JobState(*fields)
        return states

    def host_names(self, nodes: str) -> list[str]:
        return self.run("scontrol", "show", "hostnames", nodes).split()

    def addresses(self, nodes: Sequence[str]) -> dict[str, str]:
        """A node's name is Slurm's own, and need not be one that a resolver knows."""
        addresses = {node: node for node in nodes}
        # A site may keep its nodes' settings private.
        with contextlib.suppress(Refusal):
            listing = self.run("scontrol", "--oneliner", "show", "node", ",".join(nodes))
            addresses.update(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", listing, re.M))
        return addresses
