"""Read in a pod's status and events why it waits, whether it ever can start, and why it ended."""

import re
from collections.abc import Sequence
from typing import Any

from harness.backends.kubernetes.manifest import CONTAINER

Object = dict[str, Any]

_CANNOT_START = re.compile(r"ErrImage\w+|ImagePullBackOff|InvalidImageName|CreateContainer\w*Error")
# What a node or a registry will answer again, however often the kubelet tries.
_LASTING_FAILURE = re.compile(
    r"^(InvalidImageName|ErrImageNeverPull|CreateContainerConfigError)|not found|(manifest|name) "
    r"unknown|unauthorized|denied|forbidden|no basic auth|no match for platform|x509|to HTTPS",
    re.IGNORECASE,
)
# A busy or new node could not read a Secret or a ConfigMap in time. It may well exist.
_STALE_CACHE = re.compile(r"failed to sync \w+ cache")
_NODES = re.compile(r"0/(\d+) nodes are available")
# The scheduler's words for the nodes that would not do even if they were empty.
_UNFIT = re.compile(r"(\d+) Preemption is not helpful")
# The rest of its message is about what it could evict.
_ABOUT_PREEMPTION = re.compile(r" (no new claims to deallocate, )?preemption: .*")
# Those nodes may come back.
_OUT_OF_SERVICE = re.compile(r"node\.kubernetes\.io/|were unschedulable")
_SCALING_UP = ("TriggeredScaleUp", "Nominated")
_NOT_SCALING_UP = ("NotTriggerScaleUp", "FailedScaleUp")
# A pool that would do, but cannot grow just now.
_POOL_IS_HELD = re.compile(r"backoff|not ready|max .*reached|exceeded")


def index_of(pod: Object) -> int:
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])


def is_running(pod: Object) -> bool:
    return "running" in _state(pod)


def why_taken_away(pod: Object) -> str | None:
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        return _describe(disruption)
    if pod["metadata"].get("deletionTimestamp"):
        return "its pod was deleted"
    return None


def why_ended(pod: Object) -> str | None:
    status = pod.get("status", {})
    ended = _state(pod).get("terminated")
    if why := why_taken_away(pod):
        return why
    if status.get("phase") == "Failed" and status.get("message"):
        return _describe(status)
    if ended:
        return f"its container exited with code {ended['exitCode']} ({_describe(ended)})"
    if status.get("phase") == "Failed":
        return "its pod has failed"
    return None


def why_waiting(pod: Object) -> str:
    found = _condition(pod, "PodScheduled", "False") or _state(pod).get("waiting")
    if not found:
        return "its pods are starting"
    return _ABOUT_PREEMPTION.sub("", _describe(found))


def failure_to_start(pod: Object) -> str | None:
    status = pod.get("status", {})
    containers = [*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ())]
    for container in containers:
        waiting = container["state"].get("waiting", {})
        # "QPS" means that the node has too many pulls at once, and will try this one later.
        if _CANNOT_START.fullmatch(waiting.get("reason", "")) and "QPS" not in _describe(waiting):
            return _describe(waiting)
    return None


def is_worth_retrying(failure: str) -> bool:
    return bool(_STALE_CACHE.search(failure)) or not _LASTING_FAILURE.search(failure)


def meets_a_taint(pod: Object) -> bool:
    return "untolerated taint" in why_waiting(pod)


def fits_too_few_nodes(pod: Object, nodes: int) -> bool:
    """Say whether the scheduler has found fewer nodes than a job needs, busy ones included."""
    unscheduled = _condition(pod, "PodScheduled", "False") or {}
    message = unscheduled.get("message", "")
    total = _NODES.search(message)
    if not total or _OUT_OF_SERVICE.search(message):
        return False
    fitting = int(total[1])
    if unfit := _UNFIT.search(message):
        fitting -= int(unfit[1])
    # Only anti-affinity keeps the pods from sharing one node.
    needed = nodes if "anti-affinity" in message else 1
    return fitting < needed


def last_warning(events: Sequence[Object]) -> str | None:
    """Leave out the scheduler's, which are over once the pod has a node."""
    for event in reversed(events):
        if event.get("type") == "Warning" and event.get("reason") != "FailedScheduling":
            return _describe(event)
    return None


def lacks_a_volume(warning: str) -> bool:
    return bool(re.match(r"FailedMount: .*(not found|type check failed|non-existent)", warning))


def autoscaler_answer(events: Sequence[Object]) -> str:
    """Give the last word of the cluster autoscaler or of Karpenter, if either has spoken."""
    answers = [event for event in events if event.get("reason") in _SCALING_UP + _NOT_SCALING_UP]
    return _describe(max(answers, key=_last_seen)) if answers else ""


def is_scaling_up(answer: str) -> bool:
    return answer.startswith(_SCALING_UP)


def rules_out_new_nodes(answer: str) -> bool:
    return answer.startswith("NotTriggerScaleUp") and not _POOL_IS_HELD.search(answer)


def refusal_to_create(events: Sequence[Object]) -> str | None:
    """Say why a Job could not make its pods."""
    refusals = [event for event in events if event.get("reason") == "FailedCreate"]
    return refusals[-1].get("message") if refusals else None


def is_rejection(refusal: str) -> bool:
    """The others are failures, as of a webhook that is down."""
    return bool(re.search("forbidden|invalid|denied", refusal))


def _last_seen(event: Object) -> str:
    """An event that repeats keeps its place in the list."""
    return event.get("lastTimestamp") or event.get("eventTime") or ""


def _state(pod: Object) -> Object:
    """Return the state of our own container."""
    for container in pod.get("status", {}).get("containerStatuses", ()):
        if container["name"] == CONTAINER:
            return dict(container["state"])
    return {}


def _condition(pod: Object, kind: str, status: str) -> Object | None:
    conditions: Sequence[Object] = pod.get("status", {}).get("conditions", ())
    for condition in conditions:
        if condition["type"] == kind and condition["status"] == status:
            return condition
    return None


def _describe(record: Object) -> str:
    """Put the reason and the message of a condition, a state or an event on one line."""
    reason = record.get("reason") or ""
    message = " ".join(record.get("message", "").split())
    if reason and message:
        return f"{reason}: {message}"
    return reason or message
