"""Follow `extends`, within a file and across files."""

from collections.abc import Mapping
from typing import NamedTuple

from harness.config.compose import schema
from harness.config.compose.merging import merge
from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.config.compose.project import ComposeProject, existing_file
from harness.config.compose.validation import validate
from harness.util.errors import suggest


class _Service(NamedTuple):
    name: str
    node: Node
    document: Node

    @property
    def identity(self) -> tuple[int, str]:
        # One file can give two documents: with what it includes, and without.
        return id(self.document), self.name


def resolve_services(document: Node, project: ComposeProject) -> dict[str, Node]:
    """Return a document's services, each merged with all that it extends."""
    resolved: dict[tuple[int, str], Node] = {}
    services = {}
    for name, node in _services(document).items():
        service = _Service(name, node, document)
        chain, merged = _unresolved_chain(service, resolved, project)
        for link in reversed(chain):
            merged = merge(merged, link.node, project.warnings) if merged else link.node
            project.files.count_values(merged.size, link.node.location)
            resolved[link.identity] = merged
        services[name] = _without_extends(resolved[service.identity])
    return services


def _without_extends(service: Node) -> Node:
    """Keep a file that includes this service from following its `extends` again."""
    entries = {key: node for key, node in service.entries.items() if key != "extends"}
    return service._replace(entries=entries)


def _services(document: Node) -> Mapping[str, Node]:
    services = document.get("services")
    return services.entries if services else {}


def _unresolved_chain(
    start: _Service, resolved: dict[tuple[int, str], Node], project: ComposeProject
) -> tuple[list[_Service], Node | None]:
    """Walk up to the first ancestor that is already merged, and return it too."""
    chain: dict[tuple[int, str], _Service] = {}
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
    document = service.document
    if file := extends.get("file"):
        path = existing_file(file)
        document = project.document(path, path.parent)
    services = _services(document)
    if target.text not in services:
        raise error_at(
            target.location,
            f"{quoted(service.name)} extends {quoted(target.text)}, which is not a service in "
            f"{document.location.file}. {suggest(target.text, services.keys() - {service.name})}",
        )
    return _Service(target.text, services[target.text], document)
