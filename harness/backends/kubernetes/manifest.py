"""The Indexed Job that holds a job's nodes. Each pod runs a node server, and has no secrets."""

import re
import secrets
from pathlib import Path
from typing import Any

from harness.agent.layout import CELL_PYTHON
from harness.backends.cluster.allocation import entrypoint_variables, server_arguments
from harness.backends.cluster.backend import Share
from harness.backends.protocol import Resources
from harness.builders.protocol import Prepared
from harness.config.cell import Container
from harness.config.clusters import Kubernetes
from harness.pins.floating import is_moving
from harness.util.leftovers import OWNER_LABEL, own_mark

CONTAINER = "harness"
HOME = "/harness/node"
JOB_LABEL = "harness.job"
# The harness renews a Job's deadline this often. A node server waits this much longer for it.
RENEW_SECONDS = 10
# A failed pod's status has to last until we have read it.
_KEPT_SECONDS = 20
# A pod's host name is this with its index, and has at most 63 characters.
_MAX_TITLE = 36
# Where the cluster forbids root. The shipped images have this user, as many others do.
ORDINARY_USER = 1000
_VOLUME = HOME.rpartition("/")[0]
_CUDA_CACHE = "/harness-cuda-cache"
_SCRIPT = Path(__file__).with_name("pod.sh")
# Autoscalers move pods off nodes that they want to give back, which would end a job.
_STAY = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def deadline_after(seconds: float, settings: Kubernetes) -> int:
    """Return the deadline of a Job of this age. The cluster ends it then, unless we renew it."""
    return int(seconds) + settings.reconnect_seconds + 2 * RENEW_SECONDS


def job_manifest(
    settings: Kubernetes, prepared: Prepared, resources: Resources, is_for_show: bool = False
) -> dict[str, Any]:
    title = re.sub(r"[^a-z0-9]+", "-", resources.name.lower())[:_MAX_TITLE].strip("-")
    prefix = f"harness-{title}" if title else "harness"
    name = f"{prefix}-{secrets.token_hex(4)}"
    labels = {**settings.labels, OWNER_LABEL: own_mark(), JOB_LABEL: name}
    server = server_arguments(HOME, settings.reconnect_seconds + RENEW_SECONDS, is_on_stdio=False)
    program = [*_script(settings, prepared, resources), *CELL_PYTHON, *server]
    if is_for_show:
        program = ["NODE_SERVER"]
    template = {
        "metadata": {"labels": dict(labels), "annotations": _STAY},
        "spec": _pod(settings, prepared, resources, program),
    }
    template = patched(template, settings.pod_template_patch)
    # We find the pods by these.
    template["metadata"]["labels"][JOB_LABEL] = name
    if resources.exclusive:
        # The scheduler applies this both ways, so it also keeps later pods off the node.
        every_job = {"matchExpressions": [{"key": JOB_LABEL, "operator": "Exists"}]}
        template["spec"] = _apart_from(template["spec"], every_job)
    elif resources.nodes > 1:
        template["spec"] = _apart_from(template["spec"], {"matchLabels": {JOB_LABEL: name}})
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "completionMode": "Indexed",
            "completions": resources.nodes,
            "parallelism": resources.nodes,
            # A lost pod is not replaced, and the others stay, so it is clear which was lost.
            "backoffLimitPerIndex": 0,
            "activeDeadlineSeconds": deadline_after(0, settings),
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template,
        },
    }


