"""How Enroot, which runs the containers of Pyxis, names an image."""


def for_enroot(image: str) -> str:
    """Enroot has # after a registry's host, and takes a tag or a digest, but not both."""
    if image.startswith("/"):
        return image
    name, _, digest = image.partition("@")
    host, slash, rest = name.partition("/")
    is_host = slash and ("." in host or ":" in host or host == "localhost")
    has_tag = ":" in name.rpartition("/")[2]
    if is_host:
        name = f"{host}#{rest}"
    return f"{name}@{digest}" if digest and not has_tag else name
