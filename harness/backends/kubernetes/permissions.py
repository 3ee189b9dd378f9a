"""For `doctor`: whether we may do all that the Role allows."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from harness.backends.kubernetes.api import Api
from harness.builders.checks import Check

ROLE = Path(__file__).with_name("role.yml")

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# Jobs run without these, but then we cannot ask what the cluster admits.
_FOR_ASKING = {
    "create pods",
    "get persistentvolumeclaims",
    "list resourcequotas",
    "get localqueues",
    "list workloads",
}


def check_permissions(api: Api) -> Check:
    if denied := list(_denied_actions(api)):
        detail = f"cannot {', '.join(denied)}"
        advice = f"bind the Role in {ROLE}"
        if _FOR_ASKING.issuperset(denied):
            detail += ", so we cannot ask what policies and queues admit"
            return Check("permissions", "warning", detail, advice)
        return Check("permissions", "missing", detail, advice)
    return Check("permissions", "ok", f"all that jobs need, in the namespace {api.namespace}")


def _denied_actions(api: Api) -> Iterator[str]:
    for rule in yaml.safe_load(ROLE.read_bytes())["rules"]:
        (group,) = rule["apiGroups"]
        (name,) = rule["resources"]
        resource, _, subresource = name.partition("/")
        for verb in rule["verbs"]:
            attributes = {
                "namespace": api.namespace,
                "group": group,
                "resource": resource,
                "subresource": subresource,
                "verb": verb,
            }
            review = api.call("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
            if not review["status"]["allowed"]:
                yield f"{verb} {name}"
