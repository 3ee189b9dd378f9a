"""Blame the rank that left a test, where the others have only lost it or waited for it in vain."""

import math
import re
from collections.abc import Sequence

from harness.diagnosis import cause_of
from harness.results.outcomes import Predicate, Run
from harness.util.text import name_ranks
from harness.verdicts.attempt.process import Fault, Process
from harness.verdicts.attempt.runs import AttemptRuns

# The error has to be the rank's own. One that quotes a child's is about that child's peers.
_OF_A_LIBRARY = re.compile(
    r"[\w.]*\b((Runtime|Unknown)Error: .*(?i:gloo|horovod|nccl|c10d)|(Dist|Horovod)\w*Error: )",
    re.DOTALL,
)
_TIMED_OUT = re.compile(r"(?i)timed out|timeout|failed to pass monitoredBarrier")
_ADVICE = (
    "Every rank has to make the same collectives, and none may destroy its group while another "
    "needs it. Look for a skip, a return or a shorter loop on the named rank."
)


def blame_departures(runs: AttemptRuns, processes: Sequence[Process], has_barrier: bool) -> None:
    """Call it last, for an attempt under ranks. A test that has a better cause is left as it is."""
    # With no barrier between tests, such a rank may have closed its connections in another test.
    at_fault: set[int | None] = set()
    by_test = runs.by_test()
    if not has_barrier:
        for of_test in by_test.values():
            at_fault.update(run.rank for run in of_test if run.cause and not _has_waited(run))
    for test, of_test in by_test.items():
        failed = [run for run in of_test if run.cause]
        if not failed or not all(map(_has_waited, failed)):
            continue
        culprits = _having_left(of_test, failed)
        if any(run.rank in at_fault for run in culprits):
            continue
        waited = _describe_waiting(failed)
        # One that passed may have had no part in the call, so one that skipped comes before it.
        for run in sorted(culprits, key=lambda run: run.outcome == "skipped"):
            assert run.rank is not None
            process = processes[run.rank]
            predicate = Predicate(f"{_how_it_left(run)} while {waited}")
            message = predicate.sentence(process.title)
            cause = cause_of("stall", message, _ADVICE)
            order = -math.inf if run.outcome == "skipped" else -1
            runs.add_explanation(test, process, Fault(message, cause, order, predicate=predicate))


def _has_waited(run: Run) -> bool:
    return _has_lost_a_peer(run) or _has_given_up(run)


def _has_lost_a_peer(run: Run) -> bool:
    return bool(run.cause and run.cause.follow_on and _OF_A_LIBRARY.match(run.message))


def _has_given_up(run: Run) -> bool:
    cause = run.cause
    if not cause or cause.category not in ("stall", "launcher"):
        return False
    # That of pytest-timeout follows from another rank's only if this one was in a collective.
    if run.message.startswith("Failed: Timeout"):
        return cause.follow_on
    return bool(_OF_A_LIBRARY.match(run.message) and _TIMED_OUT.search(cause.error or ""))


def _having_left(runs: Sequence[Run], failed: Sequence[Run]) -> list[Run]:
    left = [run for run in runs if not run.is_failure]
    timed_out = [run for run in failed if _has_given_up(run)]
    if not timed_out:
        return left or _last_one_running(runs, failed)
    # Ranks that wait on different lines may wait for each other.
    if len({(run.file, run.line) for run in runs if run.is_failure}) > 1:
        return []
    # One that ended later was perhaps only slow.
    return [run for run in left if run.seconds < min(other.seconds for other in timed_out)]


def _last_one_running(runs: Sequence[Run], failed: Sequence[Run]) -> list[Run]:
    """If all the others have lost a peer, and there is no network to blame, it is that peer."""
    stopped = [run for run in runs if not run.cause]
    # NCCL also reports a communicator that this rank itself has aborted.
    is_nccl = any(run.cause and run.cause.category == "nccl" for run in failed)
    is_one_node = len({run.node for run in runs}) == 1
    return stopped if len(stopped) == 1 and is_one_node and not is_nccl else []


def _how_it_left(run: Run) -> str:
    if run.is_failure:
        return "left the group"
    if run.xfailed:
        return "ended in an expected failure"
    return "skipped the test" if run.outcome == "skipped" else "finished"


def _describe_waiting(failed: Sequence[Run]) -> str:
    first = failed[0]
    alike = [run for run in failed if (run.file, run.line) == (first.file, first.line)]
    ranks = name_ranks(run.rank for run in alike if run.rank is not None)
    place = f" at {first.file}:{first.line}" if first.file else ""
    return f"{ranks} still waited{place}"
