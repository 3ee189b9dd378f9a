"""The Slurm backend, on a real cluster of two nodes, each with 4 CPUs and 2 GPUs.

The header of .ci/slurm-cluster says how strict it is.
"""

import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.fast_clock import with_fast_clock
from support.places import Slurm, each, output
from support.project import HARNESS, REPOSITORY, wait_until

pytestmark = each("slurm")
GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}


def run_within(place, *allocation):
    """Run the harness itself in an allocation, as the cluster's user, who can build nothing."""
    project = place.project
    project.save()
    argv = ["salloc", *allocation, HARNESS, "run", *place.options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return project.finish(
        subprocess.Popen(argv, cwd=project.root, env=project.environment, **pipes)
    )


def stand_in(place, program, script):
    """Put a shell script first on PATH. In it, $real is the cluster's program of that name."""
    text = f"#!/bin/bash\nreal={place.home}/bin/{program}\n{textwrap.dedent(script)}"
    file = place.project.write(f"../bin/{program}", text)
    file.chmod(0o755)
    place.project.environment["PATH"] = f"{file.parent}:{place.project.environment['PATH']}"


def next_wait(process, words):
    return next(line for line in process.stdout if "is waiting" in line and words in line)


@contextmanager
def drained(place, node):
    place.administer("scontrol", "update", f"nodename={node}", "state=drain", "reason=test")
    try:
        yield
    finally:
        place.administer("scontrol", "update", f"nodename={node}", "state=resume")


def test_one_node_jobs_fan_out_with_their_gpus_memory_and_time(place):
    project = place.project
    project.cell("cell", deploy=GPU)
    keys = {"partition": "main", "time_limit_minutes": 7, "gpu_type": "h100"}
    project.config["slurm"] = {**keys, "options": "--nice=0"}
    code = f"""
        def test_it():
            assert os.getuid() != 0
            assert len(os.sched_getaffinity(0)) == min(2, os.cpu_count())
            assert os.access(os.environ["CUDA_CACHE_PATH"], os.W_OK)
            print("sees", os.environ["CUDA_VISIBLE_DEVICES"])
            while not os.path.exists("{project.root}/go"): time.sleep(0.05)
    """
    for name in "ab":
        project.suite(code, name, ranks=2, memory="1GB")
    process = place.start()
    for name in "ab":
        project.wait_for_log("sees 0,1", f"cell/{name}")
    asked = place.call("squeue", "--noheader", "--sort=N", "--format=%N %C %m %l %b").splitlines()
    project.write("go", "")
    run = place.finish(process)
    # The separator after "gres" depends on Slurm's release.
    asked = [line.replace("gres/", "gres:") for line in asked]
    assert asked == [f"node{n} 2 7G 7:00 gres:gpu:h100:2" for n in (1, 2)]
    # The cluster's GPUs are only numbers, and that must not be green.
    assert all("saw no GPU" in job["tests"][-1]["message"] for job in run.jobs.values())
    assert sorted(job["tests"][0]["runs"][0]["node"] for job in run.jobs.values()) == [
        "node1",
        "node2",
    ]


def test_a_full_queue_and_busy_nodes_are_waited_for_and_count_towards_no_timeout(place):
    place.project.suite("def test_a(): pass", timeout=2)
    blocking = "sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 999"
    running, queued = (place.call(*blocking).strip() for _ in range(2))
    assert place.project.harness("doctor", *place.options).status == 0
    process = place.start()
    next_wait(process, "QOSMaxSubmitJobPerUserLimit")
    place.call("scancel", queued)
    next_wait(process, "is PENDING (Resources)")
    place.call("scancel", running)
    assert place.finish(process).status == 0


def test_a_controller_that_restarts_and_a_node_that_is_out_of_service_are_waited_for(place):
    """This cluster has a plainer reason for a drained node than PartitionNodeLimit."""
    silent = """
        [[ -e ../silent ]] || exec $real "$@"
        [[ $1 == --test-only ]] || rm ../silent
        echo "sbatch: error: Unable to contact slurm controller (connect failure)" >&2; exit 1
    """
    stand_in(place, "sbatch", silent)
    stand_in(place, "squeue", """$real "$@" | sed '/PENDING/s/[^|]*$/PartitionNodeLimit/'""")
    place.project.write("../silent", "")
    place.project.suite("def test_a(): pass", ranks=2, nodes=2)
    with drained(place, "node2"):
        assert place.project.harness("doctor", *place.options).status == 0
        process = place.start()
        next_wait(process, "is PENDING (PartitionNodeLimit)")
    assert place.finish(process).status == 0


def test_nodes_that_cannot_find_each_other_are_no_test_s_failure(place):
    stand_in(place, "scontrol", '[[ $* != *"show node"* ]] && exec $real "$@"')
    keys = with_fast_clock(place.project)
    place.project.suite("def test_a(): pass", ranks=2, nodes=2, setup="touch hung", **keys)
    run = place.run()
    assert (run.status, run.job["status"]) == (3, "infrastructure")
    assert "it has no IPv4 route to node" in run.job["reason"]


def test_pyxis_gets_one_imported_file_the_driver_and_the_node_s_folders(place, light_venv):
    """Debian has no Pyxis or Enroot, so stand-ins note what they are asked for."""
    project = place.project
    stand_in(place, "enroot", 'echo "$1 $4" >>imports; touch "$3"')
    without_container = """
        echo "$NVIDIA_VISIBLE_DEVICES $NVIDIA_DRIVER_CAPABILITIES $CUDA_CACHE_PATH" \
            $(printf '%s\\n' "$@" | grep -E '^--container-(image|mounts)') >>steps
        [[ $ENROOT_LOGIN_SHELL == n ]] || PATH=/usr/bin:/bin
        for word; do [[ $word == --*container-* ]] || words+=("$word"); done
        exec $real "${words[@]}"
    """
    stand_in(place, "srun", without_container)
    project.environment["PATH"] = f"{light_venv}/bin:{project.environment['PATH']}"
    project.environment["DOCKER_HOST"] = f"unix://{project.root}/absent"
    project.runtime = "auto"
    project.config["slurm"] = {"containers": "pyxis", "scratch": "/dev/shm"}
    image = f"registry.example.com/{project.mark}@sha256:{64 * '0'}"
    project.services = {"cpu": {"image": image}, "gpu": {"image": image, "deploy": GPU}}
    project.suite("def test_a(): pass")
    assert place.run("-j1").statuses["cpu/suite"] == "passed"
    assert (project.root / "imports").read_text() == f"import docker://{image.replace('/', '#')}\n"
    cache = Path(project.environment["HARNESS_CACHE"])
    (file,) = cache.glob("enroot/*.sqsh")
    kernels = cache / "cuda-0"
    both = f"--container-image={file} --container-mounts=/dev/shm:/dev/shm"
    assert sorted((project.root / "steps").read_text().splitlines()) == [
        f"all compute,utility {kernels} {both},{kernels}:{kernels}",
        f"void   {both}",
    ]


def test_sigkill_in_the_queue_leaves_no_job(place):
    place.project.config["slurm"] = {"options": "--hold"}
    place.project.suite("def test_a(): pass")
    process = place.start()
    wait_until(place.queue, "the job")
    process.kill()
    place.project.finish(process)
    wait_until(lambda: not place.leftovers(), "the job to go")


@pytest.mark.parametrize(
    ("slurm", "suite", "words"),
    [
        ({"partition": "main"}, {"memory": "99GB"}, "1 GPU, and the partition main has none"),
        ({"partition": "main"}, {"ranks": 3, "nodes": 3}, "the partition main has 2"),
        ({"partition": "short"}, {"ranks": 2, "nodes": 2}, "the partition short allows a job 1"),
        ({"partition": "short", "time_limit_minutes": 31}, {}, "the partition short allows 30"),
        ({"partition": "mian"}, {}, "invalid partition specified: mian"),
        ({"gpu_type": "a100"}, {}, "1 a100 GPU, and the partition"),
    ],
)
def test_what_can_never_run_is_found_by_doctor_and_before_the_build(place, slurm, suite, words):
    project = place.project
    project.cell("cell", {"REQUIREMENTS": "not a requirement"}, deploy=GPU)
    project.config["slurm"] = slurm
    project.suite("def test_a(): pass", **suite)
    # It is known for what it is, though Slurm has the same words for a node that is down.
    with drained(place, "node2"):
        run = place.run()
        doctor = project.harness("doctor", *place.options, "--json")
    assert (run.status, run.job["status"], doctor.status) == (3, "not-run", 3)
    assert words in run.job["reason"]
    assert doctor.json["jobs"] == {"cell/suite": run.job["reason"]}
    assert not (run.out / "builds").exists()


def test_the_default_time_fits_the_partition_and_too_few_gpus_are_refused(place):
    place.project.cell("cell", deploy=GPU)
    place.project.config["slurm"] = {"options": "-p short --gres=gpu:1"}
    place.project.suite("def test_a(): pass", ranks=2)
    run = place.run()
    assert (run.status, run.job["status"]) == (3, "not-run")
    assert "it needs 2 GPUs on node1, and Slurm gave it 1" in run.job["reason"]


def test_a_site_that_counts_no_memory_and_then_closes_the_account(place, tmp_path, monkeypatch):
    script = REPOSITORY / ".ci/slurm-cluster"
    home = tmp_path / "plain"
    monkeypatch.setenv("HARNESS_TESTS_SLURM", str(home))
    monkeypatch.setenv("SHARE", ":".join((place.home / "etc/shared").read_text().splitlines()))
    monkeypatch.setenv("MEMORY", "0")
    place.project.suite("def test_a(): pass")
    output(script, "start", home)
    try:
        with closing(Slurm(place.project)) as plain:
            assert plain.run().status == 0
            limit = "MaxSubmitJobsPerUser=0"
            plain.administer("sacctmgr", "--immediate", "modify", "qos", "normal", "set", limit)
            wait_until(lambda: "MaxSubmitJobsPU=0" in plain.call("scontrol", "show", "assoc"), "it")
            assert "you may submit no job at all" in plain.run().job["reason"]
    finally:
        output(script, "stop", home)


def test_a_job_that_is_taken_away_is_no_test_s_failure(place):
    place.project.suite(
        "def test_a(): pass\ndef test_b(): print('waits'); time.sleep(999)", ranks=2
    )
    process = place.start()
    place.project.wait_for_log("[1]<stdout>:waits")
    place.call("scancel", "--me")
    run = place.finish(process)
    assert (run.status, run.verdicts) == (3, {"test_a": "passed"})
    assert run.job["reason"].startswith(f"Lost {run.job['nodes'][0]}: ")
    assert "CANCELLED" in run.job["reason"]


def test_inside_an_allocation_it_uses_that_one(place):
    project = place.project
    project.suite(
        "def test_a(): assert len(set(comm.allgather(os.uname()[1]))) == 2", ranks=2, nodes=2
    )
    alone = """
        def test_a():
            assert not [name for name in os.environ if name.startswith(("SLURM", "HYDRA"))]
            assert not [name for name in os.environ if "slurm" in name or "I_MPI_HYDRA" in name]
    """
    project.suite(alone, "small")
    project.suite("def test_a(): pass", "wide", ranks=3, nodes=3)
    assert project.harness("build").status == 0
    # Slurm sets these itself from 23.11.
    project.environment.update(HYDRA_BOOTSTRAP="slurm", OMPI_MCA_plm_slurm_args="--external")
    # It takes the whole cluster, so a job of the harness's own would never start.
    run = run_within(place, "-N2", "-n8", "--exclusive", "--gpus=4")
    assert list(run.statuses.values()) == ["passed", "passed", "not-run"]
    assert run.status == 3


def test_inside_an_allocation_a_job_gets_a_node_with_enough_gpus_or_is_not_run(place):
    project = place.project
    code = "def test_a(): print('sees', os.environ['CUDA_VISIBLE_DEVICES'])"
    project.suite(code, "fits", gpus=2)
    assert project.harness("build").status == 0
    project.cell("cell", deploy=GPU)
    project.suite(code, "wide", ranks=4, nodes=2)
    run = run_within(place, "-N2", "--gpus=3")
    assert "sees 0,1" in (run.out / run.jobs["cell/fits"]["log"]).read_text()
    assert run.statuses["cell/wide"] == "not-run"
    assert "it needs 2 nodes with 2 GPUs" in run.jobs["cell/wide"]["reason"]


def test_a_python_that_the_nodes_cannot_see_is_not_replaced_by_another(place):
    place.project.suite("def test_a(): pass")
    place.project.runtime = "host"
    # Each node has its own /dev/shm.
    folder = f"/dev/shm/{place.project.mark}"
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", folder])
    place.project.environment["PATH"] = f"{folder}/bin:{place.project.environment['PATH']}"
    try:
        run = place.run()
    finally:
        subprocess.check_call(["rm", "-r", folder])
    assert (run.status, f"The nodes must see {folder}/bin/python" in run.job["reason"]) == (3, True)
