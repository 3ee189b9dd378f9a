"""Green needs proof: of each pin, of each world, of each exit status and of each known failure."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support.project import DATA

TRAIN = "from mpi4py import MPI\nimport os, sys\nif sys.argv[1:]: os._exit(0)"
ALONE = 'unset $(env | grep -oE "^(PMIX|OMPI_MCA_(ess|orte))[^=]*");'
SINGLETON = {"OMPI_MCA_ess_singleton_isolated": "1"}
# mpi4py, as if it had been built for another MPI. Only our hooks can see through this one.
OTHER_MPI4PY = """
    import types
    COMM_WORLD = types.SimpleNamespace(Get_size=lambda: 1)
    Is_initialized, Is_finalized = (lambda: True), (lambda: False)
"""
# A stand-in for petsc4py, which loads its extension in this way, past every import hook.
OTHER_PETSC4PY = """
    import sys, types
    def ImportPETSc(arch=None):
        world = types.SimpleNamespace(getSize=lambda: 1)
        petsc = types.SimpleNamespace(COMM_WORLD=world, _initialize=lambda: None)
        return sys.modules.setdefault("petsc4py.PETSc", petsc)
"""


def with_commands(project, commands, **keys):
    project.write("train.py", TRAIN)
    project.write("other/mpi4py/__init__.py", "")
    project.write("other/mpi4py/MPI.py", OTHER_MPI4PY)
    project.write("other/sitecustomize.py", "print('their site')")
    for name, command in commands.items():
        project.add("suites", name, command=["sh", "-ec", command], ranks=2, **keys)


def lone_suites(run):
    """Name the suites that are red for a lone world, and check that the others are green."""
    lone = set()
    for job in run.results["jobs"]:
        if job["status"] != "passed":
            assert "put ranks 0, 1 in a world of 1" in job["tests"][-1]["message"]
            lone.add(job["suite"])
    return lone


def test_a_built_cell_asks_for_the_world_however_python_is_started(anywhere):
    other = "import sys; sys.path.insert(0, 'other'); import train"
    commands = {
        "healthy": "PYTHONPATH=. python train.py",
        "own-site": "PYTHONPATH=other:$PYTHONPATH python train.py hard-exit",
        "isolated": f"python -I -c \"import sys; sys.path.append('.'); {other}\"",
        "no-variables": 'env -i PYTHONPATH=other "$(command -v python)" train.py',
        "petsc": "cd other; python -c 'from petsc4py import lib; lib.ImportPETSc()._initialize()'",
    }
    anywhere.write("other/petsc4py/lib.py", OTHER_PETSC4PY)
    with_commands(anywhere, commands)
    run = anywhere.run()
    assert lone_suites(run) == {"own-site", "isolated", "no-variables", "petsc"}
    assert "their site" in (run.out / "jobs/cell/own-site/job.log").read_text()


def test_the_host_s_python_is_asked_for_the_world_and_left_as_it_is(on_host):
    python = Path(shutil.which("python", path=on_host.environment["PATH"]))
    copy = on_host.root.parent / "own"
    shutil.copytree(python.parents[1], copy, True, shutil.ignore_patterns("zz-harness.pth"))
    on_host.environment["PATH"] = f"{copy}/bin:{on_host.environment['PATH']}"
    on_host.environment["VIRTUAL_ENV"] = str(copy)
    commands = {
        "healthy": 'test -d "$(dirname "$(command -v python)")/../lib"; python -I train.py',
        "replaced": "PYTHONPATH=other python train.py",
        "unhooked": f"{ALONE} python -I -c 'from mpi4py import MPI; import time; time.sleep(0.3)'",
    }
    with_commands(on_host, commands, env=SINGLETON)
    assert lone_suites(on_host.run()) == {"replaced", "unhooked"}
    assert not list(copy.rglob("*harness*.pth"))


PIPE = '"$@" | cat'
# Each is a wrapper script, a command, and the words of the failure.
WRAPPED = {
    "bare": (PIPE, "./exits.py 3", "SystemExit: 3"),
    "bare-healthy": (PIPE, "./exits.py 0", None),
    "bare-crash": ('python "$@" | cat', "crashes.py", "died of SIGSEGV"),
    "profiled": ('python -m cProfile -o out "$@"', "raises.py", "exited with code 4"),
    "shell-input": ('sh -e "$@" | cat', "fails.sh", "exited with code 1"),
    "shell-healthy": ('sh "$@" | cat', "fails.sh", None),
    "cut-short": ('timeout 0.5 "$@" || true', "sleep 9999", "died of SIGTERM"),
    "not-awaited": ('"$@" & sleep 0.5', "sleep 9999", "before it had ended"),
    "repeated": ('"$@" || "$@"', "sh -c 'test -e once || { touch once; exit 5; }'", "code 5"),
}


def test_no_wrapper_hides_a_status(project):
    project.write("exits.py", "#!/usr/bin/env python\nimport sys\nsys.exit(int(sys.argv[1]))")
    (project.root / "exits.py").chmod(0o755)
    project.write("crashes.py", "import ctypes\nctypes.string_at(0)")
    project.write("raises.py", "raise SystemExit(4)")
    project.write("fails.sh", "false\ntrue")
    for name, (wrapper, command, _) in WRAPPED.items():
        # Nothing in its name or its place shows that it is a script.
        tool = project.write(f"../{name}", f"#!/bin/sh\n{wrapper}")
        tool.chmod(0o755)
        project.add("suites", name, wrapper=str(tool), command=command)
    code = "import atexit\ndef test_a(): atexit.register(os._exit, 6)"
    project.suite(code, "pytest", wrapper=["sh", "-c", PIPE, "sh"])
    jobs = project.run().jobs
    for name, (_, _, words) in {**WRAPPED, "pytest": ("", "", "exited with code 6")}.items():
        job = jobs[f"cell/{name}"]
        assert job["status"] == ("failed" if words else "passed"), name
        assert (words or "") in job["tests"][-1]["message"], name


def test_only_the_last_error_of_a_chain_can_be_a_known_failure(project):
    handler = "try: raise ValueError('old')\nexcept ValueError: fall_back()"
    project.write("t/test_import.py", handler)
    project.write("t/test_known_import.py", "try: import absent\nexcept ImportError: import old")
    project.write("t/test_quoted.py", "x = 'old' 1")
    code = """
        import pytest, unittest
        def old(): raise ValueError("old")
        def handle():
            try: old()
            except ValueError: fall_back()
        @pytest.fixture
        def thing():
            yield
            handle()
        def test_known(): old()
        def test_handler(): handle()
        def test_fixture(thing): old()
        class Case(unittest.TestCase):
            def test_method(self): handle()
    """
    project.write("t/test_a.py", code)
    project.add("suites", "suite", paths=["t"])
    project.script(handler)
    project.write("child.py", handler)
    project.add("suites", "child", command="python -S child.py")
    project.expect(message="old")
    tests = []
    for job in project.run().results["jobs"]:
        tests += job["tests"]
    known = {test["id"] for test in tests if test["verdict"] == "known"}
    assert known == {"t/test_a.py::test_known", "t/test_known_import.py"}
    assert len(tests) == 9


@pytest.mark.parametrize(("has_library", "status"), [(False, 1), (True, 0)])
def test_a_pinned_library_that_no_test_loads_is_looked_for(project, has_library, status):
    pins = {"NCCL_VERSION_OVERRIDE": "2.20.3-1+cuda12.3", "MPI_KIND": "OpenMPI"}
    folder = project.root.parent / "site/nvidia/nccl/lib"
    folder.mkdir(parents=True)
    project.cell("cell", pins, {"PYTHONPATH": str(folder.parents[2])})
    if has_library:
        source = b"int ncclGetVersion(int *code) { return *code = 22003, 0; }"
        compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-olibnccl.so.2"]
        subprocess.run(compile_it, input=source, check=True, cwd=folder)
    project.script("", command="true")
    run = project.run()
    assert run.status == status
    assert ("NCCL 2.20.3 is pinned, but cannot be loaded" in run.stdout) == bool(status)
    assert run.job["loaded"]["facts"]["mpi"] == "Open MPI v4.1.8"


def test_a_library_that_is_linked_into_a_framework_counts(project):
    project.cell(
        "cell", {"NCCL_VERSION_OVERRIDE": "2.27.5"}, {"PYTHONPATH": str(DATA / "fake_torch")}
    )
    project.script("", command="true")
    run = project.run()
    assert run.status == 0
    assert run.job["loaded"]["facts"]["nccl.from"] == "PyTorch's build (no test loaded it)"
