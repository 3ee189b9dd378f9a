"""GPUs as people have them. The real pynvml reads a stand-in driver, and jobs run on the host."""

import os
import subprocess
import sys

import pytest
from support.project import DATA, REPOSITORY

SHIPPED = ["--config", REPOSITORY / "harness.toml"]
CUDA_11 = "gpu-cuda11.8-cudnn8.6-tf2.13"
CUDA_12 = "gpu-cuda12.3-cudnn8.9-tf2.16"


def seen_by_each(project, **keys):
    """Run a suite, and return the GPUs that each of its processes saw."""
    seen = project.root.parent / "seen"
    code = f"""
        with open({str(seen)!r}, "a") as file:
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
        def test_a(): pass
        def test_b(): pass
    """
    project.suite(code, **keys)
    assert project.run().status == 0
    return sorted(seen.read_text().split())


@pytest.fixture
def host(on_host):
    on_host.services = {"cell": {"image": "unused", "gpus": "all"}}
    return on_host


@pytest.mark.parametrize(
    ("cards", "keys", "seen"),
    [
        ("A:80,A:80,A:80,A:80", {"gpus": 4}, ["GPU-0,GPU-1,GPU-2,GPU-3"]),
        ("A:80", {"ranks": 2, "gpus": 1}, ["GPU-0"] * 2),
        ("A:80", {"workers": 2, "gpus": 1}, ["GPU-0"] * 2),
        ("A:80,A:80,A:80,A:80", {"workers": 2, "gpus": 4}, ["GPU-0,GPU-2", "GPU-1,GPU-3"]),
        ("Display:61,A:80,A:80", {"ranks": 2}, ["GPU-1,GPU-2"] * 2),
        ("Display:61,A:80,A:80", {"workers": "auto"}, ["GPU-1", "GPU-2"]),
        ("Display:61,A:80", {"ranks": 2}, ["GPU-1,GPU-0"] * 2),
        ("A:80:2", {}, ["MIG-0-1"]),
        ("A:80:2,A:80", {"ranks": 2}, ["MIG-0-1", "MIG-0-2"]),
        ("A:80:2,A:80,A:80", {"ranks": 2}, ["GPU-1,GPU-2"] * 2),
        ("A:80:1,A:80", {"workers": 2}, ["GPU-1", "MIG-0-1"]),
        ("15,A:80", {}, ["GPU-1"]),
    ],
)
def test_what_each_process_sees(host, cards, keys, seen):
    host.pretend_cards(cards)
    assert seen_by_each(host, **keys) == seen


