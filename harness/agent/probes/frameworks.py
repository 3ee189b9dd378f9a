"""What a probe asks of each framework, and the hooks that report its world as soon as it starts."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from dataclasses import dataclass, field
from typing import Any, Callable, Dict

from .native import nccl_version

Facts = Dict[str, str]
# Takes the name of a library, the number of ranks that it sees, and a way to ask for our rank.
ReportWorld = Callable[[str, int, Callable[[], int]], None]

_HOROVOD_FEATURES = ("mpi", "gloo", "nccl", "cuda", "rocm", "ccl", "ddl")


_OTHER_GPU_USERS = ("tensorflow", "jax", "cupy", "mxnet")


@dataclass(frozen=True)
class Framework:
    """Its functions look only at what the tests have imported. One that raises is ignored."""

    # Adds what can be learnt between two tests without disturbing them.
    add_facts: Callable[[Facts], None] | None = None
    # After the last test in a GPU cell, says whether the framework could use a GPU.
    sees_a_gpu: Callable[[], bool] | None = None
    # Maps a module's name to a function that makes the module report the size of its world.
    world_hooks: dict[str, Callable[[ReportWorld, Any], None]] = field(default_factory=dict)


def followed_by(function: Callable[..., Any], follow: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a function, so that `follow` is called with the same arguments after it returns."""

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        result = function(*arguments, **keywords)
        # A mocked library is the tests' business, and must not fail them here.
        with contextlib.suppress(Exception):
            follow(*arguments, **keywords)
        return result

    return call


def _add_horovod_facts(facts: Facts) -> None:
    horovod = sys.modules.get("horovod.tensorflow") or sys.modules["horovod.torch"]
    built = {name: getattr(horovod, f"{name}_built")() for name in _HOROVOD_FEATURES}
    facts["horovod.built"] = " ".join(name for name in built if built[name])
    # TensorFlow may load a libnccl of its own, but a static Horovod does not use that one.
    if built["nccl"] > 1 and not _links_shared_nccl(horovod):
        facts["nccl"] = nccl_version(built["nccl"])
        facts["nccl.from"] = "linked into Horovod"


def _links_shared_nccl(horovod: Any) -> bool:
    folder = os.path.dirname(horovod.__file__)
    libraries = [name for name in os.listdir(folder) if name.startswith("mpi_lib")]
    with open(os.path.join(folder, libraries[0]), "rb") as file:
        # The names of the libraries that it needs are near its start.
        return b"\0libnccl.so." in file.read(8 << 20)


def _watch_horovod_world(report: ReportWorld, basics: Any) -> None:
    def after_init(horovod: Any, comm: object = None, *_: object, **__: object) -> None:
        # Given a communicator, Horovod's world is meant to be a part of the whole.
        if comm is None:
            report("Horovod", horovod.size(), lambda: horovod.rank())

    basics.HorovodBasics.init = followed_by(basics.HorovodBasics.init, after_init)


HOROVOD = Framework(_add_horovod_facts, world_hooks={"horovod.common.basics": _watch_horovod_world})


def _watch_mpi4py_world(report: ReportWorld, mpi: Any) -> None:
    def report_if_started(*_: object, **__: object) -> None:
        if mpi.Is_initialized() and not mpi.Is_finalized():
            report("MPI", mpi.COMM_WORLD.Get_size(), lambda: mpi.COMM_WORLD.Get_rank())

    report_if_started()
    if not mpi.Is_initialized():
        mpi.Init = followed_by(mpi.Init, report_if_started)
        mpi.Init_thread = followed_by(mpi.Init_thread, report_if_started)


MPI4PY = Framework(world_hooks={"mpi4py.MPI": _watch_mpi4py_world})


def _watch_petsc_world(report: ReportWorld, lib: Any) -> None:
    """petsc4py loads its extension itself, so no import hook sees that."""
    load = lib.ImportPETSc

    def after_init(_arguments: object = None, comm: object = None) -> None:
        if comm is None:
            world = sys.modules["petsc4py.PETSc"].COMM_WORLD
            report("MPI", world.getSize(), lambda: world.getRank())

    def after_load(*_: object, **__: object) -> None:
        petsc: Any = sys.modules["petsc4py.PETSc"]
        petsc._initialize = followed_by(petsc._initialize, after_init)
        lib.ImportPETSc = load

    lib.ImportPETSc = followed_by(load, after_load)


PETSC4PY = Framework(world_hooks={"petsc4py.lib": _watch_petsc_world})


def _add_pytorch_facts(facts: Facts) -> None:
    torch = sys.modules["torch"]
    cuda = torch.version.cuda
    if not cuda:
        facts["torch.built"] = "cpu"
        return
    facts["torch.built"] = f"cuda {cuda}"
    # None of these starts CUDA.
    readers: dict[str, Callable[[], Any]] = {
        "cuda": lambda: cuda.split("."),
        "cudnn": lambda: torch._C._cudnn.getRuntimeVersion(),
        "nccl": lambda: torch.cuda.nccl.version()[:3],
    }
    for name, read_version in readers.items():
        # A shared library has already answered for itself.
        if name in facts:
            continue
        with contextlib.suppress(Exception):
            facts[name] = ".".join(map(str, read_version()))
            facts[f"{name}.from"] = "PyTorch's build"


def _pytorch_sees_a_gpu() -> bool:
    torch = sys.modules["torch"]
    # Beside another framework, a CPU build is only a helper, such as a data loader.
    is_helper = not torch.version.cuda and any(name in sys.modules for name in _OTHER_GPU_USERS)
    return is_helper or bool(torch.cuda.is_available())


def _watch_pytorch_world(report: ReportWorld, c10d: Any) -> None:
    def after_init(*_: object, **__: object) -> None:
        report("torch.distributed", c10d.get_world_size(), lambda: c10d.get_rank())

    c10d.init_process_group = followed_by(c10d.init_process_group, after_init)


PYTORCH = Framework(
    _add_pytorch_facts,
    _pytorch_sees_a_gpu,
    {"torch.distributed.distributed_c10d": _watch_pytorch_world},
)


def _add_tensorflow_facts(facts: Facts) -> None:
    if "keras" in sys.modules or "tf_keras" in sys.modules:
        from importlib.metadata import version

        package = sys.modules["tensorflow"].keras.layers.Layer.__module__.partition(".")[0]
        number = getattr(sys.modules[package], "__version__", None) or version(package)
        facts["tf.keras"] = f"{package} {number}"


def _tensorflow_sees_a_gpu() -> bool:
    """Say whether TensorFlow can use a GPU.

    With a CUDA library missing, TensorFlow goes on without the GPUs that the driver shows.
    """
    return bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))


TENSORFLOW = Framework(_add_tensorflow_facts, _tensorflow_sees_a_gpu)
