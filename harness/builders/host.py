"""Take the Python that is on PATH as the cell, and build nothing."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.agent.launchers import find_launcher
from harness.builders.checks import Check, check_found
from harness.builders.packages import LocalRequirement, Package
from harness.builders.protocol import (
    STACK_VARIABLE,
    Builder,
    BuildRequest,
    Prepared,
    last_line,
)
from harness.config.cell import Cell
from harness.config.suite import Suite
from harness.pins.loaded import compare
from harness.pins.pinned import EXTRA_ARG, extra_pins, pins_of
from harness.plan.jobs import Job
from harness.util.cache import digest
from harness.util.errors import Misconfigured, Unavailable

# Set by a pytest that runs the harness. PYTEST_ADDOPTS could leave tests out, unrecorded.
_OUTER_PYTEST = re.compile(r"PYTEST_(XDIST_(WORKER|TESTRUNUID).*|CURRENT_TEST|VERSION|ADDOPTS)")
# Not every variable counts as an input, since some differ in each shell or batch job.
_HOST_SETTING = re.compile(r"PATH|LD_LIBRARY_PATH|LD_PRELOAD|((PY)?TORCH|GLOO|MPIR_CVAR|UCX)_.*")
# A path or a file URL, unless it is the value of an option such as -r or --find-links.
_LOCAL_PACKAGE = re.compile(r"(?:^|(?:^|\s)(?:-e|[^-\s]\S*)\s+)((?:[\w.-]+@)?(?:[./]|file:)\S*)")
_TIMEOUT_SECONDS = 120
# Prints what is importable. An install, an upgrade or an edit changes a name or a time in it.
_LIST_IMPORTABLE = """
import json, os, sys, urllib.parse
if sys.version_info < (3, 8):
    sys.exit("it is Python %d.%d, and a cell needs 3.8 or later" % sys.version_info[:2])
print(sys.version)
def list_code(top):
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(name for name in inner if os.path.exists(f"{folder}/{name}/__init__.py"))
        for name in sorted(names):
            path = f"{folder}/{name}"
            if path.endswith((".py", ".so")) and os.path.exists(path):
                print(ascii(path), os.path.getmtime(path))
for folder in filter(os.path.isdir, sys.path):
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name != "__pycache__" and os.path.exists(path):
            is_dated = name.endswith("-info") or os.path.isfile(path)
            print(ascii(path), is_dated and os.path.getmtime(path))
            record = os.path.join(path, "direct_url.json")
            source = json.load(open(record, "rb")) if os.path.isfile(record) else {}
            if source.get("dir_info", {}).get("editable"):
                home = urllib.parse.unquote(urllib.parse.urlparse(source["url"]).path)
                list_code(home)
                list_code(os.path.join(home, "src"))
    if not folder.startswith((sys.prefix, sys.base_prefix)) and "-packages" not in folder:
        list_code(folder)
"""
_LIST_VERSIONS = """
import importlib.metadata, platform
print(platform.python_version())
for distribution in importlib.metadata.distributions():
    print(distribution.metadata["Name"], distribution.version)
"""
_FIND_MODULES = """
import importlib.util, sys
for name in sys.argv[1:]:
    spec = importlib.util.find_spec(name)
    if spec and spec.origin:
        print(name, spec.origin)
"""
# An editable install adds a folder to sys.path, or has a finder for its top-level names.
_LIST_IMPORT_FOLDERS = """
import importlib.metadata, importlib.util, json, os, sys
folders = [folder for folder in sys.path if folder]
for distribution in importlib.metadata.distributions():
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if source.get("dir_info", {}).get("editable"):
        names = (distribution.read_text("top_level.txt") or "").split()
        for name in names or [distribution.metadata["Name"].replace("-", "_")]:
            spec = name.isidentifier() and importlib.util.find_spec(name)
            if spec and spec.has_location:
                folder = os.path.dirname(os.path.realpath(spec.origin))
                folders.append(os.path.dirname(folder) if spec.parent else folder)
for folder in folders:
    if not folder.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib")):
        print(folder)
"""
_LIST_EDITABLE = """
import importlib.metadata, json, os, urllib.parse
for distribution in importlib.metadata.distributions():
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if source.get("dir_info", {}).get("editable"):
        print(os.path.realpath(urllib.parse.unquote(urllib.parse.urlparse(source["url"]).path)))
"""


@dataclass(frozen=True)
class _Answer:
    """What the host's Python printed, or why it could not be asked."""

    output: str = ""
    problem: str | None = None


