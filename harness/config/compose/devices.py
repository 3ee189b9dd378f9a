"""Every way to ask for a GPU. Which GPUs, and how many, is the scheduler's choice."""

from collections.abc import Iterator

from harness.config.cell import UnhonouredKey
from harness.config.compose.node import Kind, Node
from harness.config.compose.problems import error_at, quoted
from harness.config.compose.values import integer

_RESERVED = ("deploy", "resources", "reservations", "devices")
_CDI_PREFIX = "nvidia.com/gpu="
_GPU_CAPABILITIES = {"gpu", "nvidia", "compute", "utility"}
_ADVICE = "Only NVIDIA GPUs are passed to a cell, with no options; ask with `gpus: all`."


def asks_for_gpu(service: Node) -> bool:
    gpus = service.get("gpus")
    if gpus and gpus.kind is Kind.STRING and gpus.text != "all":
        message = f"gpus cannot be {quoted(gpus.text)}. Write `gpus: all`, or a list of requests."
        raise error_at(gpus.location, message)
    wanted = [(key, request) for key, request in _requests(service) if _count(request) != 0]
    return (
        service.text_at("gpus") == "all"
        or service.text_at("runtime") == "nvidia"
        or any(_is_cdi_gpu(device) for device in service.items_at("devices"))
        or any(_is_gpu_request(key, request) for key, request in wanted)
    )


def unhonoured_devices(service: Node) -> Iterator[UnhonouredKey]:
    for device in service.items_at("devices"):
        if not _is_cdi_gpu(device):
            yield UnhonouredKey("devices", device.location, _ADVICE)
    for key, request in _requests(service):
        options = request.get("options")
        if (
            not _is_gpu_request(key, request)
            or request.text_at("driver") not in (None, "nvidia", "cdi")
            or _capabilities(request) - _GPU_CAPABILITIES
            or (options and options.size > 1)
        ):
            yield UnhonouredKey(key, request.location, _ADVICE)


def _requests(service: Node) -> Iterator[tuple[str, Node]]:
    for keys in (("gpus",), _RESERVED):
        for request in service.items_at(*keys):
            yield ".".join(keys), request


def _count(request: Node) -> int | None:
    count = request.get("count")
    if count and request.get("device_ids"):
        raise error_at(count.location, "count and device_ids exclude each other. Keep one.")
    return None if count is None or count.text.lower() == "all" else integer(count)


def _capabilities(request: Node) -> set[str]:
    return {item.text for item in request.items_at("capabilities")}


def _is_gpu_request(key: str, request: Node) -> bool:
    return (
        key == "gpus"
        or request.text_at("driver") == "nvidia"
        or bool(_capabilities(request) & _GPU_CAPABILITIES)
        or any(_is_cdi_gpu(device) for device in request.items_at("device_ids"))
    )


def _is_cdi_gpu(device: Node) -> bool:
    return (device.text_at("source") or device.text).startswith(_CDI_PREFIX)
