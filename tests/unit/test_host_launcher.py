"""With no Compose file, the launcher fits what the host has and what the tests use."""

import os
import sys

import pytest

from harness.agent import launchers
from harness.app.no_files import fitted_to_host, project_without_files
from harness.execution.inputs import setup_of
from harness.plan.pairing import make_plan
from harness.plan.request import RunRequest, Selection
from harness.util.files import write_tree

MPI = b"from mpi4py import MPI\n"
TORCH = b"import torch.distributed as dist\n"
LINKED_WITH_MPI = b"\0libmpi.so.40\0"
REQUEST = RunRequest(Selection(ranks=2), test_paths=("tests",))


def choose(tmp_path, monkeypatch, has, files):
    """`has` names the host's modules and programs. Return the launcher, or what is lacking."""
    host = {"bin/python": f'#!/bin/sh\nexec {sys.executable} -S "$@"\n'.encode()}
    for name in has.split():
        if name.endswith("run"):
            host[f"bin/{name}"] = b""
        elif name == "horovod+mpi":
            host["site/horovod/torch/mpi_lib_v2.so"] = LINKED_WITH_MPI
        else:
            host[f"site/{name}/__init__.py"] = b""
    write_tree(host, tmp_path)
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    write_tree({"tests/test_other.py": b"", **files}, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    project = fitted_to_host(project_without_files(REQUEST), os.environ)
    return project.host_lacks.get("tests") or project.settings.suites["tests"].launcher


@pytest.mark.parametrize(
    ("has", "chosen"),
    [
        ("pytest mpi4py mpirun", "mpi"),
        ("pytest mpirun", "mpi"),
        ("pytest torch torchrun", "torchrun"),
        ("pytest torch torchrun mpirun", "torchrun"),
        ("pytest horovod horovod+mpi torch horovodrun torchrun mpirun", "mpi"),
        ("pytest horovod horovod+mpi horovodrun", "gloo"),
        ("pytest horovod torch horovodrun torchrun mpirun", "gloo"),
        ("pytest mpi4py", "mpi4py needs an mpirun"),
        ("pytest torch mpirun", "its torchrun is not on PATH"),
        ("pytest", "nothing here can start ranks"),
        ("mpi4py mpirun", "bin/python has no pytest"),
    ],
)
def test_the_launcher_fits_what_is_installed(tmp_path, monkeypatch, has, chosen):
    found = choose(tmp_path, monkeypatch, has, {})
    assert found == chosen or (" " in chosen and chosen in found)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({}, "mpi"),
        ({"tests/test_a.py": b"import torch"}, "mpi"),
        ({"tests/test_a.py": TORCH}, "torchrun"),
        ({"tests/test_a.py": TORCH, "examples/test_b.py": MPI}, "torchrun"),
        ({"tests/test_a.py": TORCH + b"# from mpi4py import MPI\n"}, "torchrun"),
        ({"tests/test_a.py": b"\xef\xbb\xbf" + MPI + TORCH}, "mpi"),
        ({"tests/test_a.py": TORCH + b"def test():\r\n\timport os, mpi4py.MPI\r\n"}, "mpi"),
        ({"tests/test_a.py": TORCH + b"pytest.importorskip('mpi4py')"}, "mpi"),
        ({"conftest.py": b"from torch import nn, distributed"}, "torchrun"),
        ({"tests/test_a.py": b"import lib", "src/lib/deep/world.py": TORCH}, "torchrun"),
        ({"tests/test_a.py": TORCH + b"import lib", "lib/world.py": MPI}, "mpi"),
        ({"tests/test_a.py": TORCH + b"import lib", "lib.py": b"try:\n    " + MPI}, "torchrun"),
    ],
)
def test_with_several_libraries_the_tests_decide(tmp_path, monkeypatch, files, chosen):
    assert choose(tmp_path, monkeypatch, "pytest mpi4py torch mpirun torchrun", files) == chosen


def test_a_machine_with_no_launcher_plans_the_same_setup(tmp_path, monkeypatch):
    assert choose(tmp_path, monkeypatch, "pytest torch torchrun", {}) == "torchrun"
    plain = project_without_files(REQUEST)
    setups = []
    for project in (plain, fitted_to_host(plain, os.environ)):
        (job,) = make_plan(project, REQUEST.selection).jobs
        setups.append(setup_of(job, REQUEST, project))
    assert setups[0] == setups[1]


def test_tests_of_mpi_never_get_torchrun_for_lack_of_mpirun(tmp_path, monkeypatch):
    found = choose(tmp_path, monkeypatch, "pytest mpi4py torch torchrun", {"conftest.py": MPI})
    assert "mpi4py needs an mpirun" in found


def test_intel_s_mpirun_may_pass_its_own_variables_to_other_nodes(monkeypatch):
    monkeypatch.setattr(launchers, "remote_shell", lambda: "shell")
    hosts = launchers.Hosts(["10.0.0.1", "10.0.0.2"], ["eth0", "eth0"], [1, 1], 0, 1234)
    assert "-genvnone" in launchers._hydra_across(hosts)
    assert "-genvnone" not in launchers._intel_mpi_across(hosts)
