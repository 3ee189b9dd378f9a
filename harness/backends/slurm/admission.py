"""Ask Slurm, without submitting, whether it could ever run a job."""

import re

from harness.backends.slurm.batch import SCRIPT
from harness.backends.slurm.commands import Commands, Refusal
from harness.backends.slurm.partitions import Partitions
from harness.backends.slurm.submission import Submission

# These count only the user's own jobs.
_OWN_SUBMIT_LIMIT = re.compile(r"QOSMaxSubmitJobPerUserLimit|AssocMaxSubmitJobLimit")
_NO_NODES = re.compile(r"configuration (is )?not available|Required node not available|are busy")
_IN_PARTITION = re.compile(r" in partition (\S+)")


def why_never(commands: Commands, partitions: Partitions, submission: Submission) -> str | None:
    """What will pass by itself is no reason."""
    # A job may end, or a node come back, just after a refusal. So only a second one is believed.
    for _ in range(2):
        try:
            done = commands.completed("sbatch", "--test-only", *submission.options, stdin=SCRIPT)
        except Refusal as refusal:
            why = _why_final(refusal, commands, partitions, submission)
        else:
            return _why_too_long(done.stderr, partitions, submission)
        if not why:
            return None
    return why


def _why_final(
    refusal: Refusal, commands: Commands, partitions: Partitions, submission: Submission
) -> str | None:
    words = str(refusal)
    if _OWN_SUBMIT_LIMIT.search(words) and not _may_have_jobs(commands):
        # Sites close an account with a limit of 0.
        return f"you may submit no job at all under this account and QOS ({words})"
    if refusal.is_for_a_full_queue or refusal.is_unanswered:
        return None
    if not _NO_NODES.search(words):
        return words
    if shortage := partitions.shortage(submission.partition, submission.size):
        return f"{shortage} ({words})"
    return words if partitions.are_in_service(submission.partition, submission.size) else None


def _may_have_jobs(commands: Commands) -> bool:
    try:
        return any(job.is_in_the_queue for job in commands.our_jobs().values())
    except Refusal:
        return True


def _why_too_long(plan: str, partitions: Partitions, submission: Submission) -> str | None:
    """--test-only ignores the time limit. It names the partition, which a site may have changed."""
    chosen = _IN_PARTITION.search(plan)
    if not chosen:
        return None
    partition = chosen[1]
    if submission.partition and partition in submission.partition.split(","):
        # The job may go to any of those that were named.
        partition = submission.partition
    limit = partitions.time_limit(partition)
    if not (limit and submission.minutes and submission.minutes > limit):
        return None
    return (
        f"it asks for {submission.minutes} min, and the partition {partition} allows {limit}. "
        "Set `time_limit_minutes` under [slurm] to that or less"
    )