@pytest.mark.parametrize(
    ("cards", "variables", "seen"),
    [
        ("Display:61,A:80", {"CUDA_VISIBLE_DEVICES": "0"}, "GPU-1"),
        (
            "Display:61,A:80",
            {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            "GPU-0",
        ),
        ("A:80:3", {"CUDA_VISIBLE_DEVICES": "MIG-0-3"}, "MIG-0-3"),
        ("A:80,A:80:3", {"CUDA_VISIBLE_DEVICES": "1"}, "MIG-1-1"),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(host, cards, variables, seen):
    host.pretend_cards(cards)
    host.environment.update(variables)
    assert seen_by_each(host) == [seen]


def test_processes_that_share_a_gpu_grow_their_memory_and_nccl_warns(host):
    host.pretend_cards("A:80")
    code = "def test_a(): assert os.environ['NCCL_DEBUG'] == 'WARN'\n"
    code += "def test_b(): assert os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] == 'true'"
    host.suite(code, ranks=2, gpus=1)
    assert host.run().verdicts == {"test_a": "passed", "test_b": "passed"}


@pytest.mark.parametrize(
    ("cards", "error", "words"),
    [
        ("A:80", 18, "NVML/RM version mismatch"),
        ("A:80", 9, "Driver Not Loaded"),
        ("4", 0, "Insufficient Permissions"),
        ("A:80,15", 0, 'GPU 1 does not work. NVML says "GPU is lost"'),
    ],
)
def test_a_broken_driver_is_an_infrastructure_error_in_nvml_s_words(host, cards, error, words):
    host.pretend_cards(cards, NVML_ERROR=error)
    host.services["cpu"] = {"image": "unused"}
    host.suite("def test_a(): pass", gpus=2)
    run = host.run()
    doctor = host.harness("doctor", "--runtime", "host")

    assert run.statuses == {"cell/suite": "infrastructure", "cpu/suite": "passed"}
    for outcome in (run, doctor):
        assert (outcome.status, words in outcome.text, "no GPU" in outcome.text) == (3, True, False)
    assert host.run("--cell", "cpu").status == 0


@pytest.mark.parametrize(
    ("cards", "keys", "reason"),
    [
        ("A:80", {"gpus": 2}, "it needs 2 GPUs, and this machine has 1"),
        ("4,A:80", {"gpus": 2}, "it needs 2 GPUs, and this machine has 1"),
        ("A:80:0", {}, "this machine's GPUs are in MIG mode, and have no slices"),
        ("A:80:7", {"gpus": 2}, "CUDA shows a process only one"),
    ],
)
def test_why_a_job_is_not_run(host, cards, keys, reason):
    host.pretend_cards(cards)
    host.suite("def test_a(): pass", **keys)
    job = host.run().job
    assert (job["status"], reason in job["reason"]) == ("not-run", True)


@pytest.mark.parametrize(
    ("cards", "driver", "cell", "words"),
    [
        ("RTX:120,RTX:120", "575.57", CUDA_12, "CUDA_ERROR_INVALID_PTX"),
        ("RTX:120,RTX:120", "575.57", CUDA_11, "CUDA_ERROR_INVALID_PTX"),
        ("P100:60,P100:60", "550.54", CUDA_11, "add 60 to HOROVOD_BUILD_CUDA_CC_LIST"),
        ("GeForce RTX:86,GeForce RTX:86", "535.129", CUDA_12, "CUDA error 804"),
        ("P400:61,A100:80", "550.54", CUDA_12, "it needs 2 GPUs, and only 1 will do"),
        ("A100:80:7", "550.54", CUDA_12, "NCCL does not work between them"),
    ],
)
def test_a_gpu_that_cannot_work_is_refused_before_any_build(in_docker, cards, driver, cell, words):
    in_docker.pretend_cards(cards, NVML_DRIVER=driver)
    selection = [*SHIPPED, "--cell", cell, "--suite", "horovod-stack"]
    run = in_docker.run(*selection)
    assert (run.status, run.job["status"], words in run.job["reason"]) == (3, "not-run", True)
    assert not (run.out / "builds").exists()
    doctor = in_docker.harness("doctor", "--json", *selection).json
    assert list(doctor["jobs"].values()) == [run.job["reason"]]


@pytest.mark.parametrize(
    ("cards", "driver"),
    [("P400:61,A100:80,A100:80", "550.54"), ("A100:80,A100:80", "470.82"), ("H:90,H:90", "535.1")],
)
def test_hosts_on_which_every_shipped_cell_can_run(in_docker, engine_proxy, cards, driver):
    in_docker.pretend_cards(cards, NVML_DRIVER=driver)
    checkouts = ["--source", "horovod=.", "--source", "tfra=."]
    jobs = in_docker.harness("doctor", "--json", *SHIPPED, *checkouts, "--cell", "gpu-*").json[
        "jobs"
    ]
    assert set(jobs.values()) == {None}


def test_no_check_lifts_a_rule_about_the_machine_and_warnings_are_shown(host):
    host.services["cell"]["build"] = {"context": ".", "args": {"TFRA_PACKAGE": "tfra==0.8.1"}}
    host.suite("def test_a(): pass")
    host.pretend_cards("P100:60")
    assert host.run().job["status"] == "not-run"
    assert host.run("--no-check").verdicts["test_a"] == "passed"

    host.services["cell"]["build"]["args"] = {"TENSORFLOW_PACKAGE": "tensorflow==2.15.1"}
    host.pretend_cards("H100:90")
    assert "warning: cell: On compute capability 9.0" in host.run().stdout


def check_gpu(project):
    argv = [sys.executable, REPOSITORY / "tests/gpu/check.py", "--out", project.root / "out"]
    done = subprocess.run(argv, env=project.environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout.splitlines()


def test_check_gpu_says_when_it_can_check_nothing(host):
    assert check_gpu(host) == (3, ["Nothing was checked: this machine has no GPU."])
    host.pretend_cards("A:80")
    assert check_gpu(host) == (
        3,
        ["Nothing was checked: the python on PATH cannot import PyTorch."],
    )


def test_check_gpu_with_a_stand_in_pytorch_that_leaks_memory(host):
    host.pretend_cards("A:80")
    stand_in = str(DATA / "fake_torch")
    host.environment.update(PYTHONPATH=stand_in, FAKE_LEAK=str(host.root / "leak"))
    host.environment["PATH"] = f"{stand_in}{os.pathsep}{host.environment['PATH']}"
    status, (*lines, leak, _) = check_gpu(host)

    # The stand-in cannot train. test_steps.py runs that check's programs on a CPU.
    assert lines.pop(5).startswith("FAILED replicas")
    assert (status, [line[:2] for line in lines]) == (1, ["ok"] * 8)
    assert lines[1].endswith("cuda 12.8, cudnn 9.10.2, nccl 2.27.5")
    assert " ".join(leak.split()) == "FAILED memory is free 6144 MiB are free, of 8192 MiB before"
