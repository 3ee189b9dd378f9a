"""Read why Kueue holds a Job back, and whether it will ever admit it."""

import re
from decimal import Decimal
from http import HTTPStatus

from kubernetes.utils import parse_quantity

from harness.backends.kubernetes.api import Api, Object, Refusal
from harness.backends.kubernetes.manifest import amounts_of

_GROUP = "kueue.x-k8s.io"
_NEVER = re.compile(r"Queue \S* doesn't exist|> maximum capacity|unavailable in ClusterQueue")
# The message has a reason for each flavor, and one that is only busy will do.
_BUSY = re.compile(r"unused quota|topology|preemption")


def why_never_admitted(api: Api, manifest: Object) -> str | None:
    """Look for a queue that does not exist, and for a Job above its queue's whole quota."""
    name = manifest["metadata"]["labels"].get(f"{_GROUP}/queue-name")
    root = _root(api) if name else None
    if not root:
        return None
    try:
        local = api.call("GET", f"{root}/namespaces/{api.namespace}/localqueues/{name}")
        queue = api.call("GET", f"{root}/clusterqueues/{local['spec']['clusterQueue']}")
    except Refusal as refusal:
        return str(refusal) if refusal.status == HTTPStatus.NOT_FOUND else None
    for resource, amount in amounts_of(manifest["spec"]["template"]["spec"]).items():
        pods = manifest["spec"]["completions"]
        most = _most_of(resource, queue["spec"])
        if most is not None and pods * parse_quantity(amount) > most:
            return (
                f"it needs {resource} {pods} x {amount}, and the ClusterQueue "
                f"{queue['metadata']['name']} has at most {most}"
            )
    return None


def _most_of(resource: str, queue: Object) -> Decimal | None:
    """Return the largest quota of any flavor, or None if the queue does not tell."""
    may_borrow = queue.get("cohortName") or queue.get("cohort")
    quotas = []
    for group in queue.get("resourceGroups", ()):
        for flavor in group["flavors"]:
            quotas += [quota for quota in flavor["resources"] if quota["name"] == resource]
    if may_borrow and not all("borrowingLimit" in quota for quota in quotas):
        return None
    sizes = [
        parse_quantity(quota["nominalQuota"]) + parse_quantity(quota.get("borrowingLimit", 0))
        for quota in quotas
    ]
    return max(sizes, default=None)


def why_suspended(api: Api, job_uid: str) -> str | None:
    """Kueue reports on the Job's Workload, and not on the Job."""
    root = _root(api)
    if not root:
        return None
    path = f"{root}/namespaces/{api.namespace}/workloads"
    try:
        workloads = api.call("GET", path, labelSelector=f"{_GROUP}/job-uid={job_uid}")["items"]
    except Refusal:
        return None
    for workload in workloads:
        for condition in workload.get("status", {}).get("conditions", ()):
            if condition["type"] == "QuotaReserved" and condition["status"] == "False":
                return " ".join(condition.get("message", "").split())
    return None


def is_final(reason: str) -> bool:
    return bool(_NEVER.search(reason)) and not _BUSY.search(reason)


def _root(api: Api) -> str | None:
    """Return the path of Kueue's API, if the cluster has it."""
    try:
        group = api.call("GET", f"/apis/{_GROUP}")
    except Refusal:
        return None
    return f"/apis/{group['preferredVersion']['groupVersion']}"
