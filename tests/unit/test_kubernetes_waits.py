"""How long a Job waits for each obstacle, with stand-ins for an autoscaler and for Kueue."""

from types import SimpleNamespace

import pytest

pytest.importorskip("kubernetes", reason="`make install EXTRA=kubernetes` adds the client")

from harness.backends.kubernetes import admission, kueue, waiting
from harness.backends.kubernetes.api import Refusal
from harness.util.errors import InfrastructureError

REPAIR = 900
FOR_GOOD = 4000
KUEUE = "/apis/kueue.x-k8s.io"
QUEUES = {KUEUE: {"preferredVersion": {"groupVersion": "kueue.x-k8s.io/v1"}}}
CONTAINER = {"name": "harness", "resources": {"requests": {"nvidia.com/gpu": 2}}}
MANIFEST = {
    "metadata": {"name": "j", "labels": {"kueue.x-k8s.io/queue-name": "q"}},
    "spec": {"completions": 1, "template": {"spec": {"containers": [CONTAINER]}}},
}
NO_GPU = "1 Insufficient nvidia.com/gpu"
TAINTED = "1 node(s) had untolerated taint(s)"
NO_POOL = ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 Insufficient nvidia.com/gpu")


class Cluster:
    """It has `objects` by their paths, and each event from its second on. `now` is the clock."""

    namespace = "ci"

    def __init__(self, objects=None, events=None):
        self.objects = objects or {}
        self.events = events or {}
        self.now = 0

    def monotonic(self):
        return self.now

    def call(self, method, path, **query):
        if path not in self.objects:
            raise Refusal(403, "forbidden")
        return self.objects[path]

    def list(self, kind, **selectors):
        return [
            {"reason": reason, "message": message, "lastTimestamp": f"{second:09}"}
            for second, (reason, message) in self.events.items()
            if second <= self.now
        ]


@pytest.fixture
def wait(monkeypatch):
    def wait(cluster, ask):
        """Return when the wait was given up, and the last that was said."""
        monkeypatch.setattr(waiting, "time", cluster)
        obstacles = waiting.Obstacles(cluster, MANIFEST, REPAIR)
        for cluster.now in range(0, FOR_GOOD, 10):
            try:
                said = ask(obstacles)
            except InfrastructureError as error:
                return cluster.now, str(error)
        return FOR_GOOD, said

    return wait


def unplaced(why):
    message = f"0/1 nodes are available: {why}. preemption: 1 Preemption is not helpful."
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    spec = {"containers": [CONTAINER]}
    pod = {"metadata": {"name": "p"}, "spec": spec, "status": {"conditions": [condition]}}
    return lambda obstacles: obstacles.why_not_running([pod])


@pytest.mark.parametrize(
    ("why", "events", "seconds", "words"),
    [
        (NO_GPU, {}, REPAIR, "raise `repair_seconds`"),
        (NO_GPU, {40: ("TriggeredScaleUp", "gpus 0->1")}, FOR_GOOD, "being added (Triggered"),
        (NO_GPU, {10: ("Nominated", "nodeclaim/a")}, FOR_GOOD, "nodeclaim/a"),
        (NO_GPU, {40: NO_POOL}, 120, "didn't trigger scale-up"),
        (NO_GPU, {70: ("TriggeredScaleUp", "new pool"), 40: NO_POOL}, FOR_GOOD, "new pool"),
        (NO_GPU, {40: ("NotTriggerScaleUp", "1 in backoff")}, REPAIR, "in backoff"),
        (NO_GPU, {0: ("TriggeredScaleUp", ""), 60: ("FailedScaleUp", "out")}, 60 + REPAIR, "out"),
        (TAINTED, {40: NO_POOL}, REPAIR, "untolerated"),
    ],
)
def test_a_pool_that_may_grow_is_waited_for(wait, why, events, seconds, words):
    ended, said = wait(Cluster(events=events), unplaced(why))
    assert (ended, words in said) == (seconds, True), said


@pytest.mark.parametrize(
    ("taint", "gpus", "seconds"),
    [
        ("node.kubernetes.io/not-ready", 2, FOR_GOOD),
        ("node.kubernetes.io/not-ready", 1, REPAIR),
        ("dedicated", 2, REPAIR),
    ],
)
def test_a_node_that_reboots_is_told_from_one_that_is_reserved(wait, taint, gpus, seconds):
    node = {
        "metadata": {"name": "gpu1"},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
        "status": {"capacity": {"nvidia.com/gpu": gpus}, "allocatable": {"nvidia.com/gpu": gpus}},
    }
    ended, said = wait(Cluster({"/api/v1/nodes": {"items": [node]}}), unplaced(TAINTED))
    assert (ended, "out of service (gpu1)" in said) == (seconds, seconds == FOR_GOOD)


