"""Follow `extends`, within a file and across files."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness.config.compose import schema
from harness.config.compose.merging import merge
from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.config.compose.project import ComposeProject
from harness.config.compose.validation import validate
from harness.util.errors import suggest


class _Service(NamedTuple):
    name: str
    node: Node
    document: Node

    @property
    def identity(self) -> tuple[Path, str]:
        return self.document.location.file, self.name


def resolve_services(project: ComposeProject) -> dict[str, Node]:
    """Return the main file's services, each merged with all that it extends."""
    resolved: dict[tuple[Path, str], Node] = {}
    services = {}
    for name, node in _services(project.root).items():
        service = _Service(name, node, project.root)
        chain, merged = _unresolved_chain(service, resolved, project)
        for link in reversed(chain):
            merged = merge(merged, link.node, project.warnings) if merged else link.node
            project.count_values(merged.size, link.node.location)
            resolved[link.identity] = merged
        services[name] = resolved[service.identity]
    return services


def _services(document: Node) -> Mapping[str, Node]:
    services = document.get("services")
    return services.entries if services else {}


def _unresolved_chain(
    start: _Service, resolved: dict[tuple[Path, str], Node], project: ComposeProject
) -> tuple[list[_Service], Node | None]:
    """Walk up to the first ancestor that is already merged, and return it too."""
    chain: dict[tuple[Path, str], _Service] = {}
    service = start
    while service.identity not in resolved:
        chain[service.identity] = service
        extends = service.node.get("extends")
        if extends is None:
            return list(chain.values()), None
        service = _parent(service, extends, project)
        if service.identity in chain:
            names = [name for _, name in chain][list(chain).index(service.identity) :]
            cycle = " -> ".join([*names, service.name])
            raise error_at(extends.location, f"'extends' forms a cycle: {cycle}. Remove one link.")
    return list(chain.values()), resolved[service.identity]


def _parent(service: _Service, extends: Node, project: ComposeProject) -> _Service:
    validate(extends, schema.EXTENDS, f"services.{service.name}.extends")
    target = extends.entries["service"] if extends.kind is Kind.MAP else extends
    file = extends.get("file")
    document = project.document(file) if file else service.document
    services = _services(document)
    if target.text not in services:
        raise error_at(
            target.location,
            f"{quoted(service.name)} extends {quoted(target.text)}, which is not a service in "
            f"{document.location.file}. {suggest(target.text, services.keys() - {service.name})}",
        )
    return _Service(target.text, services[target.text], document)
