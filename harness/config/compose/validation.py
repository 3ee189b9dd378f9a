"""Check nodes against a shape."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.util.errors import suggest


class ListOf(NamedTuple):
    item: "Shape"


class MapOf(NamedTuple):
    value: "Shape"


class Keys(NamedTuple):
    """A map with fixed keys, and any that start with `x-`."""

    known: Mapping[str, "Shape"]
    required: tuple[str, ...] = ()


# For each kind of value that is allowed, what it must hold.
Shape: TypeAlias = Mapping[Kind, ListOf | MapOf | Keys | None]


def validate(node: Node, shape: Shape, path: str) -> None:
    if node.kind not in shape:
        wanted = " or ".join(kind.value for kind in shape if kind is not Kind.NULL)
        quotable = Kind.STRING in shape and node.text
        fix = "Quote it" if quotable else "Fill it in or remove it"
        if node.kind in (Kind.MAP, Kind.LIST, Kind.STRING):
            fix = "Check its indentation, dashes and colons"
        raise error_at(node.location, f"{path} must be {wanted}, but is {node.kind.value}. {fix}.")
    content = shape[node.kind]
    if isinstance(content, ListOf):
        for index, item in enumerate(node.items):
            validate(item, content.item, f"{path}[{index}]")
    elif isinstance(content, MapOf):
        for key, entry in node.entries.items():
            validate(entry, content.value, f"{path}.{key}")
    elif isinstance(content, Keys):
        _validate_keys(node, content, path)


def _validate_keys(node: Node, keys: Keys, path: str) -> None:
    for key, entry in node.entries.items():
        if key in keys.known:
            validate(entry, keys.known[key], f"{path}.{key}" if path else key)
        elif not key.startswith("x-"):
            place = f"in {path}" if path else "at the top level"
            message = f"unknown key {quoted(key)} {place}. {suggest(key, keys.known)}"
            raise error_at(entry.location, message)
    for key in keys.required:
        if key not in node.entries:
            raise error_at(node.location, f"{path} has no '{key}'. Add it.")
