"""A batch job that only holds nodes for us, and that does not outlive us."""

import contextlib
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator

from harness.backends.cluster.backend import QueueWait
from harness.backends.slurm.commands import Commands, JobState, Refusal
from harness.backends.slurm.partitions import Partitions
from harness.backends.slurm.submission import Submission
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError

_SIGNAL_SECONDS = 20
_LEASE_SECONDS = 120
_CONTROLLER_TIMEOUT_SECONDS = 120
_LONGEST_POLL_SECONDS = 10
_LONGEST_RESUBMIT_SECONDS = 30
# URG is ignored until the trap is set, so an early one does no harm.
SCRIPT = f"""\
#!/bin/sh
# Holds the nodes while the harness runs steps on them, and ends if its signals stop.
trap 'left={_LEASE_SECONDS}' URG
left={_LEASE_SECONDS}
while [ "$left" -gt 0 ]; do sleep 1; left=$((left - 1)); done
"""
# Runs its arguments when its stdin closes, which is when we are done or when we die.
_GUARD = 'read -r _; exec "$@"'
# A job waits for one of these until someone changes it or the cluster.
_PERMANENT_REASONS = re.compile(
    r"Partition(Config|TimeLimit)|BadConstraints|Invalid\w+|\w+NotAllowed"
    r"|(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)|MaxMemPerLimit|DependencyNeverSatisfied"
)


@contextlib.contextmanager
def batch_job(
    commands: Commands,
    partitions: Partitions,
    title: str,
    submission: Submission,
    wait: QueueWait,
    cancel: Cancel,
) -> Iterator[tuple[str, list[str]]]:
    """Yield the id and the nodes of a job that is running."""
    safe_title = re.sub(r"[^\w.+-]", "-", title, flags=re.ASCII)
    name = f"harness-{safe_title}-{secrets.token_hex(4)}"
    cancelling = [commands.path("scancel"), "--me", f"--name={name}"]
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "harness-guard", *cancelling],
        env=commands.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    job = None
    is_over = threading.Event()
    try:
        job = _submit(commands, [f"--job-name={name}", *submission.options], wait)
        running = _await_start(commands, partitions, job, submission, wait)
        nodes = commands.host_names(running.nodes)
        threading.Thread(target=_keep_alive, args=(commands, job, is_over), daemon=True).start()
        yield job, nodes
    finally:
        is_over.set()
        timeout = 1.5 if cancel.requested else 5
        deadline = time.monotonic() + timeout
        with contextlib.suppress(subprocess.TimeoutExpired, Refusal):
            # This closes the guard's stdin, so it cancels the job.
            guard.communicate(timeout=deadline - time.monotonic())
            while job and _is_in_the_queue(commands.state_of(job)) and time.monotonic() < deadline:
                time.sleep(0.1)


def _submit(commands: Commands, options: list[str], wait: QueueWait) -> str:
    last_answer = wait.seconds
    while True:
        try:
            submitted = commands.run("sbatch", "--parsable", *options, stdin=SCRIPT)
            break
        except Refusal as refusal:
            is_overdue = wait.seconds > last_answer + _CONTROLLER_TIMEOUT_SECONDS
            if refusal.is_for_a_full_queue:
                last_answer = wait.seconds
            elif is_overdue or not refusal.is_unanswered:
                raise
            seconds = min(1 + wait.seconds / 10, _LONGEST_RESUBMIT_SECONDS)
            wait.pause(f"Slurm takes no more jobs for now ({refusal})", seconds)
    # A site's plugins may print lines of their own.
    ids: list[str] = re.findall(r"^(\d+)(?:;.*)?$", submitted, re.MULTILINE)
    if not ids:
        raise InfrastructureError(f"sbatch gave no job id, but: {submitted.strip()}")
    return ids[-1]


def _await_start(
    commands: Commands, partitions: Partitions, job: str, submission: Submission, wait: QueueWait
) -> JobState:
    last_answer = wait.seconds
    while True:
        try:
            job_state = commands.state_of(job)
            last_answer = wait.seconds
        except Refusal as refusal:
            if wait.seconds > last_answer + _CONTROLLER_TIMEOUT_SECONDS:
                raise
            wait.pause(str(refusal), _LONGEST_POLL_SECONDS)
            continue
        if job_state and job_state.state == "RUNNING":
            return job_state
        if not (job_state and job_state.is_starting):
            how = f" as {job_state.state} ({job_state.reason})" if job_state else ""
            raise InfrastructureError(f"Slurm job {job} ended{how} before it was of any use")
        why = job_state.reason if _PERMANENT_REASONS.fullmatch(job_state.reason) else None
        if job_state.reason == "PartitionNodeLimit":
            # It can also mean that nodes are down.
            why = partitions.shortage(job_state.partition, submission.size)
        if why:
            raise InfrastructureError(
                f"Slurm can never start job {job}: {why}. Compare what `--dry-run` "
                "shows with the limits of the partition and the account"
            )
        seconds = min(0.2 + wait.seconds / 10, _LONGEST_POLL_SECONDS)
        wait.pause(f"Slurm job {job} is {job_state.state} ({job_state.reason})", seconds)


def _keep_alive(commands: Commands, job: str, is_over: threading.Event) -> None:
    while not is_over.wait(_SIGNAL_SECONDS):
        with contextlib.suppress(Refusal):
            commands.run("scancel", "--batch", "--signal=URG", job)


def _is_in_the_queue(job_state: JobState | None) -> bool:
    return bool(job_state and job_state.is_in_the_queue)
