"""Ask the cluster, in dry runs, whether it admits a Job and its pods, and in which form."""

import re
from http import HTTPStatus

from kubernetes.utils import parse_quantity

from harness.backends.kubernetes.api import Api, Object, Refusal
from harness.backends.kubernetes.manifest import amounts_of, restricted

_QUOTA = re.compile(r"exceeded quota.* requested: (\S+), used: \S+, limited: (\S+)")
# A controller has yet to catch up with a new quota or namespace, or with another's request.
_TOO_EARLY = re.compile(
    r'status unknown for quota|serviceaccount "default" not found|cannot be fulfilled'
)
_UNVERIFIED_IMAGE = re.compile(r"signature|attest|verify image|digest|manifest.unknown", re.I)
_NO_ANSWER = re.compile(r'cannot create resource "pods"|does not support dry run')


def may_pass(refusal: str, count: int) -> bool:
    """Say whether a refusal will end by itself, for `count` objects that are needed together."""
    quota = _QUOTA.search(refusal)
    if not quota:
        return bool(_TOO_EARLY.search(refusal))
    requested = _amounts(quota[1])
    limits = _amounts(quota[2])
    return all(count * amount <= limits[name] for name, amount in requested.items())


def _amounts(text: str) -> Object:
    pairs = (pair.split("=") for pair in text.split(","))
    return {name: parse_quantity(amount) for name, amount in pairs}


def admissible(api: Api, manifest: Object) -> Object:
    """Return the Job as the cell has it, or in its restricted form if its pods would be refused."""
    return restricted(manifest) if _why_pods_are_refused(api, manifest) else manifest


def why_refused(api: Api, manifest: Object) -> str | None:
    """Say why the cluster will never take a Job, or make its pods."""
    why = _why_job_is_refused(api, manifest) or _why_pods_are_refused(api, manifest)
    # A policy may look for the signature of an image that has yet to be built and pushed.
    if why and not _UNVERIFIED_IMAGE.search(why):
        return why
    return _why_no_claim(api, manifest) or _why_above_quota(api, manifest)


def pod_as_admitted(api: Api, manifest: Object) -> Object:
    """Return the spec of a Job's pod, with what the cluster adds to it, such as tolerations."""
    try:
        return dict(_try_pod(api, manifest)["spec"])
    except Refusal:
        return dict(manifest["spec"]["template"]["spec"])


def _why_job_is_refused(api: Api, manifest: Object) -> str | None:
    try:
        api.call("POST", api.path("jobs"), manifest, dryRun="All", fieldValidation="Strict")
    except Refusal as refusal:
        if _is_final(refusal, 1):
            return str(refusal)
    return None


def _why_pods_are_refused(api: Api, manifest: Object) -> str | None:
    """Policies and quotas apply to pods, so a dry run of the Job does not meet them."""
    try:
        _try_pod(api, manifest)
    except Refusal as refusal:
        if _is_final(refusal, manifest["spec"]["completions"]):
            return without_pod_name(str(refusal))
    return None


def _try_pod(api: Api, manifest: Object) -> Object:
    template = manifest["spec"]["template"]
    metadata = {**template["metadata"], "name": manifest["metadata"]["name"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return api.call("POST", api.path("pods"), pod, dryRun="All")


def _is_final(refusal: Refusal, count: int) -> bool:
    return not (_NO_ANSWER.search(str(refusal)) or may_pass(str(refusal), count))


def without_pod_name(refusal: str) -> str:
    """A pod's name is new at each try."""
    return re.sub(r'pods "\S+" is ', "a pod is ", refusal)


def _why_no_claim(api: Api, manifest: Object) -> str | None:
    for volume in manifest["spec"]["template"]["spec"]["volumes"]:
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            try:
                api.call("GET", api.path("persistentvolumeclaims", claim))
            except Refusal as refusal:
                if refusal.status == HTTPStatus.NOT_FOUND:
                    return str(refusal)
    return None


def _why_above_quota(api: Api, manifest: Object) -> str | None:
    """A quota may admit each of a Job's pods, and never all of them together."""
    try:
        quotas = api.list("resourcequotas")
    except Refusal:
        return None
    pods = manifest["spec"]["completions"]
    each = {"pods": 1, "count/pods": 1}
    for name, amount in amounts_of(manifest["spec"]["template"]["spec"]).items():
        each[name] = each[f"requests.{name}"] = amount
    for quota in quotas:
        # Only the cluster knows whether a quota with a scope applies.
        if quota["spec"].keys() & {"scopes", "scopeSelector"}:
            continue
        for name, limit in quota["spec"].get("hard", {}).items():
            if pods * parse_quantity(each.get(name, 0)) > parse_quantity(limit):
                return (
                    f"it needs {name} {pods} x {each[name]}, and the quota "
                    f"{quota['metadata']['name']} allows {limit} in all"
                )
    return None
