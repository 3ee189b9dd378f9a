from pathlib import Path

import pytest

from harness.config.cell import Cell, Location
from harness.pins.conditions import holds, meets
from harness.results.model import Expected, Rules
from harness.results.outcomes import Test as Judged
from harness.verdicts.job.rules import apply_to_test, unmet_job_expectations


def cell(gpu=False, **args):
    return Cell("cell", Location(Path(), 1), args, gpu=gpu)


@pytest.mark.parametrize(
    ("condition", "args", "expected"),
    [
        ("python>=3.9", {"PYTHON_VERSION": "3.10"}, True),
        ("python>=3.9", {"PYTHON_VERSION": "3.8"}, False),
        ("python==3.10", {"PYTHON_VERSION": "3.10.4"}, True),
        ("python>3.10", {"PYTHON_VERSION": "3.10.4"}, False),
        ("python>=3.9,<3.11", {"PYTHON_VERSION": "3.11"}, False),
        ("python==3.*", {"PYTHON_VERSION": "3.11"}, True),
        ("cuda==12.3", {"CUDA_DOCKER_VERSION": "12.3.2-devel-ubuntu22.04"}, True),
        ("nccl<2.16", {"NCCL_VERSION_OVERRIDE": "2.15.5-1+cuda11.8"}, True),
        ("cuda>=12", {}, False),
        ("gloo", {"HOROVOD_PACKAGE": "horovod==0.28.1"}, True),
        ("gloo", {"HOROVOD_BUILD_FLAGS": "HOROVOD_WITH_GLOO=1"}, True),
        ("gloo", {"HOROVOD_BUILD_FLAGS": ""}, True),
        ("gloo", {"HOROVOD_WITH_GLOO": "1"}, True),
        ("gloo", {"HOROVOD_BUILD_FLAGS": "HOROVOD_WITHOUT_GLOO=1"}, False),
        ("gloo", {"HOROVOD_BUILD_FLAGS": "None"}, False),
        ("gloo", {"HOROVOD_BUILD_FLAGS": "", "HOROVOD_PACKAGE": "None"}, False),
        ("horovod", {"HOROVOD_BUILD_FLAGS": "HOROVOD_WITHOUT_GLOO=1"}, True),
        ("gloo or python<3.9", {"PYTHON_VERSION": "3.11"}, False),
        ("not gpu", {}, True),
        ("not cpu or not mpi", {}, False),
        ("not cpu or not mpi", {"MPI_KIND": "None"}, True),
        ("cpu or gpu and gloo", {}, True),
        ("not gpu and gloo", {}, False),
        ("not tfra<0.8", {}, True),
        ("not tfra<0.8", {"TFRA_PACKAGE": "tfra==0.7"}, False),
        ("notebook", {"NOTEBOOK_PACKAGE": "notebook==7"}, True),
        ("arg.MPI_KIND==OpenMPI", {"MPI_KIND": "OpenMPI"}, True),
        ("arg.MPI_KIND == 'OpenMPI'", {"MPI_KIND": "OpenMPI"}, True),
        ("arg.MPI_KIND==OpenMPI", {"MPI_KIND": "MPICH"}, False),
        ("arg.MPI_KIND!=OpenMPI", {}, True),
        ("not arg.MPI_KIND!=None", {"MPI_KIND": "None"}, True),
        ("arg.A==lib==1.*", {"A": "lib==1.2"}, True),
        ("arg.A==*B=1*", {"A": "A=1 B=1"}, True),
        ("arg.A==", {}, True),
        ("arg.A", {"A": "0"}, True),
        ("arg.A", {"A": "None"}, False),
        ("cell==c*", {}, True),
        ("cell!=c*", {}, False),
        ("lib>=2", {"LIB_PACKAGE": "lib==2.0rc1"}, True),
        ("lib>=2.0rc2", {"LIB_PACKAGE": "lib==2.0rc1"}, False),
        ("lib<2", {"LIB_PACKAGE": "lib>=2"}, False),
        ("lib<2", {"LIB_PACKAGE": "lib~=1.4"}, True),
        ("lib!=2.1.*", {"LIB_PACKAGE": "lib>2.1.3,<2.2"}, False),
        ("tensorflow<2", {"TENSORFLOW_PACKAGE": "tf-nightly"}, False),
        ("tensorflow>=2.14", {"TENSORFLOW_PACKAGE": "tensorflow-cpu<2.16"}, True),
        ("torch>=2", {"PYTORCH_PACKAGE": "torch-nightly"}, True),
    ],
)
def test_a_condition_means_the_same_as_a_need_and_as_a_when(condition, args, expected):
    assert holds(condition, cell(**args)) is expected
    assert meets(condition, cell(**args), on_host=False) is expected


