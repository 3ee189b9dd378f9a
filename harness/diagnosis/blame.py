"""Which of a log's findings is the root cause, and which rank is at fault.

A bystander is a rank that only waited for another, or lost it. No rank is a better answer than a
wrong one.
"""

import re
import signal
from collections.abc import Collection, Sequence

from harness.diagnosis.exits import Exit
from harness.diagnosis.findings import GPU_CATEGORIES, Finding
from harness.diagnosis.signatures import Role
from harness.results.outcomes import without_incidentals

_BARE_STATUS = re.compile(r"(?i)\W*exit ?code *:")


def choose_root(findings: Sequence[Finding]) -> Finding | None:
    """Take the first failure that the job did not survive, then look for what explains it."""
    live = _without_bystander_aborts([finding for finding in findings if not finding.excused])
    live = _without_aftermath_of_ctrl_c(live)
    candidates = _with_role(live, "cause", "exception", "symptom", "timeout")
    if is_failed_build(live):
        # A build's probes for optional frameworks print tracebacks on the way.
        candidates = _with_role(candidates, "cause") or candidates[::-1]
    # The banner says less than the failure that may follow it.
    warnings = _with_role(live, "warning")
    candidates += sorted(warnings, key=lambda finding: finding.signature.name == "timeout-banner")
    if follow_ons := _with_role(live, "follow-on"):
        suspects = [finding for finding in findings if finding.suspect]
        candidates += _with_role(suspects, "cause", "exception") + follow_ons
    if not candidates:
        return None
    root = candidates[0]
    if root.role in ("cause", "exception"):
        return root
    if root.role == "timeout":
        return _reason_for_waiting(root, live)
    return _explanation(root, live) or root


def is_failed_build(findings: Sequence[Finding]) -> bool:
    follow_ons = _with_role(findings, "follow-on")
    return any(finding.signature.category == "build" for finding in follow_ons)


def with_named_signal(root: Finding, findings: Sequence[Finding]) -> Finding:
    """For a bare exit status in a launcher's footer, prefer a later line that names its signal."""
    if not _BARE_STATUS.match(root.text):
        return root
    is_past_root = False
    for finding in findings:
        is_past_root |= finding is root
        is_later_and_alike = is_past_root and finding.signature is root.signature
        if is_later_and_alike and not _BARE_STATUS.match(finding.text):
            return finding
    return root


def _without_bystander_aborts(findings: Sequence[Finding]) -> list[Finding]:
    """A rank that loses a peer or gives up on one often aborts. That is no crash of its own."""
    bystanders: set[int | None] = set()
    kept = []
    for finding in findings:
        if finding.signature.bystander and finding.role != "warning":
            bystanders.add(finding.rank)
        if finding.rank is None:
            may_be_a_bystander = bool(bystanders)
        else:
            may_be_a_bystander = finding.rank in bystanders or None in bystanders
        if not (finding.signature.name == "abort" and may_be_a_bystander):
            kept.append(finding)
    return kept


def _without_aftermath_of_ctrl_c(findings: Sequence[Finding]) -> list[Finding]:
    """Processes fail in many ways as they are torn down.

    A known cause, or the exception of a rank that was not interrupted, may only be printed late.
    """
    interrupted = {finding.rank for finding in findings if finding.is_interruption}
    is_past_ctrl_c = False
    kept = []
    for finding in findings:
        is_of_another_rank = finding.rank is not None and finding.rank not in interrupted
        is_known_cause = finding.role == "cause" and finding.signature.category != "crash"
        if not is_past_ctrl_c or is_known_cause or (finding.raised and is_of_another_rank):
            kept.append(finding)
        is_past_ctrl_c |= finding.is_interruption
    return kept


def _reason_for_waiting(timeout: Finding, findings: Sequence[Finding]) -> Finding:
    """Prefer the error of a rank that did not wait, wherever in the log it is."""
    bystanders = _bystanders(findings)
    if None not in bystanders:
        for finding in _with_role(findings, "cause", "exception", "symptom"):
            if finding.rank is not None and finding.rank not in bystanders:
                return finding
    for finding in findings:
        if finding.blames is not None:
            return finding
    # Slurm reports an out-of-memory kill only when the step ends.
    reasons = [
        finding for finding in findings if finding.is_clue or finding.signature.name == "oom-kill"
    ]
    return _explanation(timeout, reasons) or timeout


def _explanation(symptom: Finding, findings: Sequence[Finding]) -> Finding | None:
    category = symptom.signature.category
    clues = [finding for finding in findings if finding.is_clue or finding.role == "timeout"]
    candidates = _with_role(findings, "cause") + clues
    explaining = [finding for finding in candidates if _explains(finding, category)]
    # When one cause shows in several libraries, lack of memory is the one behind the others.
    explaining.sort(key=lambda finding: finding.signature.category != "out-of-memory")
    if symptom.role == "symptom" and category == "crash" and symptom.rank is not None:
        explaining = [finding for finding in explaining if finding.rank in (symptom.rank, None)]
    if explaining:
        return explaining[0]
    if symptom.signature.name in ("failed-exit", "open-mpi-exit"):
        # A program that exits without an exception prints its reason last.
        for finding in reversed(findings):
            if finding.signature.name == "complaint":
                return finding
    return None


