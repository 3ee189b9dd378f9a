"""The Kubernetes backend, on a real cluster of two nodes, with no more than the shipped Role.

Each test's namespace enforces the Pod Security level `restricted`, unless the test lifts it.
"""

import json
import shutil
import time
from contextlib import closing

from support.places import each
from support.relay import Relay

pytestmark = each("kubernetes")

GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}
NO_REGISTRY = ["INPUT", "-s", "node3", "-p", "tcp", "--dport", "5000", "-j", "REJECT"]
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
ANY = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
LOCAL_QUEUES = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "localqueues.kueue.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved"},
    },
    "spec": {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "LocalQueue", "plural": "localqueues"},
        "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": ANY}],
    },
}


def test_a_break_in_the_connection_loses_nothing_and_times_nothing_out(place):
    cluster = place.kubeconfig["clusters"][0]["cluster"]
    code = """
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            print(f"number {n}.")
            time.sleep(0.5)
            comm.barrier()
    """
    place.project.suite(code, ranks=2, nodes=2, timeout=5, env={"API_TOKEN": "hush" * 3})
    with closing(Relay(int(cluster["server"].rpartition(":")[2]))) as relay:
        cluster["server"] = f"https://127.0.0.1:{relay.port}"
        place.save_kubeconfig()
        process = place.start()
        place.project.wait_for_log("number 1.")
        relay.is_cut = True
        objects = place.kubectl("get", "jobs,pods", "--output=json")
        time.sleep(7)
        relay.is_cut = False
        run = place.finish(process)
    assert (run.status, len(run.verdicts), len(run.job["attempts"])) == (0, 8, 1)
    log = (run.out / run.job["log"]).read_text()
    assert [log.count(f"number {n}.") for n in range(8)] == [2] * 8
    assert (len(json.loads(objects)["items"]), "hush" in objects) == (3, False)


def test_what_can_never_run_fails_in_the_cluster_s_words_and_the_rest_fans_out(place):
    project = place.project
    project.services["absent"] = {"image": f"{place.registry}:absent"}
    project.services["absent"]["labels"] = {"harness.suites": "a"}
    patch = {"spec": {"containers": [{"name": "harness", "env": [{"name": "SITE", "value": "x"}]}]}}
    project.config["kubernetes"] = {"pod_template_patch": patch, "labels": {"team": "ml"}}
    project.config["kubernetes"]["repair_seconds"] = 8
    entrypoint = ["sh", "-c", 'GIVEN="$$GIVEN!" exec "$$@"', "sh"]
    project.cell("cell", environment={"GIVEN": "$$(SITE)"}, entrypoint=entrypoint)
    project.suite("def test_a(): assert os.getenv('SITE') + os.getenv('GIVEN') == 'x$(SITE)!'", "a")
    project.suite("def test_a(): pass", "large", memory="999GB")
    project.suite("def test_a(): pass", "wide", ranks=3, nodes=3)
    run = place.run()
    assert (run.status, run.statuses["cell/a"]) == (3, "passed")
    assert "failed to resolve reference" in run.jobs["absent/a"]["reason"]
    assert "Insufficient memory" in run.jobs["cell/large"]["reason"]
    assert "anti-affinity" in run.jobs["cell/wide"]["reason"]
    assert "is waiting: Kubernetes Job harness-cell-large" in run.stdout


def test_a_job_waits_for_its_quota_and_an_evicted_pod_is_replaced_with_a_retry(place):
    place.kubectl("create", "quota", "one", "--hard=pods=1")
    spec = {
        "containers": [{"name": "a", "image": "localhost/pause:1", "securityContext": RESTRICTED}]
    }
    apply(place, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec})
    code = """
        seen = []
        def test_a(): seen.append(1)
        def test_b():
            print("waits")
            time.sleep(999 * len(seen))
    """
    place.project.suite(code, retries=1)
    template = {"spec": spec | {"restartPolicy": "Never"}}
    job = {"metadata": {"name": "other"}, "spec": {"suspend": True, "template": template}}
    apply(place, {"apiVersion": "batch/v1", "kind": "Job", **job})
    place.kubectl("create", "quota", "jobs", "--hard=count/jobs.batch=1")
    process = place.start()
    assert any("exceeded quota: jobs" in line for line in process.stdout)
    place.kubectl("delete", "quota/jobs", "job/other")
    assert any("exceeded quota: one" in line for line in process.stdout)
    place.kubectl("delete", "quota/one", "pod/other", "--wait=false")
    place.project.wait_for_log("waits")
    place.kubectl("delete", "pods", "--selector=harness.job", "--wait=false")
    run = place.finish(process)
    assert (run.status, run.verdicts) == (0, {"test_a": "passed", "test_b": "passed"})
    assert "its pod was deleted" in run.job["node_notices"][0]


def test_a_job_waits_for_a_node_that_joins_late_and_for_a_pull_that_is_retried(place):
    project = place.project
    project.config["kubernetes"] = {"node_selector": {"kubernetes.io/hostname": "node3"}}
    code = """
        import getpass, pathlib
        def test_it():
            assert os.getuid() == 1000
            (pathlib.Path.home() / getpass.getuser()).touch()
    """
    project.suite(code)
    # It may list the nodes, and must not conclude that the job can never run.
    project.environment["KUBECONFIG"] = str(place.home / "kubeconfig")
    project.config["kubernetes"]["namespace"] = "restricted"
    process = place.start()
    assert any("too few nodes fit it" in line for line in process.stdout)
    try:
        # The node's first pull is refused, as by a registry that is restarting.
        place.control("exec", "control", "iptables", "--append", *NO_REGISTRY)
        place.boot("node3")
        assert any("its node will try again" in line for line in process.stdout)
        place.control("exec", "control", "iptables", "--delete", *NO_REGISTRY)
        run = place.finish(process)
    finally:
        place.control("drop", "node3")
        # Or it would have the image the next time.
        shutil.rmtree(place.home / "node3", ignore_errors=True)
    assert (run.status, run.job["nodes"]) == (0, ["node3"])


