"""Which files in a folder pytest would collect. Under ranks we have to know before it starts."""

import configparser
import contextlib
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from harness.config.toml_file import tomllib
from harness.decoding import read_config_text

_DEFAULT = ("test_*.py", "*_test.py")
_KEY = "python_files"
# In pytest's order, each with the places that may hold its settings.
_CONFIGS = {
    "pytest.toml": ["pytest"],
    "pytest.ini": ["pytest"],
    ".pytest.ini": ["pytest"],
    "pyproject.toml": ["tool.pytest.ini_options", "tool.pytest"],
    "tox.ini": ["pytest"],
    "setup.cfg": ["tool:pytest"],
}


def collected_in(
    folder: str, names: Sequence[str], files: Mapping[str, Path], options: Sequence[str]
) -> list[str]:
    given = [option.partition(f"{_KEY}=")[2] for option in options if f"{_KEY}=" in option]
    patterns = shlex.split(given[-1]) if given else _configured(PurePosixPath(folder), files)
    return [name for name in names if any(_fits(name, pattern) for pattern in patterns)]


def _fits(name: str, pattern: str) -> bool:
    subject = f"/{name}" if "/" in pattern else PurePosixPath(name).name
    return name.endswith(".py") and fnmatch(subject, f"*/{pattern}" if "/" in pattern else pattern)


def _configured(folder: PurePosixPath, files: Mapping[str, Path]) -> Sequence[str]:
    for parent in (folder, *folder.parents):
        for name, sections in _CONFIGS.items():
            if (file := files.get(str(parent / name))) and (found := _settings(file, sections)):
                value = found.get(_KEY, _DEFAULT)
                return shlex.split(value) if isinstance(value, str) else value
    return _DEFAULT


def _settings(file: Path, sections: Sequence[str]) -> Mapping[str, str | Sequence[str]] | None:
    # pytest will name a file that it cannot read.
    with contextlib.suppress(ValueError, configparser.Error):
        if file.suffix != ".toml":
            parser = configparser.RawConfigParser()
            parser.read_string(read_config_text(file))
            return parser[sections[0]] if parser.has_section(sections[0]) else None
        for section in sections:
            table = tomllib.loads(read_config_text(file))
            for key in section.split("."):
                table = table.get(key, {})
            if table:
                return table
    return None
