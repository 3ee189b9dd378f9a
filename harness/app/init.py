"""`harness init`: describe a project or copy the shipped matrix, and write a GitHub workflow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from harness.app.describing import Description, describe
from harness.builders.virtualenv.package_tree import PACKAGING
from harness.ci.github_files import workflow_files
from harness.plan.request import DEFAULT_CONFIG, RunRequest
from harness.util.errors import ConfigError
from harness.util.files import files_under, replacing, write_tree

# pyproject.toml copies the same into the wheel.
_PARTS = (
    "harness.toml",
    "harness.schema.json",
    "docker-compose.test.yml",
    "docker",
    "tests/stack",
    "examples",
    "buildkite",
)


@dataclass(frozen=True)
class Written:
    count: int
    # The files that were there already, and differ.
    kept: list[Path]
    description: Description | None = None


def set_up(folder: Path, matrix: bool, github: bool) -> Written:
    """Describe the project in a folder, or copy the matrix there. Add a workflow if asked."""
    config = folder / DEFAULT_CONFIG
    shipped = shipped_files()
    has_config = os.path.lexists(config)
    is_shipped = _has_content(config, shipped[DEFAULT_CONFIG.name])
    description = None
    files: dict[Path, Path | bytes] = {}
    if not (matrix or has_config):
        description = describe(folder)
        if description is None:
            _refuse_project_without_tests(folder)
    if description:
        files = {folder / name: content for name, content in description.files.items()}
    elif matrix or not has_config or (is_shipped and not github):
        files = {folder / name: path for name, path in shipped.items()}
    if github:
        request = RunRequest(runtime=description.runtime if description else "auto")
        nightly_sweep = ""
        if is_shipped or not (has_config or description):
            # GitHub's usual runners cannot run the shipped GPU cells.
            request = request.selecting(cells=("cpu-*",))
            nightly_sweep = "tfra"
        files.update(_workflow(folder, request, nightly_sweep))
    written = _write_missing(files)
    kept = written.kept if files else [config]
    return replace(written, kept=kept, description=description)


def _refuse_project_without_tests(folder: Path) -> None:
    for name in (*PACKAGING, "requirements.txt"):
        if os.path.exists(folder / name):
            raise ConfigError(
                f"{folder.absolute()} has {name}, but no file that pytest would collect, such as "
                "tests/test_a.py. Write one, or pass --matrix for the shipped matrix."
            )


def _workflow(folder: Path, request: RunRequest, nightly_sweep: str) -> dict[Path, bytes]:
    """The workflow belongs at the root of the folder's repository."""
    root = repository_of(folder)
    config = Path(os.path.realpath(folder)).relative_to(root) / DEFAULT_CONFIG
    files = workflow_files(replace(request, config=config), nightly_sweep)
    return {root / name: content for name, content in files.items()}


def repository_of(folder: Path) -> Path:
    """Return the root of the repository that holds a folder, or else the folder itself."""
    real = Path(os.path.realpath(folder))
    for candidate in (real, *real.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return real


def _write_missing(files: Mapping[Path, Path | bytes]) -> Written:
    missing = [target for target in files if not os.path.lexists(target)]
    parents: set[Path] = set()
    for target in missing:
        parents.update(target.parents)
    for parent in sorted(parents):
        if os.path.lexists(parent) and not parent.is_dir():
            raise ConfigError(f"{parent}: is not a folder. Move it, or choose another folder.")
    kept = []
    for target, source in files.items():
        if target in missing:
            _copy(source, target)
        elif not _has_content(target, source):
            kept.append(target)
    return Written(len(missing), kept)


def _has_content(file: Path, source: Path | bytes) -> bool:
    content = source if isinstance(source, bytes) else source.read_bytes()
    return file.is_file() and file.read_bytes() == content


def _copy(source: Path | bytes, target: Path) -> None:
    try:
        # Write atomically, or the next `init` would keep a half-written file as the user's.
        with replacing(target) as partial:
            write_tree({partial.name: source}, target.parent)
    except PermissionError as error:
        place = target if os.path.isdir(target.parent) else error.filename
        raise ConfigError(f"{place}: {error.strerror}. Choose another folder.") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from error


def shipped_files() -> dict[str, Path]:
    """Find the matrix. In a wheel it is inside the package, and in a checkout beside it."""
    package = Path(__file__).parents[1]
    home = package / "matrix" if (package / "matrix").is_dir() else package.parent
    return files_under(home, [home / part for part in _PARTS])