def test_a_pod_is_as_its_cell_has_it_where_that_is_allowed_and_uses_only_its_own_gpus(place):
    project = place.project
    place.kubectl("label", "namespace", place.namespace, "pod-security.kubernetes.io/enforce-")
    # These stand in for NVIDIA's device plugin, and for GKE's.
    container = {
        "name": "harness",
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "GPU-c0ffee"}],
        "volumeMounts": [{"name": "driver", "mountPath": "/usr/local/nvidia/lib64"}],
    }
    spec = {"containers": [container], "volumes": [{"name": "driver", "emptyDir": {}}]}
    project.config["kubernetes"] = {"pod_template_patch": {"spec": spec}, "cuda_cache_claim": "ptx"}
    project.cell("cell", deploy=GPU, privileged=True, environment={"LD_LIBRARY_PATH": "/cell"})
    show = 'echo "has $(id -u) $CUDA_VISIBLE_DEVICES $CUDA_CACHE_PATH $LD_LIBRARY_PATH."'
    project.add("suites", "a", command=["sh", "-c", show])
    project.add("suites", "b", command=["sh", "-c", show], env={"LD_LIBRARY_PATH": "/suite"})
    apply(place, *volume_and_claim(place.namespace, "ptx"))
    run = place.run()
    for name, folder in {"cell/a": "/cell", "cell/b": "/suite"}.items():
        log = (run.out / run.jobs[name]["log"]).read_text()
        assert f"has 0 GPU-c0ffee /harness-cuda-cache/0 {folder}:/usr/local/nvidia/lib64." in log


def apply(place, *objects):
    place.kubectl("apply", "--filename=-", input="".join(map(json.dumps, objects)))


def volume_and_claim(volume, claim):
    access = {"accessModes": ["ReadWriteMany"]}
    size = {"storage": "1Gi"}
    folder = {"path": f"/run/{volume}", "type": "DirectoryOrCreate"}
    specs = {
        ("PersistentVolume", volume): {"capacity": size, "hostPath": folder},
        ("PersistentVolumeClaim", claim): {"resources": {"requests": size}, "volumeName": volume},
    }
    return [
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec | access}
        for (kind, name), spec in specs.items()
    ]


def test_what_the_cluster_forbids_is_found_by_doctor_and_before_any_build(place):
    project = place.project
    place.kubectl("create", "quota", "few", "--hard=pods=1")
    # A stand-in for Kueue: one of its kinds, and no controller.
    apply(place, LOCAL_QUEUES)
    place.kubectl("wait", "--for=condition=Established", "crd/localqueues.kueue.x-k8s.io")
    project.config["kubernetes"] = {"labels": {"kueue.x-k8s.io/queue-name": "typo"}}
    project.config["kubernetes"]["cuda_cache_claim"] = "absent"
    unbuildable = {"REQUIREMENTS": "=="}
    project.cell("cell", unbuildable)
    project.cell("root", unbuildable, user="0")
    project.cell("privileged", unbuildable, privileged=True)
    project.cell("gpu", unbuildable, deploy=GPU)
    project.suite("def test_a(): pass", "a")
    project.suite("def test_a(): pass", "wide", ranks=2, nodes=2)
    words = {
        "root/a": "must not set runAsUser=0",
        "privileged/a": "must not set securityContext.privileged=true",
        "gpu/a": 'persistentvolumeclaims "absent" not found',
        "cell/wide": "pods 2 x 1, and the quota few allows 1",
        "cell/a": 'localqueues.kueue.x-k8s.io "typo" not found',
    }
    place.kubectl("wait", "--for=jsonpath={.status.used.pods}=0", "quota/few")
    doctor = project.harness("doctor", *place.options, "--json")
    run = place.run()
    assert (doctor.status, run.status, set(run.statuses.values())) == (3, 3, {"not-run"})
    for job, expected in words.items():
        assert expected in doctor.json["jobs"][job]
        assert expected in run.jobs[job]["reason"]


def test_doctor_checks_the_role_and_what_fits(place):
    project = place.project
    project.suite("def test_a(): pass", "fits")
    project.suite("def test_a(): pass", "wide", ranks=3, nodes=3)
    project.environment["KUBECONFIG"] = str(place.home / "kubeconfig")
    jobs = project.harness("doctor", *place.options, "--json").json["jobs"]
    assert (jobs["cell/fits"], jobs["cell/wide"].endswith("the cluster has 2")) == (None, True)
    place.save_kubeconfig()
    place.kubectl(
        "patch", "role/harness", "--type=json", '-p=[{"op": "remove", "path": "/rules/2"}]'
    )
    doctor = project.harness("doctor", *place.options)
    assert (doctor.status, "cannot get pods/exec" in doctor.stdout) == (3, True)
    run = place.run("--suite", "fits")
    assert (run.status, "pods/exec" in run.job["reason"]) == (3, True)
