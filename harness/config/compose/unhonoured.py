"""Find the keys of a service that would change its run but that a Cell cannot carry."""

import re
from collections.abc import Iterable, Iterator

from harness.config.cell import UnhonouredKey
from harness.config.compose import schema
from harness.config.compose.devices import unhonoured_devices
from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.config.compose.values import flag, integer, is_off

_PASSED_SECRETS = ("ca-bundle", "package-indexes")
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|git@|github\.com/")


def find_unhonoured(
    service: Node, root: Node, volumes: Iterable[UnhonouredKey]
) -> tuple[UnhonouredKey, ...]:
    found = {
        *_never_applied(service),
        *_applied_for_some_values(service, root),
        *_build_secrets(service, root),
        *unhonoured_devices(service),
        *volumes,
    }
    return tuple(
        sorted(found, key=lambda one: (one.location.file, one.location.line, one.key, one.advice))
    )


def is_remote(path: Node) -> bool:
    return bool(_REMOTE.match(path.text))


def _never_applied(service: Node) -> Iterator[UnhonouredKey]:
    for parents, advice in schema.UNHONOURED.items():
        parent = service.get(*parents)
        for key, node in parent.entries.items() if parent else ():
            if key in advice and _asks_for_something(node):
                yield UnhonouredKey(".".join((*parents, key)), node.location, advice[key])


def _asks_for_something(node: Node) -> bool:
    return bool(node.items or node.entries or node.text) and not is_off(node)


def _applied_for_some_values(service: Node, root: Node) -> Iterator[UnhonouredKey]:
    if (init := service.get("init")) and not flag(init, default=True):
        yield UnhonouredKey("init", init.location, "Cells always run under an init; remove it.")
    for keys in (("scale",), ("deploy", "replicas")):
        if (copies := service.get(*keys)) and integer(copies) != 1:
            advice = "A job has one container; set `ranks` in the suite."
            yield UnhonouredKey(".".join(keys), copies.location, advice)
    for key in ("network_mode", "ipc"):
        if (mode := service.get(key)) and mode.text.startswith("service:"):
            yield UnhonouredKey(key, mode.location, "A cell runs alone; name no other service.")
    if (context := service.get("build", "context")) and is_remote(context):
        yield UnhonouredKey("build.context", context.location, "Check it out and name the folder.")
    network = root.get("networks", "default")
    if network and network.kind is not Kind.NULL and not service.get("network_mode"):
        yield UnhonouredKey("networks.default", network.location, "Set network_mode instead.")


def _build_secrets(service: Node, root: Node) -> Iterator[UnhonouredKey]:
    for secret in service.items_at("build", "secrets"):
        name = secret.text_at("source") or secret.text
        if not root.get("secrets", name):
            message = (
                f"the secret {quoted(name)} is not defined. Add it to the top-level `secrets`."
            )
            raise error_at(secret.location, message)
        if name not in _PASSED_SECRETS or secret.text_at("target") not in (None, name):
            advice = f"Only {' and '.join(_PASSED_SECRETS)} are passed to a build; remove it."
            yield UnhonouredKey("build.secrets", secret.location, advice)
