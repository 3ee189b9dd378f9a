"""Read a Compose file as `docker compose config` does, with no Docker installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.config.cell import Cell
from harness.config.compose.include import assemble
from harness.config.compose.project import main_project
from harness.config.compose.service import to_cell


@dataclass(frozen=True)
class ComposeFile:
    cells: tuple[Cell, ...]
    warnings: tuple[str, ...]


def read_compose(path: Path, environ: Mapping[str, str]) -> ComposeFile:
    """Return the cells of every profile, in file order, with the included ones first."""
    project = main_project(path, environ)
    root = assemble(path, project)
    # Bases are checked too, since Compose rejects the whole file over one of them.
    services = [
        to_cell(name, node, root, project)
        for name, node in root.entries["services"].entries.items()
    ]
    cells = tuple(service for service in services if not service.name.endswith("-base"))
    return ComposeFile(cells, project.warnings.in_line_order())
