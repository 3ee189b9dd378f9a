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
_STARTING = ("PENDING", "CONFIGURING", "REQUEUED")
# A job waits for one of these until someone changes it or the cluster.
_PERMANENT_REASONS = re.compile(
    r"Partition(Config|TimeLimit)|BadConstraints|Invalid\w+|\w+NotAllowed"
    r"|(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)|MaxMemPerLimit|DependencyNeverSatisfied"
)
# sbatch refuses a job for one of these until others have left the queue.
_FULL_QUEUE = re.compile(r"(Max|Grp)Submit|temporarily un")
# These count only the user's own jobs.
_OWN_SUBMIT_LIMIT = re.compile(r"QOSMaxSubmitJobPerUserLimit|AssocMaxSubmitJobLimit")
_NO_CONTROLLER = re.compile(r"Unable to contact|Socket timed out|Zero Bytes|did not answer|standby")
_NO_NODES = re.compile(r"configuration (is )?not available|Required node not available|are busy")
_IN_PARTITION = re.compile(r" in partition (\S+)")


def why_never(commands: Commands, partitions: Partitions, submission: Submission) -> str | None:
    """Ask without submitting. What will pass by itself is no reason."""
    try:
        plan = _test(commands, submission)
    except Refusal as refusal:
        words = str(refusal)
        if _OWN_SUBMIT_LIMIT.search(words) and _has_a_limit_of_zero(commands, submission):
            return f"you may submit no job at all under this account and QOS ({words})"
        if _FULL_QUEUE.search(words) or _NO_CONTROLLER.search(words):
            return None
        if _NO_NODES.search(words):
            return partitions.why_never(submission.partition, submission.size, words)
        return words
    # --test-only ignores the time limit. It does name the partition, which a site may have changed.
    chosen = _IN_PARTITION.search(plan)
    if not chosen:
        return None
    partition = chosen[1]
    if partition in (submission.partition or "").split(","):
        # The job may go to any of those that were named.
        partition = submission.partition
    limit = partitions.time_limit(partition)
    if limit and (submission.minutes or 0) > limit:
        return (
            f"it asks for {submission.minutes} min, and the partition {partition} allows {limit}. "
            "Set `time_limit_minutes` under [slurm] to that or less"
        )
    return None


def _test(commands: Commands, submission: Submission) -> str:
    return commands.completed("sbatch", "--test-only", *submission.options, stdin=SCRIPT).stderr


def _has_a_limit_of_zero(commands: Commands, submission: Submission) -> bool:
    """Sites close an account in this way. Ask again, since our last job may just have ended."""
    try:
        if not _has_jobs(commands):
            _test(commands, submission)
    except Refusal as refusal:
        return bool(_OWN_SUBMIT_LIMIT.search(str(refusal))) and not _has_jobs(commands)
    return False


def _has_jobs(commands: Commands) -> bool:
    return any(map(_is_in_the_queue, commands.our_jobs().values()))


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
            words = str(refusal)
            is_overdue = wait.seconds > last_answer + _CONTROLLER_TIMEOUT_SECONDS
            if _FULL_QUEUE.search(words):
                last_answer = wait.seconds
            elif is_overdue or not _NO_CONTROLLER.search(words):
                raise
            seconds = min(1 + wait.seconds / 10, _LONGEST_RESUBMIT_SECONDS)
            wait.pause(f"Slurm takes no more jobs for now ({words})", seconds)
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
        if not (job_state and job_state.state in _STARTING):
            how = f" as {job_state.state} ({job_state.reason})" if job_state else ""
            raise InfrastructureError(f"Slurm job {job} ended{how} before it was of any use")
        why = job_state.reason if _PERMANENT_REASONS.fullmatch(job_state.reason) else None
        if job_state.reason == "PartitionNodeLimit":
            # It can also mean that nodes are down.
            why = partitions.why_never(job_state.partition, submission.size, job_state.reason)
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
    return bool(job_state and job_state.state in (*_STARTING, "RUNNING", "SUSPENDED", "COMPLETING"))
