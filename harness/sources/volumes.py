"""Where a cell's volumes meet the files that are copied into it."""

from pathlib import Path, PurePosixPath

from harness.agent.layout import CONTAINER_TESTS
from harness.config.cell import Cell, Volume

JOB_FOLDER = PurePosixPath(CONTAINER_TESTS)


def place_among_files(volume: Volume) -> str | None:
    """Return a volume's path relative to the copied files, if it is mounted among them."""
    target = PurePosixPath(volume.target)
    return str(target.relative_to(JOB_FOLDER)) if JOB_FOLDER in target.parents else None


def mounted_paths(cell: Cell) -> list[Path]:
    """List the host's files and folders that the cell mounts."""
    volumes = cell.container.volumes
    return [Path(one.source) for one in volumes if one.kind == "bind" and one.source]


def is_hidden_by_a_volume(name: str, cell: Cell) -> bool:
    """Say whether a volume is mounted over a file. To copy that would write into the volume."""
    places = filter(None, map(place_among_files, cell.container.volumes))
    return any(f"{name}/".startswith(f"{place}/") for place in places)