@pytest.mark.parametrize("condition", ["python<3.9", "python>=3.9", "not python<3.9", "cuda>=12"])
def test_an_unknown_version_excuses_nothing_and_hides_no_suite(condition):
    assert not holds(condition, cell(gpu=True))
    assert meets(condition, cell(gpu=True), on_host=False)


@pytest.mark.parametrize(
    ("condition", "args"),
    [
        ("lib<2", {"LIB_PACKAGE": "lib>=1"}),
        ("lib>1.4", {"LIB_PACKAGE": "lib==1.4.*"}),
        ("lib==1.4.*", {"LIB_PACKAGE": "lib>=1.4"}),
        ("tensorflow<2.15", {"TENSORFLOW_PACKAGE": "tf-nightly", "PYTHON_VERSION": "3.8"}),
    ],
)
def test_a_floating_pin_that_may_go_either_way_is_planned_and_excuses_nothing(condition, args):
    assert meets(condition, cell(**args), on_host=False)
    assert not holds(condition, cell(**args))


@pytest.mark.parametrize(
    ("condition", "status", "message"),
    [
        ("arg.MPI_KNID==MPICH", 2, "no cell has the build arg MPI_KNID. Did you mean 'MPI_KIND'?"),
        ("not arg.MPI_KNID", 2, "no cell has the build arg MPI_KNID"),
        ("not gpus", 2, "'gpus' is no condition"),
        ("arg.MPI_KIND!=OpenMpi", 0, "in no cell is MPI_KIND 'OpenMpi'. Did you mean 'OpenMPI'?"),
        ("cell!=sell", 0, "'sell' matches no cell"),
        *[
            (text, 2, "is not a condition")
            for text in ("not", "cpu and", "not (cpu)", "not not cpu", "arg.A=1", "arg.A>=1", "")
        ],
    ],
)
def test_a_mistyped_condition_is_named(project, condition, status, message):
    project.cell("cell", {"MPI_KIND": "OpenMPI"})
    project.suite("", needs=[condition])
    outcome = project.harness("list")
    assert (outcome.status, message in outcome.stderr) == (status, True)


def test_the_host_may_have_any_package_but_only_the_python_that_is_pinned():
    assert meets("tfra", cell(PYTHON_VERSION="3.8"), on_host=True)
    assert meets("not tfra", cell(PYTHON_VERSION="3.8"), on_host=True)
    assert not meets("tfra and gpu", cell(), on_host=True)
    assert not meets("python>=3.9", cell(PYTHON_VERSION="3.8"), on_host=True)


@pytest.mark.parametrize(
    ("verdict", "message", "expected"),
    [("passed", "", "passed"), ("failed", "old", "known"), ("failed", "new", "failed")],
)
def test_a_loose_expectation_allows_a_pass_but_no_other_fault(verdict, message, expected):
    rules = Rules(expected=(Expected("comes and goes", ("old",), ("t",), strict=False),))
    assert apply_to_test(rules, Judged("t", verdict, message=message)).verdict == expected


@pytest.mark.parametrize("build", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_only_a_strict_expectation_of_a_job_has_to_be_met(build, strict):
    rules = Rules(expected=(Expected("why", ("old",), build=build, strict=strict),))
    assert len(unmet_job_expectations(rules, [Judged("t", "passed")], True)) == strict
