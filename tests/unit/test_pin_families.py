"""Which rules a stack breaks, each beside a stack that differs little and works."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stacks import CHECKER, TFRA, cell_of, fixed

from harness.config.project import Project
from harness.config.settings import Settings
from harness.pins.check import Checker
from harness.pins.releases import releases_of

HOROVOD = "horovod==0.28.1"
LEGACY = "TF_USE_LEGACY_KERAS=1"
CUDA_11 = "gpu CUDA_DOCKER_VERSION=11.8.0-devel-ubuntu22.04"
CUDA_12 = "gpu CUDA_DOCKER_VERSION=12.5.1-devel-ubuntu22.04"
CUDA_13 = "gpu CUDA_DOCKER_VERSION=13.0.0-devel-ubuntu22.04"
CUDNN_9 = "CUDNN_VERSION=9.3.0.75-1"

# A stack, the rules that it breaks, and the end of the first one's advice.
BROKEN = [
    # What the packages declare.
    ("3.12 torch==2.1.2", "pytorch-python", 'PYTHON_VERSION: "3.11"'),
    ("3.9 torch==2.9.1", "pytorch-python", 'PYTHON_VERSION: "3.10"'),
    ("3.13 tensorflow==2.19.1", "tensorflow-python", 'PYTHON_VERSION: "3.12"'),
    ("3.99 tensorflow==2.22.1", "tensorflow-python", 'PYTHON_VERSION: "3.14"'),
    ("3.10 numpy==2.3.0", "numpy-python", "numpy==2.2.6"),
    ("3.12 numpy<1.26", "numpy-python", "numpy==2.5"),
    (f"3.12 {TFRA}==0.7.2", "tfra-python", 'PYTHON_VERSION: "3.11"'),
    ("3.11 tensorflow==2.15.1 protobuf==5.28.3", "tensorflow-protobuf", "protobuf==4.25.9"),
    ("3.10 tensorflow==2.11.1 numpy<2 protobuf>=4", "tensorflow-protobuf", "protobuf==3.19.6"),
    ("3.11 tensorflow==2.20.0 tqdm protobuf==4.25.3", "tensorflow-protobuf", ": tqdm protobuf==7"),
    ("3.11 tensorflow==2.18.1 numpy==2.1.3", "tensorflow-numpy", "numpy==2.0.2"),
    ("3.11 tensorflow==2.16.2 numpy>=2", "tensorflow-numpy", "numpy==1.26.4"),
    ("3.11 tensorflow==2.20.0 keras==3.8.0", "tensorflow-keras", "keras==3.10.0"),
    ("3.11 tensorflow==2.16.2 keras~=2.15", "tensorflow-keras", "keras==3."),
    ("3.11 tensorflow==2.20.0 tf-keras==2.19.0", "tensorflow-tf-keras", "tf-keras==2.20.1"),
    ("3.11 tensorflow-cpu==2.18.1 tf-keras==2.15.0", "tensorflow-tf-keras", "tf-keras==2.18.0"),
    ("3.11 tensorflow==2.15.1 ml-dtypes==0.5.0", "tensorflow-ml-dtypes", "ml-dtypes==0.3.2"),
    ("3.11 tensorflow==2.13.1 torch==2.2.2", "tensorflow-pytorch", "torch==2.1.2"),
    ("3.11 tensorflow[and-cuda]==2.16.2 torch==2.4.1", "tensorflow-pytorch", None),
    ("3.11 torch==2.5.1 torchvision==0.21.0", "pytorch-torchvision", "torchvision==0.20.1"),
    ("3.11 torch==2.9.1 torchaudio==2.10.0", "pytorch-torchaudio", "torchaudio==2.9.1"),
    ("3.11 tensorflow==2.16.0", "unknown", None),
    # What they do not declare.
    ("3.10 tensorflow==2.14.0", "numpy-unpinned", "numpy==1.26.4"),
    ("tensorflow==2.11.1 numpy>=1.21", "numpy-unpinned", "numpy==1.26.4"),
    ("3.10 tensorflow==2.14.0 numpy==2.0.2", "tensorflow-numpy", "numpy==1.26.4"),
    ("3.10 tensorflow==2.8.0 numpy<2", "protobuf-unpinned unknown", "protobuf==3.20.3"),
    ("3.10 tensorflow==2.8.0 numpy<2 protobuf==4.25.3", "tensorflow-protobuf unknown", "3.20.3"),
    ("3.11 torch==2.2.2 numpy==2.2.6", "pytorch-numpy", "numpy==1.26.4"),
    ("3.11 torch==2.2.2 torchvision==0.17.2", "pytorch-numpy-unpinned", "numpy==1.26.4"),
    ("3.11 tensorflow-gpu==2.12.0", "tensorflow-gpu-wheel", "tensorflow==2.12.1"),
    (f"3.11 tensorflow==2.20.0 {LEGACY}", "legacy-keras-missing", "tf-keras==2.20.1"),
    # Horovod, TFRA and their build tools.
    (f"3.11 torch==2.1.0+cpu {HOROVOD}", "horovod-pytorch", "torch==2.0.1"),
    (f"3.11 tensorflow==2.15.1 torch==2.1.2 {HOROVOD}", "horovod-beside-pytorch", "torch==2.0.1"),
    (
        f"3.11 tensorflow==2.15.1 torch==2.1.2 {HOROVOD} HOROVOD_WITH_PYTORCH=1",
        "horovod-pytorch",
        "torch==2.0.1",
    ),
    (f"3.11 tensorflow==2.21.0 {HOROVOD}", "horovod-tensorflow", "tensorflow==2.15.1"),
    (f"3.11 tensorflow==2.18.1 {HOROVOD}", "horovod-tensorflow-unknown horovod-keras3", None),
    (f"3.11 {HOROVOD} cmake==4.0.0", "horovod-cmake", "cmake==3.31.6"),
    (f"3.11 {HOROVOD} pip==25.3", "horovod-pip", "--no-build-isolation"),
    (f"3.11 {HOROVOD} GPP_VERSION=13", "horovod-gcc", None),
    (f"{HOROVOD} CUDA_DOCKER_VERSION=12.6.3-devel-ubuntu24.04", "horovod-image-gcc", "22.04"),
    (f"{HOROVOD} {CUDA_12} HOROVOD_BUILD_CUDA_CC_LIST=90,120", "horovod-nvcc", None),
    (f"{HOROVOD} {CUDA_13} HOROVOD_BUILD_CUDA_CC_LIST=70,90", "horovod-nvcc", None),
    (f"3.11 {TFRA}==0.7.2 setuptools==82.0.0", "tfra-setuptools", "setuptools==75.3.2"),
    (f"3.11 tensorflow==2.19.1 {TFRA}==0.7.2", "tfra-tensorflow", "tensorflow==2.15.1"),
    # CUDA and cuDNN.
    (f"3.11 tensorflow==2.20.0 {CUDA_13} {CUDNN_9}", "tensorflow-cuda", "12.3.2-devel"),
    (
        f"3.11 tensorflow==2.18.1 {CUDA_12} CUDNN_VERSION=8.9.6.50-1",
        "tensorflow-cudnn",
        "9.3.0.75-1",
    ),
    (f"3.11 tensorflow==2.19.1 {CUDA_12} CUDNN_VERSION=9.1.0.70-1", "tensorflow-cudnn", None),
    (f"3.11 tensorflow==2.22.1 {CUDA_12} {CUDNN_9}", "tensorflow-cudnn-unknown", "9.10.2.21-1"),
    (
        "tensorflow==2.18.1 CUDA_DOCKER_VERSION=12.4.1-cudnn-devel-ubuntu22.04",
        "image-old-cudnn",
        None,
    ),
    ("3.11 gpu tensorflow==2.18.1 torch==2.5.1", "pytorch-tensorflow-cudnn", "torch==2.7.1"),
    (f"3.11 torch==2.5.1 {CUDA_11}", "pytorch-cuda", "12.3.2-devel"),
    (f"3.11 torch==2.5.1+cu118 {CUDA_12}", "pytorch-cuda", "11.8.0-devel"),
    ("3.11 gpu torch==2.5.1+cpu", "pytorch-cpu-wheel", "torch==2.5.1"),
    ("3.11 torch==2.0.1+cu121", "pytorch-build", "torch==2.0.1"),
    ("3.11 torch==2.5.1 torchvision==0.20.1+cu118", "torchvision-cuda", "torchvision==0.20.1"),
    ("3.10 numpy<2 torch==2.0.0+cu118 torchvision==0.15.1+cu117", "torchvision-cuda-minor", None),
    ("3.11 torch==2.5.1+cu124 torchaudio==2.5.1+cu121", "torchaudio-cuda", None),
    ("3.11 torch==2.99.0", "unknown", None),
    ("3.11 PYTORCH_PACKAGE=torch=2.5.1", "invalid-pin", None),
]
WORKING = [
    # It caps NumPy, as 2.14.0 does not.
    "3.10 tensorflow==2.14.1",
    "3.8 tensorflow==2.11.1",
    "3.10 tensorflow==2.11.1 numpy<2",
    "3.11 tensorflow==2.15.1 protobuf>=3.20 setuptools==82.0.0 cmake==4.0.0",
    "3.11 tensorflow==2.15.1 protobuf==5.28.3;python_version>'3.12'",
    "3.11 tensorflow==2.15.0.post1 keras==2.15.*",
    "3.11 tensorflow==2.18.1 numpy==2.0.2",
    f"3.13 tensorflow==2.20.0 tf-keras==2.20.1 {LEGACY}",
    f"3.12 tensorflow==2.19.1 {CUDA_12} {CUDNN_9}",
    f"3.12 tensorflow[and-cuda]==2.20.0 {CUDA_13}",
    "3.11 tensorflow[and-cuda]==2.16.2 torch==2.4.1+cpu",
    "3.11 tensorflow==2.13.1 torch==2.1.2",
    "3.11 torch==2.2.2",
    "3.11 torch==2.3.1 torchvision==0.18.1 numpy==2.2.6",
    "3.11 torch==2.5.1+cu118 torchvision==0.20.1+cu118 " + CUDA_11,
    "3.11 torch==2.5.1+cu124 torchvision==0.20.1+cu121",
    "3.11 torch==2.5.1+cu124 torchaudio==2.5.1+cu124",
    "3.10 numpy<2 torch==2.0.0+cu118 torchvision==0.15.1+cu118",
    "3.11 torch==2.13.0 torchaudio==2.11.0",
    f"3.11 torch==2.5.1 {CUDA_12}",
    f"3.11 torch==2.0.1 {HOROVOD}",
    f"3.11 tensorflow==2.15.1 torch==2.5.1 {HOROVOD} HOROVOD_WITHOUT_PYTORCH=1",
    f"3.11 {HOROVOD} cmake==4.0.0 HOROVOD_WITHOUT_GLOO=1",
    f"3.11 {HOROVOD} cmake==4.0.0 CMAKE_POLICY_VERSION_MINIMUM=3.5",
    f"{HOROVOD} CUDA_DOCKER_VERSION=12.6.3-devel-ubuntu24.04 GPP_VERSION=12",
    f"3.11 {TFRA}==0.7.2 setuptools==80.9.0",
]


@pytest.mark.parametrize(("stack", "rules", "advice"), BROKEN)
def test_a_broken_stack_has_its_causes_and_a_way_out(stack, rules, advice):
    findings = CHECKER.findings(cell_of(stack))
    assert [finding.rule for finding in findings] == rules.split()
    assert not advice or advice in findings[0].fix


@pytest.mark.parametrize("stack", WORKING)
def test_a_working_stack_has_no_finding(stack):
    assert CHECKER.findings(cell_of(stack)) == []


def test_a_declared_conflict_gives_both_sides():
    (finding,) = CHECKER.findings(cell_of("3.11 tensorflow==2.13.1 torch==2.2.2"))
    assert finding.message.startswith(
        "TensorFlow 2.13.1 does not install with PyTorch 2.2.2 (it needs typing-extensions "
        ">=3.6.6,<4.6.0, and the other needs typing-extensions >=4.8.0)."
    )


def test_a_project_s_rule_replaces_a_declared_conflict_of_its_name(tmp_path):
    rule = "[[rule]]\nid='tensorflow-keras'\nreason='r'\nsource='s'\nrequire={keras='<4'}"
    (tmp_path / "mine.toml").write_text(rule)
    checker = Checker(Project(tmp_path, Settings(rules=["mine.toml"]), (), ()))
    assert checker.findings(cell_of("3.11 tensorflow==2.15.1 keras==3.8.0")) == []


def pins(name):
    return st.sampled_from(["", *(f"{name}=={version}" for version in releases_of(name))])


@settings(max_examples=25)
@given(
    st.sampled_from(["3.8", "3.10", "3.11", "3.13"]),
    *map(pins, ["tensorflow", "keras", "numpy", "protobuf", "torch"]),
)
def test_taking_the_advice_fixes_its_errors_and_makes_no_new_one(python, a, b, c, d, e):
    cell = cell_of(" ".join([python, a, b, c, d, e]))
    findings = CHECKER.findings(cell)
    left = {finding.rule for finding in CHECKER.errors(fixed(cell, findings))}
    assert left <= {finding.rule for finding in findings if finding.is_red and not finding.fix}


@pytest.mark.parametrize(
    ("stack", "capability", "driver", "rules"),
    [
        ("torch==2.0.1", "9.0", "575.57", "pytorch-gpu-too-new"),
        ("torch==2.0.1+cu118", "9.0", "575.57", ""),
        ("torch==2.7.1", "12.0", "575.57", "pytorch-gpu-too-new"),
        ("torch==2.7.1+cu128", "12.0", "575.57", ""),
        ("torch==2.5.1", "10.0", "575.57", "pytorch-gpu-too-new"),
        ("torch==2.9.1", "12.0", "575.57", ""),
        ("torch==2.9.1", "6.1", "575.57", "gpu-too-old"),
        ("torch==2.9.1+cu126", "6.1", "575.57", ""),
        ("torch==2.13.0", "7.0", "580.65", "gpu-too-old"),
        ("torch==2.11.0", "9.0", "575.57", "driver-pytorch"),
        ("torch==2.5.1", "8.0", "470.82", "driver-pytorch"),
        ("torch==2.5.1+cu118", "8.0", "470.82", ""),
        ("tensorflow==2.20.0", "12.0", "575.57", "gpu-too-new"),
        ("tensorflow==2.22.1", "12.0", "575.57", "gpu-unknown"),
        ("tensorflow==2.20.0", "5.2", "575.57", "gpu-too-old"),
        ("tensorflow==2.20.0", "9.0", "575.57", ""),
        (CUDA_13, "9.0", "525.60.13", "driver-cuda"),
        (CUDA_12, "9.0", "535.54", ""),
    ],
)
def test_what_a_machine_adds(stack, capability, driver, rules):
    machine = {"compute-capability": capability, "driver": driver, "runtime": "docker"}
    findings = CHECKER.on_machine(cell_of(f"3.11 gpu {stack}"), machine)
    assert [finding.rule for finding in findings] == rules.split()


@pytest.mark.parametrize(
    ("stack", "fix"),
    [
        ("torch==2.5.1", "use an older GPU, or pin PYTORCH_PACKAGE: torch==2.8.0"),
        ("tensorflow==2.20.0", "use an older GPU"),
    ],
)
def test_a_new_gpu_is_offered_only_a_release_that_is_known_to_work(stack, fix):
    machine = {"compute-capability": "12.0", "driver": "575.57", "runtime": "docker"}
    findings = CHECKER.on_machine(cell_of(f"3.11 gpu {stack}"), machine)
    assert [finding.fix for finding in findings] == [fix]