@pytest.mark.parametrize(("message", "seconds"), [("EOF", REPAIR), ("a:1: not found", 0)])
def test_a_pull_is_given_up_in_the_end(wait, message, seconds):
    state = {"waiting": {"reason": "ErrImagePull", "message": message}}
    status = {"containerStatuses": [{"name": "harness", "state": state}]}
    pod = {"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status}
    ended, said = wait(Cluster(), lambda obstacles: obstacles.why_not_running([pod]))
    assert (ended, said) == (seconds, f"Pod p cannot start: ErrImagePull: {message}")


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("LocalQueue typo doesn't exist", 20),
        ("ClusterQueue main is inactive", FOR_GOOD),
        ("insufficient quota for cpu in flavor a, request > maximum capacity (9 > 8)", 20),
        ("in flavor a, request (9) > maximum capacity (8), insufficient unused quota", FOR_GOOD),
    ],
)
def test_kueue_s_reason_is_read_from_the_workload(wait, message, seconds):
    condition = {"type": "QuotaReserved", "status": "False", "message": message}
    workloads = {"items": [{"status": {"conditions": [condition]}}]}
    cluster = Cluster({**QUEUES, f"{KUEUE}/v1/namespaces/ci/workloads": workloads})
    ended, said = wait(cluster, lambda obstacles: obstacles.why_suspended("uid"))
    assert (ended, said.endswith(message)) == (seconds, True)


@pytest.mark.parametrize(
    ("quotas", "cohort", "is_refused"),
    [
        ([{"nominalQuota": 1}, {"nominalQuota": 1}], None, True),
        ([{"nominalQuota": 1}, {"nominalQuota": 2}], None, False),
        ([{"nominalQuota": 1}], "all", False),
        ([{"nominalQuota": 0, "borrowingLimit": 1}], "all", True),
    ],
)
def test_a_job_above_its_queue_s_whole_quota_is_refused(quotas, cohort, is_refused):
    flavors = [{"resources": [{"name": "nvidia.com/gpu", **quota}]} for quota in quotas]
    spec = {"cohortName": cohort, "resourceGroups": [{"flavors": flavors}]}
    queues = {
        f"{KUEUE}/v1/namespaces/ci/localqueues/q": {"spec": {"clusterQueue": "main"}},
        f"{KUEUE}/v1/clusterqueues/main": {"metadata": {"name": "main"}, "spec": spec},
    }
    why = kueue.why_never_admitted(Cluster(QUEUES | queues), MANIFEST)
    assert (why or "").endswith("main has at most 1") == is_refused


@pytest.mark.parametrize(
    ("amounts", "pods", "may_pass"),
    [
        ("requested: cpu=4,pods=1, used: cpu=2,pods=1, limited: cpu=5,pods=1", 1, True),
        ("requested: cpu=4, used: cpu=1, limited: cpu=2", 1, False),
        ("requested: memory=1536Mi, used: memory=1536Mi, limited: memory=2Gi", 2, False),
    ],
)
def test_a_quota_in_use_is_told_from_one_that_is_too_small(amounts, pods, may_pass):
    refusal = f'pods "x" is forbidden: exceeded quota: q, {amounts}'
    assert admission.may_pass(refusal, pods) == may_pass


def test_a_policy_s_refusal_of_a_pod_is_final(wait):
    event = ("FailedCreate", 'pods "x" is forbidden: violates PodSecurity "restricted:latest"')
    ended, said = wait(Cluster(events={10: event}), waiting.Obstacles.why_no_pods)
    assert (ended, "a pod is forbidden: violates" in said) == (10, True)


@pytest.mark.parametrize(
    ("refusal", "is_final"),
    [
        ("denied the request: the label team is required", True),
        ("denied the request: failed to verify image a:1: no signatures found", False),
        ('User "ci" cannot create resource "pods" in API group ""', False),
        ('admission webhook "a" does not support dry run', False),
    ],
)
def test_only_a_refusal_that_would_outlast_the_build_prevents_it(refusal, is_final):
    def call(method, path, body, **query):
        if path == "pods":
            raise Refusal(403, refusal)

    api = SimpleNamespace(call=call, path=str, list=lambda kind: [])
    template = {"metadata": {}, "spec": {"containers": [CONTAINER], "volumes": []}}
    manifest = MANIFEST | {"spec": {"completions": 1, "template": template}}
    assert bool(admission.why_refused(api, manifest)) == is_final
