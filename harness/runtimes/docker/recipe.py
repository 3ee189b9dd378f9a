"""What an image is made from, worked out without an engine."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from docker.utils.build import PatternMatcher

from harness.cache import digest, digest_files
from harness.config.cell import Build, Cell
from harness.decoding import read_config_text
from harness.errors import ConfigError
from harness.runtimes.packages import Package
from harness.trees import expand, files_under

_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^{}$]*))?\}|\$(\w+)")


def image_key(cell: Cell, packages: Sequence[Package] = ()) -> str:
    """Hash the Dockerfile, the files that it copies, the build args and the packages."""
    if packages:
        return digest(image_key(cell), [(package.name, package.digest) for package in packages])
    if cell.build is None:
        return digest("image", cell.image)
    content = _content(_dockerfile(cell), cell.build)
    return digest("build", content, dict(cell.args), cell.build.target)


@cache
def _content(dockerfile: Path, build: Build) -> str:
    return digest_files({"": dockerfile, **_copied_files(build)})


def base_images(cell: Cell) -> list[str]:
    values: dict[str, str] = {}
    bases = []
    for keyword, rest in _instructions(_dockerfile(cell)):
        words = [word for word in _words(rest) if not word.startswith("--")]
        if keyword == "FROM" and words:
            bases.append(_substitute(words[0], values))
        elif keyword == "ARG" and not bases:
            for name, _, default in (word.partition("=") for word in words):
                values[name] = cell.args.get(name, _substitute(default, values))
    return bases


def _dockerfile(cell: Cell) -> Path:
    assert cell.build
    if not cell.build.dockerfile.is_file():
        raise ConfigError(
            f"{cell.location}: the Dockerfile of {cell.name}, {cell.build.dockerfile}, does not "
            "exist. Correct its `build`, or pass --runtime venv."
        )
    return cell.build.dockerfile


def _copied_files(build: Build) -> dict[str, Path]:
    sources = {source for one in _instructions(build.dockerfile) for source in _sources(*one)}
    paths = [path for source in sources for path in expand(build.context, source)]
    ignored = PatternMatcher(_ignore_patterns(build))
    files = files_under(build.context, paths)
    # The SDK's type stubs ask for a Path, on which it fails.
    return {n: path for n, path in files.items() if not ignored.matches(n)}  # type: ignore[arg-type]


def _sources(keyword: str, rest: str) -> Iterator[str]:
    """Yield what an instruction reads from the context: all of it, when in doubt."""
    if keyword == "RUN":
        for mount in re.findall(r"--mount=(\S+)", rest):
            if not re.search(r"type=(cache|secret|ssh|tmpfs)|from=", mount):
                yield "."
    elif keyword in ("COPY", "ADD") and "--from=" not in rest:
        for source in _words(re.sub(r"^(--\S+\s+)*", "", rest))[:-1]:
            in_doubt = "$" in source or "**" in source or ".." in source
            yield "." if in_doubt else source.strip("/") or "."


def _ignore_patterns(build: Build) -> list[str]:
    for file in (Path(f"{build.dockerfile}.dockerignore"), build.context / ".dockerignore"):
        if file.is_file():
            lines = map(str.strip, read_config_text(file).splitlines())
            return [line for line in lines if line and not line.startswith("#")]
    return []


def _instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    text = re.sub(r"(?m)^[ \t]*#.*\n", "", read_config_text(dockerfile))
    for line in re.sub(r"\\[ \t]*\n", " ", text).splitlines():
        if found := re.match(r"\s*(\w+)\s+(.*)", line):
            yield found[1].upper(), found[2]


def _words(text: str) -> list[str]:
    try:
        return list(map(str, json.loads(text))) if text.startswith('["') else shlex.split(text)
    except ValueError:
        return text.split()


def _substitute(text: str, values: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        return (values.get(found[1] or found[3]) or found[2] or "").replace("$", "")

    while (replaced := _VARIABLE.sub(value, text)) != text:
        text = replaced
    return text