def restricted(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add what the Pod Security level `restricted` asks for, where the Job says nothing else."""
    pod = dict(manifest["spec"]["template"]["spec"])
    if manifest["spec"]["completions"] > 1:
        pod = _with_writable_hosts(pod)
    defaults = {
        "runAsNonRoot": True,
        "runAsUser": ORDINARY_USER,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    pod["securityContext"] = defaults | pod.get("securityContext", {})
    for kind in pod.keys() & {"containers", "initContainers"}:
        pod[kind] = [_without_privileges(container) for container in pod[kind]]
    template = manifest["spec"]["template"] | {"spec": pod}
    return manifest | {"spec": manifest["spec"] | {"template": template}}


def _without_privileges(container: dict[str, Any]) -> dict[str, Any]:
    context = patched(container.get("securityContext", {}), {"capabilities": {"drop": ["ALL"]}})
    # With both, the pod would be invalid, and the policy's own words would be lost.
    if not context.get("privileged"):
        context.setdefault("allowPrivilegeEscalation", False)
    return container | {"securityContext": context}


def _with_writable_hosts(pod: dict[str, Any]) -> dict[str, Any]:
    """Mount a copy of /etc/hosts, to which an ordinary user can add the job's other pods."""
    ours = pod["containers"][0]
    copier = {
        "name": "hosts",
        "image": ours["image"],
        "command": ["sh", "-c", f"cp /etc/hosts {_VOLUME} && chmod a+w {_VOLUME}/hosts"],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        # A quota may ask every container for these. The pod needs no more for it.
        "resources": ours["resources"],
        "volumeMounts": [{"name": "harness", "mountPath": _VOLUME}],
    }
    mount = {"name": "harness", "mountPath": "/etc/hosts", "subPath": "hosts"}
    ours = ours | {"volumeMounts": [*ours["volumeMounts"], mount]}
    return pod | {
        "initContainers": [*pod.get("initContainers", ()), copier],
        "containers": [ours, *pod["containers"][1:]],
    }


def amounts_of(pod: dict[str, Any]) -> dict[str, Any]:
    """List what our container needs of each resource."""
    ours = next(container for container in pod["containers"] if container["name"] == CONTAINER)
    return {**ours["resources"].get("limits", {}), **ours["resources"]["requests"]}


def mount_paths(settings: Kubernetes) -> set[str | None]:
    """List where a pod has volumes: ours, and those that the project's patch adds."""
    container = _patched_container(settings, {"volumeMounts": _volume_mounts()})
    return {mount.get("mountPath") for mount in container["volumeMounts"]}


def _patched_container(settings: Kubernetes, container: dict[str, Any]) -> dict[str, Any]:
    template = {"spec": {"containers": [{"name": CONTAINER, **container}]}}
    return dict(patched(template, settings.pod_template_patch)["spec"]["containers"][0])


def _script(settings: Kubernetes, prepared: Prepared, resources: Resources) -> list[str]:
    """Return the command of pod.sh, up to the program that it starts."""
    security = {"securityContext": _security(prepared.cell.container)}
    is_privileged = _patched_container(settings, security)["securityContext"].get("privileged")
    return [
        *("sh", "-c", _escape_variables(_SCRIPT.read_text("utf-8")), _SCRIPT.name),
        f"{_VOLUME}/home",
        str(Share.of(resources).gpus),
        "yes" if is_privileged else "no",
        _CUDA_CACHE if _has_cuda_cache(settings, resources) else "",
    ]


def _has_cuda_cache(settings: Kubernetes, resources: Resources) -> bool:
    return bool(settings.cuda_cache_claim and resources.gpus)


def patched(base: Any, patch: Any) -> Any:
    """Merge tables by key, and lists of tables by `name`. Any other value is replaced."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: patched(base.get(key), value) for key, value in patch.items()}
    if patch and _is_list_of_named_tables(base) and _is_list_of_named_tables(patch):
        changes = {table["name"]: table for table in patch}
        known = {table["name"] for table in base}
        merged = [patched(table, changes.get(table["name"], {})) for table in base]
        added = [table for table in patch if table["name"] not in known]
        return merged + added
    return patch


def _is_list_of_named_tables(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(table, dict) and "name" in table for table in value)


def _apart_from(pod: dict[str, Any], selector: dict[str, Any]) -> dict[str, Any]:
    """Keep a pod off the hosts of some others, besides any that the patch names."""
    kind = "requiredDuringSchedulingIgnoredDuringExecution"
    rules = pod.get("affinity", {}).get("podAntiAffinity", {}).get(kind, [])
    rule = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    return dict(patched(pod, {"affinity": {"podAntiAffinity": {kind: [*rules, rule]}}}))


def _pod(
    settings: Kubernetes, prepared: Prepared, resources: Resources, program: list[str]
) -> dict[str, Any]:
    placement = {"nodeSelector": settings.node_selector, "tolerations": settings.tolerations}
    shared_memory = {"medium": "Memory", "sizeLimit": prepared.cell.container.shm_size}
    volumes = [
        {"name": "harness", "emptyDir": {}},
        {"name": "shm", "emptyDir": _without_empty(shared_memory)},
    ]
    if _has_cuda_cache(settings, resources):
        claim = {"claimName": settings.cuda_cache_claim}
        volumes.append({"name": "cuda-cache", "persistentVolumeClaim": claim})
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        **_without_empty(placement),
        "containers": [_container(settings, prepared, resources, program)],
        "volumes": volumes,
    }


def _container(
    settings: Kubernetes, prepared: Prepared, resources: Resources, program: list[str]
) -> dict[str, Any]:
    container = prepared.cell.container
    spec: dict[str, Any] = {"name": CONTAINER, "image": prepared.location}
    if is_moving(prepared.location):
        # Of the tags that move, Kubernetes itself looks up only `latest`.
        spec["imagePullPolicy"] = "Always"
    if container.entrypoint is None:
        # With only `args`, the image's own entrypoint still sets up the environment.
        spec["args"] = program
    else:
        spec["command"] = [_escape_variables(word) for word in container.entrypoint] + program
    variables = entrypoint_variables(prepared.cell)
    if not Share.of(resources).gpus:
        # NVIDIA's images ask for all GPUs, and get them where `nvidia` is the default runtime.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    spec["env"] = [
        {"name": name, "value": _escape_variables(value)} for name, value in variables.items()
    ]
    spec["resources"] = _requests_and_limits(settings, container, resources)
    spec["securityContext"] = _security(container)
    spec["terminationMessagePolicy"] = "FallbackToLogsOnError"
    spec["volumeMounts"] = _volume_mounts()
    if _has_cuda_cache(settings, resources):
        spec["volumeMounts"].append({"name": "cuda-cache", "mountPath": _CUDA_CACHE})
    return _without_empty(spec)


def _volume_mounts() -> list[dict[str, str]]:
    return [
        {"name": "harness", "mountPath": _VOLUME},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]


def _requests_and_limits(
    settings: Kubernetes, container: Container, resources: Resources
) -> dict[str, Any]:
    share = Share.of(resources)
    mebibytes = share.mebibytes
    if container.mem_limit:
        limit = container.mem_limit >> 20
        mebibytes = limit if resources.exclusive else min(mebibytes, limit)
    requests = {"cpu": f"{500 * share.half_cores}m", "memory": f"{mebibytes}Mi"}
    limits = _without_empty({settings.gpu_resource: share.gpus, "memory": container.mem_limit})
    if resources.exclusive:
        # Only a pod whose limits equal its requests gets cores of its own from the CPU manager.
        limits.update(requests)
    return {"requests": requests, "limits": limits}


def _security(container: Container) -> dict[str, Any]:
    context: dict[str, Any] = {}
    user, _, group = (container.user or "").partition(":")
    if user.isdecimal():
        context["runAsUser"] = int(user)
    if group.isdecimal():
        context["runAsGroup"] = int(group)
    if container.privileged:
        context["privileged"] = True
    capabilities = {"add": list(container.cap_add), "drop": list(container.cap_drop)}
    if container.cap_add or container.cap_drop:
        context["capabilities"] = _without_empty(capabilities)
    return context


def _escape_variables(text: str) -> str:
    """Kubernetes would put a variable's value in place of $(NAME)."""
    return text.replace("$", "$$")


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