def _explains(finding: Finding, category: str) -> bool:
    signature = finding.signature
    if finding.role == "cause" and signature.category == "out-of-memory":
        return True
    return category == signature.category or category in signature.explains


def _bystanders(findings: Sequence[Finding]) -> set[int | None]:
    return {finding.rank for finding in findings if finding.signature.bystander}


def _with_role(findings: Sequence[Finding], *roles: Role) -> list[Finding]:
    return [finding for finding in findings if finding.role in roles]


def rank_at_fault(
    root: Finding, findings: Sequence[Finding], exits: Sequence[Exit], ranks: Collection[int]
) -> int | None:
    """`ranks` are those whose lines the log tells apart."""
    if root.blames is not None:
        return root.blames
    if root.signature.name in ("cut", "mismatched-collective"):
        # A traceback without its exception may be a bystander's.
        # Any rank may notice that two calls differ, and none can tell which is wrong.
        return None
    if root.signature.name.startswith(("interrupted", "stopped", "nccl-tests")):
        # A stop from outside reaches every rank, and rank 0 prints the totals of all.
        return None
    bystanders = _bystanders([finding for finding in findings if not finding.excused])
    is_a_bystanders_clue = root.is_clue and root.rank is not None and root.rank in bystanders
    if root.signature.bystander or is_a_bystanders_clue:
        # A bystander may be the first to exit, so blame only a rank that is known not to be one.
        if root.role == "follow-on" and None not in bystanders:
            return _first_to_fail([ended for ended in exits if ended.rank not in bystanders])
        return None
    if root.rank is None:
        return _rank_of_unlabelled(root, findings, exits, bystanders)
    affected = {finding.rank for finding in _alike(root, findings)}
    # A launcher that cannot start several ranks is at fault itself.
    is_shared = affected >= set(ranks) or root.signature.category == "launcher"
    return None if len(affected) > 1 and is_shared else root.rank


def _rank_of_unlabelled(
    root: Finding, findings: Sequence[Finding], exits: Sequence[Exit], bystanders: set[int | None]
) -> int | None:
    """Find the rank of a root cause whose own line names none."""
    if root.signature.category in ("launcher", "build"):
        return None
    suspects = [ended for ended in exits if ended.rank not in bystanders]
    if root.signature.name in ("killed", "oom-kill", "killed-by-hydra"):
        return _first_to_fail([ended for ended in suspects if ended.status == -signal.SIGKILL])
    if root.role == "symptom" and root.signature.category == "crash":
        signalled = [ended for ended in suspects if (ended.status or 0) < 0]
        if signalled:
            return _first_to_fail(signalled)
    if len(_alike(root, findings)) > 1 and root.role != "follow-on":
        return None
    if exits:
        return _first_to_fail(suspects, has_unnamed_bystander=None in bystanders)
    return _only_rank_with_gpu_error(root, findings)


def is_on_several_ranks(root: Finding, findings: Sequence[Finding]) -> bool:
    return not root.signature.bystander and root.raised and len(_alike(root, findings)) > 1


def _only_rank_with_gpu_error(root: Finding, findings: Sequence[Finding]) -> int | None:
    """A GPU library prints without a label, but the rank in which it failed then raises."""
    category = root.signature.category
    # One rank's NCCL error shows on its peers too.
    if category not in GPU_CATEGORIES or category == "nccl":
        return None
    live = [finding for finding in findings if not finding.excused]
    failures = _with_role(live, "cause", "symptom")
    ranks = {finding.rank for finding in failures if finding.signature.category == category}
    ranks.discard(None)
    return ranks.pop() if len(ranks) == 1 else None


def _alike(root: Finding, findings: Sequence[Finding]) -> list[Finding]:
    text = without_incidentals(root.text)
    return [
        finding
        for finding in findings
        if finding.signature is root.signature
        and not finding.is_repeat
        and without_incidentals(finding.text) == text
    ]


def _first_to_fail(exits: Sequence[Exit], has_unnamed_bystander: bool = False) -> int | None:
    """Name the first, unless others ended just like it and are not known to have waited."""
    if not exits:
        return None
    # A launcher kills the ranks that are left, and may list those first.
    not_killed = [ended for ended in exits if ended.is_first or ended.status != -signal.SIGKILL]
    failed = not_killed or exits
    first = next((ended for ended in failed if ended.is_first), failed[0])
    if has_unnamed_bystander and first.is_first:
        return first.rank
    has_rival = any(ended.rank != first.rank and ended.status == first.status for ended in failed)
    return None if has_rival else first.rank
