"""Whether the cluster's nodes fit a pod, where we may list them."""

from kubernetes.utils import parse_quantity

from harness.backends.kubernetes.api import Api, Object, Refusal
from harness.backends.kubernetes.manifest import amounts_of
from harness.util.text import count_of

# The taints of a node that is starting, rebooting, cordoned or under pressure.
_OUT_OF_SERVICE = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")


def visible_nodes(api: Api) -> list[Object] | None:
    """Return None if we may not list the nodes. That takes a ClusterRole, and not a Role."""
    try:
        return list(api.call("GET", "/api/v1/nodes")["items"])
    except Refusal:
        return None


def may_grow(nodes: list[Object]) -> bool:
    """An autoscaler needs a cloud, which puts its own id on each node."""
    return not nodes or any(node["spec"].get("providerID") for node in nodes)


def shortage(nodes: list[Object], pod: Object, count: int) -> str | None:
    """Say if too few nodes fit a pod, with those that are out of service for now."""
    fit = sum(_fits(node, pod) for node in nodes)
    if fit >= count:
        return None
    amounts = ", ".join(f"{name} {amount}" for name, amount in amounts_of(pod).items())
    return f"it needs {count_of(count, 'node')} with {amounts}, and the cluster has {fit}"


def awaited(nodes: list[Object], pod: Object, count: int) -> list[str]:
    """Name the nodes that are out of service, if with them enough would fit a pod."""
    if shortage(nodes, pod, count):
        return []
    fitting = [node for node in nodes if _fits(node, pod)]
    return [node["metadata"]["name"] for node in fitting if _is_out_of_service(node)]


def _is_out_of_service(node: Object) -> bool:
    return any(taint["key"].startswith(_OUT_OF_SERVICE) for taint in node["spec"].get("taints", ()))


def _fits(node: Object, pod: Object) -> bool:
    labels = node["metadata"].get("labels", {})
    for name, value in pod.get("nodeSelector", {}).items():
        if labels.get(name) != value:
            return False
    # While a node's device plugin is down, none of its GPUs is allocatable.
    size = node["status"].get("capacity" if _is_out_of_service(node) else "allocatable", {})
    for name, amount in amounts_of(pod).items():
        if parse_quantity(size.get(name, 0)) < parse_quantity(amount):
            return False
    tolerations = pod.get("tolerations", ())
    for taint in node["spec"].get("taints", ()):
        if taint["effect"] == "PreferNoSchedule" or taint["key"].startswith(_OUT_OF_SERVICE):
            continue
        if not any(_tolerates(toleration, taint) for toleration in tolerations):
            return False
    return True


def _tolerates(toleration: Object, taint: Object) -> bool:
    for field in ("key", "effect"):
        # An empty field matches every taint.
        if toleration.get(field) and toleration[field] != taint[field]:
            return False
    if toleration.get("operator") == "Exists":
        return True
    return bool(toleration.get("value", "") == taint.get("value", ""))
