"""The files that make up one Compose project, each read once, and its variables."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from harness.config.cell import Location
from harness.config.compose import schema
from harness.config.compose.document import load_document
from harness.config.compose.dotenv import Assignment, Variable, evaluate, parse_dotenv, parse_raw
from harness.config.compose.interpolation import Interpolator
from harness.config.compose.node import Node
from harness.config.compose.problems import MAX_VALUES, Warnings, error_at, quoted
from harness.config.compose.validation import validate
from harness.util.files import read_config_text


class ComposeProject:
    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self.folder = Path(os.path.abspath(path)).parent
        self.warnings = Warnings()
        self._interpolator = Interpolator(self.warnings)
        self._assignments: dict[tuple[Path, bool], list[Assignment]] = {}
        self._values = 0
        document = load_document(path)
        self.variables = self._read_variables(path.parent / ".env", environ, document)
        self.root = self._prepare(document)
        self._documents = {os.path.realpath(path): self.root}

    def document(self, reference: Node) -> Node:
        """Return the Compose file that a value names."""
        path = existing_file(reference)
        identity = os.path.realpath(path)
        if identity not in self._documents:
            self._documents[identity] = self._prepare(load_document(path))
        return self._documents[identity]

    def env_file(self, path: Path, outer: Mapping[str, str], raw: bool) -> dict[str, Variable]:
        if (path, raw) not in self._assignments:
            parse = parse_raw if raw else parse_dotenv
            self._assignments[path, raw] = list(parse(read_config_text(path), path))
        assignments = self._assignments[path, raw]
        self.count_values(len(assignments), Location(path, 1))
        return evaluate(assignments, outer, self._interpolator)

    def count_values(self, values: int, location: Location) -> None:
        """Bound the work, since many services can each inherit one large block."""
        self._values += values
        if self._values > MAX_VALUES:
            message = f"the services hold more than {MAX_VALUES:,} values in all. Split the file."
            raise error_at(location, message)

    def _read_variables(
        self, dotenv: Path, environ: Mapping[str, str], document: Node
    ) -> dict[str, str]:
        variables = dict(environ)
        # `.env` is also a common name for a virtualenv folder.
        if os.path.isfile(dotenv):
            for name, variable in self.env_file(dotenv, environ, raw=False).items():
                variables.setdefault(name, variable.value)
        if not variables.get("COMPOSE_PROJECT_NAME"):
            written = document.get("name")
            name = self._interpolator.tree(written, variables).text if written else ""
            name = re.sub(r"[^a-z0-9_-]", "", (name or self.folder.name).lower())
            variables["COMPOSE_PROJECT_NAME"] = name.lstrip("_-")
        return variables

    def _prepare(self, document: Node) -> Node:
        if not document.entries:
            message = "this is not a Compose file. Start it with a `services:` map."
            raise error_at(document.location, message)
        validate(document, schema.FILE, "")
        if includes := document.items_at("include"):
            raise error_at(
                includes[0].location,
                "'include' is not supported. Give each of its services a block here, "
                "with `extends: {file: FILE, service: NAME}`.",
            )
        return self._interpolator.tree(document, self.variables)


def path_of(node: Node) -> Path:
    """Return a value as a path. A relative one starts at the folder of the file that holds it."""
    return Path(os.path.normpath(node.location.file.parent / os.path.expanduser(node.text)))


def existing_file(node: Node) -> Path:
    path = path_of(node)
    if not os.path.exists(path) or os.path.isdir(path):
        raise error_at(node.location, f"there is no file {quoted(str(path))}. Check the path.")
    return path
