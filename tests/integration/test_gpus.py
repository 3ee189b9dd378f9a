"""GPU cells in real containers. NVML, the toolkit and the driver's library are stand-ins."""

import subprocess

import pytest
from support.project import DATA


@pytest.fixture
def on_gpus(in_docker, engine_proxy):
    (in_docker.root / "lib").mkdir()
    for name in ("libcuda.so.1", "libcudnn.so.8"):
        compile_it = ["cc", "-shared", "-fPIC", DATA / "fake_cuda.c", f"-olib/{name}"]
        subprocess.run(compile_it, check=True, cwd=in_docker.root)
    in_docker.pretend_gpus(4)
    return in_docker


def gpu_cell(project, name="cell", cudnn="8600", **keys):
    environment = {"LD_LIBRARY_PATH": "lib", "CUDNN": cudnn}
    project.cell(name, {"CUDNN_VERSION": "8.6.0.163-1+cuda11.8"}, environment, gpus="all", **keys)


def test_the_engine_is_asked_for_exactly_the_leased_gpus(on_gpus, engine_proxy):
    gpu_cell(on_gpus, privileged=True)
    on_gpus.environment["CUDA_VISIBLE_DEVICES"] = "3,GPU-1"
    code = "def test_a(): assert os.environ['CUDA_VISIBLE_DEVICES'] == 'GPU-3abc,GPU-1abc'"
    on_gpus.suite(code, ranks=2)
    run = on_gpus.run()

    assert run.status == 0
    assert run.job["gpus"] == ["GPU-3abc", "GPU-1abc"]
    (request,) = engine_proxy.requests
    assert request["HostConfig"]["Privileged"]
    (devices,) = request["HostConfig"]["DeviceRequests"]
    assert (devices["DeviceIDs"], devices["Count"]) == (["GPU-3abc", "GPU-1abc"], 0)
    assert devices["Capabilities"] == [["gpu"]]
    facts = run.job["loaded"]["facts"]
    assert (facts["gpus"], facts["driver"]) == ("Stand-in, Stand-in", "550.54.15")
    assert facts["cudnn"] == "8.6.0"


def test_each_xdist_worker_has_a_gpu_of_its_own(on_gpus):
    gpu_cell(on_gpus)
    on_gpus.pretend_gpus(2)
    code = """
        @pytest.mark.parametrize("n", range(4))
        def test_a(n):
            worker = os.environ["PYTEST_XDIST_WORKER"][-1]
            assert os.environ["CUDA_VISIBLE_DEVICES"] == f"GPU-{worker}abc"
    """
    on_gpus.suite(code, workers="auto")
    run = on_gpus.run()
    assert (run.status, run.job["workers"]) == (0, 2)


def test_a_cpu_cell_is_given_no_gpu(on_gpus, engine_proxy):
    on_gpus.suite("def test_a(): assert os.environ['CUDA_VISIBLE_DEVICES'] == ''")
    assert on_gpus.run().status == 0
    (request,) = engine_proxy.requests
    assert "NVIDIA_VISIBLE_DEVICES=void" in request["Env"]
    assert not request["HostConfig"].get("DeviceRequests")
    assert not request["HostConfig"].get("Privileged")
    assert request["HostConfig"]["NetworkMode"] == "none"


def test_a_second_harness_gets_the_other_gpus(on_gpus):
    gpu_cell(on_gpus)
    on_gpus.suite("def test_a(): time.sleep(9999)", ranks=2)
    on_gpus.suite("def test_a(): pass", name="quick", ranks=2)
    first = on_gpus.start("run", "--suite", "suite")
    on_gpus.wait_for_log("start test_suite.py::test_a")
    second = on_gpus.finish(on_gpus.start("run", "--suite", "quick", "--out", "second"))
    first.terminate()
    second.out = on_gpus.root / "second"
    assert second.job["gpus"] == ["GPU-2abc", "GPU-3abc"]
    assert on_gpus.finish(first).job["gpus"] == ["GPU-0abc", "GPU-1abc"]


def test_too_few_gpus_is_not_run(on_gpus):
    gpu_cell(on_gpus)
    on_gpus.suite("def test_a(): pass", ranks=8)
    assert on_gpus.run().job["reason"] == "it needs 8 GPUs, and this machine has 4"


def test_kernels_compiled_from_ptx_outlive_the_container(on_gpus):
    gpu_cell(on_gpus, user="1000")
    code = f"""
        kernel = os.path.join(os.environ["CUDA_CACHE_PATH"], "{on_gpus.mark}")
        def test_compiles():
            os.makedirs(kernel)
            os._exit(1)
        def test_reuses():
            os.rmdir(kernel)
            assert int(os.environ["CUDA_CACHE_MAXSIZE"]) > 1 << 30
    """
    on_gpus.suite(code)
    assert on_gpus.run().verdicts == {"test_compiles": "failed", "test_reuses": "passed"}


def test_another_cudnn_than_the_pinned_is_red_and_names_both(on_gpus):
    gpu_cell(on_gpus, cudnn="8500")
    on_gpus.suite("def test_a(): ctypes.CDLL('libcudnn.so.8')\ndef test_b(): assert 0", retries=2)
    run = on_gpus.run()
    message = run.tests["(environment)"]["message"]
    assert "cuDNN 8.6.0 is pinned, but the tests had 8.5.0 from " in message
    assert len(run.job["attempts"]) == 1
    assert run.junit.find(".//property[@name='loaded.cudnn']").get("value") == "8.5.0"


@pytest.mark.parametrize("kind", ["pytest", "shell"])
def test_a_gpu_cell_that_saw_no_gpu_passes_nothing(in_docker, kind):
    in_docker.cell("cell", gpus="all")
    if kind == "pytest":
        in_docker.suite("def test_a(): pass")
    else:
        in_docker.script("", command="true")
    run = in_docker.run("--without-gpus")
    assert (run.status, list(run.verdicts.values())) == (1, ["failed", "error"])
    assert "saw no GPU" in run.tests["(environment)"]["message"]
