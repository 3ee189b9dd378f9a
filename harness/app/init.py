"""The shipped matrix: in a wheel it is inside the package, and in a checkout beside it."""

from pathlib import Path

from harness.util.files import files_under

# pyproject.toml copies the same into the wheel.
_PARTS = (
    "harness.toml",
    "harness.schema.json",
    "docker-compose.test.yml",
    "docker",
    "tests/stack",
    "buildkite",
)


def shipped_files() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    home = package / "matrix" if (package / "matrix").is_dir() else package.parent
    return files_under(home, [home / part for part in _PARTS])
