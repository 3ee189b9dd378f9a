"""The short form of a volume, SOURCE:TARGET:OPTIONS, rewritten as the long form."""

import re

from harness.config.compose.node import Kind, Node, map_node
from harness.config.compose.problems import error_at, quoted

# On every system, Compose takes one letter and a colon for a Windows drive.
_DRIVE = r"[^\W\d_]:"
_PART = re.compile(rf":((?:{_DRIVE})?[^:]*)")
WINDOWS_PATH = re.compile(rf"{_DRIVE}|\\\\")

# Compose skips any other option.
_OPTIONS = {
    "ro": ("", "read_only", "true"),
    "rw": ("", "read_only", "false"),
    "nocopy": ("volume", "nocopy", "true"),
    **{label: ("bind", "selinux", label) for label in "zZ"},
    **{
        mode: ("bind", "propagation", mode)
        for mode in ("private", "rprivate", "shared", "rshared", "slave", "rslave")
    },
}


def long_volume(volume: Node) -> Node:
    if volume.kind is Kind.MAP:
        return volume
    source, target, options = _parts(volume)
    is_path = source.startswith((".", "/", "~")) or WINDOWS_PATH.match(source)
    written = {"type": "bind" if is_path else "volume", "source": source, "target": target}
    entries = {key: volume._replace(text=text) for key, text in written.items()}
    groups: dict[str, dict[str, Node]] = {"": entries, "bind": {}, "volume": {}}
    for option in options.split(","):
        if option in _OPTIONS:
            group, key, text = _OPTIONS[option]
            groups[group][key] = volume._replace(text=text)
    for group in ("bind", "volume"):
        entries[group] = map_node(groups[group], volume.location)
    return map_node(entries, volume.location)


def _parts(volume: Node) -> tuple[str, str, str]:
    text = volume.text
    if 0 < len(text.encode(errors="replace")) <= 2:
        return "", text, ""
    parts = _PART.findall(f":{text}")
    if len(parts) > 3 or not all(parts):
        cause = "too many colons" if all(parts) else "an empty part"
        message = f"the volume {quoted(text)} has {cause}. Write SOURCE:TARGET or SOURCE:TARGET:ro."
        raise error_at(volume.location, message)
    if len(parts) == 1:
        return "", text, ""
    return parts[0], parts[1], "".join(parts[2:])
