"""The distributions in a virtualenv, and which of them came from this machine's files."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name


@dataclass(frozen=True)
class LocalInstall:
    name: str
    # A folder or an archive, which may be gone by now.
    origin: Path
    editable: bool
    # By their names within site-packages.
    files: dict[str, Path]

    @property
    def modules(self) -> set[str]:
        """Name its top-level files and folders."""
        return {name.partition("/")[0] for name in self.files}


def distributions(home: Path) -> list[Path]:
    return sorted(home.glob("lib/*/site-packages/*.dist-info"))


def local_installs(home: Path) -> Iterator[LocalInstall]:
    """Read the record of PEP 610, which pip and uv both leave."""
    for info in distributions(home):
        if (record := info / "direct_url.json").exists():
            direct = json.loads(record.read_bytes())
            if (url := urlsplit(direct["url"])).scheme == "file":
                name = canonicalize_name(info.name.partition("-")[0])
                editable = direct.get("dir_info", {}).get("editable", False)
                yield LocalInstall(name, Path(unquote(url.path)), editable, _files(info))


def _files(info: Path) -> dict[str, Path]:
    rows = csv.reader((info / "RECORD").read_text(encoding="utf-8").splitlines())
    names = (row[0] for row in rows if row and not row[0].startswith(("..", "/", info.name)))
    return {name: info.parent / name for name in names if "__pycache__" not in name}
