"""Tell from the text of some tests which library gives them their ranks."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.sources.tool_settings import find_test_files, python_files
from harness.util.files import expand

# Horovod is first, since beside it mpi4py is only a helper.
MPI_LIBRARIES = ("horovod", "mpi4py", "petsc4py")
TORCH = "torch.distributed"
# The tests start their ranks themselves.
SPAWNING = "spawning"
# The tests make optimizer steps.
TRAINING = "training"

_MAX_FILE_BYTES = 1 << 20
_IMPORT = re.compile(rb"^([ \t]*)(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_IMPORT_OR_SKIP = re.compile(rb"""importorskip\(\s*["'](\w+)""")
_TORCH = re.compile(rb"torch\.distributed|from torch import .*\bdistributed|init_process_group")
_SPAWNING = re.compile(rb"\b(spawn|start_processes)\(|MultiProcessTestCase|\bPool\(|\bProcess\(")
_TRAINING = re.compile(rb"\b(torch\.optim|optim\.[A-Z]|optimizers\.\w|DistributedOptimizer\()")


def libraries_used(root: Path, paths: Iterable[str]) -> set[str]:
    """Name what the tests import, directly or through the project's own modules.

    TORCH, SPAWNING and TRAINING may be among the names.
    """
    tests = set(find_test_files(root, _matches(root, paths)))
    for test in list(tests):
        folders = [folder for folder in test.parents if folder.is_relative_to(root)]
        tests.update(folder / "conftest.py" for folder in folders)
    used: set[str] = set()
    followed: set[Path] = set()
    unread = list(tests)
    while unread:
        file = unread.pop()
        text = _text(file)
        # In a package, an import within a function or a `try` is of something optional.
        names = set(_imports(text, only_top_level=file not in tests))
        used.update(names)
        if _TORCH.search(text):
            used.add(TORCH)
        if _TRAINING.search(text):
            used.add(TRAINING)
        if file in tests and _SPAWNING.search(text):
            used.add(SPAWNING)
        for module in set(_own_modules(names, [file.parent, root, root / "src"])) - followed:
            followed.add(module)
            unread += [module.with_suffix(".py"), *python_files(module)]
    return used


def _matches(root: Path, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        yield from map(str, expand(root, pattern))


def _imports(text: bytes, only_top_level: bool) -> Iterator[str]:
    for indent, package, modules in _IMPORT.findall(text):
        if not (indent and only_top_level):
            for module in (package or modules).decode().split(","):
                yield re.split(r"[.\s]", module.strip())[0]
    yield from (name.decode() for name in _IMPORT_OR_SKIP.findall(text))


def _own_modules(names: Iterable[str], folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for name in filter(None, names):
            if (folder / name).is_dir() or (folder / f"{name}.py").is_file():
                yield folder / name


def _text(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_MAX_FILE_BYTES).removeprefix(BOM_UTF8)
    except OSError:
        return b""