class HostBuilder(Builder):
    """Finds the Python when it is made. It asks what that Python has once, when first needed."""

    runtime = "host"
    installs = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = {
            name: value for name, value in environ.items() if not _OUTER_PYTEST.fullmatch(name)
        }
        # Tests run in another folder, where `.venv/bin` would mean nothing.
        folders = self._environ.get("PATH", os.defpath).split(os.pathsep)
        path = os.pathsep.join(map(os.path.abspath, folders))
        self._environ["PATH"] = path
        self.python = shutil.which("python", path=path) or shutil.which("python3", path=path)

    def why_not_runnable(self, cell: Cell) -> Unavailable | None:
        problem = self._importable.problem
        return Unavailable(problem) if problem else None

    def key(self, cell: Cell, packages: Sequence[Package]) -> str:
        return digest("host", dict(cell.args))

    def is_built(self, cell: Cell, packages: Sequence[Package]) -> bool:
        return True

    def prepare(self, request: BuildRequest) -> Prepared:
        problem = self._importable.problem or self.unmet_requirement(request.requirements)
        if problem:
            raise Unavailable(problem)
        self._require_editable(request.local)
        if local := _LOCAL_PACKAGE.search(request.cell.args.get(EXTRA_ARG, "")):
            raise Misconfigured(
                f"{EXTRA_ARG} names {local[1]}, and --runtime host cannot tell whether the host "
                "has that as it is now. Use --runtime docker or venv"
            )
        settings = {
            name: value
            for name, value in self._environ.items()
            if _HOST_SETTING.fullmatch(name) or STACK_VARIABLE.fullmatch(name)
        }
        python = str(self.python)
        local_digests = [requirement.digest for requirement in request.local]
        identity = digest(python, self._importable.output, settings, *local_digests)
        key = self.key(request.cell, ())
        return Prepared(request.cell, key, python, cached=True, identity=identity)

    def environment(self, _prepared: Prepared, variables: Mapping[str, str]) -> dict[str, str]:
        return {**self._environ, **variables}

    def checks(self, cells: Sequence[Cell]) -> list[Check]:
        return [check_found("Python", self.python, "put python or python3 on PATH")]

    def modules_among(self, names: Sequence[str]) -> dict[str, Path] | None:
        """Map each of these that is installed to its file. None means that there is no answer."""
        answer = self._ask(_FIND_MODULES, *names)
        if answer.problem:
            return None
        pairs = (line.split(" ", 1) for line in answer.output.splitlines() if " " in line)
        return {name: Path(file) for name, file in pairs if name in names}

    def import_folders(self) -> list[Path]:
        """List the folders outside the Python's own from which it imports."""
        return [Path(line) for line in self._ask(_LIST_IMPORT_FOLDERS).output.splitlines()]

    def unmet_requirement(self, requirements: Sequence[str]) -> str | None:
        for requirement in map(Requirement, requirements):
            python, packages = self._versions
            facts = {"python_full_version": python, "python_version": python.rpartition(".")[0]}
            if requirement.marker and not requirement.marker.evaluate(facts):
                continue
            version = packages.get(canonicalize_name(requirement.name))
            if not version:
                return f"the suite requires {requirement}, and the host has none"
            if not requirement.specifier.contains(version, prereleases=True):
                return f"the suite requires {requirement}, and the host has {version}"
        return None

    def why_job_would_fail(self, job: Job) -> str | None:
        if may_find_other_packages(job.suite, {**job.cell.environment, **job.suite.env}):
            return None
        suite = job.suite
        python, packages = self._versions
        if suite.paths and "pytest" not in packages:
            return f"{self.python} lacks pytest"
        if suite.workers and "pytest-xdist" not in packages:
            return f"{self.python} lacks pytest-xdist"
        if suite.ranks:
            program = find_launcher(job.launcher).argv(1)[0]
            if not shutil.which(program):
                return f"{program} is not on PATH"
        pins = [*pins_of(job.cell), *extra_pins(job.cell)]
        for comparison in compare(job.cell, pins, {"python": python}, packages, {}, is_built=False):
            if comparison.found:
                return f"{comparison.claim}, but the host has {comparison.found}"
            if comparison.met is False:
                return comparison.difference
        return None

    def _require_editable(self, requirements: Sequence[LocalRequirement]) -> None:
        """Only an editable install is known to hold what its folder holds now."""
        for requirement in requirements:
            editable_folders = self._ask(_LIST_EDITABLE).output.splitlines()
            if str(requirement.path.resolve()) not in editable_folders:
                raise Misconfigured(
                    f"the suite requires {requirement.text}, and --runtime host installs nothing. "
                    "Install that folder with `pip install -e`, or use --runtime docker or venv"
                )

    @cached_property
    def _versions(self) -> tuple[str, dict[str, str]]:
        """Return the version of the Python, and of each package that it has."""
        python, _, listing = self._ask(_LIST_VERSIONS).output.partition("\n")
        packages: dict[str, str] = {}
        for line in listing.splitlines():
            name, _, version = line.partition(" ")
            # Of two copies, the one earlier on the path is the one imported.
            packages.setdefault(canonicalize_name(name), version)
        return python, packages

    @cached_property
    def _importable(self) -> _Answer:
        return self._ask(_LIST_IMPORTABLE)

    def _ask(self, code: str, *arguments: str) -> _Answer:
        if not self.python:
            return _Answer(problem="there is no python or python3 on PATH")
        argv = [self.python, "-c", code, *arguments]
        try:
            done = subprocess.run(
                argv, env=self._environ, capture_output=True, timeout=_TIMEOUT_SECONDS
            )
        except OSError as error:
            why = error.strerror
        except subprocess.TimeoutExpired:
            why = "it did not answer"
        else:
            if done.returncode == 0:
                return _Answer(done.stdout.decode(errors="replace"))
            why = last_line(done.stderr) or f"it exited with code {done.returncode}"
        return _Answer(problem=f"{self.python} cannot be used: {why}")


def may_find_other_packages(suite: Suite, variables: Mapping[str, str]) -> bool:
    """Say whether a job may install, or find, programs and packages that the harness does not."""
    return bool(suite.setup) or "PATH" in variables or "PYTHONPATH" in variables
