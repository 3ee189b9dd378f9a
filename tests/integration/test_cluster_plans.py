"""What a cluster would be asked for, and what is refused, with no cluster at hand."""

import os
import shlex

import pytest
import yaml
from support.needs import need_kubernetes_client

GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
AFFINITY = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone"}]}}
REGISTRY = "--registry", "registry.example.com/cells"


@pytest.fixture
def project(project):
    project.runtime = "auto"
    project.config["safe_without"] = ["network_mode"]
    project.environment["KUBECONFIG"] = str(project.root / "absent")
    # Slurm's programs would otherwise look for a cluster.
    project.environment["SLURM_CONF"] = os.devnull
    project.cell("cell", environment={"API_TOKEN": "hush" * 3}, deploy=GPU, shm_size="1gb")
    project.suite("def test_a(): pass", ranks=4, nodes=2, memory="1GB")
    return project


def words_of(program, run):
    return next(shlex.split(line) for line in run.stdout.splitlines() if line.startswith(program))


def test_a_dry_run_on_slurm(project):
    keys = {"gpu_partition": "a b; c", "options": "--mem-per-gpu=8G", "containers": "pyxis"}
    project.config["slurm"] = keys
    run = project.run("--backend", "slurm", "--dry-run", *REGISTRY)
    sbatch = words_of("sbatch", run)
    assert {"--nodes=2", "--gres=gpu:2", "--partition=a b; c", "--time=60"} <= set(sbatch)
    assert [word for word in sbatch if "mem" in word] == ["--mem-per-gpu=8G"]
    assert "--container-image=registry.example.com#cells:" in run.stdout
    assert not run.out.exists()


def test_a_type_of_gpu_and_a_constraint_apply_only_to_gpu_jobs_beside_the_site_s_gres(project):
    keys = {"gpu_type": "a100", "gpu_constraint": "nvlink", "constraint": "intel"}
    project.config["slurm"] = {**keys, "options": "--gres disk:9"}
    run = project.run("--backend=slurm", "--dry-run")
    sbatch = words_of("sbatch", run)
    assert sbatch[-2] == "--gres=gpu:a100:2,disk:9"
    assert {"--constraint=nvlink", "--mem=7168M"} <= set(sbatch)
    project.cell("cell")
    run = project.run("--backend=slurm", "--dry-run")
    assert {"--constraint=intel", "--mem=3072M"} <= set(words_of("sbatch", run))
    assert "a100" not in run.stdout
    assert "--gres=none" in words_of("srun", run)


def test_a_step_takes_its_node_s_share_of_a_total_of_gpus(project):
    project.config["slurm"] = {"options": "--gpus=4"}
    assert "--gpus=2" in words_of("srun", project.run("--backend=slurm", "--dry-run"))


def test_a_dry_run_on_kubernetes_prints_a_manifest(project):
    need_kubernetes_client()
    project.config["kubernetes"] = {
        "namespace": "ci",
        "node_selector": {"pool": "no"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "labels": {"kueue.x-k8s.io/queue-name": "ml"},
        "pod_template_patch": {"spec": {"volumes": [{"name": "data"}], "affinity": AFFINITY}},
    }
    run = project.run("--backend", "kubernetes", "--dry-run", *REGISTRY)
    job = yaml.safe_load(run.stdout)
    pod = job["spec"]["template"]["spec"]
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 2)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "ml"
    assert (pod["nodeSelector"], pod["tolerations"][0]["key"]) == ({"pool": "no"}, "gpu")
    assert [volume["name"] for volume in pod["volumes"]] == ["harness", "shm", "data"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert "API_TOKEN" not in run.stdout
    assert pod["securityContext"]["runAsNonRoot"]
    annotations = job["spec"]["template"]["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    rules = pod["affinity"]["podAntiAffinity"][REQUIRED]
    assert [rule["topologyKey"] for rule in rules] == ["zone", "kubernetes.io/hostname"]


def test_a_patch_that_cannot_be_merged_is_refused(project):
    project.config["kubernetes"] = {"pod_template_patch": {"spec": {"containers": [{"tty": True}]}}}
    run = project.harness("list")
    assert (run.status, "spec.containers.0.name` is missing" in run.stderr) == (2, True)


def test_a_job_that_measures_asks_to_be_alone(project):
    project.config["slurm"] = {}
    assert "--exclusive" not in words_of("sbatch", project.run("--backend=slurm", "--dry-run"))
    project.add("metrics", "speed", min=1)
    assert "--exclusive" in words_of("sbatch", project.run("--backend=slurm", "--dry-run"))
    need_kubernetes_client()
    run = project.run("--backend=kubernetes", "--dry-run", "--nodes=1", *REGISTRY)
    pod = yaml.safe_load(run.stdout)["spec"]["template"]["spec"]
    resources = pod["containers"][0]["resources"]
    assert resources["limits"] == {**resources["requests"], "cpu": "4000m", "nvidia.com/gpu": 4}
    (apart,) = pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert apart["labelSelector"] == {
        "matchExpressions": [{"key": "harness.job", "operator": "Exists"}]
    }


def test_a_buildkite_step_with_a_backend_needs_no_gpu_agent(project):
    project.config["buildkite"] = {"cpu_queue": "login"}
    steps = yaml.safe_load(project.harness("pipeline", "--backend", "slurm").stdout)["steps"]
    assert {step["agents"]["queue"] for step in steps} == {"login"}
    assert ["--runtime venv --backend slurm" in step["command"] for step in steps] == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "slurm", "words"),
    [
        ("--backend kubernetes --runtime venv", {}, "Kubernetes runs only images"),
        ("--backend kubernetes", {}, "Set KUBECONFIG"),
        ("--backend slurm --runtime docker", {}, 'set containers = "pyxis"'),
        ("--backend slurm", {"options": "-N4"}, "cannot have -N"),
    ],
)
def test_what_cannot_work_is_refused(project, options, slurm, words):
    if "kubernetes" in options:
        need_kubernetes_client()
    project.config["slurm"] = slurm
    run = project.run(*options.split())
    assert (run.status, words in " ".join(run.stderr.split())) == (2, True)
